// Builds elements. Text only ever becomes a text node or an attribute's value, so no name can be read as markup.

const SVG = "http://www.w3.org/2000/svg";
const isAbsent = (value) => value === null || value === undefined || value === false;

function build(create, selector, attributes, children) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  if (classes.length) element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice("on".length), value);
    else if (!isAbsent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

/** As in `html("button.primary", {onclick}, "Run")`. */
export const html = (selector, attributes = {}, ...children) =>
  build((tag) => document.createElement(tag), selector, attributes, children);

export const svg = (selector, attributes = {}, ...children) =>
  build((tag) => document.createElementNS(SVG, tag), selector, attributes, children);

/** Replaces an element's children. Arrays are flattened, and null and false are left out. */
export function fill(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (!isAbsent(child)) element.append(child);
  return element;
}

/** A name or a path, which wraps after its dots and underscores. It is null if there is no text. */
export const code = (text) =>
  text
    ? html(
        "code",
        {},
        text.split(/(?<=[._/])(?=[a-z])/i).map((part, index) => [index > 0 && html("wbr"), part]),
      )
    : null;

/** One of the symbols in index.html. */
export const icon = (name) => svg("svg.icon", { "aria-hidden": "true" }, svg("use", { href: `#icon-${name}` }));

export const button = (label, onclick, { symbol, look = "plain" } = {}) =>
  html(`button.${look}`, { type: "button", onclick }, symbol && icon(symbol), label);

export const iconButton = (symbol, label, onclick) =>
  html("button.quiet.square", { type: "button", "aria-label": label, title: label, onclick }, icon(symbol));

let lastId = 0;
export const newId = () => `id-${++lastId}`;

export function field(label, control, hint) {
  control.id = newId();
  const note = hint && html("small", { id: newId() }, hint);
  if (note) control.setAttribute("aria-describedby", note.id);
  return html("div.field", {}, html("label", { for: control.id }, label), control, note);
}

/** For a model's name. */
export const nameInput = (attributes) =>
  html("input", {
    pattern: "[A-Za-z0-9][A-Za-z0-9._\\-]{0,127}",
    title: "Letters, digits, dots, dashes and underscores",
    spellcheck: "false",
    ...attributes,
  });

/** `options` maps each value to its label. */
export const select = (attributes, options) =>
  html(
    "select",
    attributes,
    Object.entries(options).map(([value, label]) => html("option", { value }, label)),
  );

/** A description list of `[term, value]` pairs, without those that have no value. */
export const facts = (pairs) =>
  html(
    "dl.facts",
    {},
    pairs
      .filter(([, value]) => !isAbsent(value) && value !== "")
      .map(([term, value]) => [html("dt", {}, term), html("dd", {}, value)]),
  );

export const busy = (text) => html("p.busy", { role: "status" }, html("span.spinner"), text);

/** Tells a screen reader what sighted users see happen. */
export function announce(text) {
  document.getElementById("announcements").textContent = text;
}

/** Calls `action` once, when the element first has a size. */
export function whenShown(element, action) {
  const watcher = new ResizeObserver(() => {
    if (!element.clientWidth) return;
    watcher.disconnect();
    action();
  });
  watcher.observe(element);
}
