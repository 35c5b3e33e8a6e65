// Starts a batch from a file. The prompt is previewed as it is typed, and the draft survives a reload.

import {h} from "../lib/dom.js";
import {read, send, sendSlow, upload} from "../lib/gateway.js";
import {address, button, card, facts, field, heading, link, quiet, valuesOf} from "../lib/parts.js";
import {recall, remember} from "../lib/session.js";
import {capital, counted, message, money, number} from "../lib/words.js";

export const title = "Start a batch";

const TYPING_MS = 350;
const NUMBERS = ["max_tokens", "temperature", "header_line"], SWITCHES = ["quotes", "short_rows"];
const OF_THE_BATCH = ["name", "lane", "deadline"];
const DELIMITERS = [["", "Found from the file"], [",", "Comma"], [";", "Semicolon"], ["\t", "Tab"], ["|", "Bar"]];
const JINJA_WORDS = /^(row|self|true|false|none|and|or|not|in|is|if|else)$/i;

export async function load(page) {
  const {memory, query: {file}} = page;
  if (file && !memory.file) {
    memory.file = await read(`v1/files/${encodeURIComponent(file)}`);
    memory.draft = recall(`draft.${file}`) ?? {};
    // With this, a second click after a lost reply makes no second batch.
    memory.attempt = crypto.getRandomValues(new Uint32Array(4)).join("-");
    read("v1/models").then(({data}) => (memory.models = data.map((model) => model.id)), () => null);
    preview(page);
  }
  return {};
}

export function draw(_, page) {
  const {file, shown, error, isBusy} = page.memory;
  if (!file) return [heading(title), card("choose", null, null, chooser(page), problem(error))];
  const isReady = shown?.requests.length > 0 && !page.memory.problem && !isBusy;
  return [
    heading(title, link("start", {}, "Choose another file")),
    h("form.start", {oninput: (event) => edited(page, event.currentTarget), onsubmit: (event) => begin(page, event, isReady)},
      card("file", file.filename, null, firstRows(shown), readingOptions(page.memory)),
      h("div.columns.even",
        card("recipe", "What to ask", null, recipe(page)),
        card("preview", "Preview", null, previewed(page.memory)),
        card("terms", null, null, terms(page), problem(error),
          h("div.actions", h("button.primary", {"aria-disabled": !isReady && "true"}, isBusy ? "Starting…" : "Start the batch"))))),
  ];
}

const problem = (text) => text && h("p.error", {role: "alert"}, message(capital(text)));

function chooser(page) {
  async function onchange({target}) {
    const [file] = target.files;
    if (!file) return;
    Object.assign(page.memory, {isBusy: true, error: null});
    page.redraw();
    try {
      location.hash = address("start", {file: (await upload(file, file.name)).id});
    } catch (error) {
      Object.assign(page.memory, {isBusy: false, error: error.message});
      target.value = "";
      page.redraw();
    }
  }
  return h("label.drop",
    h("input", {type: "file", onchange}),
    h("strong", page.memory.isBusy ? "Uploading…" : "Choose a file, or drop it here"),
    h("span", "A spreadsheet in Excel, CSV or Parquet, of which each row becomes a prompt. Or JSON lines of whole requests."),
    quiet("You see the first prompts and an estimate before anything runs."));
}

function firstRows(shown) {
  return shown?.columns.length > 0 && h("div.scroll", {tabindex: 0, role: "group", "aria-label": "The first rows"}, h("table.sheet",
    h("thead", h("tr", shown.columns.map((name) => h("th", name)))),
    h("tbody", shown.cells.map((row) => h("tr", row.map((cell) => h("td", cell)))))));
}

const drafted = (draft) => (label, name, props) => field(label, name, {...props, value: draft[name] ?? props?.value});

function readingOptions({draft, shown, problem: text}) {
  const own = drafted(draft), isAskedFor = /--(?!template)[a-z]/.test(text ?? "") || Boolean(text && !shown);
  return h("details", {key: isAskedFor || "closed", open: isAskedFor}, h("summary", "How the file is read"), h("div.fields",
    own("Sheet", "sheet", {placeholder: "The only one"}),
    own("Encoding", "encoding", {placeholder: "UTF-8", hint: "Older Excel saves CSV as windows-1252."}),
    own("Delimiter", "delimiter", {options: DELIMITERS}),
    own("Header line", "header_line", {type: "number", min: 1, placeholder: "Found from the file"}),
    own("Quotes", "quotes", {options: [["", "Found from the file"], ["true", "enclose cells"], ["false", "are only text"]]}),
    own("Short rows", "short_rows", {options: [["", "fail"], ["true", "end in empty cells"]]}),
    own("Column of ids", "id_column", {placeholder: "id or custom_id"})));
}

