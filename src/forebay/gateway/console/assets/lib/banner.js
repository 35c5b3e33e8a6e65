// The sentence at the top of every page, which says whether all is well.

import {act} from "./dialogs.js";
import {h} from "./dom.js";
import {send} from "./gateway.js";
import {address, button} from "./parts.js";
import {counted, duration, message, moment} from "./words.js";

const ABOUT_SERVERS = ["server", "no_server", "no_worker"];

/** `silence` is null while the figures are fresh, and otherwise has the time of the last ones and the error since. */
export function banner(health, silence) {
  if (silence) return frame("stale", h("p", staleWords(silence)));
  if (!health) return frame("stale", h("p", "Asking the gateway…"));
  const [first, ...others] = health.problems, {waiting, delayed, running, held} = health.backlog;
  const open = waiting + delayed + running;
  if (!first) {
    const work = open ? `${counted(open, "job")} ${open === 1 ? "is" : "are"} in the queue` : "the queue is empty";
    return frame("well", h("p", h("strong", "All is well"), `: ${work}`, held > 0 && `, with ${counted(held, "job")} on hold`, "."));
  }
  const safety = first.kind === "failures" ? "" : open ? `the ${open === 1 ? "job" : counted(open, "job")} in the queue ${open === 1 ? "is" : "are"} safe; ` : "no job is lost; ";
  return frame(health.state,
    h("div", h("p", sentence(first, health, safety)), others.length > 0 && h("ul", others.map((each) => h("li", sentence(each, health, ""))))),
    remedy(first, health.caller));
}

function frame(state, ...content) {
  return h("div.banner", {id: "banner", class: state, role: "region", "aria-label": "Health"}, content);
}

function sentence({what, since, is_since_exact: isExact, advice}, health, safety) {
  const seconds = (new Date(health.read_at) - new Date(since)) / 1000;
  const start = since && `, since ${moment(since)}${isExact ? "" : " or earlier"} (${duration(seconds)})`;
  return [h("strong", what), start, "; ", safety, message(advice), "."];
}

function staleWords({since, error}) {
  const isRedis = error?.status === 503 && error.code;
  const what = isRedis ? "The gateway cannot reach Redis" : "The gateway does not answer";
  const age = since && `, so these figures are old, from ${moment(since)} (${duration((Date.now() - since) / 1000)} ago)`;
  const advice = isRedis ? "the jobs that Redis has stored go on once it is back; look at Redis" : "the jobs are safe in Redis; look at the gateway and the network";
  return [h("strong", what), age, `; ${advice}, and this page goes on by itself.`];
}

function remedy({kind, subject}, caller) {
  if (kind === "failures") return h("a.button", {href: address("failures")}, "See the failures");
  if (kind === "batches") return h("a.button", {href: address("batches", {show: "open"})}, "See the batches");
  if (!caller.is_operator) return null;
  if (kind === "tenant_paused") return h("a.button", {href: address("tenants")}, "See the tenants");
  if (ABOUT_SERVERS.includes(kind)) return h("a.button", {href: address("servers")}, "See the servers");
  return kind === "paused" && button("Resume the queue", () => resumeQueue({name: subject}));
}

export const resumeQueue = ({name}) => act(() => send("POST", "queue/resume", {query: {name}}).then(() => "The queue runs again."));
