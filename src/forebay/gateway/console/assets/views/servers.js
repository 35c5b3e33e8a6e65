// The servers with their history, the queues and the workers. It is for the operator.

import {resumeQueue} from "../lib/banner.js";
import {lineChart, sinceTheFirst, strip} from "../lib/charts.js";
import {act, ask} from "../lib/dialogs.js";
import {h} from "../lib/dom.js";
import {read, send} from "../lib/gateway.js";
import {badge, button, card, empty, field, heading, pager, quiet, table, tabs} from "../lib/parts.js";
import {counted, duration, number, percent} from "../lib/words.js";

export const title = "Servers";

const A_PAGE = 8;
const HEALTHS = {well: ["good", "Well"], draining: ["warn", "Draining"], hung: ["bad", "Hangs"], down: ["bad", "Down"]};

const isIll = (server) => HEALTHS[server.health]?.[0] === "bad";

export async function load({query: {span, start = 0}}) {
  const machines = await read("servers");
  const listed = machines.servers.filter((each) => each.state !== "removed").sort((a, b) => isIll(b) - isIll(a));
  const shown = listed.slice(Number(start), Number(start) + A_PAGE);
  const history = await read("servers/history", {span, url: shown.map((each) => each.url)});
  return {...machines, listed, shown, history};
}

export function draw({listed, shown, history, queues, workers, remarks}, page) {
  const end = Number(page.query.start ?? 0) + shown.length;
  return [
    heading(title, tabs(page, [["Up to 30 min", {span: null}], ["Up to 24 h", {span: "24h"}]]), button("Add a server", add, {class: "primary"})),
    shown.map((server) => serverCard(server, history, listed)),
    !listed.length && card("no-server", null, null, empty("There is no server", "Start vLLM, and add its address here.")),
    pager(page, "start", end < listed.length ? end : null, `${counted(listed.length, "server")}, with those that are not well first`),
    h("div.columns.even",
      card("queues", "Queues", null, table(queues, (queue) => queue.name, [
        ["Queue", (queue) => h("span", queue.name, " ", queue.is_paused && badge("warn", "Paused")), "name"],
        ...["Waiting", "Delayed", "Running"].map((name) => [name, (queue) => number(queue[name.toLowerCase()]), "number"]),
        ["", (queue) => button(queue.is_paused ? "Resume" : "Pause", () => (queue.is_paused ? resumeQueue : pause)(queue), {key: "pause"}), "end"],
      ])),
      card("workers", "Workers", null,
        workers.length ? table(workers, (worker) => worker.name, [
          ["Worker", (worker) => h("div", worker.name, h("small", worker.queues.join(", "))), "name"],
          ["Jobs", (worker) => `${number(worker.jobs)} of ${number(worker.concurrency)}`, "number"],
          ["State", (worker) => (worker.is_heard ? badge("good", "Alive") : badge("bad", `Silent for ${duration(worker.silent_seconds)}`)), "end"],
        ]) : empty("No worker is running", "Start one with ", h("code", "forebay worker"), "."),
        remarks.map((remark) => h("p.warning", `${remark}.`)))),
  ];
}

function serverCard(server, history, listed) {
  const {url, in_flight: requests, limit} = server, isDraining = server.state === "draining";
  const state = isDraining && !requests ? ["warn", "Drained"] : server.is_overloaded ? ["warn", "Overloaded"] : HEALTHS[server.health] ?? ["", "Not in use yet"];
  const load = limit ? `${number(requests)} of ${number(limit)}` : number(requests), past = history.servers[url];
  const putBack = () => act(() => send("POST", "servers", {body: {url}}).then(() => "The server gets requests again."));
  return h("section.card.server", {key: url, tabindex: -1},
    h("header", h("h2", url, badge(...state)), h("div.actions",
      button(isDraining ? "Put back" : "Drain", isDraining ? putBack : () => takeOut(server, listed, "Drain"), {key: "drain"}),
      button("Remove", () => takeOut(server, listed, "Remove"), {class: "risky"}))),
    h("p.quiet", `${server.models.join(", ") || "No model is known"} · usable by ${counted(server.workers, "worker")}`),
    server.problem && h("p.error", server.problem),
    past ? charts(past, history.step_seconds, load) : h("p.quiet", `${load} requests. Its history shows within some seconds.`));
}

function charts(past, stepSeconds, load) {
  const {cut, ends} = sinceTheFirst(past.health, stepSeconds);
  return [
    h("div.charts",
      lineChart({title: "Requests, against the limit", values: cut(past.requests), limits: cut(past.limit), ends, now: () => load}),
      lineChart({title: "Tokens a second", values: cut(past.tokens_a_second), ends}),
      lineChart({title: "Prompt tokens from the cache", values: cut(past.cached_share), top: 1, shown: percent, ends})),
    h("div.health", quiet("Health"), strip(cut(past.health).map((each) => HEALTHS[each]?.[0]), healthInWords(past.health))),
  ];
}

function healthInWords(steps) {
  const seen = steps.filter(Boolean);
  return `Well for ${percent(seen.filter((each) => each === "well").length / (seen.length || 1))} of the time that was watched`;
}

function add() {
  ask({
    title: "Add a server",
    text: "Every worker and gateway starts to use it.",
    fields: [
      field("Address", "url", {required: true, placeholder: "http://gpu-2:8000"}),
      field("Its key", "api_key", {type: "password", hint: "Only if it needs another than the workers have. Redis keeps it."}),
    ],
    verb: "Add",
    async run({url, api_key: key}) {
      const added = await send("POST", "servers", {body: {url: url.trim(), api_key: key || null}});
      return added.problem ? `The server is added, and cannot be used so far: ${added.problem}` : "The server is added.";
    },
  });
}

function takeOut(server, listed, verb) {
  const others = listed.filter((each) => each !== server && each.state === "active" && each.health === "well").length;
  const rest = others ? `The work goes to ${counted(others, "other server")}.` : "No other server is well, so all work will wait.";
  ask({
    title: `${verb} ${server.url}?`,
    text: `It gets no new request, and finishes the ${counted(server.in_flight, "request")} that it has. ${rest}`,
    verb,
    isDestructive: true,
    async run() {
      await send("POST", `servers/${verb.toLowerCase()}`, {body: {url: server.url}});
      return "The server gets no new request.";
    },
  });
}

function pause({name, waiting, delayed, running}) {
  ask({
    title: `Pause the queue ${name}?`,
    text: `This holds ${counted(waiting + delayed, "job")} of all tenants, and any that arrive. It lets ${counted(running, "running job")} finish.`,
    verb: "Pause the queue",
    isDestructive: true,
    run: () => send("POST", "queue/pause", {query: {name}}).then(() => "The queue is paused."),
  });
}
