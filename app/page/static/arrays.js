// Files that hold a model's arguments.

import { html } from "./dom.js";

const EXTENSIONS = [".npz", ".npy", ".json"];

export const holdsArrays = (file) => EXTENSIONS.some((extension) => file?.name.toLowerCase().endsWith(extension));
export const arraysInput = (attributes) => html("input", { type: "file", accept: EXTENSIONS.join(), ...attributes });
