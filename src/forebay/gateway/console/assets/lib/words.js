// Figures, times and the gateway's messages in words.

import {h} from "./dom.js";

const LOCALE = "en-US";
// The gateway's messages also serve the commands, and name those and their flags.
const FOR_THE_CONSOLE = [
  [/until `forebay (\w+ )?resume`/g, "until it is resumed"],
  [/ `forebay (\w+ )?resume` (opens it|ends that)\./g, ""],
  [/ One that has failed is tried again after.*/g, " One that has failed is tried again by itself."],
  [/ Make the prompt with --template.*/g, " Write a prompt that names its columns."],
  [/--template/g, "the prompt"],
  [/--no-quotes/g, "“Quotes: are only text”"],
  [/--quotes/g, "“Quotes: enclose cells”"],
  [/--short-rows/g, "“Short rows”"],
  [/--header-line( N\b)?/g, "“Header line”"],
  [/--id-column( NAME\b)?/g, "“Column of ids”"],
  [/--(encoding|sheet|delimiter)( NAME\b)?/g, (_, name) => `“${capital(name)}”`],
];

/** A file's name at the start stays as it is. */
export const capital = (text) => (/^\S+\.\w/.test(text) ? text : text.charAt(0).toUpperCase() + text.slice(1));
export const number = (value) => Math.round(value).toLocaleString(LOCALE);
export const compact = (value) => value.toLocaleString(LOCALE, {notation: "compact", maximumSignificantDigits: 3});
export const counted = (count, one, many = `${one}s`) => `${number(count)} ${count === 1 ? one : many}`;
export const sum = (values) => values.reduce((total, each) => total + each, 0);

/** A share is rounded down, so that 100% means all. */
export const percent = (share) => (share > 0 && share < 0.01 ? "under 1%" : `${Math.floor(share * 100 + 1e-9)}%`);

export function money(cost) {
  if (cost == null) return "No price";
  const digits = cost && cost < 0.1 ? {maximumSignificantDigits: 2} : {minimumFractionDigits: 2, maximumFractionDigits: 2};
  return cost.toLocaleString(LOCALE, digits);
}

export function duration(seconds) {
  const [unit, size] = [["days", 86_400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= 1.5 * size) ?? ["s", 1];
  return `${number(Math.max(seconds, 0) / size)} ${unit}`;
}

/** A time by the browser's clock and zone, with its date unless that is today. */
export function moment(time) {
  const at = new Date(time), isToday = at.toDateString() === new Date().toDateString();
  const date = isToday ? {} : {day: "numeric", month: "short"};
  return at.toLocaleString(LOCALE, {...date, hour: "2-digit", minute: "2-digit", hourCycle: "h23"});
}

/** Show one of the gateway's own messages. It is not for users' text, which has to stay as it is. */
export function message(text) {
  const reworded = FOR_THE_CONSOLE.reduce((each, [pattern, words]) => each.replace(pattern, words), text);
  return reworded.split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", part) : part));
}
