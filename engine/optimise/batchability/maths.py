"""Operators that compute. Each rule names the axes that the operator treats entry by entry."""

from __future__ import annotations

from dataclasses import replace

from engine.optimise.batchability.facts import ACROSS, BATCH, UNPROVEN, Fact, NotIndependentError
from engine.optimise.batchability.intervals import span_of
from engine.optimise.batchability.layout import all_but, from_right, rule
from engine.optimise.batchability.step import Labels, Step, small_constant

_POINTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu Clip
    Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN
    LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal RegexFullMatch Relu Round
    Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt StringConcat Sub Sum Swish Tan Tanh ThresholdedRelu
    Where Xor ai.onnx.ml::Binarizer ai.onnx.ml::CategoryMapper ai.onnx.ml::LabelEncoder com.microsoft::BiasGelu
    com.microsoft::FastGelu com.microsoft::Gelu com.microsoft::QuickGelu
"""
_SPATIAL = """
    AveragePool Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool
    GroupNormalization InstanceNormalization LpPool LRN MaxPool QLinearConv SpaceToDepth
"""
_REDUCING = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
_TABULAR = """
    Imputer LinearClassifier LinearRegressor Normalizer Scaler SVMClassifier SVMRegressor TreeEnsemble
    TreeEnsembleClassifier TreeEnsembleRegressor
