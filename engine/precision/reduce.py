"""The entry point: tries the variants of a precision, fastest first, and reports the error of the one it keeps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from engine.backends.openvino.machine import this_machine
from engine.backends.pytorch.session import as_datum
from engine.errors import Code, GraphferryError
from engine.graph.converted import Converted
from engine.importer.interface.interface import Interface
from engine.precision.bfloat16 import for_openvino
from engine.precision.calibrated.plan import calibrate
from engine.precision.emulation import RoundingToTf32, round_every_half, round_to_bfloat16, round_to_tf32
from engine.precision.error import Error, Results, measure
from engine.precision.feeds import example_inputs
from engine.precision.float16 import compute_in_float16, store_in_float16
from engine.precision.int8 import compute_in_int8, store_in_int8
from engine.precision.original import Candidate, Original
from engine.tensors.ports import TensorSpec
from engine.torch_private import tree_leaves

_ACCEPTED_ERROR = {"float16": 0.02, "int8": 0.2}
"""Above this relative error, the weights-only variant is tried too."""
_MAX_ERROR = 0.25
"""Above this one, the conversion fails."""
_EMULATED = "Only a GPU uses TF32, and the CPU gives float32's answers. With a GPU's rounding emulated, {}"
_RANDOM = "its results are random, so the error cannot be measured"


def at_precision(
    converted: Converted, precision: str | None, examples: Sequence[bytes], interface: Interface | None = None
) -> Converted:
    """The model in `precision`. `interface` is given for a PyTorch file. A model that PyTorch runs allows only tf32."""
    if precision is None:
        return converted
    if converted.onnx is None:
        assert interface is not None
        return _for_pytorch(converted, precision, interface)
    specs = [TensorSpec.from_json(entry) for entry in converted.description["inputs"]]
    feeds, note = example_inputs(specs, examples, interface), ""
    if precision == "int8":
        calibrated, note = calibrate(converted.onnx, converted.description, feeds if examples else [])
        if calibrated:
            return _reduced(converted, precision, "In int8, {}" + note, *calibrated)
    original = Original(converted.onnx, converted.description, feeds)
    if precision == "tf32":
        error = emulated.error if (emulated := original.rewritten(round_to_tf32)) else Error()
        return _reported(converted, precision, _EMULATED, error if original.is_measurable else None, original.runs)
    if precision == "bfloat16":
        chosen, message = _choose_bfloat16(original, converted.description)
    else:
        chosen, message = _choose(original, precision)
    if not examples:
        message += ". That was on synthetic inputs: send an example to measure it on real ones"
    return _reduced(converted, precision, message + note, chosen, original)


def _reduced(converted: Converted, precision: str, message: str, chosen: Candidate, original: Original) -> Converted:
    description = converted.description | {"graph": chosen.graph}
    is_in_float32 = precision == "bfloat16" and not chosen.openvino  # then the error is at most an emulated one
    if original.is_measurable and not is_in_float32:
        description["verification"] = _verification(description["verification"], chosen.error, original.runs)
    error_if_known = chosen.error if original.is_measurable else None
    reduced = Converted(chosen.files, description, chosen.openvino)
    return _reported(reduced, precision, message, error_if_known, original.runs)


def _candidates(original: Original, precision: str) -> Iterator[Candidate | None]:
    """Yields the model that computes in `precision`, and then the one that only stores its weights in it."""
    if precision == "int8":
        yield original.rewritten(partial(compute_in_int8, peaks=original.peaks()))
        yield original.rewritten(store_in_int8)
        return
    half = original.rewritten(compute_in_float16)
    if half and (on_gpu := original.rewritten(round_every_half, half.files)):
        half = half._replace(error=half.error | on_gpu.error)
    yield half
    yield original.rewritten(store_in_float16)


def _choose(original: Original, precision: str) -> tuple[Candidate, str]:
    """The chosen candidate, and the message that describes it, with `{}` where its error goes."""
    candidates = _candidates(original, precision)
    fast, message = next(candidates), f"In {precision}, {{}}"
    if fast and fast.error.severity <= _ACCEPTED_ERROR[precision]:
        return fast, message
    chosen, weights_only = fast, next(candidates)
    if weights_only and (fast is None or weights_only.error.severity < min(fast.error.severity / 2, _MAX_ERROR)):
        chosen, message = weights_only, f"Only the weights are in {precision}, and {{}}"
        message += f". With the arithmetic in it too, {fast.error}" if fast else ""
    if chosen is None:
        nothing = f"The model has no float32 weights or products that {precision} can hold. It is unchanged, so {{}}"
        return Candidate(original.files, original.graph, Error()), nothing
    if chosen.error.severity > _MAX_ERROR:
        remedy = "Use float16 or float32" if precision == "int8" else "Leave 'precision' out"
        raise GraphferryError(
            Code.VERIFICATION_FAILED,
            f"The model cannot be used in {precision}: {chosen.error}. "
            f"{remedy}, or send an 'example' that is more like its real inputs.",
        )
    return chosen, message


def _choose_bfloat16(original: Original, description: dict[str, Any]) -> tuple[Candidate, str]:
    """As `_choose`. The graph stays in float32, which is what the download and every other machine get."""
    unchanged = Candidate(original.files, original.graph, Error())
    if obstacle := this_machine().obstacle:
        emulated = original.rewritten(round_to_bfloat16) or unchanged
        message = f"There is no gain from bfloat16 here, since {obstacle}. The model gives float32's answers."
        return unchanged._replace(error=emulated.error), f"{message} With bfloat16's rounding emulated, {{}}"
    inputs, outputs = ([TensorSpec.from_json(entry) for entry in description[side]] for side in ("inputs", "outputs"))
    if isinstance(checked := for_openvino(original.files, inputs, outputs, original.answered), str):
        reason = checked.replace("{", "{{").replace("}", "}}")
        message = f"There is no gain from bfloat16 for this model, since {reason}."
        return unchanged, f"{message} ONNX Runtime runs it in float32, so {{}}"
    message = "In bfloat16 on OpenVINO, {}. A GPU, or a CPU of another kind, runs it in float32"
    return unchanged._replace(error=checked.error, openvino=checked.file), message


def _for_pytorch(converted: Converted, precision: str, interface: Interface) -> Converted:
    if precision != "tf32":
        raise GraphferryError(
            Code.BAD_REQUEST,
            f"precision={precision} needs the ONNX graph, and runtime=torch runs the original file. "
            "Leave one of them out.",
        )

    def results() -> list[Results]:
        runs = (tree_leaves(interface.run(example)) for example in interface.examples)
        return [{str(position): as_datum(leaf) for position, leaf in enumerate(run)} for run in runs]

    expected = results()
    with RoundingToTf32():  # type: ignore[no-untyped-call]
        error = measure(results(), expected)
    is_deterministic = measure(results(), expected) == Error()
    return _reported(converted, precision, _EMULATED, error if is_deterministic else None, len(expected))


def _verification(before: dict[str, Any], error: Error, runs: int) -> dict[str, Any]:
    """Adds these runs to the verification report. It was "skipped" if an upload refused the verifier's inputs."""
    if before["status"] == "skipped":
        return {"status": "passed", "runs": runs, "max_abs_error": error.largest}
    largest = error.largest + (before.get("max_abs_error") or 0)
    return before | {"runs": before["runs"] + runs, "max_abs_error": largest}


def _reported(converted: Converted, precision: str, message: str, error: Error | None, runs: int) -> Converted:
    detail = message.format(_RANDOM if error is None else error) + "."
    report = {
        "max_abs_error": error and error.largest,
        "relative_error": error and error.relative,
        "mismatched": error and error.mismatched,
        "runs": runs,
        "detail": detail,
    }
    if precision == "bfloat16":
        report["machine"] = str(this_machine())
    warnings = [*converted.description["warnings"], {"code": "precision_reduced", "detail": detail}]
    added = {"precision": precision, "precision_error": report, "warnings": warnings}
    return replace(converted, description=converted.description | added)
