// The stages of a conversion, with the one that it has reached.

import { announce, button, html, icon } from "../dom.js";

const STAGES = {
  upload: ["Upload", "Sending the file"],
  recognise: ["Recognise", "Finding out what kind of file it is"],
  export: ["Export", "Loading the model and finding its inputs"],
  lower: ["Convert", "Turning its operators into ONNX"],
  verify: ["Verify", "Comparing its results with the original's"],
  tune: ["Tune", "Preparing it to be served"],
};
const WAITING = { queued: "Waiting for a free converter", running: "Starting the converter" };

export function progressCard(filename, onCancel) {
  const steps = Object.values(STAGES).map(([label]) => html("li", {}, html("span.mark", {}, icon("check")), label));
  const [activity, clock, started] = [html("span"), html("span.clock"), performance.now()];
  const element = html(
    "section.card.progress.stack",
    { "aria-label": "Progress" },
    html("header.row", {}, html("h2", {}, filename), button("Cancel", onCancel)),
    html("ol.stages", {}, steps),
    html("p.row.muted", {}, activity, clock),
  );
  let reached = null;

  /** `stage` is the job's stage or, where it has none, its status. `share` is that of the upload. */
  function show(stage, share) {
    clock.textContent = `${Math.floor((performance.now() - started) / 1000)} s`;
    // A job has no stage before the converter's work, and none after it.
    if (stage in WAITING && reached in STAGES && reached !== "upload") return;
    const text = STAGES[stage]?.[1] ?? WAITING[stage] ?? stage;
    activity.textContent = share === undefined ? text : `${text}: ${Math.floor(share * 100)}%`;
    if (stage !== reached) announce(text);
    reached = stage;
    const position = stage in STAGES ? Object.keys(STAGES).indexOf(stage) : 1;
    steps.forEach((step, index) => {
      step.classList.toggle("done", index < position);
      step.ariaCurrent = index === position ? "step" : null;
    });
  }

  show("upload");
  return { element, show };
}