"""
_SOFTMAX_BY_AXIS = 13
"""Before this opset, Softmax worked on all the axes from `axis` on."""


def _leading(rank: int) -> Labels:
    return [0, *[None] * (rank - 1)]


@rule(*_POINTWISE.split())
def _pointwise(step: Step) -> list[Fact]:
    labels = {position: from_right(fact.rank) for position, fact in enumerate(step.inputs) if fact}
    rank = max(fact.rank for fact in step.facts)
    if step.op == "Max" and _only_measured(step):  # how PyTorch's exporter finds the shape that indices broadcast to
        return step.follow(labels, from_right(rank), broadcast=True, allow=list(labels))
    accounted = span_of(step) and not any(fact.vote or fact.numbered for fact in step.facts)
    return step.follow(labels, from_right(rank), broadcast=True, allow=list(labels) if accounted else [])


def _only_measured(step: Step) -> bool:
    output = step.node.outputs[0]
    return not output.is_graph_output() and all(user.op_type == "Shape" for user in output.consumers())


@rule("CastLike")
def _cast_like(step: Step) -> list[Fact]:
    return replace(step, inputs=step.inputs[:1]).follow({0: range(step[0].rank)}, range(step[0].rank))


@rule("Dropout")
def _dropout(step: Step) -> list[Fact]:
    training = step.given(2)
    if training and not (training.bounds and training.bounds.only == 0):
        raise NotIndependentError("draws random numbers, which merged requests would share out")
    return step.follow({0: range(step[0].rank)}, range(step[0].rank))


@rule("QuantizeLinear", "DequantizeLinear")
def _quantise(step: Step) -> list[Fact]:
    x, scale = step[0], step[1]
    if step.attribute("block_size"):
        labels = all_but(x.rank, *range(x.rank))
    else:
        labels = range(x.rank) if scale.shape in ((), (1,)) else all_but(x.rank, step.attribute("axis", 1))
    return step.follow({0: labels}, labels)


@rule(*_SPATIAL.split())
def _spatial(step: Step) -> list[Fact]:
    if step[0].axis is not None and any(value.uses() or value.is_graph_output() for value in step.node.outputs[1:]):
        raise NotIndependentError("gives indices that count through the whole batch")
    return step.follow({0: _leading(step[0].rank)}, _leading(step[0].rank))


@rule("BatchNormalization")
def _batch_norm(step: Step) -> list[Fact]:
    if step.attribute("training_mode") or len(step.node.outputs) > 1:
        raise NotIndependentError("normalises with the batch's own statistics, as in training")
    labels = all_but(step[0].rank, 1)
    return step.follow({0: labels}, labels)


@rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _layer_norm(step: Step) -> list[Fact]:
    rank = step[0].rank
    kept = step.attribute("axis", -1) % rank
    labels = [*from_right(rank)[:kept], *[None] * (rank - kept)]
    weights = {at: labels[rank - fact.rank :] for at, fact in enumerate(step.inputs) if fact}
    return step.follow(weights, labels, broadcast=True)


@rule("Softmax", "LogSoftmax", "Hardmax")
def _softmax(step: Step) -> list[Fact]:
    rank = step[0].rank
    modern = step.opset >= _SOFTMAX_BY_AXIS
    axis = step.attribute("axis", -1 if modern else 1) % max(rank, 1)
    labels = all_but(rank, *([axis] if modern else range(axis, rank)))
    return step.follow({0: labels}, labels)


@rule("LpNormalization", "TopK")
def _along_attribute(step: Step) -> list[Fact]:
    labels = all_but(step[0].rank, step.attribute("axis", -1))
    return step.follow({0: labels}, labels)


@rule("CumSum", "CumProd")
def _scan(step: Step) -> list[Fact]:
    labels = all_but(step[0].rank, *step.axes(1, step[0].rank) or ())
    return step.follow({0: labels}, labels)


@rule("Trilu")
def _triangle(step: Step) -> list[Fact]:
    labels = all_but(step[0].rank, -2, -1)
    return step.follow({0: labels}, labels)


@rule("Det")
def _determinant(step: Step) -> list[Fact]:
    labels = all_but(step[0].rank, -2, -1)
    return step.follow({0: labels}, labels[:-2])


@rule(*(f"Reduce{name}" for name in _REDUCING.split()), "ArgMax", "ArgMin")
def _reduce(step: Step) -> list[Fact]:
    rank = step[0].rank
    axes = [step.attribute("axis", 0)] if step.op.startswith("Arg") else step.axes(1, rank)
    labels = all_but(rank, *(axes or (() if step.attribute("noop_with_empty_axes") else range(rank))))
    kept = labels if step.attribute("keepdims", 1) else [label for label in labels if label is not None]
    return step.follow({0: labels}, kept)


@rule("OneHot")
def _one_hot(step: Step) -> list[Fact]:
    labels = list(range(step[0].rank))
    axis = step.attribute("axis", -1) % (len(labels) + 1)
    return step.follow({0: labels}, [*labels[:axis], None, *labels[axis:]])


@rule("MatMul", "MatMulInteger", "QLinearMatMul")
def _matmul(step: Step) -> list[Fact]:
    second = 3 if step.op == "QLinearMatMul" else 1
    a, b = step[0], step[second]
    for_a = {"MatMul": (), "MatMulInteger": (2,), "QLinearMatMul": (1, 2, 6, 7)}[step.op]
    if a.axis is not None or b.axis is not None:
        per_column = [fact for at, fact in enumerate(step.inputs) if fact and at not in (0, second)]
        checked = per_column if b.axis is not None else [fact for at in for_a if (fact := step.given(at))]
        if any(fact.shape not in ((), (1,)) for fact in checked) or any(fact.rank > 1 for fact in per_column):
            raise NotIndependentError(UNPROVEN)
    row, column = ["row"][: a.rank - 1], ["column"][: b.rank - 1]
    inputs: dict[int, Labels] = {
        0: [*from_right(max(a.rank - 2, 0)), *row, None],
        second: [*from_right(max(b.rank - 2, 0)), None, *column],
    }
    return step.follow(inputs, [*from_right(max(a.rank, b.rank, 2) - 2), *row, *column], broadcast=True)


@rule("Gemm")
def _gemm(step: Step) -> list[Fact]:
    result = ["row", "column"]
    inputs: dict[int, Labels] = {
        0: [None, "row"] if step.attribute("transA") else ["row", None],
        1: ["column", None] if step.attribute("transB") else [None, "column"],
    }
    if bias := step.given(2):
        inputs[2] = result[2 - bias.rank :]
    return step.follow(inputs, result, broadcast=True)


@rule("Einsum")
def _einsum(step: Step) -> list[Fact]:
    left, arrow, right = step.attribute("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        right = "..." * ("..." in left) + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    spare = [fact.rank - len(term.replace("...", "")) for fact, term in zip(step.facts, terms, strict=True)]

    def labels(term: str, count: int) -> Labels:
        before, dots, after = term.partition("...")
        return [*before, *from_right(count if dots else 0), *after]

    return step.follow(dict(enumerate(map(labels, terms, spare))), labels(right, max(spare)), broadcast=True)


@rule("LSTM", "GRU", "RNN")
def _recurrent(step: Step) -> list[Fact]:
    if step.attribute("layout"):
        raise NotIndependentError(UNPROVEN)
    state = [None, 0, None]
    return step.follow({0: ["time", 0, None], 4: [0], 5: state, 6: state}, ["time", None, 0, None], state)


@rule("Attention")
def _attention(step: Step) -> list[Fact]:
    inputs = {at: _leading(fact.rank) for at, fact in enumerate(step.inputs) if fact and at != 3}
    mask = step.given(3)
    if mask and mask.rank == 4 and (mask.axis is not None or mask.shape[0] != 1):
        inputs[3] = _leading(4)
    return step.follow(inputs, _leading(step[0].rank), _leading(4))


@rule("RotaryEmbedding")
def _rotary(step: Step) -> list[Fact]:
    by_row = (0, 3) if step.given(3) else (0, 1, 2)
    return step.follow({at: _leading(step[at].rank) for at in by_row}, _leading(step[0].rank))


@rule("GridSample")
def _grid_sample(step: Step) -> list[Fact]:
    labels = _leading(step[0].rank)
    return step.follow({0: labels, 1: labels}, labels)


@rule("DFT")
def _fourier(step: Step) -> list[Fact]:
    rank = step[0].rank
    (axis,) = step.axes(2, rank) or [step.attribute("axis", 1 if step.opset < 20 else -2)]
    labels = all_but(rank, axis, -1)
    return step.follow({0: labels}, labels)


@rule("STFT")
def _short_fourier(step: Step) -> list[Fact]:
    return step.follow({0: _leading(step[0].rank)}, _leading(4))


@rule("Resize", "Upsample")
def _resize(step: Step) -> list[Fact]:
    x = step[0]
    axes = [axis % x.rank for axis in step.attribute("axes", range(x.rank))]
    mode = step.attribute("coordinate_transformation_mode", "")
    if mode.startswith("tf_") or step.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NotIndependentError(UNPROVEN)
    if x.axis is not None and step.attribute("mode", "nearest") != "nearest" and (x.axis or x.rank < 4):
        raise NotIndependentError("blends neighbouring rows with weight 0, which would pass a NaN to another request")
    if sizes := step.sizes(3):
        changed = {axis: size for axis, size in zip(axes, sizes, strict=True) if size != x.shape[axis]}
        if any(size.has(BATCH) for size in changed.values()):
            raise NotIndependentError(ACROSS)
        labels = all_but(x.rank, *changed)
        (resized,) = step.follow({0: labels}, labels, allow=[3])
        return [replace(resized, shape=tuple(changed.get(axis, size) for axis, size in enumerate(x.shape)))]
    value = step.node.inputs[min(2, len(step.inputs) - 1)]
    if value is None or (scales := small_constant(value)) is None:
        raise NotIndependentError(UNPROVEN)
    labels = all_but(x.rank, *(axis for axis, scale in zip(axes, scales.numpy(), strict=True) if scale != 1))
    return step.follow({0: labels}, labels)


@rule(*(f"ai.onnx.ml::{name}" for name in _TABULAR.split()))
def _tabular(step: Step) -> list[Fact]:
    labels = _leading(2)
    return step.follow({0: labels}, *([[0], labels] if step.op.endswith("Classifier") else [labels]))


@rule("com.microsoft::SkipLayerNormalization", "com.microsoft::SkipSimplifiedLayerNormalization")
def _skip_layer_norm(step: Step) -> list[Fact]:
    labels = all_but(step[0].rank, -1)
    results = step.follow({0: labels, 1: labels}, labels)
    return [replace(results[0], shape=step[0].shape), *results[1:]]


@rule("com.microsoft::MatMulNBits")
def _packed_matmul(step: Step) -> list[Fact]:
    labels = all_but(step[0].rank, -1)
    return step.follow({0: labels}, labels)
