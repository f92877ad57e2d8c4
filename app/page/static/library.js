// The list of stored models, at the side of the page.

import { requestJson } from "./api.js";
import { button, fill, html } from "./dom.js";
import { shapeText, titleOf } from "./format.js";

const FEWEST_TO_FILTER = 8;
const [list, filter] = ["models", "filter"].map((id) => document.getElementById(id));
const byName = new Intl.Collator("en", { numeric: true }).compare;
let [models, current] = [[], null];

export const linkTo = (reference) => `#/models/${encodeURIComponent(reference)}`;

/** The name, with a number after it if it is in use: its callers must not get another model unawares. */
export function freeName(name) {
  const taken = new Set(models.flatMap(({ names }) => names.map((versioned) => versioned.split(":")[0])));
  let free = name;
  for (let number = 2; taken.has(free); number++) free = `${name}-${number}`;
  return free;
}

export const isNameless = (id) => models.some((model) => model.id === id && !model.names.length);

function entry(model) {
  const { name, version } = titleOf(model);
  const [first] = model.inputs;
  const shape = first ? shapeText(first.shape) : "no inputs";
  return html(
    "li",
    {},
    html(
      "a",
      { href: linkTo(model.id), "aria-current": model.id === current && "page" },
      html("span.name", {}, name),
      version && html("span.version", {}, `v${version}`),
      html("small", {}, model.verification.status === "withdrawn" ? "withdrawn" : shape),
    ),
  );
}

function draw() {
  filter.hidden = models.length < FEWEST_TO_FILTER;
  const wanted = filter.hidden ? "" : filter.value.trim().toLowerCase();
  const shown = models.filter(({ id, names }) => [id, ...names].some((text) => text.toLowerCase().includes(wanted)));
  const nothing = models.length ? "No model has that name." : "Models that you convert appear here.";
  fill(list, shown.length ? shown.map(entry) : html("li.empty", {}, nothing));
}

export async function refreshLibrary() {
  try {
    ({ models } = await requestJson("models"));
    models.sort((a, b) => !a.names.length - !b.names.length || byName(a.names[0] ?? a.id, b.names[0] ?? b.id));
    draw();
  } catch (error) {
    fill(list, html("li.empty.stack", {}, html("p", {}, error.message), button("Try again", refreshLibrary)));
  }
}

/** `id` is the model on show, or null. */
export function markInLibrary(id) {
  current = id;
  for (const link of list.querySelectorAll("a")) link.ariaCurrent = link.hash === linkTo(id) ? "page" : null;
}

filter.addEventListener("input", draw);
