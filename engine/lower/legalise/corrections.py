"""Uses of standard operators that ONNX Runtime refuses or gets wrong, put in a form that it gets right.

Only uploads need these: the converter's own rules avoid such uses.
"""

from __future__ import annotations

import locale
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from engine.errors import Code, GraphferryError
from engine.export.refusals import finding
from engine.lower.builder import Builder
from engine.lower.legalise.functions import inline_definitions
from engine.lower.legalise.replace import Rewrites, attributes_of, by_operator, infer_shapes, replace_nodes

_T = ir.DataType
_CORRECTIONS = Rewrites()
Values = Sequence[ir.Value]


def correct(model: ir.Model) -> None:
    inline_definitions(model, _is_inexact_attention)
    if replace_nodes(model, by_operator(_CORRECTIONS)):
        infer_shapes(model)


def _inputs(node: ir.Node, count: int) -> list[Any]:
    return [*node.inputs, *[None] * count][:count]


def _is_inexact_attention(node: ir.Node) -> bool:
    """The kernel refuses a mask shorter than the keys, and reports a masked score as the lowest float, not -inf."""
    if node.op_type != "Attention" or node.domain:
        return False
    *_, mask, _, _, lengths = _inputs(node, 7)
    return bool(mask and lengths) or (len(node.outputs) > 3 and bool(node.outputs[3].name))


@_CORRECTIONS.of("RNN", "GRU", "LSTM")
def batch_first(b: Builder, node: ir.Node) -> Values:
    """The kernels take only sequence-first tensors."""
    if not node.attributes.get_int("layout"):
        return []
    data_and_states = (0, 5, 6)
    inputs = [b.Transpose(x, perm=[1, 0, 2]) if x and i in data_and_states else x for i, x in enumerate(node.inputs)]
    results = b.node(node.op_type, inputs, attributes_of(node) | {"layout": None}, len(node.outputs))
    return [
        b.Transpose(new, perm=[1, 0, 2] if i else [2, 0, 1, 3]) if old.name else new
        for i, (old, new) in enumerate(zip(node.outputs, results, strict=True))
    ]


@_CORRECTIONS.of("AveragePool", "MaxPool", "LpPool", "Conv")
def dilated_same_padding(b: Builder, node: ir.Node) -> Values:
    """The pools ignore the dilation when they work out the padding, and Conv refuses it."""
    how = attributes_of(node)
    if not how.get("auto_pad", "").startswith("SAME") or max(how.get("dilations", [1])) == 1:
        return []
    x, weight = _inputs(node, 2)
    rank = len(how["dilations"])
    kernel = how.get("kernel_shape") or (weight.shape or [None] * rank)[-rank:]
    totals = []
    for size, width, gap, stride in zip(
        (x.shape or [None] * rank)[-rank:], kernel, how["dilations"], how.get("strides", [1] * rank), strict=False
    ):
        if not isinstance(width, int) or (stride > 1 and not isinstance(size, int)):
            raise GraphferryError(
                Code.UNSUPPORTED_OP,
                f"ONNX Runtime miscomputes {node.op_type} with auto_pad and dilations, and the padding here depends "
                "on a free axis. Fix that axis in 'signature', or export the model with explicit pads.",
                unsupported=[finding(node.op_type, source=node.name or "")],
            )
        totals.append(max(0, (width - 1) * gap - ((size - 1) % stride if stride > 1 else 0)))
    before = [(total + (how["auto_pad"] == "SAME_LOWER")) // 2 for total in totals]
    pads = [*before, *(total - first for total, first in zip(totals, before, strict=True))]
    return b.node(
        node.op_type, node.inputs, how | {"auto_pad": None, "ceil_mode": None, "pads": pads}, len(node.outputs)
    )


@_CORRECTIONS.of("ConvInteger")
def zero_point_per_channel(b: Builder, node: ir.Node) -> Values:
    """The kernel takes one zero point for all the weights."""
    x, weight, x_zero, zeros = _inputs(node, 4)
    if not zeros or not zeros.shape or zeros.shape == [1] or not weight.shape:
        return []
    one = ir.tensor([1], dtype=weight.dtype)
    sums, products = (
        b.ConvInteger(x, w, x_zero, **attributes_of(node))
        for w in (b.ConstantOfShape(b.Shape(weight), value=one), weight)
    )
    return [b.Sub(products, b.Mul(sums, b.Reshape(b.cast(zeros, _T.INT32), [-1] + [1] * (len(weight.shape) - 2))))]


@_CORRECTIONS.of("ReduceMax", "ReduceMin")
def reduce_booleans(b: Builder, node: ir.Node) -> Values:
    """The bool kernels fail on an empty axis."""
    x, axes = _inputs(node, 2)
    if x.dtype != _T.BOOL:
        return []
    return [b.cast(b.single(node.op_type, b.cast(x, _T.UINT8), axes, **attributes_of(node)), _T.BOOL)]


@_CORRECTIONS.of("Bernoulli")
def bernoulli(b: Builder, node: ir.Node) -> Values:
    """ONNX Runtime runs the standard's function body, which draws 0 with the probability that is given for 1."""
    (chance,) = node.inputs
    hits = b.Less(b.RandomUniformLike(chance, seed=node.attributes.get_float("seed")), chance)
    dtype = node.attributes.get_int("dtype")
    return [b.CastLike(hits, chance) if dtype is None else b.Cast(hits, to=dtype)]


@_CORRECTIONS.of("Expand")
def expand_to_nothing(b: Builder, node: ir.Node) -> Values:
    """The optimiser takes an expansion from size 1 to size 0 for one that does nothing, and removes it."""
    (result,) = node.outputs
    if result.dtype in (None, _T.STRING) or not result.shape or not result.shape.is_static() or 0 not in result.shape:
        return []
    return [b.Identity(b.constant(np.zeros(result.shape.numpy()), result.dtype))]


@_CORRECTIONS.of("DFT", "STFT")
def fourier_in_float64(b: Builder, node: ir.Node) -> Values:
    """In float32, a length that is no power of two keeps as few as three digits."""
    dtype = _inputs(node, 1)[0].dtype
    if dtype in (None, _T.DOUBLE):
        return []
    inputs = [b.cast(x, _T.DOUBLE) if x and x.dtype == dtype else x for x in node.inputs]
    return [b.cast(b.single(node.op_type, *inputs, **attributes_of(node)), dtype)]


@_CORRECTIONS.of("StringNormalizer")
def installed_locale(b: Builder, node: ir.Node) -> Values:
    """The kernel's default is en_US, which slim systems do not install. C.UTF-8 has the same upper and lower case."""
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
