// The controls for generated inputs: a size for each dynamic axis, and a kind of values for each input.

import { Problem } from "../api.js";
import { button, field, fill, html, select } from "../dom.js";
import { count, shapeText } from "../format.js";
import { chooseSizes, isCount, unmet } from "./sizes.js";
import { FILLS, lengthOf, shapeOf, tableRows, usualFill, valueOf } from "./values.js";

const MAX_VALUES = 2_000_000;
const MAX_EDITED = 512;

function inputRow(port, item, onchange) {
  const choices = { ...(isCount(port) ? { random: "As above" } : FILLS), ...(port.optional && { absent: "Left out" }) };
  const choice = select({ "aria-label": `Values of ${port.name}`, onchange }, choices);
  choice.value = usualFill(port) in choices ? usualFill(port) : "random";
  const shape = html("small");
  const element = html("li", {}, html("div", {}, html("code", {}, port.name), shape), choice);
  return { port, choice, shape, element, rows: tableRows(item) };
}

/** `items` are the graph's. `inputs()` gives the inputs, which stay the same until the user changes something. */
export function generator(model, items, onChange) {
  const { sizes, conditions } = chooseSizes(model);
  const rows = model.inputs.map((port, position) => inputRow(port, items[0].children[position], renew));
  const caution = html("p.refusal", { role: "status" });
  let made = null;

  function sizeField([name, size]) {
    const oninput = () => {
      sizes.set(name, Number.isInteger(input.valueAsNumber) && input.valueAsNumber >= 0 ? input.valueAsNumber : null);
      renew();
    };
    const input = html("input", { type: "number", min: 0, value: size, oninput });
    return field(name, input);
  }

  const blank = () => [...sizes.keys()].filter((name) => sizes.get(name) === null);

  function describe() {
    for (const { port, shape } of rows) fill(shape, `${port.dtype} · ${shapeText(shapeOf(port, sizes))}`);
    if (blank().length) return fill(caution, `Give a whole number for ${blank().join(" and ")}.`);
    fill(
      caution,
      unmet(conditions, sizes).map(({ text }) => `The model needs ${text}. `),
    );
  }

  function renew() {
    made = null;
    describe();
    onChange();
  }

  const sent = () => rows.filter(({ choice }) => choice.value !== "absent");
  const total = () => sent().reduce((sum, { port }) => sum + lengthOf(port, sizes), 0);
  const inputs = () => (made ??= generate());

  function generate() {
    if (blank().length) throw new Problem({ code: "bad_request", detail: caution.textContent });
    if (total() > MAX_VALUES) {
      const detail = `The page generates up to ${count(MAX_VALUES, "value")}. Choose smaller sizes, or upload a file.`;
      throw new Problem({ code: "too_large", detail });
    }
    return Object.fromEntries(
      sent().map(({ port, choice, rows }) => [port.name, valueOf(port, sizes, choice.value, rows)]),
    );
  }

  describe();
  return {
    element: html(
      "div.stack",
      {},
      sizes.size > 0 && html("div.sizes", {}, [...sizes].map(sizeField)),
      caution,
      html(
        "ul.generated",
        {},
        rows.map(({ element }) => element),
      ),
    ),
    shuffle: button("New values", renew, { look: "quiet" }),
    inputs,
    /** The inputs as JSON, if they are few enough to edit. */
    sample: () => (blank().length || total() > MAX_EDITED ? "" : JSON.stringify(inputs())),
  };
}
