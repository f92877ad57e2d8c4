// A model's graph as a tree of items: inputs, outputs, operators and the groups that fold them.
//
// An item has a `kind`, a `title`, a `parent` and maybe `children`. It `reads` and `writes` values, which know their
// `producer` and `consumers`. An operator with bodies, such as If or Loop, has those as its children.

import { product } from "../format.js";
import { familyOf } from "./families.js";
import { fold, group } from "./folding.js";
import { pathsOf } from "./paths.js";

const CONSTANTS = new Set(["Constant", "prim::Constant"]);

export const isGraph = (attribute) => Array.isArray(attribute?.nodes);

/** The initializers that hold learned values, and not sizes, scalars, the converter's constants or int8's scales. */
export function learnedOf({ initializers = [] }) {
  const scales = new Set(
    initializers.flatMap(({ name }) => (/\.int8$/.test(name) ? name.replace(/int8$/, "scale") : [])),
  );
  const isLearned = ({ name, dtype, shape }) =>
    /float|int[48]$/.test(dtype) && shape.length > (/const_\d+$/.test(name) ? 1 : 0) && !scales.has(name);
  return initializers.filter(isLearned);
}

/** The values that one graph defines. A body also sees those of the graphs around it. */
class Scope {
  values = new Map();
  /** The item of this graph that is being read, with any bodies that it has. */
  current = null;

  constructor(graph, outer) {
    this.outer = outer;
    for (const port of [graph.values, graph.outputs, graph.inputs].flatMap((ports) => ports ?? [])) this.define(port);
    for (const port of graph.initializers ?? []) this.define({ ...port, isWeight: true });
    for (const { name } of learnedOf(graph)) this.define({ name, isLearned: true });
  }

  define(fields) {
    const value = Object.assign(this.values.get(fields.name) ?? { consumers: [] }, fields);
    this.values.set(value.name, value);
    return value;
  }

  read(name, consumer) {
    let scope = this;
    while (scope && !scope.values.has(name)) scope = scope.outer;
    const value = scope ? scope.values.get(name) : this.define({ name });
    if (value.producer) scope.current.needs.add(value.producer);
    value.consumers.push(consumer);
    return value;
  }

  add(fields, inputs, outputs) {
    const item = (this.current = { ...fields, needs: new Set() });
    item.reads = inputs.filter(Boolean).map((name) => this.read(name, item));
    item.writes = outputs.filter(Boolean).map((name) => this.define({ name, producer: item }));
    return item;
  }
}

/** Constants are not drawn: like weights, they are shown with the operators that read them. */
function itemsOf(graph, outer) {
  const scope = new Scope(graph, outer);
  const inputs = (graph.inputs ?? []).map(({ name }) => scope.add({ kind: "input", title: name }, [], [name]));
  for (const node of graph.nodes.filter(({ op_type }) => CONSTANTS.has(op_type))) {
    scope.define({ name: node.outputs[0], constant: Object.values(node.attributes)[0] ?? null });
  }
  const nodes = graph.nodes.filter(({ op_type }) => !CONSTANTS.has(op_type));
  const paths = pathsOf(nodes, (name) => scope.values.get(name)?.isWeight);
  const operators = nodes.map((node, index) => {
    const fields = { kind: "op", title: node.op_type, node, path: paths[index], family: familyOf(node.op_type) };
    const item = scope.add(fields, node.inputs, node.outputs);
    const bodies = Object.entries(node.attributes).filter(([, attribute]) => isGraph(attribute));
    if (bodies.length) item.children = bodies.map(([name, body]) => group("body", name, itemsOf(body, scope)));
    return item;
  });
  const outputs = (graph.outputs ?? []).map(({ name }) => scope.add({ kind: "output", title: name }, [name], []));
  return [...inputs, ...fold(operators), ...outputs];
}

/** Numbers the items, and counts for each the `nodes` in it, their `families`, and the `weights` that they read. */
function survey(item, parent, items, counted) {
  Object.assign(item, { id: items.push(item) - 1, parent, nodes: 0, weights: 0, families: new Map() });
  if (item.node) item.families.set(item.family, ++item.nodes);
  for (const value of item.reads) {
    if (value.isLearned && !counted.has(value)) item.weights += product(value.shape);
    counted.add(value);
  }
  for (const child of item.children ?? []) {
    survey(child, item, items, counted);
    item.nodes += child.nodes;
    item.weights += child.weights;
    for (const [family, nodes] of child.families) item.families.set(family, (item.families.get(family) ?? 0) + nodes);
  }
}

/** Every item, by its id, each before its children. The first is the root. */
export function treeOf(model) {
  const items = [];
  // The PyTorch runtime's graph does not tell which of its values are returned.
  const outputs = model.runtime === "torch" ? [] : model.outputs;
  const children = itemsOf({ ...model.graph, inputs: model.inputs, outputs }, null);
  survey(group("root", "", children), null, items, new Set());
  return items;
}

/** From the root down to the item itself. */
export const lineageOf = (item) => (item.parent ? [...lineageOf(item.parent), item] : [item]);
