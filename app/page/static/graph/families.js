// An operator's family, which gives its colour. The patterns cover ONNX's names and PyTorch's.

const FAMILIES = Object.entries({
  flow: /^(if|loop|scan|sequencemap)$/,
  layer: /conv(?!ert)|gemm|matmul|linear$|^(add|b)?mm$|einsum|attention|lstm|gru|rnn|embedding/,
  norm: /norm|^lrn$/,
  activation: /elu|sigmoid|tanh|softmax|softplus|softsign|swish|silu|mish|^erf$|^clip$/,
  reduction: /pool|^reduce|^arg|^(sum|mean|topk|cumsum)$/,
  layout: /shape|squeeze|transpose|permute|view|flatten|concat|^cat$|split|slice|expand|cast|identity|size|construct/,
});

export function familyOf(opType) {
  const name = opType.split("::").at(-1).replaceAll("_", "").toLowerCase();
  return FAMILIES.find(([, pattern]) => pattern.test(name))?.[0] ?? "maths";
}
