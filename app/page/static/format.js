// Numbers, shapes and names as the page writes them.

const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const UNITS = ["bytes", "KiB", "MiB", "GiB", "TiB"];

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
export const compact = (number) => COMPACT.format(number);
export const product = (sizes) => sizes.reduce((total, size) => total * size, 1);

export function bytes(size) {
  const power = Math.floor(Math.log2(size || 1) / 10);
  return `${(size / 1024 ** power).toFixed(power ? 1 : 0)} ${UNITS[power]}`;
}

/** A measurement, to three digits. */
export function rounded(number) {
  if (typeof number !== "number") return String(number);
  const isPlain = number === 0 || (Math.abs(number) >= 1e-3 && Math.abs(number) < 1e6);
  return isPlain ? String(Number(number.toPrecision(3))) : number.toExponential(1);
}

export function shorten(text, most) {
  if (text.length <= most) return text;
  const half = Math.floor((most - 1) / 2);
  return `${text.slice(0, half)}…${text.slice(-half)}`;
}

/** Strided layers give sizes like `(((height - 1)//4)) + 1`, and ONNX names the sizes that it cannot infer `unk__7`. */
export function axisText(axis) {
  if (axis === null || /^unk__\d+$/.test(axis)) return "?";
  return String(axis).replace(/^\(*(\w+) - 1\)\/\/(\d+)\)* \+ 1$/, "⌈$1/$2⌉");
}

export function shapeText(shape, mostPerAxis = Infinity) {
  if (!shape) return "any shape";
  return shape.map((axis) => shorten(axisText(axis), mostPerAxis)).join(" × ") || "scalar";
}

export function typeText({ dtype, kind = "tensor", key }) {
  return { tensor: dtype, sequence: `sequence of ${dtype}`, map: `map of ${key} to ${dtype}` }[kind];
}

/** One word for a POSIX shell. */
export const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
