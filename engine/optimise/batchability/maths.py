"""Rules for the operators that compute. Each labels the axes along which its operator keeps elements independent."""

from __future__ import annotations

from dataclasses import replace

from engine.optimise.batchability.context import AnalysisContext, Labels, small_constant
from engine.optimise.batchability.facts import ACROSS, BATCH, UNPROVEN, Fact, NotIndependentError
from engine.optimise.batchability.intervals import interval_of
from engine.optimise.batchability.layout import all_but, from_right, rule, works_along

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
def _pointwise(ctx: AnalysisContext) -> list[Fact]:
    labels = {position: from_right(fact.rank) for position, fact in enumerate(ctx.inputs) if fact}
    rank = max(fact.rank for fact in ctx.facts)
    if ctx.op == "Max" and _only_measured(ctx):  # how PyTorch's exporter finds the shape that indices broadcast to
        return ctx.propagate(labels, from_right(rank), broadcast=True, allow=list(labels))
    accounted = interval_of(ctx) and not any(fact.condition or fact.has_row_index for fact in ctx.facts)
    return ctx.propagate(labels, from_right(rank), broadcast=True, allow=list(labels) if accounted else [])


def _only_measured(ctx: AnalysisContext) -> bool:
    output = ctx.node.outputs[0]
    return not output.is_graph_output() and all(user.op_type == "Shape" for user in output.consumers())


@rule("CastLike")
def _cast_like(ctx: AnalysisContext) -> list[Fact]:
    return replace(ctx, inputs=ctx.inputs[:1]).propagate({0: range(ctx[0].rank)}, range(ctx[0].rank))


@rule("Dropout")
def _dropout(ctx: AnalysisContext) -> list[Fact]:
    training = ctx.optional(2)
    if training and not (training.bounds and training.bounds.only == 0):
        raise NotIndependentError("draws random numbers, which merged requests would share out")
    return ctx.propagate({0: range(ctx[0].rank)}, range(ctx[0].rank))


@rule("QuantizeLinear", "DequantizeLinear")
def _quantise(ctx: AnalysisContext) -> list[Fact]:
    x, scale = ctx[0], ctx[1]
    if ctx.attribute("block_size"):
        labels = all_but(x.rank, *range(x.rank))
    else:
        labels = range(x.rank) if scale.shape in ((), (1,)) else all_but(x.rank, ctx.attribute("axis", 1))
    return ctx.propagate({0: labels}, labels)


@rule(*_SPATIAL.split())
def _spatial(ctx: AnalysisContext) -> list[Fact]:
    if ctx[0].axis is not None and any(value.uses() or value.is_graph_output() for value in ctx.node.outputs[1:]):
        raise NotIndependentError("gives indices that count through the whole batch")
    return ctx.propagate({0: _leading(ctx[0].rank)}, _leading(ctx[0].rank))


@rule("BatchNormalization")
def _batch_norm(ctx: AnalysisContext) -> list[Fact]:
    if ctx.attribute("training_mode") or len(ctx.node.outputs) > 1:
        raise NotIndependentError("normalises with the batch's own statistics, as in training")
    return works_along(ctx, 1)


@rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _layer_norm(ctx: AnalysisContext) -> list[Fact]:
    rank = ctx[0].rank
    kept = ctx.attribute("axis", -1) % rank
    labels = [*from_right(rank)[:kept], *[None] * (rank - kept)]
    weights = {at: labels[rank - fact.rank :] for at, fact in enumerate(ctx.inputs) if fact}
    return ctx.propagate(weights, labels, broadcast=True)


@rule("Softmax", "LogSoftmax", "Hardmax")
def _softmax(ctx: AnalysisContext) -> list[Fact]:
    rank = ctx[0].rank
    modern = ctx.opset >= _SOFTMAX_BY_AXIS
    axis = ctx.attribute("axis", -1 if modern else 1) % max(rank, 1)
    return works_along(ctx, *([axis] if modern else range(axis, rank)))


