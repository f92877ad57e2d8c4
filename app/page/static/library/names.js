// A model's names and versions, and the dialogs that add, pin and delete them. Each starts from a new listing.

import { modelPath, Problem, request, withJson } from "../api.js";
import { button, field, fill, html, nameInput } from "../dom.js";
import { ask } from "../widgets/dialog.js";
import { notify } from "../widgets/notice.js";
import {
  catalogue,
  defaultOf,
  entriesOf,
  freeName,
  linkTo,
  onCatalogueChange,
  refreshCatalogue,
  titleOf,
  versionsOf,
} from "./catalogue.js";
import { defaultBadge } from "./list.js";

const titles = (entries) => entries.map(titleOf).join(", ");
const isSame = (entry) => (other) => other.reference === entry.reference;
const isStored = (id) => catalogue.models.some((model) => model.id === id);

async function change(reference, json) {
  await request(modelPath(reference), withJson(json, "PATCH"));
  await refreshCatalogue();
}

/** `fields()` gives the request's. A name in use is only taken over when the user ticks a box. */
export function nameField(suggestion) {
  const input = nameInput({ value: suggestion && freeName(suggestion), oninput: update });
  const [agreed, question] = [html("input", { type: "checkbox" }), html("span")];
  const warning = html("label.takeover", { hidden: true }, agreed, question);

  function update() {
    const taken = defaultOf(input.value);
    [warning.hidden, agreed.checked] = [!taken, false];
    const effect = taken?.isPinned ? `Its pin stays on v${taken.version}.` : "Its callers then get this model.";
    if (taken) fill(question, `${taken.name} is in use. Make this its next version. ${effect}`);
  }

  function fields() {
    if (!warning.hidden && !agreed.checked) {
      throw new Problem({ code: "bad_request", detail: `${input.value} is in use. Tick the box, or change the name.` });
    }
    return { name: input.value, unique_name: !agreed.checked };
  }

  return { input, fields, element: [field("Name", input), warning] };
}

async function askForName(model) {
  await refreshCatalogue();
  const name = nameField("");
  name.input.required = true;
  ask({
    title: "Add a name",
    body: [html("p.muted", {}, "The model keeps the names that it has."), name.element],
    confirm: "Add the name",
    action: () => change(model.id, JSON.stringify(name.fields())),
  });
}

async function askToPin({ name, version, isPinned }) {
  await refreshCatalogue();
  const [now, [newest]] = [defaultOf(name), versionsOf(name)];
  if (!now) return;
  const then = isPinned ? `the newest version, which is v${newest.version}` : `v${version}, whatever is uploaded later`;
  ask({
    title: isPinned ? `Unpin ${name}?` : `Pin ${name} to v${version}?`,
    body: html("p", {}, `Calls to ${name} run v${now.version} now. They will run ${then}.`),
    confirm: isPinned ? "Unpin" : "Pin",
    action: () => change(name, `{"default_version": ${isPinned ? null : version}}`),
  });
}

/** The narrowest comes first. Each has the `reference` to delete, and the `entries` that go with it. */
function deletions(model, shown) {
  const own = entriesOf(model.id);
  const entry = own.find(isSame(shown));
  const versions = entry ? versionsOf(entry.name) : [];
  const whole = {
    label: own.length ? "This model, under every name" : "This model",
    reference: model.id,
    entries: own,
  };
  return [
    entry && { label: `Only ${titleOf(entry)}`, reference: entry.reference, entries: [entry] },
    versions[1] && { label: `Every version of ${entry.name}`, reference: entry.name, entries: versions },
    (!entry || own[1]) && whole,
  ].filter(Boolean);
}

function effectOn(name, going) {
  const [now, [next]] = [defaultOf(name), versionsOf(name).filter((entry) => !going.includes(entry))];
  if (!next) return `Calls to ${name} will fail.`;
  if (!going.includes(now)) return `Calls to ${name} will still run v${now.version}.`;
  if (now.isPinned) return `${name} is pinned to v${now.version}, so this is refused. Unpin it first.`;
  return `Calls to ${name} will run v${next.version} in place of v${now.version}.`;
}

