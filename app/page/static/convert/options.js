// The fields of /convert other than the model itself.

import { arraysInput } from "../arrays.js";
import { field, html, select } from "../dom.js";

const NAME = "[A-Za-z0-9][A-Za-z0-9._\\-]{0,127}";
const RUNTIMES = { "": "ONNX Runtime", auto: "ONNX Runtime, or else PyTorch", torch: "PyTorch" };
const PRECISIONS = { "": "The model's own", tf32: "TF32", float16: "float16", bfloat16: "bfloat16", int8: "int8" };
const SIGNATURE = '[{"name": "x", "dtype": "float32", "shape": ["batch", 3, 224, 224]}]';

export function optionsForm() {
  const text = (name, placeholder, more) => html("input", { name, placeholder, spellcheck: "false", ...more });
  const nameRule = { pattern: NAME, title: "Letters, digits, dots, dashes and underscores" };
  const signature = html("textarea", { name: "signature", rows: 2, placeholder: SIGNATURE, spellcheck: "false" });
  return html(
    "form.options",
    { onsubmit: (event) => event.preventDefault(), autocomplete: "off" },
    field("Name", text("name", "From the file's name", nameRule), "A name in use gets its next version."),
    field("Example inputs", arraysInput({ multiple: true, name: "example" }), ".npz, .npy or JSON. All are verified."),
    field("Runtime", select({ name: "runtime" }, RUNTIMES)),
    field("Precision", select({ name: "precision" }, PRECISIONS)),
    field("Opset", text("opset", "Default", { inputmode: "numeric" })),
    field("Method", text("method", "forward")),
    field("Signature", signature, "A number fixes an axis, and a name frees it."),
  );
}

/** What was filled in, as the body of a request. */
export function filledIn(form) {
  const body = new FormData();
  for (const [name, value] of new FormData(form)) if (value.name ?? value.trim()) body.append(name, value);
  return body;
}

/** A model's name that the service takes, or "" if the file's name gives none. */
export function nameFrom(filename) {
  const stem = filename
    .replace(/\.[^.]*$/, "")
    .normalize("NFD")
    .replace(/\p{M}/gu, "");
  const name = stem
    .replace(/[^\w.-]+/g, "-")
    .replace(/^[._-]+|-+$/g, "")
    .slice(0, 120);
  return /^[0-9a-f]{16}$/i.test(name) ? "" : name;
}
