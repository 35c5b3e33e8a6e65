// Users choose the names on this page, so text goes in only as text nodes.

const REFRESH_MS = 2000;
const TONES = {completed: "good", closed: "good", failed: "bad", expired: "bad", open: "bad"};

const $ = (id) => document.getElementById(id);
const number = (value) => Math.round(value).toLocaleString("en");

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

const span = (className, text) => make("span", {className}, text);
const short = (text) => span("short", text);
const toned = (word, text = word) => span(`short ${TONES[word] ?? ""}`, text.replace("_", " "));

function duration(seconds) {
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${number(seconds / size)} ${unit}`;
}

function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), 4);
  return `${(count / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// `columns` maps a heading to the function that gives its cell, or to false to leave it out.
function showTable(id, rows, columns, ifEmpty) {
  // Drawing it again would take away a selection that is about to be copied.
  if (!getSelection().isCollapsed && $(id).contains(getSelection().anchorNode)) return;
  const shown = Object.entries(columns).filter(([, cellOf]) => cellOf);
  const line = (row) => make("tr", {}, ...shown.map(([heading, cellOf]) => {
    const cell = make("td", {}, ...[cellOf(row)].flat());
    cell.dataset.label = heading;
    return cell;
  }));
  const head = make("thead", {}, make("tr", {}, ...shown.map(([heading]) => make("th", {}, heading))));
  const table = make("table", {}, head, make("tbody", {}, ...rows.map(line)));
  $(id).replaceChildren(rows.length ? table : make("p", {className: "quiet"}, ifEmpty));
}

function showFigures(view) {
  const figures = Object.entries(view.lanes).map(([lane, waiting]) => [`Waiting: ${lane}`, number(waiting)]);
  if (view.tenant === null) {
    figures.push(["Workers", number(view.workers)]);
  } else {
    const budget = view.token_budget ? `, of ${number(view.token_budget)}` : "";
    figures.push([`Tokens this month${budget}`, number(view.spent_tokens)], ["Files", bytes(view.stored_bytes)]);
  }
  $("figures").replaceChildren(
    ...figures.map(([name, value]) => make("div", {}, make("dt", {}, name), make("dd", {}, value))),
  );
}

function showPace({tokens_a_second: rates, step_seconds: step}) {
  const peak = Math.max(...rates);
  const points = rates.map((rate, at) => `${600 * at / (rates.length - 1)},${149 - 146 * rate / (peak || 1)}`).join(" ");
  $("pace-line").setAttribute("points", points);
  $("pace-area").setAttribute("points", `0,150 ${points} 600,150`);
  $("pace-top").textContent = `${number(rates.at(-1))} now, and ${number(peak)} at the peak. Prompts and answers.`;
  $("pace-start").textContent = `${duration(rates.length * step)} ago`;
}

function oldest({last_job: job, oldest_seconds: seconds}) {
  if (!job) return span("quiet", "live requests");
  return make("button", {className: "link", onclick: () => explain(job)}, `${duration(seconds)}: why?`);
}

function progress({total, completed, failed}) {
  if (!total) return "";
  const text = `${number(completed + failed)} of ${number(total)}${failed ? `, ${number(failed)} failed` : ""}`;
  return [make("progress", {max: total, value: completed + failed}), span("quiet", text)];
}

function show(view) {
  const tenant = view.tenant === null && ((row) => row.tenant ?? "");
  $("who").textContent = view.tenant === null ? "All tenants" : `Tenant ${view.tenant}`;
  $("warnings").replaceChildren(...view.warnings.map((text) => make("p", {className: "warning"}, text)));
  showFigures(view);
  showPace(view);
  showTable("lines", view.lines, {
    Lane: (line) => short(line.lane),
    Tenant: tenant,
    Waiting: (line) => short(number(line.waiting)),
    Oldest: oldest,
  }, "Nothing is waiting.");
  showTable("batches", view.batches, {
    Batch: (batch) => [span("id", batch.id), span("quiet", batch.label)],
    Tenant: tenant,
    Status: (batch) => toned(batch.status),
    Rows: progress,
    "Time left": (batch) => span("", batch.forecast ?? ""),
    Created: (batch) => short(`${duration(batch.age_seconds)} ago`),
  }, "No batches.");
  $("servers-card").hidden = view.servers === null;
  showTable("servers", view.servers ?? [], {
    Server: (server) => [span("id", server.url), span("bad", server.problem ?? "")],
    Models: (server) => server.models.join(", "),
    "In flight": (server) => short(number(server.in_flight) + (server.limit ? ` of ${number(server.limit)}` : "")),
    Breakers: (server) => Object.entries(server.breakers).map(([state, count]) => toned(state, `${count} ${state}`)),
  }, "No worker or gateway knows of a server.");
  showTable("letters", view.dead_letters, {
    Job: (letter) => span("id", letter.id),
    Tenant: tenant,
    Error: (letter) => [span("bad", letter.error), span("quiet", letter.message)],
    Failed: (letter) => short(`${duration(letter.age_seconds)} ago`),
  }, "No job has failed.");
}

async function read(path) {
  const key = sessionStorage.getItem("key");
  const reply = await fetch(path, {headers: key ? {authorization: `Bearer ${key}`} : {}});
  const body = await reply.json();
  if (!reply.ok) throw Object.assign(new Error(body.error.message), {status: reply.status});
  return body;
}

async function explain(job) {
  $("job").value = job;
  const path = `status/why?${new URLSearchParams({job})}`;
  const words = await read(path).then((why) => why.words, (error) => [error.message]);
  $("why").replaceChildren(...words.map((text) => make("p", {}, text)));
}

function complain(text) {
  $("trouble").textContent = text;
  $("trouble").hidden = !text;
}

function setSignedIn(isIn) {
  $("overview").hidden = $("who").hidden = !isIn;
  $("sign-in").hidden = isIn;
  $("sign-out").hidden = !isIn || !sessionStorage.getItem("key");
}

async function refresh() {
  try {
    show(await read("status/overview"));
    setSignedIn(true);
    complain("");
  } catch (error) {
    if (error.status !== 401) return complain(error.status ? error.message : "The gateway does not answer.");
    complain(sessionStorage.getItem("key") ? error.message : "");
    sessionStorage.removeItem("key");
    setSignedIn(false);
  }
}

$("sign-in").onsubmit = (event) => {
  event.preventDefault();
  // A header cannot carry other characters, and no key has any.
  sessionStorage.setItem("key", $("key").value.trim().replace(/[^ -~]/g, "?"));
  $("key").value = "";
  refresh();
};
$("sign-out").onclick = () => {
  sessionStorage.clear();
  location.reload();
};
$("ask").onsubmit = (event) => {
  event.preventDefault();
  explain($("job").value.trim());
};

await refresh();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  if ($("sign-in").hidden && !document.hidden) await refresh();
}
