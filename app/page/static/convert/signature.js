// A form for the `signature` that `inputs_required` offers.

import { button, field, html, select } from "../dom.js";

const DTYPES = ["float32", "float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"];
const NUMBERS = { int: "int64", float: "float64", bool: "bool" };

/** Takes `batch, 3, 224` as people write it: with brackets or quotes, or with spaces or `x` between the sizes. */
function parseShape(text) {
  const axes = text
    .replace(/(?<=\d)x(?=\d)/g, " ")
    .split(/[\s,;×()[\]"']+/)
    .filter((axis) => axis && axis !== "x");
  return axes.map((axis) => (/^(\?|None|null)$/.test(axis) ? null : /^-?\d+$/.test(axis) ? Number(axis) : axis));
}

/** An entry whose name ends in a dot is a part of an argument, and the user gives its key. */
function row({ name, dtype, shape }, type, isOptional) {
  const key = name.endsWith(".") && html("input", { required: true, spellcheck: "false" });
  const dtypes = select({}, Object.fromEntries([dtype, ...DTYPES].map((option) => [option, option])));
  const sizes = html("input", {
    value: shape.join(", "),
    spellcheck: "false",
    pattern: "(?!.*\\.\\.\\.).*",
    title: "Put the sizes in place of ...",
  });
  const isSent = html("input", { type: "checkbox", checked: !isOptional, onchange: () => update() });
  const legend = [html("code", {}, key ? `${name}…` : name), html("small", {}, type)];
  const element = html(
    "fieldset.argument",
    {},
    html("legend", {}, isOptional ? html("label.row", {}, isSent, legend) : html("span.row", {}, legend)),
    key && field("Key", key),
    field("Dtype", dtypes),
    field("Shape", sizes),
  );
  const update = () => (element.disabled = !isSent.checked);
  update();
  const entry = () => ({ name: key ? name + key.value : name, dtype: dtypes.value, shape: parseShape(sizes.value) });
  return { element, isSent, entry };
}

/** The service offers no entry for an argument that is optional, or whose keys it does not know. */
function argumentRows({ name, type, optional }, offered, rows) {
  const isOptional = optional || type.startsWith("Optional[");
  const hasKeys = /^(Optional\[)?(Dict|Tuple|List\[(Dict|Tuple|List))/.test(type);
  const number = NUMBERS[/(\w+)\]*$/.exec(type)?.[1]];
  const blank = {
    name: hasKeys ? `${name}.` : name,
    dtype: number ?? "float32",
    shape: number ? [] : ["batch", "..."],
  };
  const own = offered.filter((entry) => entry.name === name || entry.name.startsWith(`${name}.`));
  const entries = own.length || !(hasKeys || type.includes("Tensor")) ? own : [blank];

  function add(entry, mayLeaveOut) {
    const made = row(entry, type, mayLeaveOut);
    rows.push(made);
    return made.element;
  }

  function addKey() {
    const element = add(blank, true);
    adder.before(element);
    rows.at(-1).isSent.click();
    element.querySelector("[required]").focus();
  }

  const isOpen = /^(Optional\[)?Dict/.test(type) || entries[0] === blank;
  const adder = hasKeys && isOpen && button(`Add a key of ${name}`, addKey, { look: "link" });
  return [entries.map((entry) => add(entry, isOptional)), adder];
}

/** `onDone` gets the signature as JSON. */
export function signatureForm(problem, onDone) {
  const parts = problem.arguments.map((argument) => {
    const rows = [];
    return { rows, elements: argumentRows(argument, problem.signature, rows) };
  });
  function onsubmit(event) {
    event.preventDefault();
    // Entries go by position, so an empty one holds the place of an argument that is left out.
    const entries = parts.flatMap(({ rows }) => {
      const sent = rows.filter(({ isSent }) => isSent.checked).map(({ entry }) => entry());
      return sent.length ? sent : [{}];
    });
    onDone(JSON.stringify(entries.slice(0, entries.findLastIndex(({ name }) => name) + 1)));
  }
  return html(
    "form.stack",
    { onsubmit },
    parts.map(({ elements }) => elements),
    html("small", {}, "A number fixes an axis and a name frees it, as in: batch, 3, 224, 224"),
    html("div.row", {}, html("button.primary", {}, "Convert with this signature")),
  );
}
