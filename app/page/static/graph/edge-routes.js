// The route of each edge in one group that dagre has laid out. An edge goes straight down through each rank and
// through its label, and bends only in between, so it never crosses a box.

export const LABEL_HEIGHT = 12;
const [PIN_GAP, ARROW_LENGTH] = [16, 5];

/** An edge's end is a child, which has an id, or else a port in the group's own border. */
export const nodeOf = (end) => String(end.id ?? end.port);

/** Where edges meet their boxes: at a port if they go through, or else side by side in the order of their routes. */
function pins(graph, children, ends) {
  const portsOf = new Map(children.map(({ id, ports }) => [id, ports]));
  const loose = Map.groupBy(
    ends.filter((end) => end && !end.port).sort((a, b) => a.toward - b.toward),
    ({ id }) => id,
  );
  return ends.map((end) => {
    if (!end) return null;
    const { x, width } = graph.node(nodeOf(end));
    if (end.port) return end.id === undefined ? x : x - width / 2 + portsOf.get(end.id)[end.port];
    const peers = loose.get(end.id);
    return x + (peers.indexOf(end) - (peers.length - 1) / 2) * Math.min(PIN_GAP, (width - 40) / peers.length);
  });
}

/** For the middle of each rank that has boxes or labels, how far the tallest reaches above and below it. */
function reachOf(graph, children, labels) {
  const reach = new Map(labels.map(({ y }) => [y, LABEL_HEIGHT / 2]));
  for (const { id, height } of children) {
    const { y } = graph.node(String(id));
    reach.set(y, Math.max(reach.get(y) ?? 0, height / 2));
  }
  return reach;
}

/** Each route has its `points`, and the `middle` of its label if it has one. */
export function routesOf(graph, children, edges) {
  const laidOut = (index) => graph.edge(nodeOf(edges[index].tail), nodeOf(edges[index].head), String(index));
  const labels = edges.flatMap(({ label }, index) => (label?.text ? laidOut(index) : []));
  const reach = reachOf(graph, children, labels);
  const ways = edges.map(({ trunk, head }, index) => {
    if (trunk === undefined) return laidOut(index).points;
    const to = graph.node(nodeOf(head));
    const fork = laidOut(trunk).points.findLast(({ y }) => y < to.y && reach.has(y));
    return [{ x: fork.x, y: fork.y + reach.get(fork.y) }, to];
  });
  const tails = edges.map(({ tail, trunk }, index) => trunk === undefined && { ...tail, toward: ways[index][1].x });
  const heads = edges.map(({ head }, index) => ({ ...head, toward: ways[index].at(-2).x }));
  const [starts, ends] = [pins(graph, children, tails), pins(graph, children, heads)];

  return edges.map(({ tail, head, label, trunk }, index) => {
    const [from, to] = [graph.node(nodeOf(tail)), graph.node(nodeOf(head))];
    const bends = ways[index].slice(1, -1).filter(({ y }) => reach.has(y));
    // dagre knows nothing of ports, so it may set a bend aside of both ends.
    const isAlone = label?.text && bends.length === 1 && labels.filter(({ y }) => y === bends[0].y).length === 1;
    if (isAlone && (tail.port || head.port)) {
      const [least, most] = [starts[index], ends[index]].sort((a, b) => a - b);
      bends[0] = { ...bends[0], x: Math.min(Math.max(bends[0].x, least), most) };
    }
    const middle = label?.text ? bends.find(({ y }) => y === laidOut(index).y) : null;
    const upright = (x, ...heights) => heights.map((y) => ({ x, y }));
    const passes = bends.flatMap(({ x, y }) => upright(x, y - reach.get(y), y + reach.get(y)));
    const leaving =
      trunk === undefined
        ? upright(starts[index], from.y + from.height / 2, from.y + (reach.get(from.y) ?? 0))
        : [ways[index][0]];
    const arriving = upright(ends[index], to.y - (reach.get(to.y) ?? 0) - ARROW_LENGTH, to.y - to.height / 2);
    return { middle, points: [...leaving, ...passes, ...arriving] };
  });
}
