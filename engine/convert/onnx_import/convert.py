"""Converts an ONNX upload: validates it, moves it to an opset that ONNX Runtime runs, legalises it and verifies it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from engine.backends.onnxruntime.narrow_dtypes import NARROW_DTYPES
from engine.backends.onnxruntime.session import OnnxFiles
from engine.convert.onnx_import.errors import (
    MALFORMED,
    NotConvertibleError,
    invalid,
    malformed,
    unsupported,
    unsupported_entries,
)
from engine.convert.onnx_import.opsets import lower_ir_version, served_opsets, with_opset
from engine.convert.onnx_import.reading import Upload, read_onnx
from engine.convert.onnx_import.saturation import unsign_weights
from engine.convert.onnx_import.signature import apply_signature
from engine.convert.stages import Stage, enter
from engine.errors import Code, GraphferryError
from engine.graph.converted import Converted
from engine.graph.describe import describe, tensor_spec
from engine.options import Declared, Options
from engine.passes.corrections.standard import needs_its_definition
from engine.passes.finalise import finalise, serialise
from engine.passes.legalise.functions import definition, inline_definitions
from engine.passes.legalise.kernels import is_implemented
from engine.precision.reduce import at_precision
from engine.tensors.dtypes import DTYPES
from engine.tensors.files import read_arguments
from engine.tensors.json_in import read_inputs
from engine.tensors.ports import TensorSpec, check_shapes, show_shape
from engine.verify.uploads.sessions import UploadGraphs
from engine.verify.uploads.verify import verify_upload

_OLDEST_GOOD_OPSET, _BEST_OPSET, _NEWEST_GOOD_OPSET = 13, 21, 26
"""Legalisation needs at least the first. At the second, ONNX Runtime has a kernel for nearly every operator."""
_NOT_SERVED = ("complex64", "complex128", "float4e2m1")


def convert_onnx(path: Path, options: Options, examples: Sequence[bytes]) -> Converted:
    if options.method or options.runtime == "torch":
        field = "'method'" if options.method else "runtime=torch"
        raise GraphferryError(Code.BAD_REQUEST, f"{field} is for PyTorch's files, and this is ONNX. Leave it out.")
    enter(Stage.LOWER)
    if options.opset is not None and options.opset not in served_opsets():
        raise GraphferryError(
            Code.BAD_REQUEST, f"For an ONNX file, 'opset' must be from {_opset_range()}, not {options.opset}."
        )
    with read_onnx(path) as upload:
        converted = _convert_upload(upload, options, examples)
    return at_precision(converted, options.precision, examples)


def _opset_range() -> str:
    return f"{served_opsets()[0]} to {served_opsets()[-1]}"


def _candidates(own: int, asked: int | None) -> Iterator[tuple[int, bool]]:
    """Yields each opset to try, and whether to inline the operators without a kernel, from the smallest change up."""
    usual = min(max(own, _OLDEST_GOOD_OPSET), _NEWEST_GOOD_OPSET)
    nearest = min(max(own, served_opsets()[0]), served_opsets()[-1])
    opsets = [asked] if asked else [own, usual, nearest, _BEST_OPSET]
    for position, opset in enumerate(dict.fromkeys(opset for opset in opsets if opset in served_opsets())):
        if position == 0:
            yield opset, False
        yield opset, True


def _convert_upload(upload: Upload, options: Options, examples: Sequence[bytes]) -> Converted:
    """Converts with the first candidate opset at which the model loads."""
    failures: list[GraphferryError] = []
    unconvertible: list[GraphferryError] = []
    for opset, inline in _candidates(upload.opset, options.opset):
        try:
            return _verified(_GraphFactory(upload, options.signature, opset, inline), examples)
        except NotConvertibleError as error:
            unconvertible.append(_not_convertible(error, upload.opset, opset, asked=options.opset is not None))
        except MALFORMED as error:
            failures.append(malformed(error))
        except GraphferryError as error:
            if error.code not in (Code.INVALID_MODEL, Code.UNSUPPORTED_OP):
                raise
            failures.append(error)
    # The candidate with the fewest unsupported operators explains the failure best.
    nearest = min(failures or unconvertible, key=lambda error: len(error.extra.get("unsupported", ())))
    if options.opset in (None, upload.opset):
        raise nearest
    remedy = f"Leave 'opset' out, or choose another from {_opset_range()}."
    raise GraphferryError(nearest.code, f"{nearest.detail} {remedy}", **nearest.extra)


def _not_convertible(error: NotConvertibleError, own: int, opset: int, *, asked: bool) -> GraphferryError:
    entries = unsupported_entries(error.nodes)
    names = ", ".join(entry["op"] for entry in entries[:20])
    detail = f"The model has opset {own}, and its {names} cannot be converted to opset {opset}: {error}."
    if asked:
        return GraphferryError(Code.BAD_REQUEST, detail)
    remedy = f"ONNX Runtime reads opsets {_opset_range()}: export the model again with opset_version={_BEST_OPSET}."
    return GraphferryError(Code.UNSUPPORTED_OP, f"{detail} {remedy}", unsupported=entries)


@dataclass(frozen=True)
class _GraphFactory:
    """Builds the upload's graphs at one opset. Each call returns a new copy, and the copies share their weights."""

    upload: Upload
    signature: Sequence[Declared]
    opset: int
    inline: bool

    def uploaded(self) -> ir.Model:
        return self._with_weights(self._with_signature())

    def plain(self) -> ir.Model:
        return self._with_weights(with_opset(self._with_signature(), self.opset))

    def served(self, skip: Collection[str] = ()) -> tuple[ir.Model, set[str]]:
        """Returns the graph to serve and the operators that were corrected. Those in `skip` are left uncorrected."""
        model = with_opset(self._with_signature(), self.opset)
        _check_slopes(model)
        defined = {node.op_type for node in model.graph.all_nodes() if needs_its_definition(node)}.difference(skip)

        def is_inlined(node: ir.Node) -> bool:
            is_wanted = needs_its_definition(node) and node.op_type not in skip
            return is_wanted or (self.inline and _lacks_kernel(node, model))

        inline_definitions(model, is_inlined)
        corrected = finalise(model, exact_halves=False, skip=skip) | defined
        if missing := [n for n in model.graph.all_nodes() if _lacks_kernel(n, model) and not definition(n, model)]:
            fault = f"operators that ONNX Runtime does not implement at opset {self.opset}"
            raise unsupported(missing, fault, "Export it without them.")
        passes.RemoveUnusedOpsetsPass()(model)
        self._with_weights(model)
        return model, corrected | unsign_weights(model, skip)

    def is_rewritten(self, served: ir.Model) -> bool:
        def outline(model: ir.Model) -> list[object]:
            nodes = model.graph.all_nodes()
            return [(node.op_type, [value and value.name for value in node.inputs]) for node in nodes]

        return self.opset != self.upload.opset or outline(served) != outline(self._with_weights(self._with_signature()))

    def _with_signature(self) -> ir.Model:
        model = self.upload.model()
        apply_signature(model.graph, self.signature)
        return model

    def _with_weights(self, model: ir.Model) -> ir.Model:
        lower_ir_version(model)
        self.upload.weights.reattach(model)
        self.upload.maps.restore_nodes(model)
        return model

    def to_files(self, model: ir.Model) -> OnnxFiles:
        return self.upload.maps.restore_ports(serialise(model))

    def describe(self, model: ir.Model) -> dict[str, Any]:
        return self.upload.maps.describe_ports(describe(model))


