// Starts a batch from a file. The prompt is previewed as it is typed, and the draft survives a reload.

import {h} from "../lib/dom.js";
import {read, send, sendSlow, upload} from "../lib/gateway.js";
import {address, button, card, facts, field, heading, link, quiet, valuesOf} from "../lib/parts.js";
import {recall, remember} from "../lib/session.js";
import {capital, counted, message, money, number} from "../lib/words.js";

export const title = "Start a batch";

const TYPING_MS = 350;
const NUMBERS = ["max_tokens", "temperature", "header_line"], SWITCHES = ["quotes", "short_rows"];
const OF_THE_BATCH = ["name", "lane", "deadline", "mends"];
const DELIMITERS = [["", "Found from the file"], [",", "Comma"], [";", "Semicolon"], ["\t", "Tab"], ["|", "Bar"]];
const JINJA_WORDS = /^(row|self|true|false|none|and|or|not|in|is|if|else)$/i;

export async function load(page) {
  const {memory, query: {file}} = page;
  if (file && !memory.file) {
    memory.file = await read(`v1/files/${encodeURIComponent(file)}`);
    memory.draft = recall(`draft.${file}`) ?? {};
    read("v1/models").then(({data}) => (memory.models = data), () => null).then(page.redraw);
    preview(page);
    // The page was left or reloaded while the gateway made the batch, and asking again finds that one.
    if (recall(`sent.${file}`)) begin(page);
  }
  return {};
}

