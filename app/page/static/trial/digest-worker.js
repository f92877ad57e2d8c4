// Reads a reply of /infer, which may be very large, and gives the little of it that the page shows.

import { serve } from "../background.js";
import { parseExactly } from "../json.js";

const [MAX_TENSORS, MAX_ROWS, MAX_COLUMNS, MAX_RANKED, MAX_LABELLED_ROWS] = [32, 8, 16, 5, 32];

const isTensor = (datum) => Array.isArray(datum?.shape) && typeof datum.dtype === "string";

/** A sequence gives each of its tensors, and a map of numbers one row. */
function* tensorsOf(name, datum) {
  if (datum === null || isTensor(datum)) return yield { name, ...datum };
  const [keys, items] = [Object.keys(datum), Object.values(datum)];
  if (items.every((item) => typeof item !== "object")) return yield { name, shape: [items.length], data: items, keys };
  for (const key of keys) yield* tensorsOf(`${name}[${key}]`, datum[key]);
}

/** Integers past 2^53 and non-finite floats arrive as strings. */
function statistics(values, dtype) {
  const read = dtype.includes("int") ? (value) => (typeof value === "string" ? BigInt(value) : value) : Number;
  let [least, most, sum, finite] = [Infinity, -Infinity, 0, 0];
  for (const value of values) {
    const number = read(value);
    if (!Number.isFinite(Number(number))) continue;
    if (number < least) least = number;
    if (number > most) most = number;
    sum += Number(number);
    finite++;
  }
  return { ...(finite && { least, most, mean: sum / finite }), nonFinite: values.length - finite };
}

/** The largest of a row, as `[index, value]`: for a classifier, its answer. */
function largest(row) {
  const best = [];
  row.forEach((value, index) => {
    if (typeof value !== "number" || value <= best[MAX_RANKED - 1]?.[1]) return;
    best.push([index, value]);
    best.sort((a, b) => b[1] - a[1]).splice(MAX_RANKED);
  });
  return best;
}

function digestOf({ data, keys, ...tensor }, isRanked) {
  if (!tensor.shape) return tensor;
  const { shape, dtype = "" } = tensor;
  const [values, width] = [[data].flat(Infinity), shape.at(-1) ?? 1];
  const rows = [];
  for (let start = 0; start < values.length && rows.length < MAX_ROWS; start += width) {
    rows.push(values.slice(start, start + Math.min(width, MAX_COLUMNS)));
  }
  const hasOneRowEach = values.length === width || values.length === shape[0] * width;
  const isScores = isRanked && dtype.includes("float") && hasOneRowEach && width > MAX_RANKED;
  return {
    ...tensor,
    rows,
    length: values.length,
    keys: keys?.slice(0, MAX_COLUMNS),
    statistics: /int|float/.test(dtype) ? statistics(values, dtype) : {},
    largest: isScores ? rows.map((_, row) => largest(values.slice(row * width, (row + 1) * width))) : [],
  };
}

/** The cosine of each pair of the first vectors, which have length 1. */
function similarities({ data }) {
  const vectors = data.slice(0, MAX_ROWS);
  return vectors.map((a) => vectors.map((b) => a.reduce((sum, value, index) => sum + value * b[index], 0)));
}

/** `isPooled` tells that the output `embedding` is the service's own. */
serve(async ({ blob, isPooled }) => {
  const { outputs, top, ...reply } = parseExactly(await blob.text());
  const tensors = Object.entries(outputs).flatMap(([name, datum]) => [...tensorsOf(name, datum)]);
  const embedding = isPooled && outputs.embedding;
  return {
    ...reply,
    total: tensors.length,
    tensors: tensors.slice(0, MAX_TENSORS).map((tensor) => digestOf(tensor, !top && !embedding)),
    top: top && { rows: top.slice(0, MAX_LABELLED_ROWS), total: top.length },
    similarities: embedding && similarities(embedding),
  };
});
