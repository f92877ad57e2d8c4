// Tells a whole request from bare inputs. The JSON is parsed only to see its fields, and is sent as it was written.

import { modelPath, Problem, requestJson } from "../api.js";

const INPUT_FIELDS = ["inputs", "text", "images"];
const MAY_BE_REQUEST = /"(model|outputs|timeout|text|images|top_k|truncate|sequence)"\s*:/;
const STRING_OR_NON_FINITE = /("[^"\\]*(?:\\.[^"\\]*)*")|NaN|-?Infinity/g;

function fieldsOf(text) {
  try {
    return JSON.parse(text.replace(STRING_OR_NON_FINITE, (_, string) => string ?? "0"));
  } catch {
    return {}; // the service says what is wrong with it
  }
}

/** Resolves to the call for a whole request, or to null. A request for another model is refused. */
export async function wholeRequest(text, model) {
  const fields = text.startsWith("{") && MAY_BE_REQUEST.test(text) ? fieldsOf(text) : {};
  // The model's own inputs may have the names of a request's fields.
  const [keys, own] = [Object.keys(fields), model.inputs.flatMap(({ name }) => [name, name.split(".")[0]])];
  if (!keys.some((key) => INPUT_FIELDS.includes(key)) || keys.every((key) => own.includes(key))) return null;
  if (!("model" in fields)) return { body: `{"model": "${model.id}", ${text.slice(1)}` };
  if ([model.id, ...model.names].includes(fields.model)) return { body: text };
  const named = await requestJson(modelPath(fields.model)).catch(() => null);
  if (named?.id === model.id) return { body: text };
  const detail = `The request is for ${JSON.stringify(fields.model)}, not this model. Open it, or remove "model".`;
  throw new Problem({ code: "bad_request", detail });
}
