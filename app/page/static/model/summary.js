// What a model takes and gives, how it was verified, and its warnings.

import { facts, html, icon } from "../dom.js";
import { axisText, count, rounded, typeText } from "../format.js";

const VERDICTS = {
  passed: ["good", "check", "Verification passed"],
  partial: ["caution", "alert", "Verification is partial"],
  skipped: ["neutral", "minus", "Verification skipped"],
  withdrawn: ["bad", "alert", "Withdrawn"],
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

function serving({ batching, cuda }) {
  const onCpu = cuda?.cpu_nodes?.map(({ op_type }) => op_type).join(", ");
  const pairs = [
    ["Batching", batching && (batching.enabled ? "On" : batching.possible ? "Turned off" : `Off. ${batching.reason}`)],
    ["On a GPU", onCpu && `These run on the CPU: ${onCpu}`],
  ];
  return pairs.some(([, value]) => value) && section("Serving", facts(pairs));
}

export function summaryOf(model) {
  const constraints = (model.constraints ?? []).map((text) => html("li", {}, html("code", {}, text)));
  const metadata = Object.entries(model.metadata ?? {});
  return html(
    "aside.summary",
    { "aria-label": "Summary", tabindex: 0 },
    verdict(model),
    model.warnings.length > 0 && section("Warnings", warningList(model.warnings)),
    model.precision_error && precisionError(model.precision, model.precision_error),
    section("Inputs", portList(model.inputs)),
    section("Outputs", portList(model.outputs)),
    constraints.length > 0 && section("Constraints", html("ul", {}, constraints)),
    serving(model),
    metadata.length > 0 && section("Metadata", metadata.map(metadataEntry)),
  );
}
