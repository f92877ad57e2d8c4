// Shows the current call as curl or Python, to copy or save.

import { button, fill, html } from "../dom.js";
import { bytes } from "../format.js";
import { copyButton, save } from "../saving.js";
import { tabs } from "../widgets/tabs.js";
import { curlOf, pythonOf } from "./calls.js";

const LANGUAGES = { curl: [curlOf, "infer.sh"], Python: [pythonOf, "infer.py"] };
const [LONGEST_SHOWN, KEPT] = [4000, 160];

const abridged = (line) => (line.length > LONGEST_SHOWN ? `${line.slice(0, KEPT)} … ${line.slice(-KEPT / 4)}` : line);

/** `callOf` resolves to the call, or fails with an error that says why there is none. */
export function snippets(callOf) {
  const panels = { curl: html("pre", { tabindex: 0 }), Python: html("pre", { tabindex: 0 }) };
  const switcher = tabs("Language", panels, { onChoose: refresh });
  const note = html("small");
  let [source, latest] = ["", 0];
  const takers = html(
    "span.row",
    {},
    copyButton("Copy", () => source),
    button("Save", () => save(new Blob([`${source}\n`]), LANGUAGES[switcher.current][1]), {
      symbol: "download",
      look: "quiet",
    }),
  );

  async function refresh() {
    const own = ++latest;
    const call = await callOf().catch((error) => error);
    if (own !== latest) return;
    const panel = panels[switcher.current];
    if (call instanceof Error) {
      takers.hidden = true;
      fill(note);
      return fill(panel, `# ${call.message}`.replaceAll("\n", " "));
    }
    source = LANGUAGES[switcher.current][0](call);
    const shown = source.split("\n", LONGEST_SHOWN).map(abridged).join("\n");
    takers.hidden = false;
    fill(note, shown !== source && `The values are cut short here. Copy and Save take all ${bytes(source.length)}.`);
    fill(panel, shown);
  }

  const element = html(
    "section.card.stack",
    { "aria-label": "The same call in code" },
    html("header.row", {}, html("h2", {}, "The same call"), switcher.list, takers),
    Object.values(panels),
    note,
  );
  return { element, refresh };
}
