// Tells what a chosen or dropped file is for, by its name.

import { html } from "./dom.js";

const ARRAYS = [".npz", ".npy", ".json", ".csv", ".tsv"];
const PROCESSING = {
  tokenizer: /tokenizer\.json$/i,
  preprocessor: /preprocessor_config\.json$/i,
  labels: /^config\.json$|(label|class|synset).*\.txt$/i,
};

export const holdsArrays = (file) => ARRAYS.some((extension) => file.name.toLowerCase().endsWith(extension));
export const isImage = (file) => file.type.startsWith("image/") || /\.(jpe?g|png|webp|gif|bmp|tiff?)$/i.test(file.name);
export const arraysInput = (attributes) => html("input", { type: "file", accept: ARRAYS.join(), ...attributes });

/** The field of /convert that a file beside the model belongs in, or "model". */
export const fieldOf = (file) =>
  Object.keys(PROCESSING).find((name) => PROCESSING[name].test(file.name)) ?? (holdsArrays(file) ? "example" : "model");

export function setFiles(input, files) {
  const transfer = new DataTransfer();
  for (const file of files) transfer.items.add(file);
  input.files = transfer.files;
}
