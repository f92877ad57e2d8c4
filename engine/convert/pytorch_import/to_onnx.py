"""Lowers a PyTorch model to ONNX and verifies it. If that fails, retries with more of the model made static."""

from __future__ import annotations

from dataclasses import replace

from engine.convert.pytorch_import.restrictions import restriction
from engine.convert.stages import Stage, enter
from engine.errors import Code, GraphferryError
from engine.graph.converted import Converted
from engine.graph.describe import describe
from engine.importer.interface.axes import DynamicAxis, candidate_axes
from engine.importer.interface.gradient import GradientSpec
from engine.importer.interface.interface import Interface
from engine.importer.interface.pytree import TEXTS
from engine.lower.assemble import assemble
from engine.lower.dynamic_axes import (
    FixedAxis,
    axis_names,
    example_size,
    fixed_axes,
    lower_with_dynamic_axes,
    not_dynamic,
)
from engine.lower.lowering import Lowering, LoweringError
from engine.lower.options import Dynamism, LoweringOptions
from engine.passes.finalise import serialise
from engine.verify.probes.probes import Probes
from engine.verify.verifier import OtherSizeFailedError, verify

_RETRIED = (Code.UNSUPPORTED_OP, Code.VERIFICATION_FAILED)
_INEXACT_GATES = ("LSTM", "GRU")


def lower_and_verify(interface: Interface, opset: int, gradient: GradientSpec | None = None) -> Converted:
    """Keeps as much dynamic as possible. Arguments other than plain tensors are fixed only as a last resort."""
    enter(Stage.LOWER)
    options, levels = LoweringOptions(opset, gradient=gradient), [Dynamism.FULL]
    if any(entry.optional or entry.kind not in ("tensor", *TEXTS) for entry in interface.inputs):
        levels.append(Dynamism.SIZES)
    if any(entry.kind == "sequence" for entry in interface.inputs):
        levels.append(Dynamism.NONE)
    for level in levels[:-1]:
        try:
            return _with_most_axes(interface, replace(options, dynamism=level), may_fix_axes=False)
        except GraphferryError as error:
            if error.code not in (*_RETRIED, Code.SHAPE_NOT_DYNAMIC):
                raise
    return _with_most_axes(interface, replace(options, dynamism=levels[-1]), may_fix_axes=True)


def _with_most_axes(interface: Interface, options: LoweringOptions, *, may_fix_axes: bool) -> Converted:
    """Fixes axes until the model converts, since some operators need static sizes.

    Axes that the signature did not ask for are fixed first, and the batch axis is the last of those.
    """
    wanted = candidate_axes(interface, optional=options.dynamism < Dynamism.FULL)
    asked = [axis for axis in wanted if axis.requested]
    enlarged = [axis for axis in reversed(wanted) if not axis.requested and axis.size != example_size(interface, axis)]
    # PyTorch's recurrent kernels accept any feature size, so a feature axis of size 1 may be enlarged by mistake.
    without_suspect = [[axis for axis in wanted if axis != suspect] for suspect in enlarged[:1]]
    attempts = [
        wanted,
        *without_suspect,
        [axis for axis in wanted if axis.requested or axis.members[0][1] == 0],
        asked,
        [],
    ]
    failure: GraphferryError | None = None
    for position, axes in enumerate(attempts if may_fix_axes else attempts[: 1 + len(without_suspect)]):
        if axes in attempts[:position]:
            continue
        try:
            converted = _with_most_branches(interface, axes, options, axes if axes in without_suspect else wanted)
        except GraphferryError as error:
            if error.code != Code.UNSUPPORTED_OP and not isinstance(error, OtherSizeFailedError):
                raise
            failure = error
        else:
            if failure is None or len(axes) >= len(asked):
                return converted
            if isinstance(failure, OtherSizeFailedError):
                raise failure.cause
            raise not_dynamic(interface, asked[0], f"with it free, {failure.detail[0].lower()}{failure.detail[1:-1]}")
    assert failure is not None
    raise failure.cause if isinstance(failure, OtherSizeFailedError) else failure


def _with_most_branches(
    interface: Interface, axes: list[DynamicAxis], options: LoweringOptions, wanted: list[DynamicAxis]
) -> Converted:
    """If a branch or loop on sizes does not convert, fixes it to the example's path, which restricts those sizes."""
    cause = None
    while True:
        lowering = None
        try:
            lowering = lower_with_dynamic_axes(interface, axes, options)
            return _verify_and_describe(interface, lowering, fixed_axes(lowering, wanted))
        except GraphferryError as error:
            more = (
                error.specialisable
                if isinstance(error, LoweringError)
                else lowering.interpreter.specialisable
                if lowering
                else set()
            )
            if cause and error.code == Code.SHAPE_NOT_DYNAMIC:
                raise GraphferryError(error.code, f"{error.detail} With it free: {cause.detail}") from None
            if error.code not in _RETRIED or more <= options.specialised:
                raise
            cause, options = cause or error, replace(options, specialised=options.specialised | more)


def _verify_and_describe(interface: Interface, lowering: Lowering, fixed: list[FixedAxis]) -> Converted:
    probes = Probes(lowering)
    lowered = assemble(lowering, axis_names(lowering))
    enter(Stage.VERIFY)
    try:
        verdict = verify(lowering, lowered, probes)
    except GraphferryError:
        has_gates = any(node.op_type in _INEXACT_GATES for node in lowered.model.graph.all_nodes())
        if lowering.options.exact_sigmoid or not has_gates:
            raise
        # The sigmoids inside ONNX Runtime's recurrent kernels cannot be corrected, so those layers become loops.
        exact = Lowering(interface, lowering.axes, replace(lowering.options, exact_sigmoid=True))
        return _verify_and_describe(interface, exact, fixed)
    model = verdict.model
    if verdict.min_sizes:
        lowering = Lowering(interface, lowering.axes, lowering.options)
        lowered = assemble(lowering, axis_names(lowering), verdict.min_sizes)
        model = verify(lowering, lowered, probes).model if verdict.has_barriers else serialise(lowered.model)
    description = describe(lowered.model)
    state = {*lowered.state_outputs, *lowered.state_outputs.values()}
    for port in (*description["inputs"], *description["outputs"]):
        if port["name"] in state:
            port["role"] = "state"
    if lowering.options.gradient:
        description["gradient"] = True
    elif found := restriction(lowering, fixed):
        description["restriction"] = found
    axis_warnings = [{"code": "axis_fixed", "detail": axis.detail} for axis in fixed]
    warnings = [*interface.warnings, *axis_warnings, *lowered.warnings]
    return Converted(
        model, description | {"constraints": lowered.constraints, "verification": verdict.report, "warnings": warnings}
    )
