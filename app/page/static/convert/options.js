// The fields of /convert other than the model itself. The form holds all that is sent, and a list shows what is set.

import { button, field, fill, html, iconButton, nameInput, select } from "../dom.js";
import { arraysInput, setFiles } from "../files.js";
import { shorten } from "../format.js";
import { onCatalogueChange, versionsOf } from "../library/catalogue.js";

const RUNTIMES = { "": "ONNX Runtime", auto: "ONNX Runtime, or else PyTorch", torch: "PyTorch" };
const PRECISIONS = { "": "The model's own", tf32: "TF32", float16: "float16", bfloat16: "bfloat16", int8: "int8" };
const POOLINGS = {
  "": "None",
  mean: "Mean of the tokens",
  cls: "First token",
  last: "Last token",
  model: "The model's own",
};
const PRESETS = { "": "None", imagenet: "ImageNet" };
const SIGNATURE = '[{"name": "x", "dtype": "float32", "shape": ["batch", 3, 224, 224]}]';
const STATE = '{"past": "present"}';

const isFile = (control) => control.type === "file";
const shown = (control) =>
  isFile(control) ? [...control.files].map(({ name }) => name).join(", ") : control.value.trim();
const fieldName = (control) => (control.name === "preset" ? "preprocessor" : control.name);
const described = (control) => `${fieldName(control)} ${shorten(shown(control), 48)}`;

function fields() {
  const text = (name, placeholder, more) => html("input", { name, placeholder, spellcheck: "false", ...more });
  const file = (name) => html("input", { type: "file", name });
  const signature = html("textarea", { name: "signature", rows: 2, placeholder: SIGNATURE, spellcheck: "false" });
  const name = nameInput({ name: "name", placeholder: "From the file's name" });
  return [
    field("Name", name, "A name in use gets its next version."),
    field(
      "Example inputs",
      arraysInput({ multiple: true, name: "example" }),
      ".npz, .npy, CSV or JSON. All are verified.",
    ),
    field("Runtime", select({ name: "runtime" }, RUNTIMES)),
    field("Precision", select({ name: "precision" }, PRECISIONS)),
    field("Opset", text("opset", "Default", { inputmode: "numeric" })),
    field("Method", text("method", "forward")),
    html("div.wide", {}, field("Signature", signature, "A number fixes an axis, and a name frees it.")),
    html(
      "div.wide",
      {},
      field("State", text("state", STATE), "For sequences: each input, and the output that feeds it."),
    ),
    html("h2.eyebrow.wide", {}, "Text, images and labels"),
    field("Tokenizer", file("tokenizer"), "With a tokenizer.json, the model takes text."),
    field("Token limit", text("max_tokens", "The model's own limit", { inputmode: "numeric" })),
    field("Preprocessor", file("preprocessor"), "With a preprocessor_config.json, it takes images."),
    field("Image preset", select({ name: "preset" }, PRESETS), "In place of that file."),
    field("Labels", file("labels"), "One on each line, or a config.json with id2label."),
    field("Pooling", select({ name: "pooling" }, POOLINGS), "Makes it an embedding model."),
  ];
}

/** The options that were sent with a file belong to it, until the user sets them again. Another file goes without. */
export class OptionsForm {
  #form = html("form.options", { onsubmit: (event) => event.preventDefault(), autocomplete: "off" }, fields());
  #controls = [...this.#form.elements];
  #list = html("section.stack.chosen", { "aria-label": "Options that are set" });
  #owner = "";
  #owned = new Set();
  #details = html(
    "details.card",
    {},
    html("summary", {}, "Options", html("small", {}, "name, examples, precision, tokenizer, preprocessor, labels")),
    this.#form,
  );
  element = html("div.stack.settings", {}, this.#list, this.#details);

  constructor() {
    this.#form.addEventListener("input", ({ target }) => this.#changed(target));
    onCatalogueChange(() => this.#draw());
    this.#draw();
  }

  #filled = () => this.#controls.filter(shown);

  /** `values` has text, or a list of files, by field. "" clears one. */
  set(values) {
    for (const control of this.#controls.filter(({ name }) => name in values)) {
      if (isFile(control)) setFiles(control, values[control.name]);
      else control.value = values[control.name];
      this.#changed(control);
    }
  }

  #changed(control) {
    this.#owned.delete(control);
    const rivals = this.#filled().filter((other) => other !== control && fieldName(other) === fieldName(control));
    if (shown(control)) for (const rival of rivals) rival.value = "";
    this.#draw();
  }

  /** The request's body, less the model. */
  body() {
    const body = new FormData();
    for (const control of this.#filled()) {
      for (const value of isFile(control) ? control.files : [control.value]) body.append(fieldName(control), value);
    }
    return body;
  }

  /** What can be kept through a reload: the `texts` by field, and only the names of the `files`. */
  snapshot() {
    const texts = this.#filled().filter((control) => !isFile(control));
    const files = this.#filled().filter(isFile).map(shown);
    return { texts: Object.fromEntries(texts.map(({ name, value }) => [name, value])), files };
  }

  belongTo(filename) {
    [this.#owner, this.#owned] = [filename, new Set(this.#filled())];
    this.#draw();
  }

  /** Clears those that belong to the last file, and lists them. */
  release() {
    const owned = this.#filled().filter((control) => this.#owned.has(control));
    const texts = owned.map(described);
    this.set(Object.fromEntries(owned.map(({ name }) => [name, ""])));
    return texts;
  }

  #chip(control) {
    const isVersion = control.name === "name" && versionsOf(control.value.trim()).length > 0;
    return html(
      isVersion ? "li.caution" : "li",
      { title: shown(control) },
      html("span", {}, described(control), isVersion && ", as its next version"),
      iconButton("close", `Remove ${fieldName(control)}`, () => this.set({ [control.name]: "" })),
    );
  }

  #draw() {
    const filled = this.#filled();
    const keep = button("Keep them for the next file", () => this.#keep(), { look: "link" });
    this.#list.hidden = !filled.length;
    fill(
      this.#list,
      html(
        "ul.row.chips",
        {},
        filled.map((control) => this.#chip(control)),
      ),
      filled.some((control) => this.#owned.has(control)) &&
        html("small", {}, `The options of ${this.#owner} will not apply to another file. `, keep),
    );
  }

  #keep() {
    this.#owned.clear();
    this.#draw();
  }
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
