// Lays a plan out with dagre, from the innermost group outwards. Positions are relative to the enclosing group.

import { serve } from "../background.js";
import { Graph, layout } from "../vendor/dagre/dagre.esm.js";
import { LABEL_HEIGHT, routesOf, nodeOf } from "./edge-routes.js";

const [HEADER, PADDING] = [30, 16];
const [TOP, BOTTOM] = ["top", "bottom"];

const isOnBorder = (end) => end.id === undefined;

/** Edges that fork need room to bend, and those of a plain chain do not. */
function arranged(children, edges) {
  const isChain = ["tail", "head"].every(
    (side) => new Set(edges.map((edge) => nodeOf(edge[side]))).size === edges.length,
  );
  const graph = new Graph({ multigraph: true }).setGraph({ nodesep: 24, edgesep: 14, ranksep: isChain ? 28 : 42 });
  for (const { id, width, height } of children) graph.setNode(String(id), { width, height });
  // A heavy edge to one hidden node keeps all the ports of a border in one rank.
  function pin(from, to) {
    for (const name of [from, to]) graph.setNode(name, { width: 1, height: 0 });
    graph.setEdge(from, to, { weight: 1000 });
  }
  edges.forEach(({ tail, head, label, trunk }, index) => {
    if (isOnBorder(tail)) pin(TOP, tail.port);
    if (isOnBorder(head)) pin(head.port, BOTTOM);
    const size = label?.text ? { width: label.width, height: LABEL_HEIGHT, labelpos: "c" } : {};
    if (trunk === undefined) graph.setEdge(nodeOf(tail), nodeOf(head), size, String(index));
  });
  layout(graph);
  return graph;
}

/** Whether an open child's ports lie, on the whole, on the far side from what their edges lead to. */
function facesAway({ id, ports, width }, graph, edges) {
  const pull = (end, other) =>
    end.id === id && end.port
      ? (ports[end.port] - width / 2) * (graph.node(nodeOf(other)).x - graph.node(nodeOf(end)).x)
      : 0;
  return edges.reduce((sum, { tail, head }) => sum + pull(tail, head) + pull(head, tail), 0) < 0;
}

function mirror(box) {
  const across = (point) => point && { ...point, x: box.width - point.x };
  for (const port of Object.keys(box.ports)) box.ports[port] = box.width - box.ports[port];
  for (const edge of box.edges) Object.assign(edge, { points: edge.points.map(across), middle: across(edge.middle) });
  for (const child of box.children) {
    child.x = box.width - child.x - child.width;
    if (child.ports) mirror(child);
  }
}

function boundsOf(rectangles) {
  const least = (of) => rectangles.reduce((found, rectangle) => Math.min(found, of(rectangle)), Infinity);
  const [left, top] = [least(({ x, width = 0 }) => x - width / 2), least(({ y, height = 0 }) => y - height / 2)];
  const [right, bottom] = [
    -least(({ x, width = 0 }) => -x - width / 2),
    -least(({ y, height = 0 }) => -y - height / 2),
  ];
  return { left, top, width: right - left, height: bottom - top };
}

function place(box) {
  if (!box.children) return box;
  if (!box.children.length) return { ...box, height: HEADER + PADDING };
  const children = box.children.map(place);
  const graph = arranged(children, box.edges);
  for (const child of children) if (child.ports && facesAway(child, graph, box.edges)) mirror(child);
  const routes = routesOf(graph, children, box.edges);
  const boxes = boundsOf(children.map(({ id }) => graph.node(String(id))));
  const bounds = boundsOf([
    { ...boxes, x: boxes.left + boxes.width / 2, y: boxes.top + boxes.height / 2 },
    ...routes.flatMap(({ points }) => points),
    ...routes.flatMap(({ middle }, index) => (middle ? { ...middle, width: box.edges[index].label.width } : [])),
  ]);
  const [above, below] = [
    Math.max(HEADER - PADDING, HEADER + 6 - (boxes.top - bounds.top)),
    Math.max(0, PADDING - (bounds.top + bounds.height - boxes.top - boxes.height)),
  ];
  const [width, height] = [Math.max(box.width, bounds.width + 2 * PADDING), above + bounds.height + below];
  const moved = ({ x, y }) => ({ x: x - bounds.left + (width - bounds.width) / 2, y: y - bounds.top + above });
  const ports = {};
  const edges = box.edges.map((edge, index) => {
    const [points, { middle }] = [routes[index].points.map(moved), routes[index]];
    if (isOnBorder(edge.tail) && edge.trunk === undefined)
      points.unshift({ x: (ports[edge.tail.port] = points[0].x), y: 0 });
    if (isOnBorder(edge.head)) points.push({ x: (ports[edge.head.port] = points.at(-1).x), y: height });
    return { ...edge, points, middle: middle && moved(middle) };
  });
  for (const child of children) {
    const { x, y } = moved(graph.node(String(child.id)));
    Object.assign(child, { x: x - child.width / 2, y: y - child.height / 2 });
  }
  return { ...box, width, height, children, edges, ports };
}

serve(place);
