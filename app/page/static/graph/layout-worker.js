// Lays a plan out with dagre, from the innermost group outwards. Positions are relative to the enclosing group.

import { serve } from "../background.js";
import { Graph, layout } from "../vendor/dagre/dagre.esm.js";

const [HEADER, PADDING, LABEL_HEIGHT, PIN_GAP] = [30, 16, 12, 14];
const [TOP, BOTTOM] = ["top", "bottom"];

const nodeOf = (end) => String(end.id ?? end.port);

function arranged(children, edges) {
  const graph = new Graph({ multigraph: true }).setGraph({ nodesep: 24, edgesep: 14, ranksep: 28 });
  for (const { id, width, height } of children) graph.setNode(String(id), { width, height });
  edges.forEach(({ tail, head, label }, index) => {
    // A heavy edge to one hidden node keeps all the ports of a border in one rank.
    for (const [end, ...pin] of [[tail, TOP, tail.port], [head, head.port, BOTTOM]]) {
      if (end.id !== undefined) continue;
      for (const name of pin) graph.setNode(name, { width: 1, height: 0 });
      graph.setEdge(...pin, { weight: 1000 });
    }
    const size = label?.text ? { width: label.width, height: LABEL_HEIGHT, labelpos: "c" } : {};
    graph.setEdge(nodeOf(tail), nodeOf(head), size, String(index));
  });
  layout(graph);
  return graph;
}

/** The points of each edge. It goes straight down through each rank, so that it bends only between them. */
function routes(graph, children, edges) {
  const reach = new Map();
  for (const { id, height } of children) {
    const { y } = graph.node(String(id));
    reach.set(y, Math.max(reach.get(y) ?? 0, height / 2));
  }
  const through = ({ x, y }, half = reach.get(y) ?? 0) => [{ x, y: y - half }, { x, y: y + half }];
  const drawn = edges.map(({ tail, head }, index) => graph.edge(nodeOf(tail), nodeOf(head), String(index)));
  const [starts, ends] = [["tail", 1], ["head", -2]].map(([side, neighbour]) =>
    pins(graph, children, edges.map((edge, index) => ({ ...edge[side], toward: drawn[index].points.at(neighbour).x }))));
  return edges.map(({ tail, head, label }, index) => {
    const [from, to, { points, x, y }] = [graph.node(nodeOf(tail)), graph.node(nodeOf(head)), drawn[index]];
    const bends = points.slice(1, -1).filter((point) => reach.has(point.y) || (label?.text && point.y === y));
    return {
      middle: label?.text ? { x, y } : null,
      points: [
        { x: starts[index], y: from.y + from.height / 2 },
        through({ x: starts[index], y: from.y })[1],
        ...bends.flatMap((point) => through(point, reach.get(point.y) ?? LABEL_HEIGHT / 2)),
        through({ x: ends[index], y: to.y })[0],
        { x: ends[index], y: to.y - to.height / 2 },
      ],
    };
  });
}

/** Where edges meet their boxes: at a port if they go through, or else side by side in the order of their courses. */
function pins(graph, children, ends) {
  const portsOf = new Map(children.map(({ id, ports }) => [id, ports]));
  const loose = Map.groupBy(ends.filter(({ port }) => !port).sort((a, b) => a.toward - b.toward), ({ id }) => id);
  return ends.map((end) => {
    const { x, width } = graph.node(nodeOf(end));
    if (end.port) return end.id === undefined ? x : x - width / 2 + portsOf.get(end.id)[end.port];
    const peers = loose.get(end.id);
    return x + (peers.indexOf(end) - (peers.length - 1) / 2) * Math.min(PIN_GAP, (width - 40) / peers.length);
  });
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
  const courses = routes(graph, children, box.edges);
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
    if (edge.tail.id === undefined) points.unshift({ x: (ports[edge.tail.port] = points[0].x), y: 0 });
    if (edge.head.id === undefined) points.push({ x: (ports[edge.head.port] = points.at(-1).x), y: height });
    return { ...edge, points, middle: middle && moved(middle) };
  });
  for (const child of children) {
    const { x, y } = moved(graph.node(String(child.id)));
    Object.assign(child, { x: x - child.width / 2, y: y - child.height / 2 });
  }
  return { ...box, width, height, children, edges, ports };
}

serve(place);
