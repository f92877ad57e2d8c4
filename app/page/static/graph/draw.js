// Draws laid-out boxes as SVG, which is also a tree for screen readers.

import { svg } from "../dom.js";
import { captionOf } from "./captions.js";
import { lineageOf } from "./tree.js";

const HEADER = 30;
const ARROW = "m-3.5 -5l3.5 4.5l3.5 -4.5";

function curve([first, ...rest]) {
  const steps = rest.map((to, index) => {
    const from = rest[index - 1] ?? first;
    const middle = (from.y + to.y) / 2;
    return from.x === to.x ? `V${to.y}` : `C${from.x} ${middle} ${to.x} ${middle} ${to.x} ${to.y}`;
  });
  return `M${first.x} ${first.y}${steps.join("")}`;
}

const edgePath = ({ points, head }) => svg("path.edge", { d: curve(points) + (head.port ? "" : ARROW) });

function edgeLabel({ label, middle }) {
  return svg(
    "g.edge-label",
    { transform: `translate(${middle.x} ${middle.y})` },
    svg("rect", { x: -label.width / 2, y: -7, width: label.width, height: 14 }),
    svg("text", { y: 3.5 }, label.text),
  );
}

/** A bar of the families in a folded group, each as long as its share of the nodes. */
function makeUp(item, width, y) {
  let x = 14;
  return [...item.families].sort().map(([family, nodes]) => {
    const length = ((width - 26) * nodes) / item.nodes;
    x += length;
    return svg(`rect.share.${family}`, { x: x - length, y, width: Math.max(length - 2, 1), height: 3, rx: 1.5 });
  });
}

function leafFace(item, { width, height }) {
  const { title, note } = captionOf(item);
  return [
    svg("rect.box", { width, height, rx: item.node ? 8 : height / 2 }),
    svg("text.title", { x: width / 2, y: note ? 18 : 20.5 }, title),
    note && svg("text.note", { x: width / 2, y: 33 }, note),
  ];
}

function foldedFace(item, { width, height }) {
  const { title, note } = captionOf(item);
  return [
    svg("rect.box", { width, height, rx: 10 }),
    svg("text.title", { x: 14, y: 21 }, title),
    svg("text.note", { x: 14, y: 37 }, note),
    svg("path.sign", { d: `M${width - 24} 17h10m-5 -5v10` }),
    makeUp(item, width, height - 11),
  ];
}

const header = (item, { width }) => [
  svg("rect.handle", { width, height: HEADER }),
  svg("text.title", { x: 12, y: 20 }, captionOf(item).title),
  svg("path.sign", { d: `M${width - 22} 16h10` }),
];

/**
 * Gives the `element` of the whole picture, and by each drawn item's id its `places`:
 * its own `element`, its rectangle in the picture, and the `edges` that start or end at it.
 */
export function draw(layout, items) {
  const [places, edges] = [new Map(), []];

  function contents(box, x, y) {
    const paths = box.edges.map(edgePath);
    paths.forEach((path, index) => edges.push([path, box.edges[index].ends]));
    const labels = box.edges.filter(({ middle }) => middle).map(edgeLabel);
    return [
      svg("g", { "aria-hidden": "true" }, paths, labels),
      svg(
        "g",
        { role: box === layout ? "none" : "group" },
        box.children.map((child) => drawItem(child, x, y)),
      ),
    ];
  }

  function drawItem(box, left, top) {
    const [item, isOpen] = [items[box.id], Boolean(box.children)];
    const place = { x: left + box.x, y: top + box.y, width: box.width, height: box.height, edges: [] };
    places.set(item.id, place);
    const state = isOpen ? "open" : item.children ? "folded" : "leaf";
    const attributes = {
      id: `item-${item.id}`,
      "data-item": item.id,
      transform: `translate(${box.x} ${box.y})`,
      role: "treeitem",
      "aria-label": `${item.title}, ${captionOf(item).note}`,
      "aria-expanded": item.children && String(isOpen),
    };
    const parts = isOpen
      ? [
          svg("rect.box", { width: box.width, height: box.height, rx: 12 }),
          contents(box, place.x, place.y),
          header(item, box),
        ]
      : (item.children ? foldedFace : leafFace)(item, box);
    const shade = isOpen && lineageOf(item).length % 2 ? ".inner" : "";
    return (place.element = svg(`g.item.${state}.${item.family ?? item.kind}${shade}`, attributes, parts));
  }

  const element = svg("g", {}, contents(layout, 0, 0));
  for (const [path, ends] of edges) for (const id of ends) places.get(id).edges.push(path);
  return { element, places };
}
