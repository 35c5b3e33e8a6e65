// How a batch looks wherever it is shown.

import {h} from "../lib/dom.js";
import {badge, link, meter, quiet, table} from "../lib/parts.js";
import {capital, message, moment, number} from "../lib/words.js";

const STATES = {
  validating: ["busy", "Checking its file"], running: ["busy", "Running"], paused: ["warn", "Paused"], held: ["warn", "Held"],
  stopping: ["", "Stopping"], completed: ["good", "Completed"], cancelled: ["", "Cancelled"], expired: ["bad", "Expired"],
  failed: ["bad", "Failed"],
};

export const nameOf = (batch) => batch.name || batch.id;

export function stateOf(batch) {
  if (batch.is_stalled) return badge("bad", "Stalled");
  if (batch.state !== "completed" || !batch.failed) return badge(...STATES[batch.state]);
  return batch.completed ? badge("warn", `Ended, ${number(batch.failed)} failed`) : badge("bad", "Every row failed");
}

export function progressOf({completed, failed, running, total}) {
  const label = `${number(completed)} answered and ${number(failed)} failed of ${number(total)}`;
  return meter([["good", completed], ["bad", failed], ["busy", running]], total, label);
}

/** An old forecast says nothing, so it is left out. */
export function outlookOf(batch, page) {
  if (batch.ended_at) return `Ended at ${moment(batch.ended_at)}`;
  if (page.isStale || !batch.forecast) return null;
  return message(capital(batch.forecast.replace(/^stalled: /, "")));
}

export function batchTable(batches, page) {
  const counts = ({completed, failed, total}) =>
    h("small", total ? `${number(completed)} of ${number(total)} answered` : "No rows", failed > 0 && h("span.bad", `, ${number(failed)} failed`));
  return table(batches, (batch) => batch.id, [
    ["Batch", (batch) => [link("batch", {id: batch.id}, nameOf(batch)), h("small", `${moment(batch.created_at)} · ${batch.lane} lane`)], "name"],
    page.caller.is_operator && ["Tenant", (batch) => batch.tenant],
    ["State", (batch) => h("span", stateOf(batch), batch.is_late && badge("warn", "Late"))],
    ["Progress", (batch) => h("div", progressOf(batch), counts(batch)), "progress"],
    ["Outlook", (batch) => quiet(outlookOf(batch, page))],
  ]);
}
