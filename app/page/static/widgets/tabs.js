// A row of tabs, with the arrow keys that go with one.

import { html, newId } from "../dom.js";

const STEPS = { ArrowLeft: -1, ArrowRight: 1 };

/** `panels` maps each tab's label to its element. `onChoose` hears of the user's choices. */
export function tabs(name, panels, { look = "segments", onChoose = () => {} } = {}) {
  const labels = Object.keys(panels);
  const buttons = labels.map((label) => {
    const [panel, id] = [panels[label], newId()];
    Object.assign(panel, { id: newId(), role: "tabpanel" }).setAttribute("aria-labelledby", id);
    const attributes = { id, type: "button", role: "tab", "aria-controls": panel.id, onclick: () => choose(label) };
    return html("button", attributes, label);
  });
  const self = { list: html(`div.${look}`, { role: "tablist", "aria-label": name, onkeydown }, buttons), show, choose };

  function show(label) {
    self.current = label;
    labels.forEach((other, index) => {
      panels[other].hidden = other !== label;
      Object.assign(buttons[index], { ariaSelected: String(other === label), tabIndex: other === label ? 0 : -1 });
    });
  }

  function choose(label) {
    show(label);
    onChoose(label);
  }

  function onkeydown(event) {
    if (!STEPS[event.key]) return;
    const index = (labels.indexOf(self.current) + STEPS[event.key] + labels.length) % labels.length;
    buttons[index].focus();
    choose(labels[index]);
  }

  show(labels[0]);
  return self;
}
