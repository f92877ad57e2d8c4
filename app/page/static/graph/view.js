// The graph's panel: the picture, its tools, and what clicks and keys do.

import { html, iconButton, whenShown } from "../dom.js";
import { Explorer } from "./explorer.js";
import { searchBox } from "./search.js";
import { allUnfolded, firstUnfolded } from "./unfolding.js";

const [ZOOM, PAN] = [1.25, 80];
const HINT = "Drag or scroll to pan\nCtrl + scroll to zoom\nArrows, Enter and / work too";

function keysOf(explorer) {
  const { viewport, current } = explorer;
  const isFolded = current?.children && !explorer.isOpen(current);
  const toggle = () => current?.children && explorer.toggle(current);
  const outwards = () =>
    explorer.isOpen(current) ? toggle() : current?.parent.parent && explorer.visit(current.parent);
  return {
    ArrowDown: () => explorer.step(1),
    ArrowUp: () => explorer.step(-1),
    ArrowRight: () => (isFolded ? toggle() : explorer.step(1)),
    ArrowLeft: outwards,
    Home: () => explorer.step(-Infinity),
    End: () => explorer.step(Infinity),
    Enter: toggle,
    " ": toggle,
    "Shift+ArrowDown": () => viewport.pan(0, -PAN),
    "Shift+ArrowUp": () => viewport.pan(0, PAN),
    "Shift+ArrowRight": () => viewport.pan(-PAN, 0),
    "Shift+ArrowLeft": () => viewport.pan(PAN, 0),
    "+": () => viewport.zoom(ZOOM),
    "=": () => viewport.zoom(ZOOM),
    "-": () => viewport.zoom(1 / ZOOM),
    0: () => viewport.fit(),
  };
}

/** `items` are those of `treeOf`. The first layout waits until the panel is on show, since it needs the size. */
export function graphView(items, signal) {
  const explorer = new Explorer(items, signal);
  const { canvas, viewport, inspector } = explorer;
  const search = searchBox(
    items,
    (matches) => explorer.highlight(matches),
    (item) => explorer.visit(item),
  );

  canvas.addEventListener("click", ({ target }) => {
    const item = items[target.closest("[data-item]")?.dataset.item];
    if (!item || (explorer.isOpen(item) && target.matches(".box"))) return explorer.select(null);
    if (!item.children) return explorer.visit(item);
    explorer.select(item);
    explorer.toggle(item);
  });
  canvas.addEventListener("keydown", (event) => {
    const keys = keysOf(explorer);
    const action = (event.shiftKey && keys[`Shift+${event.key}`]) || keys[event.key];
    if (!action || event.ctrlKey || event.metaKey || event.altKey) return;
    event.preventDefault();
    action();
  });

  function onkeydown(event) {
    if (event.key !== "Escape") return;
    if (inspector.contains(event.target)) canvas.focus();
    explorer.select(null);
  }

  function slashSearches(event) {
    if (event.key !== "/" || element.hidden || event.target.closest("input, dialog")) return;
    event.preventDefault();
    search.input.focus();
  }
  addEventListener("keydown", slashSearches, { signal });

  const tools = html(
    "div.tools",
    { role: "group", "aria-label": "View" },
    iconButton("plus", "Zoom in", () => viewport.zoom(ZOOM)),
    iconButton("minus", "Zoom out", () => viewport.zoom(1 / ZOOM)),
    iconButton("fit", "Fit to the window", () => viewport.fit()),
    iconButton("unfold", "Unfold all", () => explorer.unfold(allUnfolded(items))),
    iconButton("fold", "Fold all", () => explorer.unfold(new Set([items[0]]))),
  );
  const hint = html("p.hint", { id: "graph-hint" }, HINT);
  canvas.setAttribute("aria-describedby", hint.id);
  const element = html("div.graph", { onkeydown }, search.element, canvas, inspector, tools, hint, explorer.status);
  whenShown(element, () => explorer.unfold(firstUnfolded(items)));
  return element;
}
