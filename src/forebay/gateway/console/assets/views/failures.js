// Every failure: the batches that have failed rows, and the dead letters.

import {ask} from "../lib/dialogs.js";
import {h} from "../lib/dom.js";
import {read, send} from "../lib/gateway.js";
import {button, card, empty, filters, heading, idLink, link, pager, selection, table, tabs} from "../lib/parts.js";
import {counted, moment, number, sum} from "../lib/words.js";
import {batchTable} from "./batch_parts.js";

export const title = "Failures";

const A_PAGE = 25;

export async function load({query: {tenant, task, error, start}}) {
  const [failed, letters, newest] = await Promise.all([
    read("batches", {failed: true, tenant, limit: 5}),
    read("dead-letters", {tenant, task, error, start, limit: A_PAGE}),
    start && read("dead-letters", {tenant, task, error, limit: 1}),
  ]);
  // An action on all that match touches only those that have been counted here.
  const all = {until: (newest || letters).letters[0]?.failed_at, tenant, task, error};
  return {failed, all, ...letters};
}

export function draw({failed, all, letters, total, errors}, page) {
  const start = Number(page.query.start ?? 0), end = start + letters.length, chosen = selection(page, letters.map((each) => each.id));
  const actions = (words, count, which) => [
    button(`Retry ${words}`, () => retryLetters(count, which), {key: `retry ${which === all}`}),
    button(`Purge ${words}`, () => purgeLetters(count, which), {key: `purge ${which === all}`, class: "risky"}),
  ];
  const some = chosen.ids.length;
  const isFiltered = Object.keys(page.query).length > 0;
  return [
    heading(title),
    card("batches", "Batches with failures", failed.has_more && link("batches", {show: "failed", tenant: page.query.tenant}, "See all of them"),
      failed.batches.length ? batchTable(failed.batches, page) : empty("No batch has a failed row", "One that has shows here, and its page gives the causes.")),
    card("letters", "Dead letters",
      total > 0 && actions(`all ${number(total)}`, total, all),
      total > 0 && h("p.quiet", "These jobs have failed for good, and are kept so that you can run them again."),
      tabs(page, [["All", {error: null}, sum(Object.values(errors))], ...Object.entries(errors).map(([error, some]) => [error, {error}, some])]),
      h("div.tools",
        filters(page, page.caller.is_operator && ["Tenant", "tenant"], ["Task", "task"]),
        h("div.actions", some > 0 && actions(`${number(some)} selected`, some, {ids: chosen.ids}))),
      letters.length ? table(letters, (each) => each.id, [
        chosen.column,
        ["Job", (each) => h("div", idLink("job", each.id), h("small", each.task)), "code"],
        page.caller.is_operator && ["Tenant", (each) => each.tenant],
        ["Error", (each) => h("div", h("code.bad", each.error), h("div.clamp", each.message)), "text"],
        ["Attempts", (each) => number(each.attempts), "number"],
        ["Failed at", (each) => moment(each.failed_at), "number"],
      ]) : isFiltered ? empty("No dead letter matches", link("failures", {}, "Show all"), ".")
        : empty("There is no dead letter", "A job that fails for good is kept here, so that you can run it again."),
      pager(page, "start", end < total ? end : null, letters.length > 0 && `${number(start + 1)} to ${number(end)} of ${number(total)}`)),
  ];
}

export function retryLetters(count, body) {
  ask({
    title: `Retry ${counted(count, "job")}?`,
    text: "Each goes back into the queue with a new id, and leaves the dead letters.",
    verb: `Retry ${counted(count, "job")}`,
    async run() {
      const {retried, skipped} = await send("POST", "dead-letters/retry", {body, seconds: 600});
      const reasons = Object.values(skipped), done = `Sent ${counted(Object.keys(retried).length, "job")} again.`;
      return reasons.length ? `${done} Skipped ${number(reasons.length)}: ${reasons[0]}.` : done;
    },
  });
}

export function purgeLetters(count, body) {
  ask({
    title: `Purge ${counted(count, "dead letter")}?`,
    text: "A job that is purged cannot be run again. This cannot be undone.",
    verb: `Purge ${counted(count, "dead letter")}`,
    isDestructive: true,
    run: async () => `Purged ${counted((await send("POST", "dead-letters/purge", {body})).purged, "dead letter")}.`,
  });
}
