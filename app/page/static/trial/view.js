// The panel for trying a model on text, photos, or generated, pasted or uploaded tensors.

import { request } from "../api.js";
import { Background } from "../background.js";
import { announce, busy, button, fill, html, whenShown } from "../dom.js";
import { holdsArrays, isImage } from "../files.js";
import { onKeyChange } from "../key.js";
import { problemCard } from "../widgets/problem.js";
import { tabs } from "../widgets/tabs.js";
import { requestOf } from "./calls.js";
import { outputsCard } from "./outputs.js";
import { snippets } from "./snippets.js";
import { sourcesOf } from "./sources.js";

const PAUSE_MS = 150;
const NO_IMAGES = {
  code: "invalid_input",
  message: "This model takes no photos. Convert its file again with a preprocessor or an image preset, under Options.",
};

/** `items` are the graph's. `signal` tells that the user has left. `take(files)` tells whether they were inputs. */
export function trialView(model, items, signal) {
  let [pause, running] = [null, null];
  const sources = sourcesOf(model, items, onChange);
  const panels = Object.fromEntries(Object.entries(sources).map(([label, { element }]) => [label, element]));
  const switcher = tabs("Source of the inputs", panels, { onChoose });
  const callOf = async () => sources[switcher.current].call();
  const [code, outcome] = [snippets(callOf), html("div.outcome")];
  const digests = new Background(new URL("digest-worker.js", import.meta.url));
  const { shuffle } = sources.Generate;

  /** A result never stays under other inputs than its own. */
  function onChange({ isReady } = {}) {
    stop();
    clearTimeout(pause);
    pause = setTimeout(code.refresh, PAUSE_MS);
    if (isReady) run();
  }

  function onChoose(label) {
    shuffle.hidden = label !== "Generate";
    sources[label].open?.();
    onChange();
  }

  function take(files) {
    const label = files.every(isImage) ? "Photo" : files.every(holdsArrays) && "Upload";
    if (sources[label]) {
      switcher.choose(label);
      sources[label].take(files);
    } else if (label) {
      stop();
      fill(outcome, problemCard(NO_IMAGES));
    }
    return Boolean(label);
  }

  function stop() {
    digests.stop();
    running?.abort();
    fill(outcome);
  }

  async function run() {
    stop();
    const own = (running = new AbortController());
    fill(outcome, html("div.card.row", {}, busy("Running…"), button("Stop", stop)));
    try {
      const call = await callOf();
      const [options, started] = [requestOf(call), performance.now()];
      const { blob } = await request("infer", { ...options, signal: own.signal });
      const milliseconds = performance.now() - started;
      const digest = await digests.run({ blob, isPooled: Boolean(model.processing?.pooling) });
      fill(outcome, outputsCard(digest, blob, milliseconds, call.items));
      announce("The results are in.");
    } catch (error) {
      if (!own.signal.aborted) fill(outcome, problemCard(error));
    }
  }

  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && run();
  signal.addEventListener("abort", stop);
  shuffle.hidden = switcher.current !== "Generate";
  const element = html(
    "div.trial.stack",
    { onkeydown },
    html(
      "section.card.stack",
      { "aria-label": "Inputs to try" },
      html("header.row", {}, html("h2", {}, "Inputs"), switcher.list),
      Object.values(panels),
      html("div.row", {}, button("Run", run, { symbol: "play", look: "primary" }), shuffle),
    ),
    outcome,
    code.element,
  );
  whenShown(element, code.refresh);
  onKeyChange(code.refresh, signal);
  return { element, take };
}
