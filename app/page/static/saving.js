// Saves to a file, or copies to the clipboard.

import { announce, button, fill, html, icon } from "./dom.js";

export function save(blob, filename) {
  const href = URL.createObjectURL(blob);
  html("a", { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // Over plain HTTP to another machine, browsers offer only `execCommand`.
  const supply = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", supply, { once: true });
  document.execCommand("copy");
}

export function copyButton(label, textOf) {
  const element = button(label, onclick, { symbol: "copy", look: "quiet" });
  async function onclick() {
    const [symbol, outcome] = await copy(textOf()).then(
      () => ["check", "Copied"],
      () => ["alert", "Not allowed"],
    );
    fill(element, icon(symbol), outcome);
    announce(outcome);
    setTimeout(() => fill(element, icon("copy"), label), 1500);
  }
  return element;
}