function recipe(page) {
  const {draft, shown, models = []} = page.memory, own = drafted(draft);
  const insert = (name) => ({target: {form}}) => {
    const box = form.elements.template, isPlain = /^[A-Za-z_]\w*$/.test(name) && !JINJA_WORDS.test(name);
    box.setRangeText(`{{ ${isPlain ? name : `row[${JSON.stringify(name)}]`} }}`, box.selectionStart, box.selectionEnd, "end");
    box.focus();
    edited(page, form);
  };
  const example = `Sum this up in one line: {{ ${shown?.columns.findLast((name) => /^\w+$/.test(name)) ?? "column"} }}`;
  return [
    shown?.are_requests ? h("p.quiet", "Each row is a whole request, so it needs no prompt. What you set here fills in what a row leaves out.") : [
      own("Prompt", "template", {rows: 5, placeholder: example}),
      h("div.chips", quiet("Insert a column:"), shown?.columns.map((name) => button(name, insert(name)))),
    ],
    h("div.fields",
      own("Model", "model", {list: "models", placeholder: models.length === 1 ? models[0] : "The default model"}),
      own("Most tokens in an answer", "max_tokens", {type: "number", min: 1, placeholder: "No limit"})),
    h("datalist", {id: "models"}, models.map((name) => h("option", name))),
    h("details", {open: Boolean(draft.system || draft.schema || draft.temperature)}, h("summary", "More options"),
      own("Instructions for every row", "system", {rows: 2}),
      own("Fields of the answer", "schema", {placeholder: "topic,score:integer", hint: "Each becomes a column. A JSON Schema works too."}),
      own("Temperature", "temperature", {type: "number", min: 0, step: "any"})),
  ];
}

function previewed({shown, problem: text, draft}) {
  if (text) return draft.template || !shown || !text.includes("--template") ? problem(text) : h("p.quiet", "Write a prompt, and the first rows show here as the model gets them.");
  if (!shown) return h("p.quiet", "Reading the file…");
  const most = shown.most_output_tokens;
  return [
    !shown.is_whole && h("p.quiet", `The file is long, so these figures are of its first ${counted(shown.rows, "row")}.`),
    facts([
      ["Rows", number(shown.rows)],
      ["Prompt tokens", `about ${number(shown.prompt_tokens)}`],
      ["Answer tokens", most == null ? "No limit" : `at most ${number(most)}`],
      shown.cost != null && ["Cost", most == null ? `${money(shown.cost)} for the prompts` : `at most ${money(shown.cost)}`],
    ]),
    shown.failing_rows > 0 && h("div.warning", h("strong", `${counted(shown.failing_rows, "row")} will fail, and the others will run.`),
      h("ul", shown.failures.map((each) => h("li", message(each))))),
    shown.requests.map(({id, prompt}) => [h("h3", id), h("pre", prompt)]),
  ];
}

function terms({memory: {draft, file}, caller: {lanes}}) {
  const own = drafted(draft);
  return h("div.fields",
    own("Name", "name", {placeholder: file.filename}),
    own("Lane", "lane", {options: lanes, value: lanes.includes("batch") ? "batch" : lanes[0], hint: "A higher lane goes first."}),
    own("Deadline", "deadline", {placeholder: "30d", hint: "Such as 8h. Rows that are left then do not run."}));
}

function edited(page, form) {
  remember(`draft.${page.memory.file.id}`, (page.memory.draft = valuesOf(form)));
  clearTimeout(page.memory.timer);
  page.memory.timer = setTimeout(preview, TYPING_MS, page);
}

function bodyOf({draft, file}, leftOut = []) {
  const given = Object.entries(draft).filter(([name, value]) => value != null && value !== "" && !leftOut.includes(name));
  const typed = (name, value) => (NUMBERS.includes(name) ? Number(value) : SWITCHES.includes(name) ? value === "true" : value);
  return {file_id: file.id, ...Object.fromEntries(given.map(([name, value]) => [name, typed(name, value)]))};
}

async function preview(page) {
  const {memory} = page, asked = JSON.stringify(bodyOf(memory, OF_THE_BATCH));
  if (memory.asked === asked && !memory.problem) return;
  memory.asked = asked;
  const found = await send("POST", "batches/preview", {body: JSON.parse(asked)}).then(
    (shown) => ({shown, problem: shown.problem}), (error) => ({problem: error.message}));
  if (memory.asked === asked) Object.assign(memory, found);
  page.redraw();
}

async function begin(page, event, isReady) {
  event.preventDefault();
  const {memory} = page;
  if (memory.isBusy) return;
  Object.assign(memory, {isBusy: isReady, error: isReady ? null : "The preview has to show a prompt first."});
  page.redraw();
  if (!isReady) return;
  try {
    memory.draft = valuesOf(event.target);
    const batch = await sendSlow("batches", bodyOf(memory), {"idempotency-key": memory.attempt});
    // The batch has its own copy of every cell, and the upload would count against the tenant's storage.
    send("DELETE", `v1/files/${memory.file.id}`).catch(() => null);
    if (location.hash.includes(memory.file.id)) location.replace(address("batch", {id: batch.id}));
  } catch (error) {
    Object.assign(memory, {isBusy: false, error: error.message});
    page.redraw();
  }
}
