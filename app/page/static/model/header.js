// Why a model can have no C++ header, where its description tells that. docs/cpp.md has the limits.

import { bytes, product } from "../format.js";
import { learnedOf } from "../graph/tree.js";

const DTYPES = ["float32", "int64", "int32", "bool"];
const QUANTISES = /^(DynamicQuantizeLinear|QuantizeLinear|QLinear)/;
const MAX_WEIGHT_BYTES = 16 * 2 ** 20;

/** Null if the service may be able to write one. */
export function obstacleToHeader({ runtime, precision, inputs, outputs, graph }) {
  if (runtime === "torch") return "It runs in PyTorch.";
  if (["float16", "int8"].includes(precision)) return `It is ${precision}. Convert the file at its own precision.`;
  if (graph.nodes.some(({ op_type }) => QUANTISES.test(op_type))) return "It is quantised.";
  const odd = [...inputs, ...outputs].find(
    ({ kind = "tensor", dtype }) => kind !== "tensor" || !DTYPES.includes(dtype),
  );
  if (odd) return `${odd.name} is not a tensor of ${DTYPES.join(", ")}.`;
  const size = learnedOf(graph).reduce((sum, { shape }) => sum + 4 * product(shape), 0);
  return size > MAX_WEIGHT_BYTES ? `Its weights take ${bytes(size)}, and the limit is 16 MiB.` : null;
}