def _verified(factory: _GraphFactory, examples: Sequence[bytes]) -> Converted:
    model, corrected = factory.served()
    files, description = factory.to_files(model), factory.describe(model)
    _check_ports([*description["inputs"], *description["outputs"]])
    ports = [TensorSpec.from_json(entry) for entry in description["inputs"]]
    feeds = [_read_example(ports, example, number) for number, example in enumerate(examples, 1)]
    uploaded = factory.uploaded if corrected or factory.is_rewritten(model) else None
    graphs = UploadGraphs(
        model, files, corrected, uploaded, factory.plain, lambda skip: factory.served(skip)[0], factory.to_files
    )
    enter(Stage.VERIFY)
    try:
        graphs, outcome = verify_upload(graphs, ports, feeds)
    except GraphferryError as error:
        if error.code == Code.INVALID_MODEL:
            raise invalid(f"{error.detail} Export the model again.") from None
        raise
    if graphs.files is not files:
        description = factory.describe(model)
    found = {"constraints": [], "warnings": outcome.warnings, "verification": outcome.report}
    return Converted(graphs.files, description | found)


def _read_example(ports: Sequence[TensorSpec], example: bytes, number: int) -> dict[str, Any]:
    values = read_inputs(ports, read_arguments(example, [entry.name for entry in ports], f"Example {number}"))
    check_shapes(ports, values)
    return values


def _lacks_kernel(node: ir.Node, model: ir.Model) -> bool:
    if node.domain:
        return node.domain.startswith("ai.onnx.preview")
    opset = model.opset_imports[""]
    return bool(onnx.defs.has(node.op_type, opset)) and not is_implemented(node.op_type, opset)


def _check_ports(ports: Sequence[dict[str, Any]]) -> None:
    for entry in ports:
        name, dtype = entry["name"], entry["dtype"]
        if dtype not in DTYPES or dtype in _NOT_SERVED:
            raise invalid(f"{name!r} has dtype {dtype}, which cannot be served. Cast it in the model.")
        if dtype in NARROW_DTYPES.values() and ("kind" in entry or "optional" in entry):
            raise invalid(f"{name!r} has dtype {dtype}, which only a plain tensor may have. Cast it in the model.")


def _check_slopes(model: ir.Model) -> None:
    """ONNX Runtime loads a PRelu whose slope does not broadcast, and then fails or expands the input to fit."""
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if node.op_type != "PRelu" or node.domain:
            continue
        x, slope = (None if value is None else tensor_spec(value).shape for value in node.inputs)
        if x is None or slope is None:
            continue
        pairs = zip(reversed(x), reversed(slope), strict=False)
        if len(slope) > len(x) or any(isinstance(a, int) and isinstance(b, int) and b not in (1, a) for a, b in pairs):
            hint = f" For one slope per channel, give it shape {show_shape([slope[0], *[1] * (len(x) - 2)])}."
            raise invalid(
                f"The PRelu node {node.name or node.outputs[0].name!r} has a slope of shape "
                f"{show_shape(slope)}, which cannot "
                f"broadcast to its input of shape {show_shape(x)}: ONNX lines shapes up from the last axis."
                + (hint if len(slope) == 1 and len(x) > 2 and slope[0] == x[1] else " Reshape the slope to fit.")
            )
