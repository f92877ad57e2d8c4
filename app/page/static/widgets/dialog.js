// A modal question.

import { busy, button, fill, html, newId } from "../dom.js";
import { problemCard } from "./problem.js";

/**
 * Confirming runs `action(signal)`, and the dialog stays open to show its failure.
 * Resolves to whether the action succeeded before the dialog was closed.
 */
export function ask({ title, body, confirm, action, working = "Working…", look = "primary" }) {
  const [id, stop, outcome] = [newId(), new AbortController(), html("div.outcome")];
  const submit = html(`button.${look}`, {}, confirm);
  const cancel = button("Cancel", () => dialog.close());

  async function onsubmit(event) {
    event.preventDefault();
    if (submit.ariaDisabled) return;
    submit.ariaDisabled = "true";
    fill(outcome, busy(working));
    try {
      await action(stop.signal);
      dialog.close("done");
    } catch (error) {
      fill(outcome, problemCard(error));
      submit.ariaDisabled = null;
    }
  }

  const form = html("form.stack", { onsubmit }, html("h2", { id }, title), body, outcome);
  const dialog = html("dialog", { "aria-labelledby": id }, form);
  form.append(html("div.row.end", {}, cancel, submit));
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      stop.abort();
      dialog.remove();
      resolve(dialog.returnValue === "done");
    };
  });
}
