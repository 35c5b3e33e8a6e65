// The list of batches.

import {read} from "../lib/gateway.js";
import {card, empty, filters, heading, link, pager, startLink, tabs} from "../lib/parts.js";
import {batchTable} from "./batch_parts.js";

export const title = "Batches";

export function load({query: {show, search, tenant, after}}) {
  return read("batches", {open: show === "open", failed: show === "failed", search, tenant, after, limit: 25});
}

export function draw({batches, has_more: hasMore}, page) {
  const none = Object.keys(page.query).length
    ? empty("No batch matches", link("batches", {}, "Show all batches"), ".")
    : empty("There is no batch yet", link("start", {}, "Start one"), " from a spreadsheet or a file of requests.");
  return [
    heading(title, startLink()),
    card("batches", null, null,
      tabs(page, [["All", {show: null}], ["Open", {show: "open"}], ["With failures", {show: "failed"}]]),
      filters(page, ["Name or id", "search", {type: "search"}], page.caller.is_operator && ["Tenant", "tenant"]),
      batches.length ? batchTable(batches, page) : none,
      pager(page, "after", hasMore ? batches.at(-1).id : null)),
  ];
}
