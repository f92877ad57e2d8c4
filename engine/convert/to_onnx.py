"""A PyTorch program to ONNX: trace, lower, verify, and try again with less freedom where that fails."""

from __future__ import annotations

from dataclasses import replace

from engine.convert.stages import Stage, enter
from engine.errors import Code, GraphferryError
from engine.graph.converted import Converted
from engine.graph.describe import describe
from engine.importer.interface.axes import FreeAxis, candidates
from engine.importer.interface.gradient import Wanted
from engine.importer.interface.interface import Interface
from engine.lower.assemble import assemble
from engine.lower.dynamic_axes import (
    axis_names,
    example_size,
    fixed_axis_warnings,
    lower_with_dynamic_axes,
    not_dynamic,
)
from engine.lower.lowering import Lowering, LoweringError
from engine.lower.options import LoweringOptions, Specialisation
from engine.passes.finalise import serialise
from engine.verify.probes.probes import Probes
from engine.verify.verifier import OtherSizeFailedError, verify

_RETRIED = (Code.UNSUPPORTED_OP, Code.VERIFICATION_FAILED)
_INEXACT_GATES = ("LSTM", "GRU")


def convert_program(interface: Interface, opset: int, gradient: Wanted | None = None) -> Converted:
    """As freely as it converts. Arguments other than plain tensors are fixed only where nothing else helps."""
    target, freedoms = LoweringOptions(opset, gradient=gradient), [Specialisation.FULL]
    if any(entry.optional or entry.kind not in ("tensor", "str") for entry in interface.inputs):
        freedoms.append(Specialisation.SIZES)
    if any(entry.kind == "sequence" for entry in interface.inputs):
        freedoms.append(Specialisation.NONE)
    for freedom in freedoms[:-1]:
        try:
            return _with_most_axes(interface, replace(target, freedom=freedom), give_up_axes=False)
        except GraphferryError as error:
            if error.code not in (*_RETRIED, Code.SHAPE_NOT_DYNAMIC):
                raise
    return _with_most_axes(interface, replace(target, freedom=freedoms[-1]), give_up_axes=True)


def _with_most_axes(interface: Interface, target: LoweringOptions, *, give_up_axes: bool) -> Converted:
    """Some operators convert only at known sizes. Those that nobody asked for go first, the batch axis last."""
    wanted = candidates(interface, optional=target.freedom < Specialisation.FULL)
    asked = [axis for axis in wanted if axis.asked]
    grown = [axis for axis in reversed(wanted) if not axis.asked and axis.size != example_size(interface, axis)]
    # PyTorch's recurrent kernels take a feature axis of any size, so one of size 1 may have been grown by mistake.
    one_less = [[axis for axis in wanted if axis != suspect] for suspect in grown[:1]]
    ladder = [wanted, *one_less, [axis for axis in wanted if axis.asked or axis.places[0][1] == 0], asked, []]
    failure: GraphferryError | None = None
    for rung, axes in enumerate(ladder if give_up_axes else ladder[: 1 + len(one_less)]):
        if axes in ladder[:rung]:
            continue
        try:
            converted = _with_most_branches(interface, axes, target, axes if axes in one_less else wanted)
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
    interface: Interface, axes: list[FreeAxis], target: LoweringOptions, wanted: list[FreeAxis]
) -> Converted:
    """A branch or loop on sizes that does not convert goes the example's way, and restricts them."""
    cause = None
    while True:
        lowering = None
        try:
            lowering = lower_with_dynamic_axes(interface, axes, target)
            return _finish(interface, lowering, fixed_axis_warnings(lowering, wanted))
        except GraphferryError as error:
            more = (
                error.resolvable
                if isinstance(error, LoweringError)
                else lowering.program.resolvable
                if lowering
                else set()
            )
            if cause and error.code == Code.SHAPE_NOT_DYNAMIC:
                raise GraphferryError(error.code, f"{error.detail} With it free: {cause.detail}") from None
            if error.code not in _RETRIED or more <= target.resolved:
                raise
            cause, target = cause or error, replace(target, resolved=target.resolved | more)


def _finish(interface: Interface, lowering: Lowering, axis_warnings: list[dict[str, str]]) -> Converted:
    probes = Probes(lowering)
    lowered = assemble(lowering, axis_names(lowering))
    enter(Stage.VERIFY)
    try:
        verdict = verify(lowering, lowered, probes)
    except GraphferryError:
        if lowering.target.exact_sigmoid or not any(
            node.op_type in _INEXACT_GATES for node in lowered.model.graph.all_nodes()
        ):
            raise
        return _finish(
            interface, Lowering(interface, lowering.axes, replace(lowering.target, exact_sigmoid=True)), axis_warnings
        )
    model = verdict.model
    if verdict.min_sizes:
        lowering = Lowering(interface, lowering.axes, lowering.target)
        lowered = assemble(lowering, axis_names(lowering), verdict.min_sizes)
        model = verify(lowering, lowered, probes).model if verdict.has_barriers else serialise(lowered.model)
    description = describe(lowered.model)
    state = {*lowered.state_outputs, *lowered.state_outputs.values()}
    for port in (*description["inputs"], *description["outputs"]):
        if port["name"] in state:
            port["role"] = "state"
    warnings = [*interface.warnings, *axis_warnings, *lowered.warnings]
    return Converted(
        model, description | {"constraints": lowered.constraints, "verification": verdict.report, "warnings": warnings}
    )
