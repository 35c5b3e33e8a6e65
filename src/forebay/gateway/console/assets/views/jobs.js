// The jobs that wait, are delayed or run.

import {ask} from "../lib/dialogs.js";
import {h} from "../lib/dom.js";
import {read, send} from "../lib/gateway.js";
import {LANES, address, button, card, empty, filters, heading, idLink, link, pager, selection, table, tabs, valuesOf} from "../lib/parts.js";
import {counted, duration, number} from "../lib/words.js";

export const title = "Jobs";

export const load = ({query: {stage, lane, tenant, batch, start}}) => read("jobs", {stage, lane, tenant, batch, start, limit: 25});

export function draw({jobs, goes_on_at: next}, page) {
  const {waiting, delayed, running} = page.backlog, stage = page.query.stage ?? "waiting";
  const chosen = selection(page, jobs.map((job) => job.id));
  const isFiltered = ["lane", "tenant", "batch", "start"].some((name) => page.query[name]);
  const none = isFiltered
    ? empty("No such job is listed", link("jobs", {stage: page.query.stage}, "Drop the filters"), ".")
    : empty(page.backlog[stage] ? "None is a job of its own yet" : `No job is ${stage}`, "Jobs come from ", h("code", "task.delay()"), ", from the API and from ", link("batches", {}, "batches"), ".");
  return [
    heading(title, finder()),
    card("jobs", null, null,
      tabs(page, [["Waiting", {stage: null}, waiting], ["Delayed", {stage: "delayed"}, delayed], ["Running", {stage: "running"}, running]]),
      h("div.tools",
        filters(page, ["Lane", "lane", {options: [["", "Any"], ...LANES]}], page.caller.is_operator && ["Tenant", "tenant"], ["Batch's id", "batch"]),
        button(chosen.ids.length ? `Cancel ${counted(chosen.ids.length, "job")}` : "Cancel selected", () => cancelJobs(chosen.ids), {key: "cancel", class: "risky", disabled: !chosen.ids.length})),
      jobs.length ? table(jobs, (job) => job.id, [
        chosen.column,
        ["Job", (job) => idLink("job", job.id), "code"],
        ["Task", (job) => h("div", job.task, h("small", job.model))],
        page.caller.is_operator && ["Tenant", (job) => job.tenant],
        ["Lane", (job) => job.lane],
        ["Failed attempts", (job) => h("div", number(job.failed_attempts), h("small", job.last_error)), "number"],
        stage === "delayed" ? ["Due in", (job) => !page.isStale && duration(job.due_in_seconds ?? 0), "number"] : ["Age", (job) => duration(job.age_seconds), "number"],
      ]) : none,
      pager(page, "start", next),
      stage === "waiting" && waiting > 0 && h("p.quiet", "The count includes the rows that batches have yet to send. Those are listed once they are jobs.")),
  ];
}

function finder() {
  function onsubmit(event) {
    event.preventDefault();
    location.hash = address("job", {id: valuesOf(event.target).id.trim()});
  }
  const box = {name: "id", required: true, autocomplete: "off", placeholder: "A job's id", "aria-label": "A job's id"};
  return h("form.finder", {onsubmit}, h("input", box), h("button", "Find"));
}

export function cancelJobs(ids) {
  ask({
    title: `Cancel ${counted(ids.length, "job")}?`,
    text: "A job that runs is stopped. A cancelled job has no answer, and its caller is told so.",
    verb: `Cancel ${counted(ids.length, "job")}`,
    isDestructive: true,
    async run() {
      const {cancelled} = await send("POST", "jobs/cancel", {body: {ids}});
      return `Cancelled ${counted(cancelled, "job")}.${cancelled < ids.length ? " The others had ended already." : ""}`;
    },
  });
}
