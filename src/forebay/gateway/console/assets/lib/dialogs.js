// Asks before an action, and says how it went. Each action ends with the event `acted`, at which the page is read anew.

import {h, render} from "./dom.js";
import {button, valuesOf} from "./parts.js";
import {capital, message} from "./words.js";

const NOTICE_SECONDS = 8;
let hiding;

export function notify(text, isError = false) {
  const place = document.getElementById("notice"), hide = () => render(place);
  render(place, text && h("div", {class: isError && "bad"}, h("span", text), button("Close", hide)));
  clearTimeout(hiding);
  if (!isError) hiding = setTimeout(hide, NOTICE_SECONDS * 1000);
}

/** Do what needs no question. `run` may return words for what it has done. */
export async function act(run) {
  try {
    notify(await run());
  } catch (error) {
    notify(message(capital(error.message)), true);
  }
  dispatchEvent(new Event("acted"));
}

/** Show a form, and call `run` with its values. It stays open if that fails, with the reason. */
export function ask({title, text, fields, verb, isDestructive, run}) {
  const dialog = opened(title);
  const draw = (isBusy, error) => render(dialog, h("form", {onsubmit: (event) => submit(event, isBusy)},
    h("h2", title), text && h("p", text), fields, error && h("p.error", {role: "alert"}, message(capital(error))),
    h("div.actions",
      button("Go back", () => dialog.close(), {autofocus: isDestructive}),
      h("button", {class: isDestructive ? "danger" : "primary", "aria-disabled": isBusy && "true"}, isBusy ? "Working…" : verb))));
  async function submit(event, isBusy) {
    event.preventDefault();
    if (isBusy) return;
    const values = valuesOf(event.target);
    draw(true);
    try {
      notify(await run(values));
      dialog.close();
    } catch (error) {
      if (dialog.open) draw(false, error.message);
      else notify(message(capital(error.message)), true);
    }
    dispatchEvent(new Event("acted"));
  }
  draw(false);
  dialog.showModal();
}

/** Show something until it is closed. */
export function show(title, content, kind = "") {
  const dialog = opened(title);
  dialog.className = kind;
  render(dialog, h("form", {method: "dialog"}, h("h2", title), content, h("div.actions", h("button", "Close"))));
  dialog.showModal();
}

function opened(title) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  dialog.setAttribute("aria-label", title);
  dialog.onclose = () => dialog.remove();
  return dialog;
}