@rule("LpNormalization", "TopK")
def _along_attribute(ctx: AnalysisContext) -> list[Fact]:
    return works_along(ctx, ctx.attribute("axis", -1))


@rule("CumSum", "CumProd")
def _scan(ctx: AnalysisContext) -> list[Fact]:
    return works_along(ctx, *ctx.axes(1, ctx[0].rank) or ())


@rule("Trilu")
def _triangle(ctx: AnalysisContext) -> list[Fact]:
    return works_along(ctx, -2, -1)


@rule("Det")
def _determinant(ctx: AnalysisContext) -> list[Fact]:
    labels = all_but(ctx[0].rank, -2, -1)
    return ctx.propagate({0: labels}, labels[:-2])


@rule(*(f"Reduce{name}" for name in _REDUCING.split()), "ArgMax", "ArgMin")
def _reduce(ctx: AnalysisContext) -> list[Fact]:
    rank = ctx[0].rank
    axes = [ctx.attribute("axis", 0)] if ctx.op.startswith("Arg") else ctx.axes(1, rank)
    labels = all_but(rank, *(axes or (() if ctx.attribute("noop_with_empty_axes") else range(rank))))
    kept = labels if ctx.attribute("keepdims", 1) else [label for label in labels if label is not None]
    return ctx.propagate({0: labels}, kept)


@rule("OneHot")
def _one_hot(ctx: AnalysisContext) -> list[Fact]:
    labels = list(range(ctx[0].rank))
    axis = ctx.attribute("axis", -1) % (len(labels) + 1)
    return ctx.propagate({0: labels}, [*labels[:axis], None, *labels[axis:]])


@rule("MatMul", "MatMulInteger", "QLinearMatMul")
def _matmul(ctx: AnalysisContext) -> list[Fact]:
    second = 3 if ctx.op == "QLinearMatMul" else 1
    a, b = ctx[0], ctx[second]
    for_a = {"MatMul": (), "MatMulInteger": (2,), "QLinearMatMul": (1, 2, 6, 7)}[ctx.op]
    if a.axis is not None or b.axis is not None:
        per_column = [fact for at, fact in enumerate(ctx.inputs) if fact and at not in (0, second)]
        checked = per_column if b.axis is not None else [fact for at in for_a if (fact := ctx.optional(at))]
        if any(fact.shape not in ((), (1,)) for fact in checked) or any(fact.rank > 1 for fact in per_column):
            raise NotIndependentError(UNPROVEN)
    row, column = ["row"][: a.rank - 1], ["column"][: b.rank - 1]
    inputs: dict[int, Labels] = {
        0: [*from_right(max(a.rank - 2, 0)), *row, None],
        second: [*from_right(max(b.rank - 2, 0)), None, *column],
    }
    return ctx.propagate(inputs, [*from_right(max(a.rank, b.rank, 2) - 2), *row, *column], broadcast=True)


@rule("Gemm")
def _gemm(ctx: AnalysisContext) -> list[Fact]:
    result = ["row", "column"]
    inputs: dict[int, Labels] = {
        0: [None, "row"] if ctx.attribute("transA") else ["row", None],
        1: ["column", None] if ctx.attribute("transB") else [None, "column"],
    }
    if bias := ctx.optional(2):
        inputs[2] = result[2 - bias.rank :]
    return ctx.propagate(inputs, result, broadcast=True)


@rule("Einsum")
def _einsum(ctx: AnalysisContext) -> list[Fact]:
    left, arrow, right = ctx.attribute("equation").replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        right = "..." * ("..." in left) + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    spare = [fact.rank - len(term.replace("...", "")) for fact, term in zip(ctx.facts, terms, strict=True)]

    def labels(term: str, count: int) -> Labels:
        before, dots, after = term.partition("...")
        return [*before, *from_right(count if dots else 0), *after]

    return ctx.propagate(dict(enumerate(map(labels, terms, spare))), labels(right, max(spare)), broadcast=True)


