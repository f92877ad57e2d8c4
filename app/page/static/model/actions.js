// What can be done with a model: downloading it as ONNX or C++, making its gradient, and deleting it.

import { modelPath, request, requestJson, withJson } from "../api.js";
import { button, field, fill, html, icon, iconButton } from "../dom.js";
import { entryFor, linkTo, refreshCatalogue } from "../library/catalogue.js";
import { askToDelete, nameField } from "../library/names.js";
import { save } from "../saving.js";
import { ask } from "../widgets/dialog.js";
import { problemCard } from "../widgets/problem.js";
import { obstacleToHeader } from "./header.js";

const floatNames = (ports) =>
  ports.filter(({ dtype, role }) => dtype.includes("float") && !role).map(({ name }) => name);

/** A plain link could not carry the API key. The reply's file name tells only the extension, since it names the id. */
async function download(model, entry, route, signal) {
  const { blob, filename } = await request(`${modelPath(model.id)}/${route}`, { signal });
  save(blob, `${entry.name}.${filename.split(".").at(-1)}`);
}

function onnxButton(model, entry, notices) {
  const label = "Download ONNX";
  const element = button(label, onclick, { symbol: "download", look: "primary" });
  async function onclick() {
    if (element.ariaDisabled) return;
    fill(notices);
    fill(element, html("span.spinner"), label).ariaDisabled = "true";
    await download(model, entry, "onnx").catch((error) => fill(notices, problemCard(error)));
    fill(element, icon("download"), label).ariaDisabled = null;
  }
  return element;
}

function askForHeader(model, entry) {
  const namespace = html("input", { value: "graphferry", required: true, spellcheck: "false" });
  ask({
    title: "C++ header",
    body: [
      html(
        "p.muted",
        {},
        "One C++17 file with no dependency, for small float32 models whose only free axis is the batch.",
      ),
      field("Namespace", namespace),
    ],
    confirm: "Download the header",
    working: "Writing the header…",
    async action(signal) {
      const query = new URLSearchParams({ namespace: namespace.value.trim() });
      await download(model, entry, `cpp?${query}`, signal).catch((error) => {
        // The code also stands for sizes, dtypes and free axes, and the detail lists them all.
        const reworded = { heading: "This model cannot be a C++ header", unsupported: [] };
        throw Object.assign(error, error.code === "unsupported_op" && reworded);
      });
    },
  });
}

/** `chosen` gives undefined while all are ticked, which leaves the choice to the service. */
function checklist(legend, ports) {
  const names = floatNames(ports);
  const boxes = names.map(() => html("input", { type: "checkbox", checked: true }));
  const rows = names.map((name, index) => html("label.row", {}, boxes[index], html("code", {}, name)));
  return {
    element: html("fieldset", {}, html("legend", {}, legend), rows),
    chosen: () => (boxes.every((box) => box.checked) ? undefined : names.filter((_, index) => boxes[index].checked)),
  };
}

async function askForGradient(model, entry) {
  await refreshCatalogue();
  const [outputs, inputs] = [checklist("Of these outputs", model.outputs), checklist("By these inputs", model.inputs)];
  const name = nameField(`${entry.name.slice(0, 100)}-gradient`);
  ask({
    title: "Gradient model",
    body: [
      html(
        "p.muted",
        {},
        "A new ONNX model. It takes the inputs and an upstream gradient for each output, and returns the inputs' gradients.",
      ),
      outputs.element,
      inputs.element,
      name.element,
    ],
    confirm: "Make the gradient model",
    working: "Differentiating and verifying…",
    async action(signal) {
      const wanted = JSON.stringify({ inputs: inputs.chosen(), outputs: outputs.chosen(), ...name.fields() });
      const made = await requestJson(`${modelPath(model.id)}/gradient`, { ...withJson(wanted), signal });
      location.hash = linkTo(entryFor(made, name.input.value).reference);
    },
  });
}

/** `entry` is what the model is on show as. A failed download is shown in `notices`. */
export function actionsOf(model, entry, notices) {
  const isUsable = model.verification.status !== "withdrawn";
  const hasFloats = [model.inputs, model.outputs].every((ports) => floatNames(ports).length > 0);
  const hasGradient = isUsable && model.source.format !== "onnx" && !model.gradient && hasFloats;
  return html(
    "div.row.actions",
    {},
    isUsable && model.runtime !== "torch" && onnxButton(model, entry, notices),
    isUsable && !obstacleToHeader(model) && button("C++ header", () => askForHeader(model, entry), { symbol: "code" }),
    hasGradient && button("Gradient", () => askForGradient(model, entry), { symbol: "gradient" }),
    iconButton("trash", "Delete the model", () => askToDelete(model, entry)),
  );
}
