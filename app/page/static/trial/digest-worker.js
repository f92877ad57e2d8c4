// Reads a reply of /infer, which may be very large, and gives the little of it that the page shows.

import { serve } from "../background.js";
import { parseExactly } from "../json.js";

const [MAX_TENSORS, MAX_ROWS, MAX_COLUMNS, MAX_RANKED] = [32, 8, 16, 5];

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

function digestOf({ data, keys, ...tensor }) {
  if (!tensor.shape) return tensor;
  const { shape, dtype = "" } = tensor;
  const [values, width] = [[data].flat(Infinity), shape.at(-1) ?? 1];
  const rows = [];
  for (let start = 0; start < values.length && rows.length < MAX_ROWS; start += width) {
    rows.push(values.slice(start, start + Math.min(width, MAX_COLUMNS)));
  }
  const isScores = dtype.includes("float") && values.length === width && width > MAX_RANKED;
  return {
    ...tensor,
    rows,
    length: values.length,
    keys: keys?.slice(0, MAX_COLUMNS),
    statistics: /int|float/.test(dtype) ? statistics(values, dtype) : {},
    largest: isScores ? largest(values) : [],
  };
}

serve(async (blob) => {
  const { outputs, runtime, device } = parseExactly(await blob.text());
  const tensors = Object.entries(outputs).flatMap(([name, datum]) => [...tensorsOf(name, datum)]);
  return { runtime, device, total: tensors.length, tensors: tensors.slice(0, MAX_TENSORS).map(digestOf) };
});
