// Shows the view that the address names, and keeps it fresh. A view has `load`, which reads, and `draw`.

import {banner} from "./lib/banner.js";
import {h, render} from "./lib/dom.js";
import {read} from "./lib/gateway.js";
import {address, button, empty, field, link, valuesOf} from "./lib/parts.js";
import {claimAddress, recall, remember, signIn, signOut} from "./lib/session.js";
import {capital, message} from "./lib/words.js";
import * as batch from "./views/batch.js";
import * as batches from "./views/batches.js";
import * as failures from "./views/failures.js";
import * as job from "./views/job.js";
import * as jobs from "./views/jobs.js";
import * as overview from "./views/overview.js";
import * as servers from "./views/servers.js";
import * as start from "./views/start.js";
import * as tenant from "./views/tenant.js";
import * as tenants from "./views/tenants.js";

const REFRESH_MS = 2000, STALE_MS = 6000;
// For each address its view, and the entry of the menu that it is under.
const VIEWS = new Map([
  ["", [overview, ""]], ["batches", [batches, "batches"]], ["batch", [batch, "batches"]], ["start", [start, "batches"]],
  ["jobs", [jobs, "jobs"]], ["job", [job, "jobs"]], ["failures", [failures, "failures"]], ["servers", [servers, "servers"]],
  ["tenants", [tenants, "tenants"]], ["tenant", [tenant, "tenants"]],
]);
const NO_VIEW = {load: () => ({}), draw: () => empty("There is no such page", link("", {}, "Go to the overview"), ".")};

const root = document.getElementById("console");
let page, timer, round = 0, needsKey = false;
// What was last read, when that was, and the error of the last try if it has failed.
let health = {};

function visit() {
  claimAddress();
  const [, path, search] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/);
  const query = Object.fromEntries(new URLSearchParams(search));
  const [view, section] = VIEWS.get(path) ?? [NO_VIEW];
  const subject = `${path} ${query.id ?? query.name ?? query.file ?? ""}`, isSame = page?.subject === subject;
  page = {
    view, section, subject, query, redraw: draw,
    // With another filter the page stays up until it is read anew, and so keeps the focus.
    shown: isSame ? page.shown : {},
    isLoading: true,
    memory: isSame ? {...page.memory, ticked: null} : {},
    address: (changes) => address(path, {...query, ...changes}),
    get caller() { return health.value.caller; },
    get backlog() { return health.value.backlog; },
    get isStale() { return isOld(health) || isOld(this.shown); },
  };
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  for (const control of root.querySelectorAll("[data-query]")) control.value = query[control.name] ?? "";
  draw();
  if (!isSame && health.value) {
    scrollTo(0, 0);
    root.querySelector("main")?.focus({preventScroll: true});
  }
  refresh();
}

async function refresh() {
  const own = ++round;
  clearTimeout(timer);
  const keep = async (reading, before) => {
    const after = await reading.then((value) => ({value, at: Date.now()}), (error) => ({...before, error}));
    return own === round ? after : null;
  };
  const readHealth = async () => {
    health = (await keep(read("status/health"), health)) ?? health;
    if (health.error?.status === 401) refused(health.error);
    draw();
  };
  const readView = async () => {
    const shown = await keep((async () => page.view.load(page))(), page.shown);
    if (shown) Object.assign(page, {shown, isLoading: false});
    draw();
  };
  if (needsKey) return;
  if (!document.hidden) {
    // The first reading says who the caller is, which the views have to know.
    if (health.value) await Promise.all([readHealth(), readView()]);
    else await readHealth().then(() => health.value && own === round && readView());
  }
  if (own === round) timer = setTimeout(refresh, REFRESH_MS);
}

function refused(error) {
  // The first key ends the access of a console that has none, and that key is shown only once.
  if (document.querySelector("dialog.key")) health.error = null;
  else if (recall("key")) signOut(`You are signed out. ${error.message}`);
  else if (health.value) signOut("This gateway now needs a key.");
  else needsKey = true;
}

