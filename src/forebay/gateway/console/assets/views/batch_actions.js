// What can be done with a batch.

import {act, ask, notify} from "../lib/dialogs.js";
import {download, fetchFile, send, upload} from "../lib/gateway.js";
import {address, button, field} from "../lib/parts.js";
import {remember} from "../lib/session.js";
import {counted, number} from "../lib/words.js";
import {nameOf} from "./batch_parts.js";

const FORMATS = [["xlsx", "Excel"], ["csv", "CSV"], ["parquet", "Parquet"], ["jsonl", "JSON lines, with the whole replies"]];

const post = (batch, action, words) => send("POST", `batches/${batch.id}/${action}`).then(() => words);
const stemOf = (batch) => nameOf(batch).replace(/\.\w{2,7}$/, "");

export function controls(batch, page, isReadable) {
  const isOpen = !batch.ended_at && batch.state !== "stopping";
  // With its tenant on hold it counts as paused too, and has no pause of its own to end.
  const isPaused = batch.state === "paused" && batch.forecast.startsWith("paused");
  const toggle = isPaused
    ? button("Resume", () => act(() => post(batch, "resume", "The batch goes on.")), {key: "pause"})
    : button("Pause", () => act(() => post(batch, "pause", "The batch is paused. Rows that run go on.")), {key: "pause"});
  return [
    isOpen && [toggle, button("Lane or deadline", () => change(batch, page)), button("Cancel", () => cancel(batch), {class: "risky"})],
    isReadable && batch.completed + batch.failed > 0 && button("Download", () => save(batch), {class: "primary"}),
  ];
}

export function remedies(batch, page, isReadable) {
  if (!batch.total) return null;
  if (batch.mended_by.length) return null;
  if (batch.results_in) return "Its own command runs them again, with --retry-failed.";
  if (!batch.ended_at && batch.source !== "delay_many") return "They can run again once the batch has ended.";
  return [
    button("Run failed rows again", () => retry(batch)),
    isReadable && page.memory.recipe?.template && button("Change the prompt for them", () => act(() => edit(batch, page.memory.recipe))),
  ];
}

function cancel(batch) {
  ask({
    title: `Cancel ${nameOf(batch)}?`,
    text: `This stops ${counted(batch.waiting, "row")} with no answer yet, and keeps ${counted(batch.completed, "answer")}.`,
    verb: "Cancel the batch",
    isDestructive: true,
    run: () => post(batch, "cancel", "The batch is cancelled."),
  });
}

function change(batch, page) {
  const hint = "A time from now, such as 8h or 2d. Left empty, it stays as it is.";
  ask({
    title: "Lane or deadline",
    fields: [
      field("Lane", "lane", {options: [...new Set([...page.caller.lanes, batch.lane])], value: batch.lane, hint: "A higher lane goes first."}),
      field("New deadline", "deadline", {hint}),
    ],
    verb: "Change",
    async run({lane, deadline}) {
      const body = {lane: lane === batch.lane ? null : lane, deadline: deadline.trim() || null};
      if (body.lane || body.deadline) return send("PATCH", `batches/${batch.id}`, {body}).then(() => "The batch is changed.");
    },
  });
}

function save(batch) {
  const all = `${batch.ended_at ? "All" : "All so far"}: ${number(batch.completed + batch.failed)}`;
  ask({
    title: "Download the results",
    fields: [
      field("Format", "format", {options: FORMATS}),
      batch.failed > 0 && field("Rows", "failed", {options: [["", all], ["true", `Only those that failed: ${number(batch.failed)}`]]}),
    ],
    verb: "Download",
    run: (query) => download(`batches/${batch.id}/results`, query, `${stemOf(batch)}.${query.failed ? "failed" : "results"}.${query.format}`),
  });
}

function retry(batch) {
  ask({
    title: "Run the failed rows again?",
    text: `This sends ${counted(batch.failed, "row")} again with no change, which helps if the fault was a server's. The answers stay.`,
    verb: "Run them again",
    run: () => post(batch, "retry", "The failed rows run again."),
  });
}

/** Start a new batch of the failed rows' cells, with the old prompt to change. */
async function edit(batch, recipe) {
  const from = location.hash;
  notify("Gathering the failed rows…");
  const rows = await fetchFile(`batches/${batch.id}/results`, {format: "jsonl", failed: true, only_input: true});
  const file = await upload(rows, `${stemOf(batch).replace(/, failed rows$/, "")}, failed rows`);
  remember(`draft.${file.id}`, {...recipe, mends: batch.id});
  if (location.hash === from) location.hash = address("start", {file: file.id});
}
