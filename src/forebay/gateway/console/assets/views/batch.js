// One batch: its progress, its failures by cause, and its rows.

import {act, show} from "../lib/dialogs.js";
import {h} from "../lib/dom.js";
import {read, send} from "../lib/gateway.js";
import {badge, button, card, empty, facts, heading, link, pager, quiet, table, tabs} from "../lib/parts.js";
import {capital, counted, message, moment, money, number, percent} from "../lib/words.js";
import {controls, remedies} from "./batch_actions.js";
import {nameOf, outlookOf, progressOf, stateOf} from "./batch_parts.js";

export const title = "Batch";

const CANCELLED = "These rows had not run when the batch was cancelled.", EXPIRED = "These rows had not run by the deadline.";
const ADVICE = {
  context_length_exceeded: "The prompt and the limit on the answer are together too long for the model. Shorten one of them.",
  duplicate_custom_id: "An earlier row has the same id. With “Change the prompt for them” each runs under an id of its own.",
  invalid_json: "Mend these lines in the file, and start a batch of them.",
  template_failed: "Change the prompt, or mend these rows in the file.",
  invalid_request: "Change the prompt or its options, or mend these rows in the file.",
  model_not_found: "No server has this model. Name another, or ask the operator.",
  cancelled: CANCELLED,
  batch_cancelled: CANCELLED,
  expired: EXPIRED,
  batch_expired: EXPIRED,
};

export async function load({query: {id = "none", rows, cause, before}, memory, caller, shown, isLoading}) {
  const path = `batches/${encodeURIComponent(id)}`;
  // New rows would push away the one that is being read.
  const isHeld = !isLoading && document.querySelector("#rows table:is(:hover, :has(:focus-visible))");
  // Some batches keep their rows elsewhere, and the reason then stands in their place.
  const page = isHeld ? {...shown.value.rows, isHeld: true} : read(`${path}/rows`, {failed: rows === "failed", cause, before, limit: 15}).catch((error) => ({error}));
  const batch = await read(path);
  if (batch.source === "gateway" && batch.tenant === caller.tenant) memory.recipe ??= await read(`${path}/recipe`).catch(() => null);
  return {batch, rows: await page};
}

export function draw({batch, rows}, page) {
  const isReadable = batch.tenant === page.caller.tenant && rows.error?.code !== "results_elsewhere";
  return [
    heading([nameOf(batch), stateOf(batch), batch.is_late && badge("warn", "Late")], controls(batch, page, isReadable)),
    batch.mends && h("p.hint", "These are the failed rows of ", link("batch", {id: batch.mends}, "an earlier batch"), ". Download that one as a table to get all the answers in one file."),
    batch.mended_by.length > 0 && h("p.hint", "Its failed rows went into ", link("batch", {id: batch.mended_by.at(-1)}, "another batch"), ". The counts here stay as they were, and a download as a table has the new answers too."),
    card("progress", null, null, progress(batch, page), figures(batch, page)),
    batch.failures.length > 0 && card("causes", batch.total ? "Why rows failed" : "Why it failed", remedies(batch, page, isReadable),
      table(batch.failures, (each) => each.cause, [
        ["Cause", (each) => h("a", {href: page.address({rows: "failed", cause: each.cause, before: null})}, each.cause), "code"],
        batch.total > 0 && ["Rows", (each) => number(each.count), "number"],
        ["Such as", examples, "text"],
      ])),
    batch.total > 0 && card("rows", "Rows", rows.isHeld && !batch.ended_at && "The list stands still while you point at it.", rowsOf(batch, rows, page, isReadable)),
  ];
}

function progress(batch, page) {
  const parts = [["good", batch.completed, "answered"], ["bad", batch.failed, "failed"], ["busy", batch.running, "running"], ["", batch.waiting - batch.running, "waiting"]].slice(0, batch.ended_at ? 2 : 4);
  const done = batch.total ? `${percent(batch.completed / batch.total)} of ${counted(batch.total, "row")} answered` : batch.ended_at ? "No row has run" : "No rows so far";
  return h("div.progress",
    h("div.ends", h("strong", done), h("span", {id: "outlook", class: batch.is_stalled && "bad"}, outlookOf(batch, page))),
    progressOf(batch),
    h("ul.legend", parts.map(([tone, count, words]) => h("li", {class: tone}, `${number(count)} ${words}`))));
}

