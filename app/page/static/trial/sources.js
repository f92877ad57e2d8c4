// The ways to give a model its inputs.
//
// A source has an `element`, and `call()`, which gives a call of calls.js with any `items`: its texts or image files.
// One that takes dropped files has `take(files)`.

import { Problem } from "../api.js";
import { field, fill, html, icon } from "../dom.js";
import { arraysInput, setFiles } from "../files.js";
import { generator } from "./generator.js";
import { wholeRequest } from "./pasted.js";

const [THUMBNAIL_PIXELS, MAX_THUMBNAILS, USUAL_TOP_K] = [240, 12, 5];

function missing(detail) {
  throw new Problem({ code: "bad_request", detail });
}

/** A file that the browser cannot draw, such as a TIFF, shows only its name. */
export function thumbnail(file) {
  const canvas = html("canvas", { role: "img", "aria-label": file.name });
  createImageBitmap(file, { resizeHeight: THUMBNAIL_PIXELS, resizeQuality: "medium" }).then(
    (bitmap) => {
      Object.assign(canvas, { width: bitmap.width, height: bitmap.height });
      canvas.getContext("bitmaprenderer").transferFromImageBitmap(bitmap);
    },
    () => canvas.remove(),
  );
  return html("figure.thumbnail", { title: file.name }, canvas, html("figcaption", {}, file.name));
}

/** `fields()` is empty while the service's default holds. */
function topK({ labels }) {
  const input = html("input", { type: "number", min: 1, max: labels, placeholder: USUAL_TOP_K });
  return {
    element: labels > USUAL_TOP_K && html("label.row", {}, "Labels to show", input),
    fields: () => (input.value ? { top_k: input.valueAsNumber } : {}),
  };
}

function textSource({ id, processing }, oninput) {
  const area = html("textarea.prose", { rows: 4, placeholder: "Type a sentence." });
  const [truncate, top, limit] = [html("input", { type: "checkbox" }), topK(processing), processing.text.max_tokens];
  const cut = limit && html("label.row", {}, truncate, `Cut a text at ${limit} tokens`);
  return {
    element: html(
      "div.stack",
      { oninput },
      field("Sentences", area, "Each line is one text. Ctrl and Enter runs them."),
      html("div.row.switches", {}, top.element, cut),
    ),
    call() {
      const items = area.value.split("\n").filter((line) => line.trim());
      if (!items.length) missing("Type a text first.");
      const options = { ...top.fields(), ...(truncate.checked && { truncate: true }) };
      return { json: { model: id, text: items[1] ? items : items[0], ...options }, items };
    },
  };
}

function imageSource({ id, processing }, onChange) {
  let items = [];
  const picker = html("input.unseen", { type: "file", accept: "image/*", multiple: true, "aria-label": "Image files" });
  const [top, previews] = [topK(processing), html("div.row")];
  const zone = html(
    "label.dropzone",
    {},
    picker,
    icon("upload"),
    html("strong", {}, "Drop a photo here, or ", html("span.link", {}, "choose one")),
    previews,
  );

  function take(files) {
    items = files;
    zone.classList.add("slim");
    fill(previews, items.slice(0, MAX_THUMBNAILS).map(thumbnail), items[MAX_THUMBNAILS] && `${items.length} in all`);
    onChange({ isReady: true });
  }

  picker.onchange = () => {
    if (picker.files.length) take([...picker.files]);
    picker.value = "";
  };
  return {
    element: html("div.stack", {}, zone, html("div.row.switches", { oninput: onChange }, top.element)),
    take,
    call() {
      if (!items.length) missing("Choose a photo first.");
      const images = items.map((file) => ["image", file]);
      return { parts: [["model", id], ...images, ...Object.entries(top.fields())], items };
    },
  };
}

const inputsCall = (model, inputs) => ({ parts: Object.entries({ model: model.id, inputs }) });

function pasteSource(model, oninput, sample) {
  const placeholder = `{${model.inputs.map(({ name }) => `${JSON.stringify(name)}: [...]`).join(", ")}}`;
  const area = html("textarea", { rows: 7, spellcheck: "false", placeholder, oninput });
  const hint = "Nested lists by input name, or a whole request. NaN and long integers are kept.";
  return {
    element: html("div", {}, field("Inputs as JSON", area, hint)),
    open: () => (area.value ||= sample()),
    async call() {
      const text = area.value.trim() || missing("Paste the inputs first.");
      return (await wholeRequest(text, model)) ?? inputsCall(model, text);
    },
  };
}

function uploadSource(model, onchange) {
  const input = arraysInput({ onchange });
  return {
    element: html("div", {}, field("A file of inputs", input, ".npz with arrays by input name, .npy, CSV or JSON.")),
    take(files) {
      setFiles(input, files.slice(0, 1));
      onchange();
    },
    async call() {
      const file = input.files[0] ?? missing("Choose a file first.");
      const request = /\.json$/i.test(file.name) && (await wholeRequest((await file.text()).trim(), model));
      return request || inputsCall(model, file);
    },
  };
}

/** By their tabs' labels. `items` are the graph's. `onChange` hears `isReady` if a run should follow at once. */
export function sourcesOf(model, items, onChange) {
  const generated = generator(model, items, onChange);
  return {
    ...(model.processing?.text && { Text: textSource(model, onChange) }),
    ...(model.processing?.image && { Photo: imageSource(model, onChange) }),
    Generate: { ...generated, call: () => ({ json: { model: model.id, inputs: generated.inputs() } }) },
    Paste: pasteSource(model, onChange, generated.sample),
    Upload: uploadSource(model, onChange),
  };
}
