// The state of the picture: what is unfolded, which item is current, and which match the search.

import { Background } from "../background.js";
import { busy, fill, html, svg } from "../dom.js";
import { problemCard } from "../widgets/problem.js";
import { fontsLoaded } from "./captions.js";
import { draw } from "./draw.js";
import { details } from "./inspector.js";
import { coversOf, planOf } from "./plan.js";
import { lineageOf } from "./tree.js";
import { Viewport } from "./viewport.js";

export class Explorer {
  canvas = svg("svg.canvas", { tabindex: 0, role: "tree", "aria-label": "The model's graph" });
  inspector = html("aside.inspector", { "aria-label": "Node details", hidden: true });
  status = html("div.graph-status");
  current = null;
  #world = this.canvas.appendChild(svg("g.world"));
  viewport = new Viewport(this.canvas, this.#world);
  #layouts = new Background(new URL("layout-worker.js", import.meta.url));
  #items;
  #open = new Set();
  #places = new Map();
  #matches = [];
  #marks = [];

  constructor(items, signal) {
    this.#items = items;
    signal.addEventListener("abort", () => this.#layouts.stop());
  }

  isOpen(item) {
    return this.#open.has(item);
  }

  /** Starts afresh with this set of groups open. */
  async unfold(open) {
    this.#open = open;
    if (this.current && !lineageOf(this.current.parent).every((item) => open.has(item))) this.select(null);
    if (await this.#redraw()) this.viewport.start();
  }

  async toggle(item) {
    const before = this.#places.get(item.id);
    if (!this.#open.delete(item)) this.#open.add(item);
    // An If or a Loop is there for its bodies.
    if (item.node && this.isOpen(item)) for (const body of item.children) this.#open.add(body);
    if ((await this.#redraw()) && before) this.viewport.follow(before, this.#places.get(item.id) ?? before);
  }

  /** Makes an item current, and shows its details if it has any. */
  select(item) {
    this.current = item;
    this.inspector.hidden = !item || (Boolean(item.children) && !item.node);
    const leaving = (action) => (target) => {
      this.canvas.focus();
      action(target);
    };
    const actions = { onVisit: leaving((target) => this.visit(target)), onClose: leaving(() => this.select(null)) };
    fill(this.inspector, !this.inspector.hidden && details(item, actions));
    this.#mark();
  }

  /** Selects an item, unfolds what hides it, and brings it into sight. */
  async visit(item) {
    this.select(item);
    for (const group of lineageOf(item.parent)) this.#open.add(group);
    if (this.#places.has(item.id) || (await this.#redraw()))
      this.viewport.reveal(this.#places.get(item.id), this.inspector);
  }

  /** Visits the drawn item that is so many after the current one. */
  step(by) {
    const ids = [...this.#places.keys()];
    const position = this.current ? ids.indexOf(this.current.id) + by : 0;
    const item = this.#items[ids[Math.min(Math.max(position, 0), ids.length - 1)]];
    if (item) this.visit(item);
  }

  highlight(matches) {
    this.#matches = matches;
    this.#mark();
  }

  /** Resolves to whether it succeeded. The old picture stays usable meanwhile. */
  async #redraw() {
    this.canvas.ariaBusy = "true";
    fill(this.status, busy("Laying out…"));
    try {
      await fontsLoaded();
      const layout = await this.#layouts.run(planOf(this.#items, this.#open));
      const picture = draw(layout, this.#items);
      [this.#places, this.viewport.size] = [picture.places, { width: layout.width, height: layout.height }];
      fill(this.#world, picture.element);
      fill(this.status);
      this.#mark();
      return true;
    } catch (error) {
      fill(this.status, problemCard(error));
      return false;
    } finally {
      this.canvas.ariaBusy = "false";
    }
  }

  #mark() {
    for (const [element, mark] of this.#marks) element.classList.remove(mark);
    const [covers, place] = [coversOf(this.#items, this.#open), this.#places.get(this.current?.id)];
    const matched = new Set(this.#matches.map(({ id }) => this.#places.get(covers[id].id)).filter(Boolean));
    this.#marks = [
      ...[...matched].map(({ element }) => [element, "match"]),
      ...(place ? [place.element, ...place.edges] : []).map((element) => [element, "current"]),
    ];
    for (const [element, mark] of this.#marks) element.classList.add(mark);
    if (place) this.canvas.setAttribute("aria-activedescendant", place.element.id);
    else this.canvas.removeAttribute("aria-activedescendant");
  }
}
