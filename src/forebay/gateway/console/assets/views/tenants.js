// The list of tenants, with this month's use.

import {ask} from "../lib/dialogs.js";
import {h} from "../lib/dom.js";
import {read, send} from "../lib/gateway.js";
import {address, badge, button, card, empty, field, filters, heading, link, meter, pager, table} from "../lib/parts.js";
import {compact, money, number} from "../lib/words.js";

export const title = "Tenants";

export const load = ({query: {search, start}}) => read("tenants", {search, start, limit: 25});

export function draw({tenants, total}, page) {
  const start = Number(page.query.start ?? 0), end = start + tenants.length;
  return [
    heading(title, page.caller.is_operator && button("Add a tenant", add, {class: "primary"})),
    card("tenants", null, null,
      filters(page, ["Name", "search", {type: "search"}]),
      tenants.length ? table(tenants, (each) => each.name, [
        ["Tenant", (each) => h("span", link("tenant", {name: each.name}, each.name), " ", badgesOf(each)), "name"],
        ["Tokens charged this month", budgetOf, "progress"],
        ["Cost", (each) => money(each.month.cost), "number"],
        ...["Waiting", "Delayed", "Running"].map((name) => [name, (each) => number(each.backlog[name.toLowerCase()]), "number"]),
      ]) : empty("No tenant matches", link("tenants", {}, "Show all"), "."),
      pager(page, "start", end < total ? end : null, `${number(start + 1)} to ${number(end)} of ${number(total)}`)),
  ];
}

export function badgesOf({is_paused: isPaused, spent_tokens: spent, terms: {token_budget: budget}}) {
  return [isPaused && badge("warn", "On hold"), budget != null && spent >= budget && badge("bad", "Budget spent")];
}

export function budgetOf({spent_tokens: spent, terms: {token_budget: budget}}) {
  if (budget == null) return h("div", compact(spent), h("small", "No budget"));
  const words = `${number(spent)} of ${number(budget)}`;
  return h("div", meter([[spent >= budget ? "bad" : spent >= 0.8 * budget ? "warn" : "busy", spent]], budget, words), h("small", words));
}

function add() {
  ask({
    title: "Add a tenant",
    text: "A tenant is a team or an app. It gets its fair share of the servers, and sees only its own work.",
    fields: field("Name", "name", {required: true}),
    verb: "Add",
    async run(values) {
      const name = values.name.trim(), known = await read("tenant", {name});
      await send("PATCH", "tenant", {query: {name, new: true}, body: {weight: known.terms.weight ?? 1}});
      location.hash = address("tenant", {name});
    },
  });
}
