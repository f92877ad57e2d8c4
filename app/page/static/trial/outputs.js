// The results of a run: each tensor's first values, exactly as they came, with a few figures on all of them.

import { button, html } from "../dom.js";
import { bytes, count, rounded, shapeText, shorten } from "../format.js";
import { save } from "../saving.js";

const RUNTIMES = { onnxruntime: "ONNX Runtime", torch: "PyTorch" };

const exact = (value) => (Object.is(value, -0) ? "-0" : shorten(String(value), 400));

function indexOf(row, shape) {
  const index = [];
  for (let axis = shape.length - 2; axis >= 0; row = Math.floor(row / shape[axis--])) index.unshift(row % shape[axis]);
  return index.join(", ");
}

function withShare(element, share) {
  element.style.setProperty("--share", share);
  return element;
}

/** Cells are tinted by their sign and size. */
function grid({ name, shape, rows, keys, statistics: { least, most } }) {
  const scale = Math.max(Math.abs(Number(least)), Math.abs(Number(most)));
  const cell = (value) =>
    withShare(html(value < 0 ? "td.negative" : "td", {}, exact(value)), Math.abs(value / scale) || 0);
  const hasRows = shape.length > 1;
  const columns = rows[0].map((_, index) => html("th", { scope: "col" }, keys?.[index] ?? index));
  return html(
    "div.scroller",
    { tabindex: 0, role: "region", "aria-label": `Values of ${name}` },
    html(
      "table.values",
      {},
      shape.length > 0 && html("thead", {}, html("tr", {}, hasRows && html("td"), columns)),
      html(
        "tbody",
        {},
        rows.map((row, index) =>
          html("tr", {}, hasRows && html("th", { scope: "row" }, indexOf(index, shape)), row.map(cell)),
        ),
      ),
    ),
  );
}

function ranking({ largest, statistics: { least, most } }) {
  const floor = Math.min(least, 0);
  return html(
    "ol.ranking",
    { "aria-label": "The largest values" },
    largest.map(([index, value]) =>
      html(
        "li",
        {},
        html("small", {}, `index ${index}`),
        withShare(html("span.bar"), (value - floor) / (most - floor) || 0),
        html("code", {}, exact(value)),
      ),
    ),
  );
}

function figures({ dtype, length, rows, statistics: { least, most, mean, nonFinite } }) {
  const [shown, write] = [rows.flat().length, dtype?.includes("int") ? String : rounded];
  return [
    length > 1 && mean !== undefined && `min ${write(least)} · max ${write(most)} · mean ${rounded(mean)}`,
    nonFinite > 0 && `${nonFinite} not finite`,
    shown < length && `${shown} of ${count(length, "value")} shown`,
  ]
    .filter(Boolean)
    .join(" · ");
}

function tensorSection(tensor) {
  const { name, dtype, shape, rows } = tensor;
  const type = shape ? [dtype, shapeText(shape)].filter(Boolean).join(" · ") : "absent";
  return html(
    "section.tensor.stack",
    {},
    html("header.row", {}, html("h3", {}, html("code", {}, name)), html("small", {}, type)),
    rows?.length > 0 && [
      tensor.largest.length > 0 && ranking(tensor),
      grid(tensor),
      html("small", {}, figures(tensor)),
    ],
  );
}

/** `digest` is digest-worker.js's account of the reply in `blob`. */
export function outputsCard({ tensors, total, runtime, device }, blob, milliseconds) {
  const saver = button(`Save JSON, ${bytes(blob.size)}`, () => save(blob, "outputs.json"), {
    symbol: "download",
    look: "quiet",
  });
  return html(
    "section.card.stack",
    { "aria-label": "Results" },
    html(
      "header.row",
      {},
      html("h2", {}, "Results"),
      html("small", {}, `${RUNTIMES[runtime]} on ${device}, ${Math.round(milliseconds)} ms there and back`),
      saver,
    ),
    tensors.map(tensorSection),
    total > tensors.length && html("small", {}, `The JSON has ${count(total - tensors.length, "more tensor")}.`),
  );
}
