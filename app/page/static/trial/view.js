// The panel for trying a model on generated, pasted or uploaded inputs.

import { Problem, request } from "../api.js";
import { arraysInput, holdsArrays } from "../arrays.js";
import { Background } from "../background.js";
import { announce, busy, button, field, fill, html, whenShown } from "../dom.js";
import { problemCard } from "../problem.js";
import { tabs } from "../tabs.js";
import { requestOf } from "./calls.js";
import { generator } from "./generator.js";
import { outputsCard } from "./outputs.js";
import { snippets } from "./snippets.js";

const PAUSE_MS = 150;

function missing(detail) {
  throw new Problem({ code: "bad_request", detail });
}

/** The three sources of inputs. `current()` gives the chosen one's part of a call. */
function inputSources(model, items, onChange) {
  const generated = generator(model, items, onChange);
  const placeholder = `{${model.inputs.map(({ name }) => `${JSON.stringify(name)}: [...]`).join(", ")}}`;
  const text = html("textarea", { rows: 7, spellcheck: "false", placeholder, oninput: onChange });
  const file = arraysInput({ onchange: onChange });
  const panels = {
    Generate: generated.element,
    Paste: html(
      "div",
      {},
      field("Inputs as JSON", text, "Nested lists by input name. NaN and long integers are kept."),
    ),
    Upload: html("div", {}, field("A file of inputs", file, ".npz with arrays by input name, .npy, or JSON.")),
  };
  const parts = {
    Generate: () => ({ inputs: generated.inputs() }),
    Paste: () => ({ text: text.value.trim() || missing("Paste the inputs first.") }),
    Upload: () => ({ file: file.files[0] ?? missing("Choose a file first.") }),
  };
  const switcher = tabs("Source of the inputs", panels, { onChoose });

  function onChoose(label) {
    generated.shuffle.hidden = label !== "Generate";
    if (label === "Paste" && !text.value) text.value = generated.sample();
    onChange();
  }

  function ondrop(event) {
    if (!holdsArrays(event.dataTransfer.files[0])) return;
    event.preventDefault();
    file.files = event.dataTransfer.files;
    switcher.show("Upload");
    onChoose("Upload");
  }

  return { switcher, panels, ondrop, shuffle: generated.shuffle, current: () => parts[switcher.current]() };
}

/** `items` are the graph's. `signal` tells that the user has left. */
export function trialView(model, items, signal) {
  let [pause, running] = [null, null];
  const sources = inputSources(model, items, () => {
    clearTimeout(pause);
    pause = setTimeout(() => code.refresh(), PAUSE_MS);
  });
  const callOf = () => ({ model: model.id, ...sources.current() });
  const [code, outcome] = [snippets(callOf), html("div.outcome")];
  const digests = new Background(new URL("digest-worker.js", import.meta.url));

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
      const [options, started] = [requestOf(callOf()), performance.now()];
      const { blob } = await request("infer", { ...options, signal: own.signal });
      const milliseconds = performance.now() - started;
      fill(outcome, outputsCard(await digests.run(blob), blob, milliseconds));
      announce("The results are in.");
    } catch (error) {
      if (!own.signal.aborted) fill(outcome, problemCard(error));
    }
  }

  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && run();
  signal.addEventListener("abort", stop);
  const element = html(
    "div.trial.stack",
    { onkeydown, ondrop: sources.ondrop },
    html(
      "section.card.stack",
      { "aria-label": "Inputs to try" },
      html("header.row", {}, html("h2", {}, "Inputs"), sources.switcher.list),
      Object.values(sources.panels),
      html("div.row", {}, button("Run", run, { symbol: "play", look: "primary" }), sources.shuffle),
    ),
    outcome,
    code.element,
  );
  whenShown(element, code.refresh);
  return element;
}
