// Finds edges that take the same values to one layer after another, as an attention mask's do. They are drawn as
// branches of the longest one, or else a model of 24 layers would have 24 long edges side by side.

import { nodeOf } from "./edge-routes.js";

const FEWEST_BRANCHES = 2;

/** For each child, `all` its ancestors, and the `distant` ones that lead to it by way of another. */
function ancestryOf(children, edges) {
  const [ancestry, arriving] = [new Map(), Map.groupBy(edges, ({ head }) => head.id)];
  for (const { id } of children) {
    const parents = (arriving.get(id) ?? []).map(({ tail }) => nodeOf(tail));
    const distant = new Set(parents.flatMap((parent) => [...(ancestry.get(parent)?.all ?? [])]));
    ancestry.set(String(id), { distant, all: new Set([...distant, ...parents]) });
  }
  return ancestry;
}

/**
 * Gives each branch the index of its `trunk`, in place of a label. A branch is left out of the layout, so other edges
 * must already put its head below the trunk's tail and above the trunk's head.
 */
export function withTrunks(children, edges) {
  const [ancestry, trunks] = [ancestryOf(children, edges), new Map()];
  const cargoOf = ({ tail, values = [] }) => JSON.stringify([tail, [...values].map(({ name }) => name).sort()]);
  for (const alike of Map.groupBy(
    edges.filter(({ head }) => head.id !== undefined),
    cargoOf,
  ).values()) {
    const trunk = alike.reduce((longest, edge) => (edge.head.id > longest.head.id ? edge : longest));
    const isOnTheWay = ({ tail, head }) =>
      ancestry.get(nodeOf(head)).distant.has(nodeOf(tail)) && ancestry.get(nodeOf(trunk.head)).all.has(nodeOf(head));
    const branches = alike.filter(isOnTheWay);
    if (branches.length >= FEWEST_BRANCHES) for (const branch of branches) trunks.set(branch, edges.indexOf(trunk));
  }
  return edges.map((edge) => (trunks.has(edge) ? { ...edge, values: undefined, trunk: trunks.get(edge) } : edge));
}