function figures(batch, page) {
  const cached = `${counted(batch.cached_tokens, "token")} (${percent(batch.cached_tokens / (batch.input_tokens || 1))} of the prompts)`;
  return facts([
    ["Started", moment(batch.created_at)],
    ["Deadline", batch.deadline ? [moment(batch.deadline), batch.is_ahead && quiet(", and it goes ahead to meet that")] : "None"],
    ["Lane", batch.lane],
    page.caller.is_operator && ["Tenant", link("tenant", {name: batch.tenant}, batch.tenant)],
    ["Tokens", `${number(batch.input_tokens)} in, ${number(batch.output_tokens)} out`],
    ["Cost", money(batch.cost)],
    ["Saved by the cache", [cached, batch.requests_saved > 0 && `, and ${counted(batch.requests_saved, "whole request")}`]],
    batch.results_in && ["Results", batch.results_in],
    ["Id", h("code", batch.id), "long"],
  ]);
}

function examples({cause, rows}) {
  const shown = rows.slice(0, 2).map((row) => h("div", h("code", row.id), row.message && [" ", row.message]));
  return h("div", shown, Object.hasOwn(ADVICE, cause) && h("small", ADVICE[cause]));
}

function rowsOf(batch, {rows, goes_on_at: next, error}, page, isReadable) {
  if (error) return empty("The rows cannot be shown here", message(capital(error.message)), ".");
  const {cause, rows: kind} = page.query, isOfFailures = kind === "failed";
  const outcome = (row) => row.cause
    ? h("div", h("code.bad", row.cause), h("div.clamp", row.message))
    : h("div", h("div.clamp", row.answer), row.finish_reason === "length" && badge("warn", "Cut off at the limit"));
  const none = next != null ? "There is none among the latest rows. The next page looks further back."
    : isOfFailures ? (batch.failed ? "Rows that never ran are counted above, and are not listed." : "No row has failed.")
    : batch.ended_at ? "No row was answered." : "Answers show here as they come.";
  return [
    tabs(page, [
      ["Answered", {rows: null, cause: null}, batch.completed],
      ["Failed", {rows: "failed", cause: null}, batch.failed],
      ...(cause ? [[cause, {cause}, batch.failures.find((each) => each.cause === cause)?.count]] : []),
    ]),
    !isReadable && h("p.quiet", "Prompts and answers are shown only to their own tenant."),
    rows.length ? table(rows, (row) => `${row.row} ${row.id}`, [
      ["Row", (row) => row.id, "code"],
      (isReadable || isOfFailures) && [isOfFailures ? "Error" : "Answer", outcome, "text"],
      !isOfFailures && ["Tokens", (row) => row.input_tokens != null && `${number(row.input_tokens)} + ${number(row.output_tokens)}`, "number"],
      isReadable && ["", (row) => button("Open", () => act(() => openRow(batch, row)), {"aria-label": `Open the row ${row.id}`}), "end"],
    ]) : empty("Nothing to show", none),
    pager(page, "before", next, "The latest come first."),
  ];
}

async function openRow(batch, row) {
  const asked = batch.source === "gateway" && (await send("GET", `batches/${batch.id}/rows/${row.row}`).catch((error) => ({error})));
  const part = (name, text) => text && [h("h3", name), h("pre", text)];
  show(`Row ${row.id}`, [
    asked?.error && h("p.error", `Its prompt cannot be read. ${asked.error.message}`),
    part("Prompt", asked?.prompt),
    part(row.cause ? `Error: ${row.cause}` : "Answer", row.message ?? row.answer),
    asked?.input && [h("h3", "Its cells"), facts(Object.entries(asked.input))],
  ], "wide");
}
