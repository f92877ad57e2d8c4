// A message at the foot of the window, about something that the view on show does not tell.

import { fill, html, iconButton } from "../dom.js";

const SHOWN_MS = 12_000;
const element = document.getElementById("notice");
let timer = null;

export const clearNotice = () => fill(element);

/** It goes after a while, unless it `stays`. */
export function notify(content, { stays = false } = {}) {
  clearTimeout(timer);
  fill(element, html("p", {}, content), iconButton("close", "Close the message", clearNotice));
  if (!stays) timer = setTimeout(clearNotice, SHOWN_MS);
}