/** `only` is all that the service may delete. */
function consequences({ reference, entries }, model) {
  const ids = [...new Set([model.id, ...entries.map((entry) => entry.model.id)])];
  const left = (id) => entriesOf(id).filter((entry) => !entries.includes(entry));
  const fate = (id) => {
    if (left(id).length) return `The model ${id} stays, as ${titles(left(id))}.`;
    return `The model ${id} is deleted${reference === id ? "" : ", unless it was also stored without a name"}.`;
  };
  const names = [...new Set(entries.map(({ name }) => name))];
  return {
    only: [...entries.map((entry) => entry.reference), ...ids.filter((id) => !left(id).length)],
    lines: [
      entries.length > 0 && html("strong", {}, `This deletes ${titles(entries)}.`),
      ...names.map((name) => effectOn(name, entries)),
      ...ids.map(fate),
    ].filter(Boolean),
  };
}

/** `shown` is the entry that the model is on show as. */
export async function askToDelete(model, shown) {
  await refreshCatalogue({ mayAsk: true });
  if (catalogue.error) return notify(catalogue.error.message);
  const exists = () => isStored(model.id) && (!shown.version || entriesOf(model.id).some(isSame(shown)));
  if (!exists()) return notify(`${titleOf(shown)} has been deleted already.`);
  const [choices, effects] = [html("fieldset.choices", { "aria-label": "What to delete" }), html("ul.effects")];
  let chosen;

  function choose(deletion) {
    chosen = { ...deletion, ...consequences(deletion, model) };
    fill(
      effects,
      chosen.lines.map((line) => html("li", {}, line)),
    );
  }

  function draw() {
    const all = deletions(model, shown);
    const radio = (each) =>
      html("input", { type: "radio", name: "what", checked: each === all[0], onchange: () => choose(each) });
    fill(choices, all[1] && all.map((each) => html("label.row", {}, radio(each), each.label))).hidden = !all[1];
    choose(all[0]);
  }

  async function action() {
    const { reference, entries, only } = chosen;
    try {
      await request(`${modelPath(reference)}?${new URLSearchParams({ only })}`, { method: "DELETE" });
    } catch (error) {
      await refreshCatalogue();
      if (exists()) draw();
      throw error;
    }
    notify(`Deleted ${titles(entries) || model.id}.`);
    location.hash = "#/";
  }

  draw();
  const body = [choices, effects, html("p.muted", {}, "This cannot be undone.")];
  ask({ title: `Delete ${titleOf(shown)}?`, body, confirm: "Delete", look: "danger", action });
}

function nameRow(entry, isUsable) {
  const verb = entry.isPinned ? "Unpin" : "Pin";
  const pin = (isUsable || entry.isPinned) && button(verb, () => askToPin(entry), { look: "quiet" });
  if (pin) pin.ariaLabel = `${verb} ${titleOf(entry)}`;
  const link = html("a", { href: linkTo(entry.reference), title: titleOf(entry) }, entry.name);
  const badge = (entry.isPinned || versionsOf(entry.name).length > 1) && defaultBadge(entry);
  return html("li", {}, link, html("span.version", {}, `v${entry.version}`), badge, pin);
}

/** It follows the listing until `signal` tells that the user has left. */
export function namesList(model, signal) {
  const [list, isUsable] = [html("ul.names"), model.verification.status !== "withdrawn"];
  const adder = isUsable && button("Add a name", () => askForName(model), { look: "link" });
  const rows = () => entriesOf(model.id).map((entry) => nameRow(entry, isUsable));
  const gone = html("li.refusal", {}, "This model has been deleted.");
  onCatalogueChange(() => catalogue.error || fill(list, isStored(model.id) ? rows() : gone), signal);
  return [fill(list, rows()), adder];
}
