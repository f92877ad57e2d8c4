// One model: its heading and summary, and the tabs for its graph and for trying it.

import { html } from "../dom.js";
import { bytes, compact, count } from "../format.js";
import { treeOf } from "../graph/tree.js";
import { graphView } from "../graph/view.js";
import { linkTo } from "../library/catalogue.js";
import { trialView } from "../trial/view.js";
import { tabs } from "../widgets/tabs.js";
import { actionsOf } from "./actions.js";
import { summaryOf } from "./summary.js";

const FORMATS = { torchscript: "TorchScript", pt2: ".pt2", onnx: "ONNX" };

function heading(model, { name, version }, root) {
  const notes = [
    html("code", { title: "The model's id" }, model.id),
    `${FORMATS[model.source.format]}, ${bytes(model.source.bytes)}`,
    model.runtime === "torch" ? "runs in PyTorch" : `opset ${model.graph.opset}`,
    model.precision !== "float32" && model.precision,
    model.gradient && "gradient model",
    count(Math.max(model.graph.nodes.length, root.nodes), "node"),
    root.weights > 1 && `${compact(root.weights)} weights`,
  ];
  return html(
    "div.identity",
    {},
    html("div.row", {}, html("h1", { tabindex: -1 }, name), version && html("span.version", {}, `v${version}`)),
    html(
      "ul.notes",
      {},
      notes.filter(Boolean).map((note) => html("li", {}, note)),
    ),
  );
}

/** `entry` is the name and version to show it as. `tab` is from the address. `signal` tells that the user has left. */
export function modelView(model, entry, tab, signal) {
  const [items, notices] = [treeOf(model), html("div.notices")];
  const trial = trialView(model, items, signal);
  const panels = { Graph: graphView(items, signal), "Try it": trial.element };
  const onChoose = (label) =>
    history.replaceState(null, "", linkTo(entry.reference) + (label === "Graph" ? "" : "/try"));
  const switcher = tabs("View", panels, { look: "tabs", onChoose });
  if (tab === "try") switcher.show("Try it");

  function take(files) {
    const isTaken = trial.take(files);
    if (isTaken) switcher.choose("Try it");
    return isTaken;
  }

  const element = html(
    "div.model",
    {},
    html("header", {}, heading(model, entry, items[0]), actionsOf(model, entry, notices), notices),
    summaryOf(model, signal),
    switcher.list,
    Object.values(panels),
  );
  return { element, take };
}
