// What there is to lay out, given which groups are open: nested boxes, each with the edges between its children.
//
// An edge that crosses an open group's border is cut there, and the two pieces meet at a port. So each group is laid
// out on its own, and the time grows with the number of groups and not with the square of the number of nodes.

import { captionOf, labelOf } from "./captions.js";
import { lineageOf } from "./tree.js";
import { withTrunks } from "./trunks.js";

/** A border with more ports than this gets one for them all. */
const MAX_PORTS = 12;

function ensure(map, key, make) {
  if (!map.has(key)) map.set(key, make());
  return map.get(key);
}

/** For each item's id, what stands for it in the picture: itself, or the outermost closed group around it. */
export function coversOf(items, open) {
  const covers = [];
  for (const item of items) {
    const { parent } = item;
    covers.push(!parent || (covers[parent.id] === parent && open.has(parent)) ? item : covers[parent.id]);
  }
  return covers;
}

/** One for each pair of drawn items that values pass between, with the groups that it `leaves` and `enters`. */
function wiresOf(items, covers) {
  const wires = new Map();
  for (const item of items) {
    for (const value of item.reads) {
      const [from, to] = [covers[value.producer?.id], covers[item.id]];
      if (from && from !== to) ensure(wires, `${from.id} ${to.id}`, () => wire(from, to)).values.add(value);
    }
  }
  return [...wires.values()];
}

function wire(from, to) {
  const [up, down] = [lineageOf(from), lineageOf(to)];
  const fork = up.findIndex((item, depth) => item !== down[depth]);
  return { from, to, values: new Set(), leaves: up.slice(fork), enters: down.slice(fork) };
}

/** Gives the end of a wire's piece at `way[depth]`: that item, and the port in its border if the wire goes through. */
function endFinder(wires, side) {
  const sources = new Map();
  for (const { [side]: way, from } of wires) {
    for (const item of way.slice(0, -1)) ensure(sources, item, () => new Set()).add(from);
  }
  return ({ [side]: way, from }, depth) => {
    const item = way[depth];
    if (depth === way.length - 1) return { id: item.id };
    return { id: item.id, port: `${side} ${sources.get(item).size > MAX_PORTS ? "all" : from.id}` };
  };
}

/** For each open group, the pieces of wire in it. An end without an id is a port of that group itself. */
function piecesOf(wires) {
  const groups = new Map();
  const [exitOf, entryOf] = [endFinder(wires, "leaves"), endFinder(wires, "enters")];
  function add(group, tail, head, { from, to }) {
    const key = `${tail.id} ${tail.port} ${head.id} ${head.port}`;
    const piece = ensure(
      ensure(groups, group, () => new Map()),
      key,
      () => ({ tail, head, ends: new Set() }),
    );
    piece.ends.add(from.id).add(to.id);
    return piece;
  }
  for (const wire of wires) {
    const middle = add(wire.leaves[0].parent, exitOf(wire, 0), entryOf(wire, 0), wire);
    middle.values ??= new Set();
    for (const value of wire.values) middle.values.add(value);
    wire.leaves.slice(0, -1).forEach((group, depth) => {
      add(group, exitOf(wire, depth + 1), { port: exitOf(wire, depth).port }, wire);
    });
    wire.enters.slice(0, -1).forEach((group, depth) => {
      add(group, { port: entryOf(wire, depth).port }, entryOf(wire, depth + 1), wire);
    });
  }
  return groups;
}

export function planOf(items, open) {
  const pieces = piecesOf(wiresOf(items, coversOf(items, open)));
  const edgeOf = ({ values, ...piece }) => ({ ...piece, label: values && labelOf(values) });
  function boxOf(item) {
    const { width, height, frameWidth } = captionOf(item);
    if (!open.has(item)) return { id: item.id, width, height };
    const edges = withTrunks(item.children, [...(pieces.get(item)?.values() ?? [])]).map(edgeOf);
    return { id: item.id, width: frameWidth, children: item.children.map(boxOf), edges };
  }
  return boxOf(items[0]);
}
