// One model: its heading and summary, and the tabs for its graph and for trying it.

import { html } from "../dom.js";
import { bytes, compact, count, titleOf } from "../format.js";
import { treeOf } from "../graph/tree.js";
import { graphView } from "../graph/view.js";
import { linkTo } from "../library.js";
import { tabs } from "../tabs.js";
import { trialView } from "../trial/view.js";
import { actionsOf } from "./actions.js";
import { summaryOf } from "./summary.js";

const FORMATS = { torchscript: "TorchScript", pt2: ".pt2", onnx: "ONNX" };

function heading(model, root) {
  const { name, version } = titleOf(model);
  const notes = [
    html("code", { title: "The model's id" }, model.id),
    `${FORMATS[model.source.format]}, ${bytes(model.source.bytes)}`,
    model.runtime === "torch" ? "runs in PyTorch" : `opset ${model.graph.opset}`,
    model.precision_error && model.precision,
    count(Math.max(model.graph.nodes.length, root.nodes), "node"),
    root.weights > 1 && `${compact(root.weights)} weights`,
    model.names.length > 1 && `also ${model.names.slice(1).join(", ")}`,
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

/** `tab` is from the address. `signal` tells that the user has left. */
export function modelView(model, tab, signal) {
  const [items, notices] = [treeOf(model), html("div.notices")];
  const panels = { Graph: graphView(items, signal), "Try it": trialView(model, items, signal) };
  const onChoose = (label) => history.replaceState(null, "", linkTo(model.id) + (label === "Graph" ? "" : "/try"));
  const switcher = tabs("View", panels, { look: "tabs", onChoose });
  if (tab === "try") switcher.show("Try it");
  return html(
    "div.model",
    {},
    html("header", {}, heading(model, items[0]), actionsOf(model, notices), notices),
    summaryOf(model),
    switcher.list,
    Object.values(panels),
  );
}
