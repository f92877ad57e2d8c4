// A call of /infer: as the page sends it, and as curl and Python would.
//
// A call has one of: a `json` object, a `body` of JSON as text, or the `parts` of a form, each a name with a string or
// a file. What the user pasted stays text, so it keeps every digit.

import { addressOf, withJson } from "../api.js";
import { shellQuoted } from "../format.js";
import { currentKey } from "../key.js";

/** A long body is piped from the shell's built-in `printf`, whose arguments have no length limit. */
const LONGEST_ARGUMENT = 20_000;

const isFile = (value) => value instanceof File;
const isInputs = ([name, value]) => name === "inputs" && !isFile(value);

export function requestOf({ json, body, parts }) {
  if (!parts) return withJson(body ?? JSON.stringify(json));
  const form = new FormData();
  for (const [name, value] of parts) form.append(name, isInputs([name, value]) ? new Blob([value]) : value);
  return { method: "POST", body: form };
}

export function curlOf({ json, body, parts }) {
  const data = parts ? parts.find(isInputs)?.[1] : (body ?? JSON.stringify(json));
  const isPiped = data?.length > LONGEST_ARGUMENT;
  const option = ([name, value]) => {
    if (isFile(value)) return `-F ${shellQuoted(`${name}=@"./${value.name.replace(/["\\]/g, "\\$&")}"`)}`;
    return isPiped && name === "inputs" ? "-F 'inputs=<-'" : `--form-string ${shellQuoted(`${name}=${value}`)}`;
  };
  const lines = [`curl -sS ${shellQuoted(addressOf("infer"))}`];
  if (currentKey()) lines.push('-H "Authorization: Bearer $GRAPHFERRY_API_KEY"');
  if (parts) lines.push(...parts.map(option));
  else lines.push("-H 'Content-Type: application/json'", `-d ${isPiped ? "@-" : shellQuoted(data)}`);
  return (isPiped ? `printf %s ${shellQuoted(data)} |\n` : "") + lines.join(" \\\n  ");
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

/** The arguments of `httpx.post` that hold the body, by name. */
function bodyArguments({ json, body, parts }) {
  if (json) return { json: literal(json) };
  if (body) return { content: literal(body) };
  const { files, data } = Object.groupBy(parts, (part) => (isFile(part[1]) || isInputs(part) ? "files" : "data"));
  const content = (value) => (isFile(value) ? `open(${literal(value.name)}, "rb")` : `${literal(value)}.encode()`);
  const pairs = files.map(([name, value]) => `(${literal(name)}, ${content(value)})`);
  return { data: literal(Object.fromEntries(data)), files: `[${pairs.join(", ")}]` };
}

export function pythonOf(call) {
  const headers = [
    currentKey() && '"Authorization": "Bearer " + os.environ["GRAPHFERRY_API_KEY"]',
    call.body && '"Content-Type": "application/json"',
  ].filter(Boolean);
  const named = { ...(headers[0] && { headers: `{${headers.join(", ")}}` }), ...bodyArguments(call), timeout: "None" };
  return [
    currentKey() ? "import os\n\nimport httpx\n" : "import httpx\n",
    "reply = httpx.post(",
    `    ${literal(addressOf("infer"))},`,
    ...Object.entries(named).map(([name, value]) => `    ${name}=${value},`),
    ")",
    "print(reply.json())",
  ].join("\n");
}
