// What is written on items and edges, and the room that it takes. The fonts are those of styles/graph.css.

import { compact, count, shapeText, shorten } from "../format.js";
import { operatorsOf } from "./folding.js";

const TITLE_FONT = '600 13px "Inter", sans-serif';
const NOTE_FONT = '11px "Inter", sans-serif';
const ruler = new OffscreenCanvas(1, 1).getContext("2d");

export const fontsLoaded = () => document.fonts.load(TITLE_FONT).catch(() => {});

function widthOf(text, font) {
  ruler.font = font;
  return Math.ceil(ruler.measureText(text).width);
}

function commonestOperator(item) {
  const kinds = Map.groupBy(operatorsOf(item), ({ title }) => title);
  const [title, uses] = [...kinds].reduce((most, kind) => (kind[1].length > most[1].length ? kind : most));
  return uses.length > 1 && `${uses.length} ${title}`;
}

function noteOf(item) {
  if (item.children) {
    const weights = item.weights >= 100 && `${compact(item.weights)} weights`;
    // A range's title says little of what it holds.
    const content = weights || (item.kind === "range" && commonestOperator(item));
    return [count(item.nodes - Boolean(item.node), "node"), content].filter(Boolean).join(" · ");
  }
  if (!item.node) return (item.writes[0] ?? item.reads[0])?.dtype ?? "";
  if (item.parent.kind === "origin") return "";
  const origin = item.node.source?.op ?? item.node.name.split("/").at(-1);
  return item.ownScope || (origin === item.title ? "" : origin);
}

/** An item's two lines, with the size of its box, and the least width of its frame when it is unfolded. */
export function captionOf(item) {
  if (item.caption) return item.caption;
  const [title, note] = [shorten(item.title, 36), shorten(noteOf(item), 36)];
  const [titleWidth, noteWidth] = [widthOf(title, TITLE_FONT), widthOf(note, NOTE_FONT)];
  const text = Math.max(titleWidth, noteWidth);
  const [width, height] = item.children ? [Math.max(200, text + 56), 56] : [Math.max(120, text + 32), note ? 42 : 32];
  return (item.caption = { title, note, width, height, frameWidth: titleWidth + 52 });
}

/** For an edge: the shape of the last of its values, and how many more it has. PyTorch's graphs tell few shapes. */
export function labelOf(values) {
  const { shape } = [...values].reduce((last, value) => (value.producer.id > last.producer.id ? value : last));
  const more = values.size > 1 ? `, +${values.size - 1} more` : "";
  const text = shape ? shorten(shapeText(shape, 18), 64) + more : more && count(values.size, "tensor");
  return { text, width: text && widthOf(text, NOTE_FONT) + 12 };
}
