"""TorchScript to ONNX: export, lower, verify."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from engine.convert.result import Converted
from engine.describe import describe
from engine.errors import Code, GraphferryError
from engine.export.axes import candidates
from engine.export.inputs import Interface, discover
from engine.export.script import Script
from engine.lower.assemble import Target, Trace
from engine.lower.finish import serialise
from engine.lower.free_axes import axis_names, example_size, fixed_axis_warnings, not_dynamic, trace_freely
from engine.options import DEFAULT_OPSET, OPSETS, Options
from engine.verify.verifier import OtherSizeFailedError, Verifier


def convert_torchscript(path: Path, options: Options, examples: Sequence[bytes]) -> Converted:
    opset = DEFAULT_OPSET if options.opset is None else options.opset
    if opset not in OPSETS:
        raise GraphferryError(Code.BAD_REQUEST, f"'opset' must be from {OPSETS[0]} to {OPSETS[-1]}, not {opset}.")
    interface = discover(Script(path), options.signature, examples)
    wanted = candidates(interface)

    # Some operators convert only at known sizes. Axes that nobody asked for are given up first, the batch axis last.
    asked = [axis for axis in wanted if axis.asked]
    grown = [axis for axis in reversed(wanted) if not axis.asked and axis.size != example_size(interface, axis)]
    # PyTorch's recurrent kernels take a feature axis of any size, so one of size 1 may have been grown by mistake.
    one_less = [[axis for axis in wanted if axis != suspect] for suspect in grown[:1]]
    ladder = [wanted, *one_less, [axis for axis in wanted if axis.asked or axis.places[0][1] == 0], asked, []]
    failure: GraphferryError | None = None
    for rung, axes in enumerate(ladder):
        if axes in ladder[:rung]:
            continue
        try:
            trace = trace_freely(interface, axes, Target(opset))
            if failure is None or len(axes) >= len(asked):
                return _finish(interface, trace, fixed_axis_warnings(trace, axes if axes in one_less else wanted))
        except GraphferryError as error:
            if error.code != Code.UNSUPPORTED_OP and not isinstance(error, OtherSizeFailedError):
                raise
            failure = error
        else:
            if isinstance(failure, OtherSizeFailedError):
                raise failure
            raise not_dynamic(interface, asked[0], f"with it free, {failure.detail[0].lower()}{failure.detail[1:-1]}")
    assert failure is not None
    raise failure


def _finish(interface: Interface, trace: Trace, axis_warnings: list[dict[str, str]]) -> Converted:
    lowered = trace.build(axis_names(trace))
    model = serialise(lowered.model)
    try:
        verdict = Verifier(trace, lowered, model).verify()
    except GraphferryError:
        if trace.target.careful or not any(node.op_type == "Sigmoid" for node in lowered.model.graph.all_nodes()):
            raise
        return _finish(interface, Trace(interface, trace.axes, replace(trace.target, careful=True)), axis_warnings)
    if verdict.least_sizes:
        trace = Trace(interface, trace.axes, trace.target)
        lowered = trace.build(axis_names(trace), verdict.least_sizes)
        model = serialise(lowered.model)
    warnings = [*interface.warnings, *axis_warnings, *lowered.warnings, *verdict.warnings]
    description = {
        **describe(lowered.model),
        "constraints": lowered.constraints,
        "verification": verdict.report,
        "warnings": warnings,
    }
    return Converted(model, description)
