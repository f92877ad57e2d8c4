// The results of a run: any labels and similarities, and each tensor's first values, exactly as they came.

import { button, html } from "../dom.js";
import { bytes, count, rounded, shapeText, shorten } from "../format.js";
import { save } from "../saving.js";
import { thumbnail } from "./sources.js";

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

/** `rows` has a name, a share of the bar's width and a value for each line. */
const bars = (label, rows) =>
  html(
    "ol.ranking",
    { "aria-label": label },
    rows.map(([name, share, value]) => html("li", {}, name, withShare(html("span.bar"), share || 0), value)),
  );

function rankings({ largest, statistics: { least, most } }) {
  const floor = Math.min(least, 0);
  const line = ([index, value]) => [
    html("small", {}, `index ${index}`),
    (value - floor) / (most - floor),
    html("code", {}, exact(value)),
  ];
  const ranking = (best, row) =>
    html("div", {}, largest[1] && html("small", {}, `row ${row}`), bars("The largest values", best.map(line)));
  return html("div.rankings", {}, largest.map(ranking));
}

const part = (title, note, ...body) =>
  html(
    "section.tensor.stack",
    { "aria-label": title },
    html("header.row", {}, html("h3", {}, title), html("small", {}, note)),
    body,
  );

/** `captions` has an element for each text or image, or is empty for tensors. */
function labelsPart({ rows, total }, captions) {
  const line = ({ label, index, score }) => [
    html("span.label", { title: `${label} (index ${index})` }, label),
    Math.min(Math.max(score, 0), 1),
    html("code", { title: score }, rounded(score)),
  ];
  const row = (best, index) =>
    html(
      "li",
      {},
      captions[index] ?? (total > 1 && html("small", {}, `row ${index}`)),
      bars("The best labels", best.map(line)),
    );
  const note = rows.length < total && `${rows.length} of ${count(total, "row")} shown`;
  return part("Labels", note, html("ul.labelled", {}, rows.map(row)));
}

function similarityPart(matrix, names) {
  if (matrix.length < 2) return part("Similarity", "Send two or more to compare their embeddings.");
  const heading = (index) =>
    html("th", { scope: "row", title: names[index] }, `${index}  ${shorten(names[index] ?? "", 44)}`);
  const cell = (value) => withShare(html(value < 0 ? "td.negative" : "td", {}, value.toFixed(3)), Math.abs(value));
  const columns = matrix.map((_, index) => html("th", { scope: "col" }, index));
  const rows = matrix.map((row, index) => html("tr", {}, heading(index), row.map(cell)));
  const table = html(
    "table.values.similarity",
    {},
    html("thead", {}, html("tr", {}, html("td"), columns)),
    html("tbody", {}, rows),
  );
  const note = `The cosine of each pair${names.length > matrix.length ? ` of the first ${matrix.length}` : ""}`;
  return part("Similarity", note, html("div.scroller", { tabindex: 0 }, table));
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
      tensor.largest.length > 0 && rankings(tensor),
      grid(tensor),
      html("small", {}, figures(tensor)),
    ],
  );
}

/** `digest` is digest-worker.js's account of the reply in `blob`. `items` are the texts or images that were sent. */
export function outputsCard({ tensors, total, top, similarities, runtime, device }, blob, milliseconds, items = []) {
  const caption = (item) => (item.name ? thumbnail(item) : html("q", { title: item }, shorten(item, 200)));
  const names = items.map((item) => item.name ?? item);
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
    top && labelsPart(top, items.slice(0, top.rows.length).map(caption)),
    similarities && similarityPart(similarities, names),
    tensors.map(tensorSection),
    total > tensors.length && html("small", {}, `The JSON has ${count(total - tensors.length, "more tensor")}.`),
  );
}
