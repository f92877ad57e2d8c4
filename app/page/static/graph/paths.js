// Where each node belongs, as a list of nested scopes: by its PyTorch module, its name, or its weights' names.

const SIZE_CHECK = "size check";
const DEEPEST = 24;

/** An index stays with its list, so `encoder.layer.0.output` gives `encoder`, `layer.0` and `output`. */
const modulePath = (module) => module.match(/[^.\d][^.]*\.\d+(?=\.|$)|[^.]+/g) ?? [];

/** The converter puts its checks of sizes, and what they read, in the middle of other modules. */
function bySource(node, index, nodes) {
  const next = nodes[index + 1];
  const feedsCheck = next?.source?.op === SIZE_CHECK && next.inputs.includes(node.outputs[0]);
  return !node.source || node.source.op === SIZE_CHECK || feedsCheck ? null : modulePath(node.source.module);
}

/** As in `/layer1/layer1.0/conv1/Conv`. */
const byName = ({ name }) => (name.includes("/") ? name.split("/").filter(Boolean).slice(0, -1) : null);

function byWeight(node, isWeight) {
  const name = node.inputs.find((input) => input.includes(".") && isWeight(input));
  return name ? modulePath(name.slice(0, name.lastIndexOf("."))) : null;
}

function sharedStart(a = [], b = []) {
  const length = a.findIndex((scope, depth) => scope !== b[depth]);
  return length < 0 ? a : a.slice(0, length);
}

/** A node that tells nothing of itself goes in the innermost scope that holds both its neighbours. */
export function pathsOf(nodes, isWeight) {
  const ways = [bySource, byName, (node) => byWeight(node, isWeight)];
  const told = nodes.map(ways.find((way) => nodes.some(way)) ?? byName);
  const following = [];
  for (let index = told.length - 1; index >= 0; index--) following[index] = told[index] ?? following[index + 1];
  let previous;
  return told.map((path, index) => {
    previous = path ?? previous;
    return (path ?? sharedStart(previous, following[index])).slice(0, DEEPEST);
  });
}
