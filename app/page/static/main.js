// Shows the view that the address names: `#/` converts, and `#/models/REF` or `#/models/REF/try` shows a model.

import { modelPath, requestJson } from "./api.js";
import { convertView } from "./convert/view.js";
import { busy, button, fill, html } from "./dom.js";
import { askForKey, onKeyChange } from "./key.js";
import { entryFor, refreshCatalogue } from "./library/catalogue.js";
import { markInLibrary } from "./library/list.js";
import { modelView } from "./model/view.js";
import { applyTheme, toggleTheme } from "./theme.js";
import { clearNotice, notify } from "./widgets/notice.js";
import { problemCard } from "./widgets/problem.js";

const FOLDER = "A folder cannot be read here. Drop the files that are in it, or a zip of it.";
const byId = (id) => document.getElementById(id);
const [main, menu] = [byId("main"), byId("menu")];
const converter = convertView();
/** A view has an `element`. Its `take(files)`, if it has one, tells whether the dropped files were for it. */
let [visit, view] = [new AbortController(), null];

function show(shown, title) {
  view = shown;
  fill(main, view.element);
  document.title = `${title} · graphferry`;
  main.querySelector("h1")?.focus();
}

async function showModel(address, tab, signal) {
  fill(main, html("div.centred", {}, busy("Loading the model…")));
  try {
    const reference = decodeURIComponent(address);
    const model = await requestJson(modelPath(reference), { signal });
    if (signal.aborted) return;
    const entry = entryFor(model, reference);
    markInLibrary(entry.reference);
    show(modelView(model, entry, tab, signal), entry.name);
  } catch (error) {
    if (signal.aborted) return;
    const ways = html("div.row", {}, button("Try again", route), html("a", { href: "#/" }, "Convert a model"));
    show({ element: html("div.centred", {}, problemCard(error, ways)) }, "No model");
    onKeyChange(route, signal);
  }
}

/** `event` is absent when the page has just loaded. */
function route(event) {
  visit.abort();
  [visit, view] = [new AbortController(), null];
  menu.ariaExpanded = "false";
  markInLibrary("");
  refreshCatalogue({ mayAsk: !event });
  const [, section, reference, tab] = location.hash.split("/");
  if (section === "models" && reference) showModel(reference, tab, visit.signal);
  else show(converter, "Convert a model");
}

/** A file may be dropped anywhere. It is for the converter, unless the view on show takes it. */
function acceptDrops() {
  const carriesFiles = (event) => event.dataTransfer.types.includes("Files");
  const mark = (isOver) => document.body.classList.toggle("dragging", isOver);
  addEventListener("dragover", (event) => {
    if (!carriesFiles(event)) return;
    event.preventDefault();
    mark(true);
  });
  addEventListener("dragleave", (event) => event.relatedTarget || mark(false));
  addEventListener("drop", (event) => {
    mark(false);
    if (!carriesFiles(event)) return;
    const hasFolder = [...event.dataTransfer.items].some((item) => item.webkitGetAsEntry()?.isDirectory);
    if (!hasFolder && event.target.matches("input[type=file]")) return;
    event.preventDefault();
    if (hasFolder) return notify(FOLDER);
    const files = [...event.dataTransfer.files];
    if (view !== converter && view?.take?.(files)) return;
    location.hash = "#/";
    converter.take(files);
  });
}

byId("skip").onclick = () => main.focus();
byId("theme").onclick = toggleTheme;
byId("key").onclick = () => askForKey();
byId("notice").onclick = (event) => event.target.closest("a") && clearNotice();
byId("library").onclick = (event) => event.target.closest("a") && (menu.ariaExpanded = "false");
menu.onclick = () => {
  menu.ariaExpanded = String(menu.ariaExpanded !== "true");
  refreshCatalogue();
};
addEventListener("hashchange", route);
addEventListener("focus", () => refreshCatalogue());
onKeyChange(() => refreshCatalogue());
applyTheme();
acceptDrops();
route();
