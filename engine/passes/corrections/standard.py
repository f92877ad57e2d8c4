"""Corrects uses of standard operators that ONNX Runtime refuses, or computes differently from the standard."""

from __future__ import annotations

import locale
from functools import cache

import onnx_ir as ir

from engine.errors import Code, GraphferryError
from engine.graph.builder import Builder
from engine.importer.unsupported import finding
from engine.passes.corrections.registry import Values, corrects
from engine.passes.nodes import inputs_of
from engine.passes.optimiser_guards.no_ops import expand_to_empty
from engine.passes.rewriter import attributes_of

_T = ir.DataType
corrects("Expand")(expand_to_empty)


def needs_its_definition(node: ir.Node) -> bool:
    """Whether to inline the node's standard function body before the corrections run.

    The losses have no kernel, and the sums in their bodies need correcting. Attention's kernel refuses a mask shorter
    than the keys, and reports a masked score as the lowest float, not -inf.
    """
    if node.op_type != "Attention" or node.domain:
        return node.op_type in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss", "SwiGLU") and not node.domain
    *_, mask, _, _, lengths = inputs_of(node, 7)
    return bool(mask and lengths) or (len(node.outputs) > 3 and bool(node.outputs[3].name))


@corrects("AveragePool", "MaxPool", "LpPool", "Conv")
def dilated_same_padding(b: Builder, node: ir.Node) -> Values:
    """With `auto_pad=SAME_*`, the pooling kernels ignore the dilation when they pad, and Conv refuses the node."""
    attrs = attributes_of(node)
    if not attrs.get("auto_pad", "").startswith("SAME") or max(attrs.get("dilations", [1])) == 1:
        return []
    x, weight = inputs_of(node, 2)
    rank = len(attrs["dilations"])
    kernel = attrs.get("kernel_shape") or (weight.shape or [None] * rank)[-rank:]
    totals = []
    for size, width, dilation, stride in zip(
        (x.shape or [None] * rank)[-rank:], kernel, attrs["dilations"], attrs.get("strides", [1] * rank), strict=False
    ):
        if not isinstance(width, int) or (stride > 1 and not isinstance(size, int)):
            raise GraphferryError(
                Code.UNSUPPORTED_OP,
                f"ONNX Runtime miscomputes {node.op_type} with auto_pad and dilations, and the padding here depends "
                "on a free axis. Fix that axis in 'signature', or export the model with explicit pads.",
                unsupported=[finding(node.op_type, source=node.name or "")],
            )
        totals.append(max(0, (width - 1) * dilation - ((size - 1) % stride if stride > 1 else 0)))
    before = [(total + (attrs["auto_pad"] == "SAME_LOWER")) // 2 for total in totals]
    pads = [*before, *(total - first for total, first in zip(totals, before, strict=True))]
    return b.node(
        node.op_type, node.inputs, attrs | {"auto_pad": None, "ceil_mode": None, "pads": pads}, len(node.outputs)
    )


@corrects("ConvInteger")
def zero_point_per_channel(b: Builder, node: ir.Node) -> Values:
    """The kernel takes only one zero point for all the weights, so per-channel ones are subtracted afterwards."""
    x, weight, x_zero, zeros = inputs_of(node, 4)
    if not zeros or not zeros.shape or zeros.shape == [1] or not weight.shape:
        return []
    one = ir.tensor([1], dtype=weight.dtype)
    sums, products = (
        b.ConvInteger(x, w, x_zero, **attributes_of(node))
        for w in (b.ConstantOfShape(b.Shape(weight), value=one), weight)
    )
    return [b.Sub(products, b.Mul(sums, b.Reshape(b.cast(zeros, _T.INT32), [-1] + [1] * (len(weight.shape) - 2))))]


@corrects("ReduceMax", "ReduceMin")
def reduce_booleans(b: Builder, node: ir.Node) -> Values:
    """The bool kernels fail on an empty axis."""
    x, axes = inputs_of(node, 2)
    if x.dtype != _T.BOOL:
        return []
    return [b.cast(b.single(node.op_type, b.cast(x, _T.UINT8), axes, **attributes_of(node)), _T.BOOL)]


@corrects("Bernoulli")
def bernoulli(b: Builder, node: ir.Node) -> Values:
    """ONNX Runtime runs the standard's function body, which wrongly uses the probability of 1 as that of 0."""
    (chance,) = node.inputs
    hits = b.Less(b.RandomUniformLike(chance, seed=node.attributes.get_float("seed")), chance)
    dtype = node.attributes.get_int("dtype")
    return [b.CastLike(hits, chance) if dtype is None else b.Cast(hits, to=dtype)]


@corrects("DFT", "STFT")
def fourier_in_float64(b: Builder, node: ir.Node) -> Values:
    """In float32, the kernel keeps as few as three digits if the length is not a power of two."""
    dtype = inputs_of(node, 1)[0].dtype
    if dtype in (None, _T.DOUBLE):
        return []
    inputs = [b.cast(x, _T.DOUBLE) if x and x.dtype == dtype else x for x in node.inputs]
    return [b.cast(b.single(node.op_type, *inputs, **attributes_of(node)), dtype)]


@corrects("StringNormalizer")
def installed_locale(b: Builder, node: ir.Node) -> Values:
    """The kernel's default locale is en_US, which slim systems do not install. C.UTF-8 has the same case mappings."""
    name = node.attributes.get_string("locale") or "en_US.UTF-8"
    if not name.lower().startswith("en") or _is_installed(name):
        return []
    return b.node(node.op_type, node.inputs, attributes_of(node) | {"locale": "C.UTF-8"})


@cache
def _is_installed(name: str) -> bool:
    current = locale.setlocale(locale.LC_CTYPE)
    try:
        locale.setlocale(locale.LC_CTYPE, name)
    except (locale.Error, ValueError):
        return False
    locale.setlocale(locale.LC_CTYPE, current)
    return True
