// Charts of values over time. A value that is null was not measured, and leaves a gap.

import {h} from "./dom.js";
import {compact, duration} from "./words.js";

const HEIGHT = 100, FEWEST_STEPS = 30;

/** Leave out the steps before anything happened. It gives a function that cuts a series so, and the chart's `ends`. */
export function sinceTheFirst(values, stepSeconds) {
  const first = values.findIndex(Boolean), steps = first < 0 ? values.length : Math.max(values.length - first + 1, FEWEST_STEPS);
  return {cut: (series) => series.slice(-steps), ends: [`${duration(Math.min(steps, values.length) * stepSeconds)} ago`, "now"]};
}

/** `limits` is drawn as a dashed line. `ends` are the words under the chart's two ends. */
export function lineChart({title, values, limits = [], top, ends, shown = compact, now = shown}) {
  top ??= roundedUp([...values, ...limits]);
  const latest = values.slice(-3).findLast((value) => value != null);
  const area = runsOf(values, top).map((run) => `M${run[0][0]},${HEIGHT}L${run.join("L")}V${HEIGHT}Z`).join("");
  const drawn = [h("path.area", {d: area}), h("path.line", {d: lineOf(values, top)}), h("path.limit", {d: lineOf(limits, top)})];
  return frame(title, latest == null ? "Not measured" : now(latest), shown(top), values.length, ends, drawn);
}

/** `labels` name the bars, and `limit` is drawn as a dashed line. */
export function barChart({title, headline, values, labels, limit, shown = compact}) {
  const top = roundedUp([...values, limit]);
  const bars = values.map((value, at) => {
    const y = heightOf(value ?? 0, top), box = {x: at + 0.15, width: 0.7, y, height: HEIGHT - y};
    return h("rect.bar", box, h("title", `${labels[at]}: ${shown(value)}`));
  });
  const line = limit && h("path.limit", {d: `M0,${heightOf(limit, top)}H${values.length}`});
  return frame(title, headline, shown(top), values.length, [labels[0], labels.at(-1)], [bars, line]);
}

/** A band with a colour for each step. `tones` are those of the badges. */
export function strip(tones, label) {
  const band = (tone) => tones.map((each, at) => (each === tone ? `M${at},0h1.05v1h-1.05Z` : "")).join("");
  const box = {viewBox: `0 0 ${tones.length} 1`, preserveAspectRatio: "none", role: "img", "aria-label": label};
  return h("svg.strip", box, [...new Set(tones)].filter(Boolean).map((tone) => h("path", {key: tone, class: tone, d: band(tone)})));
}

function frame(title, headline, top, width, ends, drawn) {
  const box = {viewBox: `0 0 ${width} ${HEIGHT}`, preserveAspectRatio: "none", role: "img"};
  return h("figure.chart", {key: title},
    h("figcaption", h("span", title), h("strong", headline)),
    h("small", top),
    h("svg", {...box, "aria-label": `${title}, from ${ends.join(" to ")}, on a scale up to ${top}`}, drawn),
    h("div.ends", ends.map((end) => h("small", end))));
}

function roundedUp(values) {
  const most = Math.max(...values.filter((value) => value != null), 0) || 1;
  const step = 10 ** Math.floor(Math.log10(most));
  return step * [1, 1.5, 2, 3, 4, 5, 6, 8, 10].find((factor) => factor * step >= most * 0.9999);
}

const heightOf = (value, top) => +(HEIGHT - ((HEIGHT - 1) * value) / top).toFixed(1);
const lineOf = (values, top) => runsOf(values, top).map((run) => `M${run.join("L")}`).join("");

function runsOf(values, top) {
  const runs = [];
  values.forEach((value, at) => {
    if (value == null) return;
    const y = Math.min(heightOf(value, top), HEIGHT - 1);
    if (values[at - 1] == null) runs.push([[at, y]]);
    runs.at(-1).push([at + 0.5, y]);
    if (values[at + 1] == null) runs.at(-1).push([at + 1, y]);
  });
  return runs;
}
