// What can be done with a model: downloading it as ONNX or C++, making its gradient, and deleting it.

import { modelPath, postJson, request, requestJson } from "../api.js";
import { ask } from "../dialog.js";
import { announce, button, field, fill, html, icon, iconButton } from "../dom.js";
import { titleOf } from "../format.js";
import { freeName, linkTo, refreshLibrary } from "../library.js";
import { problemCard } from "../problem.js";
import { save } from "../saving.js";

/** A plain link could not carry the API key. The reply's file name tells only the extension, since it names the id. */
async function download(model, route, signal) {
  const { blob, filename } = await request(`${modelPath(model.id)}/${route}`, { signal });
  save(blob, `${titleOf(model).name}.${filename.split(".").at(-1)}`);
}

function onnxButton(model, notices) {
  const label = "Download ONNX";
  const element = button(label, onclick, { symbol: "download", look: "primary" });
  async function onclick() {
    if (element.ariaDisabled) return;
    fill(notices);
    fill(element, html("span.spinner"), label).ariaDisabled = "true";
    await download(model, "onnx").catch((error) => fill(notices, problemCard(error)));
    fill(element, icon("download"), label).ariaDisabled = null;
  }
  return element;
}

function askForHeader(model) {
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
    action: (signal) => download(model, `cpp?${new URLSearchParams({ namespace: namespace.value.trim() })}`, signal),
  });
}

/** `chosen` gives undefined while all are ticked, which leaves the choice to the service. */
function checklist(legend, ports) {
  const names = ports.filter(({ dtype, role }) => dtype.includes("float") && !role).map(({ name }) => name);
  const boxes = names.map(() => html("input", { type: "checkbox", checked: true }));
  const rows = names.map((name, index) => html("label.row", {}, boxes[index], html("code", {}, name)));
  return {
    element: html(
      "fieldset",
      {},
      html("legend", {}, legend),
      rows.length ? rows : html("small", {}, "None is a float."),
    ),
    chosen: () => (boxes.every((box) => box.checked) ? undefined : names.filter((_, index) => boxes[index].checked)),
  };
}

function askForGradient(model) {
  const [outputs, inputs] = [checklist("Of these outputs", model.outputs), checklist("By these inputs", model.inputs)];
  const name = html("input", { value: freeName(`${titleOf(model).name.slice(0, 100)}-gradient`), spellcheck: "false" });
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
      field("Name", name),
    ],
    confirm: "Make the gradient model",
    working: "Differentiating and verifying…",
    async action(signal) {
      const wanted = JSON.stringify({ inputs: inputs.chosen(), outputs: outputs.chosen(), name: name.value });
      const { id } = await requestJson(`${modelPath(model.id)}/gradient`, { ...postJson(wanted), signal });
      refreshLibrary();
      location.hash = linkTo(id);
    },
  });
}

function askToDelete(model) {
  const { name } = titleOf(model);
  const names = model.names.length ? `, and so will ${model.names.join(", ")}` : "";
  ask({
    title: `Delete ${name}?`,
    body: html("p", {}, `The model ${model.id} will be gone${names}. This cannot be undone.`),
    confirm: "Delete",
    look: "danger",
    async action() {
      await request(modelPath(model.id), { method: "DELETE" });
      announce(`${name} is deleted.`);
      refreshLibrary();
      location.hash = "#/";
    },
  });
}

/** A failed download is shown in `notices`. */
export function actionsOf(model, notices) {
  const isUsable = model.verification.status !== "withdrawn";
  const hasOnnx = isUsable && model.runtime !== "torch";
  const hasGradient = isUsable && model.source.format !== "onnx";
  return html(
    "div.row.actions",
    {},
    hasOnnx && onnxButton(model, notices),
    hasOnnx && button("C++ header", () => askForHeader(model), { symbol: "code" }),
    hasGradient && button("Gradient", () => askForGradient(model), { symbol: "gradient" }),
    iconButton("trash", "Delete the model", () => askToDelete(model)),
  );
}
