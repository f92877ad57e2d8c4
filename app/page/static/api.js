// Requests to the service. Addresses are relative, so the page also works under a proxy's prefix.

import { parseExactly } from "./json.js";
import { askForKey, currentKey } from "./key.js";

/** The service's `application/problem+json`, or the like of it for a failure on the way. */
export class Problem extends Error {
  constructor(fields) {
    super(fields.detail);
    Object.assign(this, fields);
  }
}

export const addressOf = (path) => new URL(path, document.baseURI).href;
export const modelPath = (reference) => `models/${encodeURIComponent(reference)}`;

/** Only XMLHttpRequest reports an upload's progress over HTTP/1.1. */
function transmit(path, key, { method = "GET", body, headers = {}, signal, onUpload }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const exchange = new XMLHttpRequest();
    exchange.open(method, path);
    exchange.responseType = "blob";
    for (const [name, value] of Object.entries(headers)) exchange.setRequestHeader(name, value);
    if (key) exchange.setRequestHeader("Authorization", `Bearer ${key}`);
    if (onUpload) exchange.upload.onprogress = (event) => onUpload(event.loaded / event.total);
    signal?.addEventListener("abort", () => exchange.abort());
    exchange.onload = () => resolve(exchange);
    exchange.onabort = () => reject(new DOMException("Cancelled", "AbortError"));
    exchange.onerror = () => {
      const upload = body instanceof FormData ? " If it is, a file may be too large for it, or may have changed." : "";
      const detail = `Check that the service is running, and try again.${upload}`;
      reject(new Problem({ code: "unreachable", detail }));
    };
    exchange.send(body);
  });
}

async function problemOf({ response, status, statusText }) {
  if (response.type.startsWith("application/problem+json")) return new Problem(parseExactly(await response.text()));
  const detail = `Something between this page and the service answered ${status} ${statusText}.`;
  return new Problem({ status, code: status === 413 ? "too_large" : "unreachable", detail });
}

/** Resolves to the reply's `blob`, `status` and `filename`. It asks for a key if one is needed and it `mayAsk`. */
export async function request(path, { mayAsk = true, ...options } = {}) {
  for (;;) {
    const key = currentKey();
    const reply = await transmit(path, key, options);
    if (reply.status < 400) {
      const filename = /filename="([^"]+)"/.exec(reply.getResponseHeader("Content-Disposition"))?.[1];
      return { blob: reply.response, status: reply.status, filename };
    }
    const problem = await problemOf(reply);
    if (!mayAsk || (reply.status !== 401 && reply.status !== 403)) throw problem;
    const reason = reply.status === 403 ? problem.detail : key ? "The service refused that key." : "";
    if (key === currentKey() && !(await askForKey(reason))) throw problem;
  }
}

export async function requestJson(path, options) {
  const { blob } = await request(path, options);
  return parseExactly(await blob.text());
}

export const withJson = (text, method = "POST") => ({
  method,
  body: text,
  headers: { "Content-Type": "application/json" },
});
