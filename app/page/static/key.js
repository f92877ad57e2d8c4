// The API key. It is kept for as long as the tab, and is sent only in the Authorization header.

import { field, html } from "./dom.js";
import { ask } from "./widgets/dialog.js";

const SLOT = "graphferry.key";
const changes = new EventTarget();
let question = null;

export const currentKey = () => sessionStorage.getItem(SLOT) ?? "";
export const onKeyChange = (listener, signal) => changes.addEventListener("change", listener, { signal });

/** Resolves to whether the user answered. Requests that are refused together share one dialog. */
export function askForKey(refusal = "") {
  question ??= prompt(refusal).finally(() => (question = null));
  return question;
}

function prompt(refusal) {
  const input = html("input", {
    type: "password",
    autocomplete: "off",
    value: currentKey(),
    pattern: "[ -~]*",
    title: "Plain ASCII characters",
  });
  const answer = ask({
    title: "API key",
    body: [
      refusal && html("p.refusal", { role: "alert" }, refusal),
      field("Key", input, "The service's --api-key or --infer-key. It is forgotten when you close this tab."),
    ],
    confirm: "Use this key",
    action() {
      sessionStorage.setItem(SLOT, input.value.trim().replace(/^Bearer\s+/i, ""));
      changes.dispatchEvent(new Event("change"));
    },
  });
  input.select();
  return answer;
}
