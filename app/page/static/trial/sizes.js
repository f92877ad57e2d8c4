// Sizes for a model's dynamic axes that meet its constraints.

import { parseCondition } from "./formula.js";

const LARGEST_TRIED = 4096;
const MAX_REPAIRS = 16;

/** The name of a sequence's length, as constraints have it. */
export const lengthName = (port) => `len(${port.name})`;

/** A port's axes, each a number or a name. One without a name is given its own. */
export const axesOf = (port) => (port.shape ?? [null]).map((axis, position) => axis ?? `${port.name}[${position}]`);

/** A whole-number argument can be a size too, and constraints call it by its name. */
export const isCount = (port) => port.shape?.length === 0 && port.dtype.includes("int") && !port.kind;

function usualSize(axes, position) {
  if (axes[position] === "batch" || (position === 0 && axes.length > 1)) return 1;
  if (axes.length === 4 && position > 1) return axes[1] === 3 ? 224 : 32;
  return axes.length === 4 ? 3 : 8;
}

function usualSizes(ports) {
  const sizes = new Map();
  for (const port of ports) {
    const axes = axesOf(port);
    if (port.kind === "sequence") sizes.set(lengthName(port), 2);
    if (isCount(port)) sizes.set(port.name, 1);
    axes.forEach((axis, position) => {
      if (typeof axis === "string" && !sizes.has(axis)) sizes.set(axis, usualSize(axes, position));
    });
  }
  return sizes;
}

export const unmet = (conditions, sizes) => conditions.filter(({ holds }) => !holds(sizes));

/** The nearest change that leaves fewer conditions unmet: to all the sizes that one of them names, or to one size. */
function repaired(conditions, sizes) {
  const broken = unmet(conditions, sizes);
  for (const changed of broken.flatMap(({ names }) => [names, ...names.map((name) => [name])])) {
    const trial = new Map(sizes);
    for (let away = 0; changed.length && away < LARGEST_TRIED; away++) {
      for (const size of [sizes.get(changed[0]) + away, sizes.get(changed[0]) - away].filter((size) => size > 0)) {
        for (const name of changed) trial.set(name, size);
        if (unmet(conditions, trial).length < broken.length) return trial;
      }
    }
  }
  return null;
}

/** Gives `sizes`, a Map by name, and the `conditions` on them that could be read. */
export function chooseSizes(model) {
  let sizes = usualSizes(model.inputs);
  const conditions = (model.constraints ?? []).flatMap((text) => parseCondition(text, new Set(sizes.keys())) ?? []);
  for (let repairs = 0, better; repairs < MAX_REPAIRS && (better = repaired(conditions, sizes)); repairs++)
    sizes = better;
  return { sizes, conditions };
}
