// What a model takes and gives, how it was verified and is served, and its names and warnings.

import { facts, html, icon } from "../dom.js";
import { axisText, count, rounded, typeText } from "../format.js";
import { namesList } from "../library/names.js";
import { obstacleToHeader } from "./header.js";

const VERDICTS = {
  passed: ["good", "check", "Verification passed"],
  partial: ["caution", "alert", "Verification is partial"],
  skipped: ["neutral", "minus", "Verification skipped"],
  withdrawn: ["bad", "alert", "Withdrawn"],
};
const POOLINGS = {
  mean: "the tokens' mean",
  cls: "the first token",
  last: "the last token",
  model: "the model's own pooling",
};
const SCORES = { softmax: "by softmax", sigmoid: "by sigmoid", none: "as the model gives them" };
const GPU_CHECKS = {
  passed: "Checked.",
  partial: "Partly checked.",
  failed: "Runs on the CPU.",
  unchecked: "Not checked.",
};

const section = (title, ...body) => html("section", { "aria-label": title }, html("h2.eyebrow", {}, title), body);
const measured = (number, write = rounded) => typeof number === "number" && write(number);
const percent = (share) => `${rounded(share * 100)}%`;

function axes(shape) {
  if (!shape?.length) return html("span.axis", {}, shape ? "scalar" : "any shape");
  const chip = (axis) => html(typeof axis === "number" ? "span.axis" : "span.axis.free", {}, axisText(axis));
  return shape.map((axis, position) => [position > 0 && " × ", chip(axis)]);
}

function portList(ports) {
  if (!ports.length) return html("p.muted", {}, "None");
  return html(
    "ul.ports",
    {},
    ports.map((port) =>
      html(
        "li",
        {},
        html("code", {}, port.name),
        html("small", {}, [typeText(port), port.role, port.optional && "optional"].filter(Boolean).join(" · ")),
        html("span.shape", {}, axes(port.shape)),
      ),
    ),
  );
}

function verdict({ source, verification: { status, runs, max_abs_error: error, detail } }) {
  const [tone, symbol, heading] = VERDICTS[status];
  const original = source.format === "onnx" ? "the uploaded file" : "PyTorch";
  const figures = ["passed", "partial"].includes(status) && `Compared with ${original} in ${count(runs, "run")}.`;
  return html(
    `section.verdict.${tone}`,
    { "aria-label": "Verification" },
    icon(symbol),
    html(
      "div",
      {},
      html("h2", {}, heading),
      html(
        "p",
        {},
        [figures, figures && measured(error) && `Largest error: ${rounded(error)}.`, detail].filter(Boolean).join(" "),
      ),
    ),
  );
}

const precisionError = (precision, error) =>
  section(
    `Error at ${precision}`,
    facts([
      ["Largest", measured(error.max_abs_error)],
      ["Relative (RMS)", measured(error.relative_error, percent)],
      ["Integers changed", measured(error.mismatched, percent)],
      ["Runs", error.runs],
      ["Built for", error.machine],
    ]),
    error.detail && html("p.muted", {}, error.detail),
  );

const warningList = (warnings) =>
  html(
    "ul.warnings",
    {},
    warnings.map(({ code, detail }) => html("li", {}, html("code", {}, code), html("p", {}, detail))),
  );

const metadataEntry = ([name, text]) =>
  html("details.metadata", {}, html("summary", {}, html("code", {}, name)), html("pre", { tabindex: 0 }, text));

function processingFacts({ text, image, pooling, dimensions, labels, scores }) {
  return facts([
    ["Text", text && (text.max_tokens ? `Up to ${count(text.max_tokens, "token")}` : "No known limit")],
    ["Images", image && (image.size ? `Sized to ${image.size.join(" × ")}` : "Of varying size")],
    ["Embedding", pooling && `${count(dimensions, "dimension")}, from ${POOLINGS[pooling]}`],
    ["Labels", labels && `${labels.toLocaleString("en")}, scored ${SCORES[scores]}`],
  ]);
}

function batchingText({ enabled, possible, across_lengths: isRagged, across_sequences: sharesRuns, reason }) {
  if (enabled) return isRagged ? "On, also across lengths" : "On";
  if (sharesRuns) return "Across sequences";
  return possible ? "Turned off" : `Off. ${reason}`;
}

function serving(model) {
  const { batching, cuda, devices = [], precision, runtime, state = {} } = model;
  const obstacle = runtime !== "torch" && obstacleToHeader(model);
  const onCpu = cuda?.cpu_nodes?.map(({ op_type }) => op_type).join(", ");
  const pairs = [
    ["Precision", precision !== "float32" && precision],
    ["Batching", batching && batchingText(batching)],
    [
      "State",
      Object.entries(state)
        .map(([input, output]) => `${input} from ${output}`)
        .join(", "),
    ],
    ...devices.map(({ device, status, detail }) => [device, [GPU_CHECKS[status], detail].filter(Boolean).join(" ")]),
    ["On a GPU", onCpu && `These run on the CPU: ${onCpu}`],
    ["C++ header", obstacle && `None. ${obstacle}`],
  ];
  return pairs.some(([, value]) => value) && section("Serving", facts(pairs));
}

export function summaryOf(model, signal) {
  const constraints = (model.constraints ?? []).map((text) => html("li", {}, html("code", {}, text)));
  const metadata = Object.entries(model.metadata ?? {});
  return html(
    "aside.summary",
    { "aria-label": "Summary", tabindex: 0 },
    verdict(model),
    model.warnings.length > 0 && section("Warnings", warningList(model.warnings)),
    model.precision_error && precisionError(model.precision, model.precision_error),
    model.processing && section("Processing", processingFacts(model.processing)),
    section("Inputs", portList(model.inputs)),
    section("Outputs", portList(model.outputs)),
    constraints.length > 0 && section("Constraints", html("ul", {}, constraints)),
    section("Names", namesList(model, signal)),
    serving(model),
    metadata.length > 0 && section("Metadata", metadata.map(metadataEntry)),
  );
}
