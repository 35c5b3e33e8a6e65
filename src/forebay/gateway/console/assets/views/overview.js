// What the queue has, how fast it moves, and the open batches.

import {lineChart, sinceTheFirst} from "../lib/charts.js";
import {h} from "../lib/dom.js";
import {read} from "../lib/gateway.js";
import {LANES, address, card, empty, heading, link, meter, startLink, tile} from "../lib/parts.js";
import {counted, number} from "../lib/words.js";
import {batchTable} from "./batch_parts.js";

export const title = "Overview";

export async function load() {
  const [overview, open] = await Promise.all([read("status/overview"), read("batches", {open: true, limit: 8})]);
  return {overview, open};
}

export function draw({overview, open}, page) {
  const {waiting, held, delayed, running, lanes} = page.backlog, jobs = (stage) => ({href: address("jobs", {stage})});
  const failures = (count) => ({href: address("failures"), tone: count > 0 && "bad"});
  const {cut, ends} = sinceTheFirst(overview.tokens_a_second, overview.step_seconds);
  return [
    heading(title, startLink()),
    h("div.tiles", {id: "figures"},
      tile("Waiting", number(waiting), held ? `${number(held)} of them on hold` : "for their turn", jobs(null)),
      tile("Delayed", number(delayed), "for a retry, or their time", jobs("delayed")),
      tile("Running", number(running), "with a worker", jobs("running")),
      tile("Failed rows", number(overview.failed_rows), `in ${counted(overview.batches_with_failures, "batch", "batches")}`, failures(overview.failed_rows)),
      tile("Dead letters", number(overview.dead_letters), "jobs that have failed", failures(overview.dead_letters))),
    h("div.columns",
      card("pace", null, null, lineChart({title: "Tokens a second", values: cut(overview.tokens_a_second), ends})),
      card("lanes", "Waiting, by lane", null, h("div.lanes", LANES.map((lane) => [
        link("jobs", {lane}, lane), meter([["busy", lanes[lane]]], waiting, `${lanes[lane]} of ${waiting}`), h("span.number", number(lanes[lane])),
      ])))),
    card("batches", "Open batches", link("batches", {show: open.has_more && "open"}, open.has_more ? "See all open ones" : "See all batches"),
      open.batches.length ? batchTable(open.batches, page) : empty("No batch is open", link("start", {}, "Start one"), " from a spreadsheet or a file of requests.")),
  ];
}
