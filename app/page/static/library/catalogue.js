// The stored models and their names, as the service last listed them.
//
// An entry is one version of one name: `{name, version, reference, model, isDefault, isPinned}`. A version is kept as
// text, since it may have more digits than a number holds.

import { requestJson } from "../api.js";

const compare = new Intl.Collator("en", { numeric: true }).compare;
const changes = new EventTarget();
let [latest, listed] = [0, null];

/** `names` maps each name to its entries, newest first. `error` is why the last listing failed, if it did. */
export const catalogue = { models: [], names: new Map(), error: null };

export const linkTo = (reference) => `#/models/${encodeURIComponent(reference).replace("%3A", ":")}`;
export const titleOf = ({ name, version }) => (version ? `${name} v${version}` : name);
export const versionsOf = (name) => catalogue.names.get(name) ?? [];
export const defaultOf = (name) => versionsOf(name).find(({ isDefault }) => isDefault);
export const entriesOf = (id) => [...catalogue.names.values()].flat().filter(({ model }) => model.id === id);
export const onCatalogueChange = (listener, signal) => changes.addEventListener("change", listener, { signal });

function namesOf(models) {
  const entries = models.flatMap((model) =>
    model.names.map((reference) => {
      const [name, version] = reference.split(":");
      return { name, version, reference, model, isPinned: String(model.default_versions?.[name]) === version };
    }),
  );
  entries.sort((a, b) => compare(a.name, b.name) || compare(b.version, a.version));
  const names = Map.groupBy(entries, ({ name }) => name);
  for (const versions of names.values()) (versions.find(({ isPinned }) => isPinned) ?? versions[0]).isDefault = true;
  return names;
}

/** The name and version that `reference` reached `model` by. For an id they are its first name's, if it has any. */
export function entryFor(model, reference) {
  const entries = [...namesOf([model]).values()].flat();
  const byName = entries.find((entry) => entry.isDefault && entry.name === reference);
  const exact = entries.find((entry) => entry.reference === reference);
  return exact ?? byName ?? entries.find(({ isDefault }) => isDefault) ?? { name: model.id, reference: model.id };
}

/** The name, with a number after it if it is in use. */
export function freeName(name) {
  let free = name;
  for (let number = 2; catalogue.names.has(free); number++) free = `${name}-${number}`;
  return free;
}

/** It never fails, but sets `catalogue.error`. Only with `mayAsk` does it ask for a missing key. */
export async function refreshCatalogue({ mayAsk = false } = {}) {
  const own = ++latest;
  const { models = [], error = null } = await requestJson("models", { mayAsk }).catch((error) => ({ error }));
  const text = JSON.stringify([models, error?.message]);
  if ((own !== latest && (error || listed?.own > own)) || text === listed?.text) return;
  listed = { own, text };
  Object.assign(catalogue, { models, names: namesOf(models), error });
  changes.dispatchEvent(new Event("change"));
}
