// A call of /infer: as the page sends it, and as curl and Python would.
//
// A call has the `model` and one of: generated `inputs`, pasted `text`, or a `file`. Pasted text is never parsed here,
// so it keeps every digit.

import { addressOf, postJson } from "../api.js";
import { currentKey } from "../key.js";

/** A long body is piped from the shell's built-in `printf`, whose arguments have no length limit. */
const LONGEST_ARGUMENT = 20_000;

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

export function requestOf({ model, inputs, text, file }) {
  if (inputs) return postJson(JSON.stringify({ model, inputs }));
  const body = new FormData();
  body.set("model", model);
  body.set("inputs", file ?? new Blob([text]));
  return { method: "POST", body };
}

export function curlOf({ model, inputs, text, file }) {
  const data = inputs ? JSON.stringify({ model, inputs }) : text;
  const isPiped = data?.length > LONGEST_ARGUMENT;
  const lines = [`curl -sS ${quoted(addressOf("infer"))}`];
  if (currentKey()) lines.push('-H "Authorization: Bearer $GRAPHFERRY_API_KEY"');
  if (inputs) lines.push("-H 'Content-Type: application/json'", `-d ${isPiped ? "@-" : quoted(data)}`);
  else if (file) lines.push(`-F model=${model}`, `-F ${quoted(`inputs=@"./${file.name.replace(/["\\]/g, "\\$&")}"`)}`);
  else lines.push(`-F model=${model}`, isPiped ? "-F 'inputs=<-'" : `--form-string ${quoted(`inputs=${data}`)}`);
  return (isPiped ? `printf %s ${quoted(data)} |\n` : "") + lines.join(" \\\n  ");
}

/** JSON's strings and numbers are Python's too. */
function literal(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (Array.isArray(value)) return `[${value.map(literal).join(", ")}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  return `{${Object.entries(value)
    .map((pair) => pair.map(literal).join(": "))
    .join(", ")}}`;
}

export function pythonOf({ model, inputs, text, file }) {
  const given = file ? `open(${literal(file.name)}, "rb")` : inputs ? literal(inputs) : `${literal(text)}.encode()`;
  const parts = [
    literal(addressOf("infer")),
    currentKey() && 'headers={"Authorization": "Bearer " + os.environ["GRAPHFERRY_API_KEY"]}',
    inputs ? `json={"model": "${model}", "inputs": inputs}` : `data={"model": "${model}"}`,
    !inputs && 'files={"inputs": inputs}',
    "timeout=None",
  ];
  return [
    currentKey() ? "import os\n\nimport httpx\n" : "import httpx\n",
    `inputs = ${given}`,
    `reply = httpx.post(\n${parts
      .filter(Boolean)
      .map((part) => `    ${part},\n`)
      .join("")})`,
    "print(reply.json())",
  ].join("\n");
}