@rule("LSTM", "GRU", "RNN")
def _recurrent(ctx: AnalysisContext) -> list[Fact]:
    if ctx.attribute("layout"):
        raise NotIndependentError(UNPROVEN)
    state = [None, 0, None]
    return ctx.propagate({0: ["time", 0, None], 4: [0], 5: state, 6: state}, ["time", None, 0, None], state)


@rule("Attention")
def _attention(ctx: AnalysisContext) -> list[Fact]:
    inputs = {at: _leading(fact.rank) for at, fact in enumerate(ctx.inputs) if fact and at != 3}
    mask = ctx.optional(3)
    if mask and mask.rank == 4 and (mask.axis is not None or mask.shape[0] != 1):
        inputs[3] = _leading(4)
    return ctx.propagate(inputs, _leading(ctx[0].rank), _leading(4))


@rule("RotaryEmbedding")
def _rotary(ctx: AnalysisContext) -> list[Fact]:
    by_row = (0, 3) if ctx.optional(3) else (0, 1, 2)
    return ctx.propagate({at: _leading(ctx[at].rank) for at in by_row}, _leading(ctx[0].rank))


@rule("GridSample")
def _grid_sample(ctx: AnalysisContext) -> list[Fact]:
    labels = _leading(ctx[0].rank)
    return ctx.propagate({0: labels, 1: labels}, labels)


@rule("DFT")
def _fourier(ctx: AnalysisContext) -> list[Fact]:
    (axis,) = ctx.axes(2, ctx[0].rank) or [ctx.attribute("axis", 1 if ctx.opset < 20 else -2)]
    return works_along(ctx, axis, -1)


@rule("STFT")
def _short_fourier(ctx: AnalysisContext) -> list[Fact]:
    return ctx.propagate({0: _leading(ctx[0].rank)}, _leading(4))


@rule("Resize", "Upsample")
def _resize(ctx: AnalysisContext) -> list[Fact]:
    x = ctx[0]
    axes = [axis % x.rank for axis in ctx.attribute("axes", range(x.rank))]
    mode = ctx.attribute("coordinate_transformation_mode", "")
    if mode.startswith("tf_") or ctx.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NotIndependentError(UNPROVEN)
    if x.axis is not None and ctx.attribute("mode", "nearest") != "nearest" and (x.axis or x.rank < 4):
        raise NotIndependentError("blends neighbouring rows with weight 0, which would pass a NaN to another request")
    if sizes := ctx.sizes(3):
        changed = {axis: size for axis, size in zip(axes, sizes, strict=True) if size != x.shape[axis]}
        if any(size.has(BATCH) for size in changed.values()):
            raise NotIndependentError(ACROSS)
        labels = all_but(x.rank, *changed)
        (resized,) = ctx.propagate({0: labels}, labels, allow=[3])
        return [replace(resized, shape=tuple(changed.get(axis, size) for axis, size in enumerate(x.shape)))]
    value = ctx.node.inputs[min(2, len(ctx.inputs) - 1)]
    if value is None or (scales := small_constant(value)) is None:
        raise NotIndependentError(UNPROVEN)
    return works_along(ctx, *(axis for axis, scale in zip(axes, scales.numpy(), strict=True) if scale != 1))


@rule(*(f"ai.onnx.ml::{name}" for name in _TABULAR.split()))
def _tabular(ctx: AnalysisContext) -> list[Fact]:
    labels = _leading(2)
    return ctx.propagate({0: labels}, *([[0], labels] if ctx.op.endswith("Classifier") else [labels]))


@rule("com.microsoft::SkipLayerNormalization", "com.microsoft::SkipSimplifiedLayerNormalization")
def _skip_layer_norm(ctx: AnalysisContext) -> list[Fact]:
    labels = all_but(ctx[0].rank, -1)
    results = ctx.propagate({0: labels, 1: labels}, labels)
    return [replace(results[0], shape=ctx[0].shape), *results[1:]]


@rule("com.microsoft::MatMulNBits")
def _packed_matmul(ctx: AnalysisContext) -> list[Fact]:
    return works_along(ctx, -1)
