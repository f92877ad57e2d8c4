// A failure: its cause, the operators at fault, and the ways forward.

import { code, facts, html, icon } from "../dom.js";

const HEADINGS = {
  bad_request: "The request needs a change",
  unauthorized: "This service needs an API key",
  forbidden: "This key may not do that",
  model_not_found: "There is no such model",
  version_conflict: "Nothing was changed",
  too_large: "That is too large",
  not_a_model: "This file is not a model",
  invalid_model: "This model cannot be used",
  inputs_required: "This file does not record its inputs",
  invalid_input: "The inputs do not fit the model",
  shape_not_dynamic: "An axis cannot be free",
  verification_failed: "The conversion differs from the original",
  model_failed: "The model raised an error",
  model_damaged: "This model is damaged on disk",
  model_withdrawn: "This model is withdrawn",
  limit_exceeded: "A limit was reached",
  unsupported_op: "Some operators are not supported",
  overloaded: "The service is busy",
  unreachable: "The service cannot be reached",
  interrupted: "The upload was interrupted",
};

function operatorTable(entries) {
  const row = (entry) =>
    html(
      "tr",
      {},
      html("th", { scope: "row" }, code(entry.op), entry.reason && html("small", {}, entry.reason)),
      html("td", {}, entry.count),
      html("td", {}, code(entry.module) || "–"),
      html("td", {}, code(entry.source) || "–"),
    );
  const headings = ["Operator", "Uses", "Module", "Source"].map((text) => html("th", { scope: "col" }, text));
  return html(
    "div.scroller",
    { tabindex: 0, role: "region", "aria-label": "Operators at fault" },
    html("table.operators", {}, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, entries.map(row))),
  );
}

const mismatchFacts = (mismatch) =>
  facts([
    ["Operator", code(mismatch.op)],
    ["Module", code(mismatch.module)],
    ["Source", code(mismatch.source)],
    ["Probe", mismatch.probe],
    ["At index", mismatch.index && code(JSON.stringify(mismatch.index))],
    ["The original gave", code(mismatch.expected)],
    ["The conversion gave", code(mismatch.got)],
  ]);

/** `remedies` are shown under the cause. */
export function problemCard(error, ...remedies) {
  const heading = error.heading ?? HEADINGS[error.code] ?? "That did not work";
  return html(
    "section.problem.stack",
    { role: "alert" },
    html("header.row", {}, icon("alert"), html("h3", {}, heading), typeof error.code === "string" && code(error.code)),
    html("p", {}, error.message),
    error.unsupported?.length > 0 && operatorTable(error.unsupported),
    error.mismatch && mismatchFacts(error.mismatch),
    remedies,
  );
}
