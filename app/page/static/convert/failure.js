// A failed conversion, with what can be done about it.

import { arraysInput } from "../arrays.js";
import { button, field, html } from "../dom.js";
import { problemCard } from "../problem.js";
import { signatureForm } from "./signature.js";

const EXAMPLES_MAY_HELP = ["inputs_required", "invalid_input", "model_failed"];

/**
 * `attempt` keeps its signature's form from one failure to the next, so that a wrong size can be put right.
 * `retry` takes the fields to change.
 */
export function failureCard(error, attempt, retry) {
  if (error.signature) {
    attempt.signatureForm ??= signatureForm(error, (signature) => retry({ signature }));
    error.message = error.message.replace(/'signature': \[.*/s, "signature:");
  }
  const examples = arraysInput({
    multiple: true,
    onchange: () => retry({ example: [...examples.files], signature: [] }),
  });
  const needsInputs = EXAMPLES_MAY_HELP.includes(error.code);
  const pytorchCan = error.code === "verification_failed" || error.message.includes("runtime=auto");
  return problemCard(
    error,
    attempt.signatureForm,
    needsInputs && field("Or convert with example inputs", examples, ".npz, .npy or JSON"),
    html(
      "div.row",
      {},
      pytorchCan && button("Run it in PyTorch instead", () => retry({ runtime: "auto" }), { look: "primary" }),
      button("Try again", () => retry({})),
      html("small", {}, "with the options below"),
    ),
  );
}
