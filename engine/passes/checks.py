"""Recognises the run-time checks in a finished graph, and removes them for a download that is to have none."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from engine.backends.failures import is_check
from engine.graph.builder import Builder
from engine.passes.corrections.nan import without_nan_term
from engine.passes.corrections.sums import block_averaged
from engine.passes.nodes import along, constant_array, defining_op, inputs_of, producer_if
from engine.passes.optimiser_guards.fusions import guard_fusions
from engine.passes.rewriter import bypass, remove_unused, replace_nodes


def feeds_check(node: ir.Node) -> bool:
    """Whether only a Reshape to one element reads the node's result, so that any other size fails the run."""
    result = node.outputs[0]
    return (
        bool(result.uses())
        and not result.is_graph_output()
        and all(
            user.op_identifier() == ("", "Reshape", "")
            and position == 0
            and (shape := constant_array(inputs_of(user, 2)[1])) is not None
            and shape.tolist() == [1]
            for user, position in result.uses()
        )
    )


def remove_checks(model: ir.Model) -> bool:
    """Removes the checks and the nodes that only they need. Returns whether the model changed.

    The two corrections that most image models get are reduced as well: max pooling no longer propagates NaN, and a
    global average takes two nodes.
    """
    zeros: set[ir.Value] = set()

    def passed(build: Builder, node: ir.Node) -> Sequence[ir.Value]:
        if node.op_type != "Reshape" or not is_check(node.name or ""):
            return []
        zeros.add(zero := build.Identity(build.constant([0])))
        return [zero]

    changed = replace_nodes(model, passed)
    for node in list(model.graph.all_nodes()):
        if not node.domain and (source := _ungated(node, zeros) or without_nan_term(node)):
            bypass(node, source)
            changed = True
    if changed := replace_nodes(model, _average_by_axis) or changed:
        remove_unused(model)
        guard_fusions(model)  # nodes that a check kept apart are now neighbours
    return changed


def _ungated(node: ir.Node, zeros: set[ir.Value]) -> ir.Value | None:
    """The value that `node` passes on unchanged once a check has run. Adds the checks' further results to `zeros`."""
    first, second = inputs_of(node, 2)
    match node.op_type:
        case "Gather" if first in zeros:
            zeros.add(node.outputs[0])
        case "Add" if first in zeros or second in zeros:
            return first if second in zeros else second  # type: ignore[no-any-return]
        case "Expand" if (shape := producer_if(second, "Shape")) and shape.inputs[0] is first and not shape.attributes:
            return first if zeros else None
        case "If" if defining_op(first)[0] == "Equal" and defining_op(first)[1][0] in zeros:
            return node.attributes["then_branch"].as_graph()[0].inputs[0]
    return None


def _average_by_axis(build: Builder, node: ir.Node) -> Sequence[ir.Value]:
    """Averages the rows and then the columns, so that each sum is still short. This also does a following flatten."""
    result = node.outputs[0]
    if _is_flatten(node):
        image = block_averaged(inputs_of(node, 1)[0])
    elif result.is_graph_output() or not all(map(_is_flatten, result.consumers())):
        image = block_averaged(result)
    else:
        return []
    if image is None or result.dtype is None:
        return []
    for axis in (3, 2):
        image = along(build, "ReduceMean", image, [axis], keepdims=int(not _is_flatten(node)))
    return [build.cast(image, result.dtype)]


def _is_flatten(node: ir.Node) -> bool:
    """Whether the node turns [batch, channels, 1, 1] into [batch, channels]."""
    if node.domain or node.op_type not in ("Reshape", "Flatten", "Squeeze"):
        return False
    before, after = inputs_of(node, 1)[0].shape, node.outputs[0].shape
    if before is None or after is None or (len(before), len(after)) != (4, 2):
        return False
    return isinstance(after[1], int) and before[1:] == (after[1], 1, 1)
