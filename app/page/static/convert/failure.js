// A failed conversion, with what can be done about it.

import { button, field, html } from "../dom.js";
import { arraysInput } from "../files.js";
import { shellQuoted } from "../format.js";
import { copyButton } from "../saving.js";
import { problemCard } from "../widgets/problem.js";
import { signatureForm } from "./signature.js";

const EXAMPLES_MAY_HELP = ["inputs_required", "invalid_input", "model_failed"];

/** A remedy's code, in Python or for a shell. What it writes must not replace the user's file. */
function snippetBlock(snippet, filename) {
  const name = snippet.includes("(") ? JSON.stringify(filename) : shellQuoted(`./${filename}`);
  const text = snippet
    .replace(/model\.(pt2|onnx)(?='?\)?$)/, (output) => (output === filename ? `new-${output}` : output))
    .replace("FILE", () => name);
  return html(
    "div.snippet",
    {},
    html("pre", { tabindex: 0 }, text),
    copyButton("Copy", () => text),
  );
}

/** The message without the code that it ends in, if it does. */
function beforeCode(message, snippet) {
  const parts = snippet.replaceAll("\n", "; ").split("FILE");
  const start = message.indexOf(parts[0]);
  return start > 0 && parts.at(-1) && message.endsWith(parts.at(-1)) ? message.slice(0, start) : message;
}

function mayRunInPytorch(error, { filename, options: { texts } }) {
  if (/\.onnx$/i.test(filename) || (texts.runtime && !texts.precision)) return false;
  return error.code === "verification_failed" || error.message.includes("runtime=auto");
}

/**
 * `attempt` keeps its signature's form from one failure to the next, so that a wrong size can be put right.
 * `retry` takes the options to change.
 */
export function failureCard(error, attempt, retry, dismiss) {
  if (error.signature) {
    attempt.signatureForm ??= signatureForm(error, (signature) => retry({ signature }));
    error.message = error.message.replace(/'signature': \[.*/s, "signature:");
  }
  if (error.snippet) error.message = beforeCode(error.message, error.snippet);
  const examples = arraysInput({
    multiple: true,
    onchange: () => retry({ example: [...examples.files], signature: "" }),
  });
  const needsInputs = EXAMPLES_MAY_HELP.includes(error.code);
  const inPytorch = () => retry({ runtime: "auto", precision: "" });
  const lost = [attempt.filename, ...attempt.options.files].join(", ");
  return problemCard(
    error,
    error.snippet && snippetBlock(error.snippet, attempt.filename),
    needsInputs && attempt.signatureForm,
    needsInputs && field("Or convert with example inputs", examples, ".npz, .npy, CSV or JSON"),
    !attempt.file && html("p.muted", {}, `Since the page was reloaded, it will ask you to choose ${lost} again.`),
    html(
      "div.row",
      {},
      mayRunInPytorch(error, attempt) && button("Run it in PyTorch instead", inPytorch, { look: "primary" }),
      button("Try again", () => retry({})),
      button("Dismiss", dismiss, { look: "quiet" }),
    ),
  );
}
