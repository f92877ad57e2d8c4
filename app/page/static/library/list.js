// The list at the side of the page: every name with its versions, and then the models that have no name.

import { button, fill, html } from "../dom.js";
import { shapeText } from "../format.js";
import { catalogue, linkTo, onCatalogueChange, refreshCatalogue, titleOf } from "./catalogue.js";

const FEWEST_TO_FILTER = 8;
const [list, filter] = ["models", "filter"].map((id) => document.getElementById(id));
let current = "";

function takes({ verification, processing, inputs: [first] }) {
  if (verification.status === "withdrawn") return "withdrawn";
  return processing?.text ? "text" : processing?.image ? "images" : first ? shapeText(first.shape) : "no inputs";
}

/** Marks the version that the bare name runs. */
export const defaultBadge = ({ name, isDefault, isPinned }) =>
  isDefault && html("span.badge", { title: `Calls to ${name} run this version` }, isPinned ? "pinned" : "default");

const link = (selector, entry, attributes, ...parts) =>
  html(selector, { href: linkTo(entry.reference), title: titleOf(entry), ...attributes }, parts);

function single(entry) {
  const { name, version, model, isPinned } = entry;
  const marks = html(
    "span.row",
    {},
    isPinned && defaultBadge(entry),
    version && html("span.version", {}, `v${version}`),
  );
  return html("li", {}, link("a", entry, {}, html("span.name", {}, name), marks, html("small", {}, takes(model))));
}

function versionRow(entry) {
  const label = [titleOf(entry), entry.isDefault && (entry.isPinned ? "pinned" : "default")].filter(Boolean).join(", ");
  const parts = [html("span.number", {}, `v${entry.version}`), html("small", {}, takes(entry.model))];
  return html("li", {}, link("a", entry, { "aria-label": label }, parts, defaultBadge(entry)));
}

function several(entries) {
  const [{ name }] = entries;
  const heading = link("a", { name, reference: name }, {}, html("span.name", {}, name));
  return html("li", {}, heading, html("ul.versions", {}, entries.map(versionRow)));
}

function draw() {
  const { models, names, error } = catalogue;
  const nameless = models.filter((model) => !model.names.length);
  const groups = [...names.values(), ...nameless.map((model) => [{ name: model.id, reference: model.id, model }])];
  filter.hidden = groups.flat().length < FEWEST_TO_FILTER;
  if (error) {
    const retry = button(error.status === 401 ? "Enter a key" : "Try again", () => refreshCatalogue({ mayAsk: true }));
    const cause = error.status === 401 ? "This service needs an API key." : error.message;
    return fill(list, html("li.empty.stack", {}, html("p", {}, cause), retry));
  }
  const wanted = filter.hidden ? "" : filter.value.trim().toLowerCase();
  const matches = ({ reference, model }) => reference.toLowerCase().includes(wanted) || model.id.startsWith(wanted);
  const rows = groups.filter((each) => each.some(matches)).map((each) => (each[1] ? several(each) : single(each[0])));
  const nothing = models.length ? "No model has that name." : "Models that you convert appear here.";
  fill(list, rows.length ? rows : html("li.empty", {}, nothing));
  mark();
}

function mark() {
  for (const each of list.querySelectorAll("a")) each.ariaCurrent = each.hash === linkTo(current) ? "page" : null;
}

/** `reference` is the `name:version` or the id on show, or "". */
export function markInLibrary(reference) {
  current = reference;
  mark();
  list.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
}

filter.addEventListener("input", draw);
onCatalogueChange(draw);
