// Gathers a graph's operators into nested groups, so that no level has more items than one can read or lay out quickly.
//
// Each level stays in the order of execution, so edges between groups never form a cycle.

const MAX_CHILDREN = 64;
const MAX_RANGES = 10;
const RANGE_LENGTH = 24;
const FEWEST_FOR_OPERATOR = 3;
const FEWEST_LOOSE = 10;

export const group = (kind, title, children) => ({ kind, title, children, reads: [], writes: [] });

export const operatorsOf = (item) => (item.kind === "op" ? [item] : item.children.flatMap(operatorsOf));

/** Splits a list wherever `keyOf` changes. */
function runsOf(items, keyOf) {
  const runs = [];
  for (const item of items) {
    if (runs.length && keyOf(runs.at(-1)[0]) === keyOf(item)) runs.at(-1).push(item);
    else runs.push([item]);
  }
  return runs;
}

/** An operator joins its scope's last group, unless it needs something later: then the module was called again. */
function byScope(operators, depth) {
  const [calls, lastOfScope, callOf] = [[], new Map(), new Map()];
  for (const operator of operators) {
    const scope = operator.path[depth];
    let index = scope === undefined ? undefined : lastOfScope.get(scope);
    if (index === undefined || [...operator.needs].some((need) => callOf.get(need) > index)) {
      index = calls.push([]) - 1;
      lastOfScope.set(scope, index);
    }
    calls[index].push(operator);
    callOf.set(operator, index);
  }
  // A module of one node is drawn as that node, with the module's name on it.
  const alone = ([operator]) => Object.assign(operator, { ownScope: titleOf(operator.path, depth) });
  return calls.map((call) => (call.length > 1 ? moduleOf(call, depth) : alone(call)));
}

/** A bare index says little, so it keeps the name before it. */
const titleOf = (path, start, end) =>
  path.slice(start > 0 && /^\d+$/.test(path[start]) ? start - 1 : start, end).join(".");

function moduleOf(operators, depth) {
  const { path } = operators[0];
  let end = depth;
  while (end < path.length && operators.every((other) => other.path[end] === path[end])) end++;
  return group("module", titleOf(path, depth, end), level(operators, end));
}

/** Gathers the ONNX nodes that one PyTorch operator became. */
function byOrigin(items) {
  const originOf = ({ node }) => node?.source && node.source.op !== node.op_type && node.source.op;
  const runs = runsOf(items, (item) => (originOf(item) ? `${originOf(item)} ${item.path}` : item));
  if (runs.length === 1) return items;
  return runs.flatMap((run) =>
    run.length < FEWEST_FOR_OPERATOR ? run : group("origin", originOf(run[0]), inRanges(run)),
  );
}

function rangeOf(items) {
  const [first, last] = [operatorsOf(items[0])[0], operatorsOf(items.at(-1)).at(-1)];
  const [from, to] =
    items[0].kind === "module" && items.at(-1).kind === "module"
      ? [items[0].title, items.at(-1).title]
      : [first, last].map(({ node }) => (node.source ? node.op_type : node.name.split("/").at(-1) || node.op_type));
  return group("range", `${from} … ${to}`, inRanges(items));
}

/** For each position, how many items before it are still needed at or after it. */
function crossings(items) {
  const [positionOf, lastUse] = [new Map(), items.map((_, position) => position)];
  items.forEach((item, position) => {
    for (const operator of operatorsOf(item)) {
      for (const need of operator.needs) if (positionOf.has(need)) lastUse[positionOf.get(need)] = position;
      positionOf.set(operator, position);
    }
  });
  const changes = new Array(items.length + 1).fill(0);
  lastUse.forEach((last, position) => {
    changes[position + 1]++;
    changes[last + 1]--;
  });
  let open = 0;
  return changes.map((change) => (open += change));
}

/** Cuts a long level into ranges of about the same length, where the fewest edges cross. */
function inRanges(items) {
  if (items.length <= MAX_CHILDREN) return items;
  const parts = Math.min(MAX_RANGES, Math.ceil(items.length / RANGE_LENGTH));
  const [length, crossing, cuts] = [items.length / parts, crossings(items), [0]];
  for (let part = 1; part < parts; part++) {
    const even = Math.round(part * length);
    let best = even;
    for (let away = 1; away < length / 3; away++) {
      for (const cut of [even - away, even + away]) if (crossing[cut] < crossing[best]) best = cut;
    }
    cuts.push(best);
  }
  return cuts.map((cut, index) => rangeOf(items.slice(cut, cuts[index + 1])));
}

/** A long stretch of a module's own operators would hide its submodules, so it is folded too. */
function level(operators, depth) {
  const items = byOrigin(byScope(operators, depth));
  const runs = runsOf(items, (item) => item.kind === "module");
  const isLoose = (run) => runs.length > 1 && run[0].kind !== "module" && run.length >= FEWEST_LOOSE;
  return inRanges(runs.flatMap((run) => (isLoose(run) ? rangeOf(run) : run)));
}

/** Each operator has a `path` of scopes, and `needs` the items whose results it reads. */
export const fold = (operators) => (operators.length ? moduleOf(operators, 0).children : []);
