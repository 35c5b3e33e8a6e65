// The parts that the views are made of.

import {h} from "./dom.js";
import {withQuery} from "./gateway.js";
import {number} from "./words.js";

export const LANES = ["critical", "default", "batch", "sheddable"];

export const address = (path, query) => withQuery(`#/${path}`, query);
export const link = (path, query, ...content) => h("a", {href: address(path, query)}, content);
export const badge = (tone, text) => h("span.badge", {class: tone}, text);
export const quiet = (...content) => h("span.quiet", content);
export const empty = (title, ...advice) => h("div.empty", h("strong", title), h("p", advice));
export const idLink = (path, id) =>
  h("a", {href: address(path, {id}), title: id}, id.length > 28 ? `${id.slice(0, 10)}…${id.slice(-14)}` : id);
export const startLink = () => h("a.button.primary", {href: address("start")}, "Start a batch");

/** A button keeps its element, and so the focus, when its text changes under the same `key`. */
export function button(text, onclick, {key = text, ...props} = {}) {
  return h("button", {type: "button", key, onclick, ...props}, text);
}

export function heading(title, ...actions) {
  return h("header.heading", h("h1", title), h("div.actions", actions));
}

export function card(id, title, actions, ...content) {
  return h("section.card", {id, tabindex: -1}, title && h("header", h("h2", title), h("div.actions", actions)), content);
}

export function tile(label, value, note, {href, tone} = {}) {
  return h(href ? "a.tile" : "div.tile", {key: label, href, class: tone}, h("span", label), h("strong", value), h("small", note));
}

export function facts(pairs) {
  return h("dl.facts", pairs.filter(Boolean).map(([name, value, kind]) => h("div", {key: name, class: kind}, h("dt", name), h("dd", value))));
}

/** Each column is [title, a function from an item to its cell, a class]. On a phone each row becomes a block. */
export function table(items, keyOf, columns) {
  const shown = columns.filter(Boolean);
  const cell = (item, [title, of, kind]) => h("td", {class: kind, "data-label": typeof title === "string" && title}, of(item));
  return h("table",
    h("thead", h("tr", shown.map(([title, , kind]) => h("th", {scope: "col", class: kind}, title)))),
    h("tbody", items.map((item) => h("tr", {key: keyOf(item)}, shown.map((column) => cell(item, column))))));
}

/** A bar of several parts, each [tone, amount]. */
export function meter(parts, total, label) {
  const drawn = parts.filter(([, amount]) => amount > 0);
  const width = (amount) => `${(100 * amount) / Math.max(total, amount)}%`;
  return h("div.meter", {role: "img", "aria-label": label},
    drawn.map(([tone, amount]) => h("span", {key: tone, class: tone, style: {width: width(amount)}})));
}

/** Links that each set some of the address's query, as [text, query, count]. */
export function tabs(page, choices) {
  return h("div.tabs", choices.map(([text, query, count]) => {
    const isCurrent = Object.entries(query).every(([name, value]) => (page.query[name] ?? null) === value);
    const href = page.address({...query, start: null, after: null, before: null});
    return h("a", {key: text, href, "aria-current": isCurrent && "true"}, text, count != null && quiet(number(count)));
  }));
}

/** `name` is the part of the query that says where a page starts, and `next` its value for the next page. */
export function pager(page, name, next, summary) {
  const isLater = page.query[name] != null;
  return (isLater || next != null) && h("nav.pager", {"aria-label": "Pages"}, quiet(summary),
    isLater && h("a.button", {key: "first", href: page.address({[name]: null})}, "First page"),
    next != null && h("a.button", {key: "next", href: page.address({[name]: next})}, "Next page"));
}

export function field(label, name, {hint, options, rows, ...props} = {}) {
  const choices = options?.map((each) => [each].flat()).map(([value, text = value]) => h("option", {value}, text));
  const control = h(options ? "select" : rows ? "textarea" : "input", {name, rows, autocomplete: "off", ...props}, choices);
  return h("label.field", {key: name}, h("span", label), control, hint && h("small", hint));
}

/** Fields whose values are the address's query. */
export function filters(page, ...wanted) {
  const apply = (event) => {
    event.preventDefault();
    const values = Object.entries(valuesOf(event.currentTarget)).map(([name, value]) => [name, value.trim()]);
    location.hash = page.address({...Object.fromEntries(values), start: null, after: null});
  };
  const fields = wanted.filter(Boolean).map(([label, name, props]) =>
    field(label, name, {...props, "data-query": true, value: page.query[name] ?? ""}));
  return h("form.filters", {onsubmit: apply, onchange: apply}, fields, h("button", "Filter"));
}

export const valuesOf = (form) => Object.fromEntries(new FormData(form));

/** The ticked ones of these items, and the table's column for ticking them. */
export function selection(page, ids) {
  const ticked = (page.memory.ticked ??= new Set());
  const box = (label, some) => h("input", {
    type: "checkbox",
    "aria-label": label,
    checked: some.every((id) => ticked.has(id)),
    onchange: ({target}) => {
      for (const id of some) ticked[target.checked ? "add" : "delete"](id);
      page.redraw();
    },
  });
  const column = [box("Select all on this page", ids), (item) => box(`Select ${item.id}`, [item.id]), "tick"];
  return {ids: ids.filter((id) => ticked.has(id)), column};
}
