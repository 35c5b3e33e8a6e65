// One tenant: its use by day, its limits and its keys.

import {barChart} from "../lib/charts.js";
import {act, ask, show} from "../lib/dialogs.js";
import {h} from "../lib/dom.js";
import {read, send} from "../lib/gateway.js";
import {LANES, address, badge, button, card, empty, facts, field, heading, table, tile} from "../lib/parts.js";
import {compact, counted, moment, money, number, percent, sum} from "../lib/words.js";
import {badgesOf, budgetOf} from "./tenants.js";

export const title = "Tenant";

const TERMS = {
  token_budget: "Tokens a month", tokens_per_minute: "Tokens a minute", requests_per_minute: "Requests a minute",
  weight: "Weight", max_in_flight: "Jobs in flight", max_backlog: "Jobs waiting", max_stored_bytes: "Bytes stored",
  max_lane: "Highest lane", models: "Models",
};
const UNSET = {weight: "1", max_lane: "The usual", models: "All"};

export const load = ({query: {name}}) => read("tenant", {name});

export function draw(tenant, {caller}) {
  const {name, month, backlog, terms} = tenant, isOperator = caller.is_operator;
  const resume = () => act(() => send("POST", "tenant/resume", {query: {name}}).then(() => "Its work goes on."));
  const shown = (term) => (typeof terms[term] === "number" ? terms[term].toLocaleString("en-US") : textOf(terms[term]) || (UNSET[term] ?? "No limit"));
  return [
    heading([name, badgesOf(tenant)],
      isOperator && button(tenant.is_paused ? "Resume its work" : "Hold its work", tenant.is_paused ? resume : () => hold(tenant), {key: "hold"})),
    h("div.tiles",
      tile("Tokens this month", compact(month.input_tokens + month.output_tokens), `${percent(month.cached_tokens / (month.input_tokens || 1))} of the prompts cached`),
      tile("Cost this month", money(month.cost), counted(month.requests, "request")),
      tile("In the queue", number(backlog.waiting + backlog.delayed + backlog.running), `${number(backlog.running)} running`, {href: address("jobs", {tenant: isOperator && name})})),
    card("usage", null, null, charts(tenant), terms.token_budget != null && h("div.budget",
      h("h3", "This month's budget"), budgetOf(tenant),
      h("small", "A cached token counts for less. The dashed line is the daily use that would just spend the budget."))),
    h("div.columns.even",
      card("limits", "Limits", isOperator && button("Change", () => change(tenant)), facts(Object.entries(TERMS).map(([term, label]) => [label, shown(term)]))),
      card("keys", "Keys", isOperator && button("Make a key", () => makeKey(tenant, caller)), keys(tenant, isOperator))),
  ];
}

const textOf = (value) => [value ?? []].flat().join(", ");

function charts({days, terms}) {
  const labels = days.map(({day}) => new Date(day).toLocaleDateString("en-US", {day: "numeric", month: "short", timeZone: "UTC"}));
  const [year, month] = days.at(-1).day.split("-"), daysInMonth = new Date(year, month, 0).getDate();
  const tokens = days.map((day) => day.input_tokens + day.output_tokens), costs = days.map((day) => day.cost);
  const total = (words) => `${words} in ${days.length} days`;
  return h("div.charts",
    barChart({title: "Tokens a day", headline: total(compact(sum(tokens))), values: tokens, labels, limit: terms.token_budget / daysInMonth || null}),
    costs.some(Boolean) && barChart({title: "Cost a day", headline: costs.includes(null) ? "Some have no price" : total(money(sum(costs))), values: costs, labels, shown: money}));
}

function keys({keys: made, has_key_in_settings: hasOwn}, isOperator) {
  return [
    made.length > 0 && table(made, (key) => key.id, [
      ["Key", (key) => `${key.id}…`, "code"],
      ["Made", (key) => moment(key.created)],
      ["", (key) => (key.revoked ? badge("", "Revoked") : isOperator && button("Revoke", () => revoke(key), {class: "risky"})), "end"],
    ]),
    hasOwn && h("p.quiet", "It has a key in the settings, which is changed there."),
    !made.length && !hasOwn && empty("It has no key", "Make one, with which it can use the API and this console."),
  ];
}

function hold({name, backlog}) {
  ask({
    title: `Hold the work of ${name}?`,
    text: `This holds ${counted(backlog.waiting + backlog.delayed, "job")} and refuses its live requests, until you resume it. Nothing is lost.`,
    verb: "Hold its work",
    isDestructive: true,
    run: () => send("POST", "tenant/pause", {query: {name}}).then(() => "Its work is on hold."),
  });
}

function change({name, terms}) {
  const kinds = {max_lane: {options: [["", UNSET.max_lane], ...LANES]}, models: {}, weight: {type: "number", min: 0, step: "any"}};
  const typed = (term, text) => (term === "models" ? text.split(",").map((each) => each.trim()).filter(Boolean) : term === "max_lane" ? text : Number(text));
  ask({
    title: `The limits of ${name}`,
    text: "A limit that is left empty returns to what the settings say.",
    fields: h("div.fields", Object.entries(TERMS).map(([term, label]) =>
      field(label, term, {...(kinds[term] ?? {type: "number", min: 0}), value: textOf(terms[term]), placeholder: UNSET[term] ?? "No limit"}))),
    verb: "Change",
    async run(values) {
      const changed = Object.entries(values).filter(([term, text]) => text !== textOf(terms[term]));
      const body = Object.fromEntries(changed.map(([term, text]) => [term, text.trim() ? typed(term, text) : null]));
      if (changed.length) return send("PATCH", "tenant", {query: {name}, body}).then(() => "The limits are changed.");
    },
  });
}

function makeKey({name}, caller) {
  const warning = "From the first key on, every caller needs one. You then see only what that key sees, until the gateway is started with `gateway.operator_key`.";
  ask({
    title: `Make a key for ${name}?`,
    text: caller.is_keyless ? warning.replaceAll("`", "") : "Whoever has it can send work as this tenant, and read its prompts and answers.",
    verb: "Make a key",
    isDestructive: caller.is_keyless,
    async run() {
      const {key} = await send("POST", "tenant/keys", {query: {name}});
      show("The new key", field("Copy it now, since it is shown only once", "key", {value: key, readonly: true, onfocus: ({target}) => target.select()}), "key");
    },
  });
}

function revoke({id, tenant}) {
  ask({
    title: `Revoke the key ${id}…?`,
    text: `This shuts out whoever uses this one key of ${tenant}. The work that they have sent goes on.`,
    verb: "Revoke",
    isDestructive: true,
    run: () => send("DELETE", "tenant/keys", {query: {id}}).then(() => "The key is revoked."),
  });
}