const isOld = ({at, error}) => Boolean(error) || Date.now() - at > STALE_MS;

function draw() {
  if (!root.isConnected) return;
  if (needsKey) return render(root, signInForm());
  const caller = health.value?.caller;
  document.title = [page.view.title, "Forebay"].filter(Boolean).join(" · ");
  const isSilent = isOld(health) && (health.error || !document.hidden);
  render(root,
    button("Skip to the content", () => root.querySelector("main").focus(), {class: "skip"}),
    menu(caller),
    h("div.page",
      banner(health.value, isSilent ? {since: health.at, error: health.error} : null),
      h("main", {key: page.subject, tabindex: -1, "aria-busy": String(page.isLoading)}, caller && content())));
}

function content() {
  const {value, error, at} = page.shown;
  if (error?.status >= 400 && error.status < 500) {
    return empty(capital(error.message), link(page.section ?? "", {}, "Go back to the list"), ".");
  }
  const isOnlyOneOld = !isOld(health) && isOld(page.shown) && !page.isLoading;
  const warning = at ? "This page is old, since it cannot be read anew. " : "This page cannot be read. ";
  return [
    isOnlyOneOld && h("p.error", {role: "alert"}, warning, error && message(capital(error.message))),
    value && h("div.view", {class: page.isStale && "stale"}, page.view.draw(value, page)),
  ];
}

function menu(caller) {
  const entries = [["", "Overview"], ["batches", "Batches"], ["jobs", "Jobs"], ["failures", "Failures"]];
  if (caller?.is_operator) entries.push(["servers", "Servers"], ["tenants", "Tenants"]);
  else if (caller) entries.push(["tenant", "Usage", "tenants"]);
  const entry = ([path, text, section = path]) =>
    h("a", {key: path, href: address(path), "aria-current": page.section === section && "page"}, text);
  return h("aside",
    brand(),
    h("nav", {"aria-label": "Views"}, entries.map(entry), h("a", {key: "api", href: "docs#/Live"}, "API")),
    caller && h("div.caller",
      h("span", caller.is_keyless ? "No key is set" : caller.is_operator ? "Operator" : caller.tenant),
      recall("key") && button("Sign out", () => signOut())));
}

function brand() {
  const waves = "M3 9q3-3 6 0t6 0t6 0M3 15q3-3 6 0t6 0t6 0";
  return h("div.brand", h("svg", {viewBox: "0 0 24 24", "aria-hidden": "true"}, h("path", {d: waves})), "Forebay");
}

function signInForm() {
  const reason = recall("reason");
  async function onsubmit(event) {
    event.preventDefault();
    const key = valuesOf(event.target).key.trim();
    try {
      // A header cannot carry other characters, and the browser's own error would not say so.
      if (!/^[ -~]+$/.test(key)) throw new Error("That is not a key. Copy it again, with nothing around it.");
      health = {value: await read("status/health", {}, key), at: Date.now()};
    } catch (error) {
      remember("reason", error.message);
      return draw();
    }
    remember("reason", null);
    signIn(key);
    needsKey = false;
    visit();
  }
  return h("main.sign-in", h("form.card", {onsubmit},
    brand(),
    field("Your key", "key", {type: "password", autofocus: true, required: true, hint: "The operator makes keys. This tab forgets yours when it closes."}),
    reason && h("p.error", {role: "alert"}, message(capital(reason))),
    h("button.primary", "Sign in")));
}

addEventListener("hashchange", visit);
addEventListener("acted", refresh);
document.addEventListener("visibilitychange", refresh);
// A page that the browser has kept for Back may be of a sign-in that has ended since.
addEventListener("pagehide", () => document.body.replaceChildren());
addEventListener("pageshow", (event) => event.persisted && location.reload());
// Figures grow old also while a call hangs.
setInterval(() => page.isStale && draw(), 1000);
visit();
