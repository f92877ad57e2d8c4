// Finds items by operator, name, module or tensor, and steps through them.

import { html, icon, iconButton } from "../dom.js";

function textOf({ title, node, reads, writes }) {
  const own = [...writes, ...reads.filter(({ producer }) => !producer)].map(({ name }) => name);
  return [title, node?.name, node?.source?.op, node?.source?.module, ...own].join("\n").toLowerCase();
}

/** `onMatches` gets the items that match as the user types, and `onVisit` the one to go to. */
export function searchBox(items, onMatches, onVisit) {
  let [texts, matches, position] = [null, [], -1];
  const counter = html("span.counter", { role: "status" });
  const input = html("input", {
    type: "search",
    "aria-label": "Search the graph",
    placeholder: "Search nodes, modules, tensors",
    spellcheck: "false",
    oninput,
    onkeydown,
  });
  const steppers = html(
    "span.row",
    { hidden: true },
    iconButton("up", "Previous match", () => step(-1)),
    iconButton("down", "Next match", () => step(1)),
  );

  function oninput() {
    const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
    texts ??= items.map(textOf);
    const isMatch = ({ id, kind }) => kind !== "range" && words.every((word) => texts[id].includes(word));
    [matches, position] = [words.length ? items.filter(isMatch) : [], -1];
    counter.textContent = words.length ? `${matches.length || "none"} found` : "";
    steppers.hidden = !matches.length;
    onMatches(matches);
  }

  function step(by) {
    if (!matches.length) return;
    position = (Math.max(position, by < 0 ? 0 : -1) + by + matches.length) % matches.length;
    counter.textContent = `${position + 1} of ${matches.length}`;
    onVisit(matches[position]);
  }

  function onkeydown(event) {
    if (event.key === "Enter") step(event.shiftKey ? -1 : 1);
  }

  return { input, element: html("div.search", { role: "search" }, icon("search"), input, counter, steppers) };
}
