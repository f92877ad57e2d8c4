// A form for the `signature` that `inputs_required` offers.

import { field, html, select } from "../dom.js";

const DTYPES = ["float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"];

/** Takes `batch, 3, 224` as people write it: with brackets or quotes, or with spaces or `x` between the sizes. */
function parseShape(text) {
  const axes = text
    .replace(/(?<=\d)x(?=\d)/g, " ")
    .split(/[\s,;×()[\]"']+/)
    .filter((axis) => axis && axis !== "x");
  return axes.map((axis) => (/^(\?|None|null)$/.test(axis) ? null : /^-?\d+$/.test(axis) ? Number(axis) : axis));
}

function row({ name, dtype, shape }, { type, optional } = {}) {
  const dtypes = select({}, Object.fromEntries([dtype, ...DTYPES].map((option) => [option, option])));
  const sizes = html("input", {
    value: shape.join(", "),
    spellcheck: "false",
    pattern: "(?!.*\\.\\.\\.).*",
    title: "Put the sizes in place of ...",
  });
  const isSent = html("input", { type: "checkbox", checked: !optional, onchange: () => update() });
  const legend = [html("code", {}, name), html("small", {}, type)];
  const element = html(
    "fieldset.argument",
    {},
    html("legend", {}, optional ? html("label.row", {}, isSent, legend) : html("span.row", {}, legend)),
    field("Dtype", dtypes),
    field("Shape", sizes),
  );
  const update = () => (element.disabled = !isSent.checked);
  update();
  return {
    element,
    entry: () => (isSent.checked ? { name, dtype: dtypes.value, shape: parseShape(sizes.value) } : {}),
  };
}

/** `onDone` gets the signature as JSON. */
export function signatureForm(problem, onDone) {
  const argumentOf = (entry) => problem.arguments?.find(({ name }) => name === entry.name);
  const rows = problem.signature.map((entry) => row(entry, argumentOf(entry)));
  function onsubmit(event) {
    event.preventDefault();
    const entries = rows.map(({ entry }) => entry());
    onDone(JSON.stringify(entries.slice(0, entries.findLastIndex(({ name }) => name) + 1)));
  }
  return html(
    "form.stack",
    { onsubmit },
    rows.map(({ element }) => element),
    html("small", {}, "A number fixes an axis and a name frees it, as in: batch, 3, 224, 224"),
    html("div.row", {}, html("button.primary", {}, "Convert with this signature")),
  );
}
