// The details of one item: where it came from, its attributes, and what it reads and writes.

import { button, code, facts, html, iconButton } from "../dom.js";
import { count, shapeText, typeText } from "../format.js";
import { isGraph } from "./tree.js";

const MAX_LISTED = 60;

function attributeText(value) {
  if (isGraph(value)) return `graph of ${count(value.nodes.length, "node")}`;
  if (Array.isArray(value)) return `[${value.map(attributeText).join(", ")}]`;
  if (!value?.dtype) return String(value);
  return "value" in value ? `${value.value} (${value.dtype})` : `${value.dtype} ${shapeText(value.shape)}`;
}

function valueEntry(value, target, onVisit) {
  const name = target ? button(code(value.name), () => onVisit(target), { look: "link" }) : code(value.name);
  const type = value.dtype && `${typeText(value)} · ${shapeText(value.shape)}`;
  const constant = "constant" in value && (value.constant === null ? "constant" : `= ${attributeText(value.constant)}`);
  const notes = [constant || type, value.isWeight && "initializer"].filter(Boolean);
  return html("li", {}, name, html("small", {}, notes.join(" · ")));
}

function section(title, entries, list) {
  const more = entries.length > MAX_LISTED && html("small", {}, `and ${entries.length - MAX_LISTED} more`);
  return (
    entries.length > 0 && html("section", {}, html("h3.eyebrow", {}, title), list(entries.slice(0, MAX_LISTED)), more)
  );
}

/** A value's name leads to the item at its other end, through `onVisit`. */
export function details(item, { onVisit, onClose }) {
  const { node } = item;
  const values = (targetOf) => (list) =>
    html(
      "ul",
      {},
      list.map((value) => valueEntry(value, targetOf(value), onVisit)),
    );
  const origin = node?.source;
  return [
    html(
      "header.row",
      {},
      html(`span.swatch.${item.family ?? item.kind}`),
      html("h2", {}, item.title),
      iconButton("close", "Close the details", onClose),
    ),
    node &&
      html(
        "section",
        {},
        facts([
          ["PyTorch op", code(origin?.op)],
          ["Module", origin && (code(origin.module) || "the top module")],
          ["Name", code(node.name)],
          ["Domain", code(node.domain)],
        ]),
      ),
    section("Attributes", Object.entries(node?.attributes ?? {}), (pairs) =>
      facts(pairs.map(([name, value]) => [name, html("code", {}, attributeText(value))])),
    ),
    section(
      node ? "Inputs" : "Output",
      item.reads,
      values(({ producer }) => producer),
    ),
    section(
      node ? "Outputs" : "Input",
      item.writes,
      values(({ consumers }) => consumers[0]),
    ),
  ];
}
