// Lays a plan out with dagre, from the innermost group outwards. Positions are relative to the enclosing group.

import { serve } from "../background.js";
import { Graph, layout } from "../vendor/dagre/dagre.esm.js";
import { LABEL_HEIGHT, coursesOf, nodeOf } from "./courses.js";

const [HEADER, PADDING] = [30, 16];
const [TOP, BOTTOM] = ["top", "bottom"];

const isOnBorder = (end) => end.id === undefined;

/** Edges that fork need room to bend, and those of a plain chain do not. */
function arranged(children, edges) {
  const isChain = ["tail", "head"].every((side) => new Set(edges.map((edge) => nodeOf(edge[side]))).size === edges.length);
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

function boundsOf(rectangles) {
  const least = (of) => rectangles.reduce((found, rectangle) => Math.min(found, of(rectangle)), Infinity);
  const [left, top] = [least(({ x, width = 0 }) => x - width / 2), least(({ y, height = 0 }) => y - height / 2)];
  const [right, bottom] = [-least(({ x, width = 0 }) => -x - width / 2), -least(({ y, height = 0 }) => -y - height / 2)];
  return { left, top, width: right - left, height: bottom - top };
}

function place(box) {
  if (!box.children) return box;
  if (!box.children.length) return { ...box, height: HEADER + PADDING };
  const children = box.children.map(place);
  const graph = arranged(children, box.edges);
  const courses = coursesOf(graph, children, box.edges);
  const bounds = boundsOf([
    ...children.map(({ id }) => graph.node(String(id))),
    ...courses.flatMap(({ points }) => points),
    ...courses.flatMap(({ middle }, index) => (middle ? { ...middle, width: box.edges[index].label.width } : [])),
  ]);
  const [hasEntry, hasExit] = [graph.hasNode(TOP), graph.hasNode(BOTTOM)];
  const [above, below] = [hasEntry ? HEADER - PADDING : HEADER + 6, hasExit ? 0 : PADDING];
  const [width, height] = [Math.max(box.width, bounds.width + 2 * PADDING), above + bounds.height + below];
  const moved = ({ x, y }) => ({ x: x - bounds.left + (width - bounds.width) / 2, y: y - bounds.top + above });
  const ports = {};
  const edges = box.edges.map((edge, index) => {
    const [points, { middle }] = [courses[index].points.map(moved), courses[index]];
    if (isOnBorder(edge.tail) && edge.trunk === undefined) points.unshift({ x: (ports[edge.tail.port] = points[0].x), y: 0 });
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