export function draw(_, page) {
  const {file, shown, error, isBusy} = page.memory;
  if (!file) return [heading(title), card("choose", null, null, chooser(page), problem(error))];
  const isReady = shown?.requests.length > 0 && !page.memory.problem && !isBusy;
  return [
    heading(title, link("start", {}, "Choose another file")),
    h("form.start", {oninput: (event) => edited(page, event.currentTarget), onsubmit: (event) => event.preventDefault()},
      card("file", file.filename, null, firstRows(shown), readingProblem(page), readingOptions(page.memory)),
      h("div.columns.even",
        card("recipe", "What to ask", null, recipe(page)),
        card("preview", "Preview", null, previewed(page.memory)),
        card("terms", null, null, terms(page), problem(error),
          h("div.actions", button(isBusy ? "Starting…" : "Start the batch", () => begin(page), {key: "start", class: "primary", "aria-disabled": !isReady && "true"}))))),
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
      const {id} = await upload(file, file.name);
      if (target.isConnected) location.hash = address("start", {file: id});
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

// A mistake in the prompt comes in a preview, and a file that cannot be read gets none.
const isAboutReading = ({shown, problem: text}) => Boolean(text) && shown?.problem !== text && (!shown || /--[a-z]/.test(text));

/** The message, with a button for each answer that it suggests. */
function readingProblem(page) {
  if (!isAboutReading(page.memory)) return null;
  const text = page.memory.problem, encoding = text.match(/--encoding ([\w-]+)/)?.[1];
  const sheets = [...(text.match(/the sheets (.*) each have the columns/)?.[1] ?? "").matchAll(/(['"])(.+?)\1(?:, |$)/g)];
  const choice = (words, name, value) => button(words, ({target: {form}}) => {
    form.elements[name].value = value;
    edited(page, form);
  });
  return [
    problem(sheets.length ? "The workbook has several sheets. Choose one." : text),
    h("div.actions", sheets.map(([, , name]) => choice(name, "sheet", name)),
      encoding && choice(encoding === "cp1252" ? "Read it as Excel saves it in the West (cp1252)" : `Read it as ${encoding}`, "encoding", encoding)),
  ];
}

function readingOptions(memory) {
  const own = drafted(memory.draft), isAskedFor = isAboutReading(memory);
  return h("details", {key: isAskedFor || "closed", open: isAskedFor}, h("summary", "How the file is read"), h("div.fields",
    own("Sheet", "sheet", {placeholder: "The only one"}),
    own("Encoding", "encoding", {placeholder: "UTF-8"}),
    own("Delimiter", "delimiter", {options: DELIMITERS}),
    own("Header line", "header_line", {type: "number", min: 1, placeholder: "Found from the file"}),
    own("Quotes", "quotes", {options: [["", "Found from the file"], ["true", "enclose cells"], ["false", "are only text"]]}),
    own("Short rows", "short_rows", {options: [["", "fail"], ["true", "end in empty cells"]]}),
    own("Column of ids", "id_column", {placeholder: "id or custom_id"})));
}

const inATemplate = (name) => (/^[A-Za-z_]\w*$/.test(name) && !JINJA_WORDS.test(name) ? name : `row[${JSON.stringify(name)}]`);

function recipe(page) {
  const {draft, shown, models = []} = page.memory, own = drafted(draft);
  const insert = (name) => ({target: {form}}) => {
    const box = form.elements.template;
    box.setRangeText(`{{ ${inATemplate(name)} }}`, box.selectionStart, box.selectionEnd, "end");
    box.focus();
    edited(page, form);
  };
  const example = `Sum this up in one line: {{ ${inATemplate(shown?.longest_column ?? "column")} }}`;
  return [
    shown?.are_requests ? h("p.quiet", "Each row is a whole request, so it needs no prompt. What you set here fills in what a row leaves out.") : [
      own("Prompt", "template", {rows: 5, placeholder: example}),
      h("div.chips", quiet("Insert a column:"), shown?.columns.map((name) => button(name, insert(name)))),
    ],
    h("div.fields",
      own("Model", "model", {list: "models", placeholder: models.length === 1 ? models[0].id : "The default model"}),
      own("Most tokens in an answer", "max_tokens", {type: "number", min: 1, placeholder: "No limit"})),
    h("datalist", {id: "models"}, models.map(({id}) => h("option", id))),
    h("details", {open: Boolean(draft.system || draft.schema || draft.temperature)}, h("summary", "More options"),
      own("Instructions for every row", "system", {rows: 2}),
      own("Fields of the answer", "schema", {placeholder: "topic,score:integer", hint: "Each becomes a column. A JSON Schema works too."}),
      own("Temperature", "temperature", {type: "number", min: 0, step: "any"})),
  ];
}

function previewed({shown, problem: text, draft, models}) {
  if (isAboutReading({shown, problem: text})) return h("p.quiet", "The file has to be read first. See above.");
  if (text) return draft.template || !text.includes("--template") ? problem(text) : h("p.quiet", "Write a prompt, and the first rows show here as the model gets them.");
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
    doubts(shown, draft, models ?? []).map((words) => h("p.warning", words)),
    shown.requests.map(({id, prompt}) => [h("h3", id), h("pre", prompt)]),
  ];
}

function doubts(shown, draft, models) {
  // What is too long for the largest model is so for the default one.
  const model = draft.model ? models.find(({id}) => id === draft.model) : models.toSorted((a, b) => b.max_model_len - a.max_model_len)[0];
  const room = model?.max_model_len - (draft.max_tokens || 0), column = shown.longest_column;
  // Two characters a token hold for most texts, and leave room for the rest of the prompt.
  const cut = column && draft.template && [" Cut the longest column, as with ", h("code", `{{ ${inATemplate(column)} | truncate(${Math.max(2 * room, 10)}) }}`), "."];
  return [
    draft.model && models.length > 0 && !model && `No server has the model ${draft.model} at the moment.`,
    model?.max_model_len && shown.longest_prompt_tokens > room &&
      [`The longest prompt has about ${counted(shown.longest_prompt_tokens, "token")}, and the model has room for ${number(Math.max(room, 0))}, so it will fail.`, room > 0 && cut],
    shown.rows_with_gaps > 0 && `In ${counted(shown.rows_with_gaps, "row")} a cell that the prompt reads is empty, and the model is asked all the same.`,
  ].filter(Boolean);
}

function terms({memory: {draft, file}, caller: {lanes}}) {
  const own = drafted(draft);
  return h("div.fields",
    own("Name", "name", {placeholder: file.filename}),
    own("Lane", "lane", {options: lanes, value: lanes.includes("batch") ? "batch" : lanes[0], hint: "A higher lane goes first."}),
    own("Deadline", "deadline", {placeholder: "30d", hint: "Such as 8h. Rows that are left then do not run."}));
}

function edited(page, form) {
  remember(`draft.${page.memory.file.id}`, Object.assign(page.memory.draft, valuesOf(form)));
  clearTimeout(page.memory.timer);
  page.memory.timer = setTimeout(preview, TYPING_MS, page);
}

function bodyOf({draft, file}, leftOut = []) {
  const given = Object.entries(draft).filter(([name, value]) => value != null && value !== "" && !leftOut.includes(name));
  const typed = (name, value) => (NUMBERS.includes(name) ? Number(value) : SWITCHES.includes(name) ? value === "true" : value);
  return {file_id: file.id, ...Object.fromEntries(given.map(([name, value]) => [name, typed(name, value)]))};
}

/** Preview the draft as it is once the preview before has come, so that typing does not pile up work at the gateway. */
function preview(page) {
  const {memory} = page;
  return (memory.previewing = Promise.resolve(memory.previewing).then(async () => {
    const body = bodyOf(memory, OF_THE_BATCH), asked = JSON.stringify(body);
    if (memory.asked === asked) return;
    const found = await sendSlow("batches/preview", body).then(
      (shown) => ({shown, problem: shown.problem, asked}), (error) => ({problem: error.message, asked: null}));
    Object.assign(memory, found);
    page.redraw();
  }));
}

async function begin(page) {
  const {memory} = page, {id} = memory.file;
  if (memory.isBusy) return;
  Object.assign(memory, {isBusy: true, error: null});
  page.redraw();
  try {
    await preview(page);
    if (memory.problem || !memory.shown.requests.length) throw new Error("The preview has to show a prompt first.");
    remember(`sent.${id}`, true);
    const batch = await sendSlow("batches", bodyOf(memory), {"idempotency-key": id});
    // The batch has its own copy of every cell, and the upload would count against the tenant's storage.
    send("DELETE", `v1/files/${id}`).catch(() => null);
    if (location.hash.includes(id)) location.replace(address("batch", {id: batch.id}));
  } catch (error) {
    if (error.status) remember(`sent.${id}`, false);
    Object.assign(memory, {isBusy: false, error: error.message});
    page.redraw();
  }
}
