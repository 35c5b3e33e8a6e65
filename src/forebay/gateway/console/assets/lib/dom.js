// Describes elements, and changes the page to match. Text only ever becomes a text node, so it cannot become markup.
// Elements that stay are not made anew, so a refresh keeps the focus, a selection and what has been typed.

const SVG = new Set(["svg", "path", "rect", "line", "title"]);
// The user changes these, so they are set once.
const INITIAL = new Set(["value", "open", "selected"]);

/** Describe an element, as in h("a.button", {href}, "Text"). A `key` keeps it the same one when its place changes. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const hasProps = rest[0]?.constructor === Object && !rest[0].isElement;
  const {key, ...props} = hasProps ? rest.shift() : {};
  props.class = [...classes, props.class].filter(Boolean).join(" ") || null;
  return {isElement: true, tag, id: `${selector} ${key ?? props.id ?? ""}`, props, children: flat(rest)};
}

export function render(parent, ...children) {
  const focused = document.activeElement, card = focused?.closest(".card");
  patchChildren(parent, flat(children));
  // Moving an element takes the focus from it. If it has gone, the keyboard goes on from its card.
  const heir = [focused, card].find((each) => each?.isConnected);
  if (heir && focused !== document.activeElement) heir.focus({preventScroll: true});
}

function flat(children) {
  const shown = children.flat(Infinity).filter((each) => each != null && each !== false && each !== "");
  return shown.map((each) => (each.isElement ? each : String(each)));
}

function patchChildren(parent, children) {
  const spare = Map.groupBy(parent.childNodes, (node) => node.described?.id ?? "");
  const nodes = children.map((child) => spare.get(child.id ?? "")?.shift() ?? create(child));
  for (const node of [...spare.values()].flat()) node.remove();
  nodes.forEach((node, at) => {
    if (parent.childNodes[at] !== node) parent.insertBefore(node, parent.childNodes[at] ?? null);
    if (children[at].isElement) patch(node, children[at]);
    else if (node.data !== children[at]) node.data = children[at];
  });
}

function create({tag}) {
  if (!tag) return document.createTextNode("");
  return SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

function patch(node, described) {
  const before = node.described?.props;
  node.described = described;
  patchChildren(node, described.children);
  for (const name of Object.keys({...before, ...described.props})) {
    const value = described.props[name];
    if (name.startsWith("on") || name === "checked") node[name] = value ?? null;
    else if (name === "style") Object.assign(node.style, value);
    else if (INITIAL.has(name)) {
      if (!before && value != null) node[name] = value;
    } else if (value == null || value === false) node.removeAttribute(name);
    else if (value !== before?.[name]) node.setAttribute(name, value === true ? "" : value);
  }
}
