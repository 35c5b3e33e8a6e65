// One job: why it waits, its attempts, and its failure.

import {h} from "../lib/dom.js";
import {read} from "../lib/gateway.js";
import {badge, button, card, facts, heading, idLink} from "../lib/parts.js";
import {capital, duration, message, moment, number} from "../lib/words.js";
import {purgeLetters, retryLetters} from "./failures.js";
import {cancelJobs} from "./jobs.js";

export const title = "Job";

const OUTCOMES = {SUCCESS: ["good", "Succeeded"], FAILURE: ["bad", "Failed"], REVOKED: ["", "Cancelled"]};

export const load = ({query: {id}}) => read("job", {id});

export function draw({why, words, job, dead_letter: letter, retried_as: retry}, page) {
  const {task, lane, tenant, queue, batch, deaths} = {...why, ...letter, ...job};
  const state = letter ? OUTCOMES.FAILURE : OUTCOMES[why.outcome?.toUpperCase()] ?? ["busy", capital(why.outcome ?? why.stage)];
  // The first line only repeats the facts, and an old forecast says nothing.
  const reasons = words.slice(1).filter((line) => !(page.isStale && line.startsWith("It should start")));
  const chosen = {ids: [why.id]};
  return [
    heading([h("code", why.id), badge(...state)],
      job && button("Cancel", () => cancelJobs([job.id]), {class: "risky"}),
      letter && [button("Retry", () => retryLetters(1, chosen)), button("Purge", () => purgeLetters(1, chosen), {class: "risky"})]),
    reasons.length > 0 && card("why", why.stage === "running" ? "What holds it up" : "Why it waits", null,
      h("ul", reasons.map((line) => h("li", message(line.replace(/^- /, "")))))),
    letter && card("failure", "Why it failed", null, h("p", h("code.bad", letter.error)), h("pre", letter.message)),
    card("facts", null, null, facts([
      task && ["Task", task],
      job?.model && ["Model", job.model],
      tenant && ["Tenant", tenant],
      lane && ["Lane", lane],
      queue && ["Queue", queue],
      batch && ["Batch", idLink("batch", batch)],
      job && ["Age", duration(job.age_seconds)],
      job && ["Failed attempts", [number(job.failed_attempts), job.last_error && `, the last with ${job.last_error}`]],
      letter && ["Attempts", number(letter.attempts)],
      letter && ["Failed at", moment(letter.failed_at)],
      deaths > 0 && ["Workers or servers that died with it", number(deaths)],
      retry && ["Runs again as", idLink("job", retry)],
      !job && !letter && why.stage === "ended" && ["Its outcome", "It is kept for its caller, who reads it by this id."],
    ])),
  ];
}
