// Generated values for an input, as /infer takes them.

import { product } from "../format.js";
import { axesOf, isCount, lengthName } from "./sizes.js";

const WORDS = ["ferry", "harbour", "tide", "river", "island", "anchor"];
/** Longer tensors are sent flat, with a shape. */
const MAX_NESTED = 4096;
const MAX_STEPS_TO_TABLE = 40;

const below = (limit) => Math.floor(Math.random() * limit);
const normal = () => Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());

export const FILLS = { random: "Random", positive: "Random, 0 to 1", zeros: "Zeros", ones: "Ones" };

export function usualFill({ name, optional, dtype }) {
  if (optional) return "absent";
  if (/mask/i.test(name)) return "ones";
  if (/length|_lens?$/i.test(name) && dtype.includes("int")) return "ones";
  return /token_type|segment|offset/i.test(name) ? "zeros" : "random";
}

/** The fewest rows of the embedding tables that an input's item leads to, or undefined if it leads to none. */
export function tableRows(input) {
  const [reached, rows] = [new Set([input]), []];
  for (const item of reached) {
    const [table] = item.reads;
    if (/^(Gather|aten::embedding)$/.test(item.title) && table.isWeight && table.shape.length > 1)
      rows.push(table.shape[0]);
    else if (reached.size < MAX_STEPS_TO_TABLE && !/^(Shape|aten::size)$/.test(item.title)) {
      for (const consumer of item.writes.flatMap(({ consumers }) => consumers)) reached.add(consumer);
    }
  }
  return rows.length ? Math.min(...rows) : undefined;
}

/** Whole numbers are often indices, so they stay below the `rows` of their table, or else below 2. */
function drawer(dtype, fill, rows) {
  const fixed = { zeros: 0, ones: 1 }[fill];
  if (dtype === "string") return () => WORDS[fixed ?? below(WORDS.length)];
  if (dtype === "bool") return () => Boolean(fixed ?? below(2));
  if (fixed !== undefined) return () => fixed;
  if (dtype.includes("int")) {
    const limit =
      fill === "positive" ? 2 : Math.min(rows ?? (dtype === "uint8" ? 256 : 2), dtype === "int8" ? 128 : 2 ** 15);
    return () => below(limit);
  }
  const draw = fill === "positive" ? () => 0.001 + 0.998 * Math.random() : normal;
  return () => Math.round(draw() * 1000) / 1000;
}

function tensor(shape, draw) {
  const length = product(shape);
  if (length === 0 || length > MAX_NESTED) return { shape, data: Array.from({ length }, draw) };
  const nested = (depth) =>
    depth < shape.length ? Array.from({ length: shape[depth] }, () => nested(depth + 1)) : draw();
  return nested(0);
}

export const shapeOf = (port, sizes) => axesOf(port).map((axis) => sizes.get(axis) ?? axis);

export const lengthOf = (port, sizes) => product(shapeOf(port, sizes)) * (sizes.get(lengthName(port)) ?? 1);

export function valueOf(port, sizes, fill, rows) {
  if (isCount(port)) return sizes.get(port.name);
  const draw = drawer(port.dtype, fill, rows);
  if (port.kind === "map") return { [port.key === "string" ? WORDS[0] : 0]: draw() };
  const one = () => tensor(shapeOf(port, sizes), draw);
  return port.kind === "sequence" ? Array.from({ length: sizes.get(lengthName(port)) }, one) : one();
}
