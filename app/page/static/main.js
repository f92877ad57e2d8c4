// Shows the view that the address names: `#/` converts, and `#/models/REF` or `#/models/REF/try` shows a model.

import { modelPath, requestJson } from "./api.js";
import { convertView } from "./convert/view.js";
import { busy, button, fill, html } from "./dom.js";
import { titleOf } from "./format.js";
import { askForKey } from "./key.js";
import { markInLibrary, refreshLibrary } from "./library.js";
import { modelView } from "./model/view.js";
import { problemCard } from "./problem.js";
import { applyTheme, toggleTheme } from "./theme.js";

const byId = (id) => document.getElementById(id);
const [main, menu] = [byId("main"), byId("menu")];
const converter = convertView();
let visit = new AbortController();

function show(element, title) {
  fill(main, element);
  document.title = `${title} · graphferry`;
  main.querySelector("h1")?.focus();
}

async function showModel(reference, tab, signal) {
  fill(main, html("div.centred", {}, busy("Loading the model…")));
  try {
    const model = await requestJson(modelPath(decodeURIComponent(reference)), { signal });
    if (signal.aborted) return;
    markInLibrary(model.id);
    show(modelView(model, tab, signal), titleOf(model).name);
  } catch (error) {
    if (signal.aborted) return;
    const ways = html("div.row", {}, button("Try again", route), html("a", { href: "#/" }, "Convert a model"));
    show(html("div.centred", {}, problemCard(error, ways)), "No model");
  }
}

function route() {
  visit.abort();
  visit = new AbortController();
  menu.ariaExpanded = "false";
  markInLibrary(null);
  const [, section, reference, tab] = location.hash.split("/");
  if (section === "models" && reference) showModel(reference, tab, visit.signal);
  else show(converter.element, "Convert a model");
}

/** A file may be dropped anywhere, unless a part of the page takes it first. */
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
    if (event.defaultPrevented || event.target.matches("input[type=file]") || !carriesFiles(event)) return;
    event.preventDefault();
    location.hash = "#/";
    converter.take([...event.dataTransfer.files]);
  });
}

byId("skip").onclick = () => main.focus();
byId("theme").onclick = toggleTheme;
byId("key").onclick = async () => {
  if (!(await askForKey())) return;
  refreshLibrary();
  route();
};
byId("library").onclick = (event) => event.target.closest("a") && (menu.ariaExpanded = "false");
menu.onclick = () => (menu.ariaExpanded = String(menu.ariaExpanded !== "true"));
addEventListener("hashchange", route);
applyTheme();
acceptDrops();
refreshLibrary();
route();
