"""Describes a model that the PyTorch runtime will serve: its inputs, outputs and state, inferred from the examples."""

from __future__ import annotations

import re
from collections import namedtuple
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from torch import Tensor

from engine.backends.pytorch.session import as_datum
from engine.errors import Code, GraphferryError
from engine.graph.converted import Converted
from engine.importer.interface.caches import find_caches
from engine.importer.interface.interface import PYTORCH_ERRORS, InputSpec, Interface
from engine.importer.interface.outputs import EACH, Output, Path, children, name_outputs, pick, unique_name
from engine.importer.interface.pytree import NUMBERS, TEXTS, InputTree
from engine.importer.interpreter import operators
from engine.importer.interpreter.execution_path import PathRecorder
from engine.importer.interpreter.visitor import changeable_attributes
from engine.importer.ir.arguments import Type
from engine.importer.ir.script import ScriptNode
from engine.importer.listing import list_graph
from engine.importer.unsupported import finding
from engine.tensors.dtypes import name_of
from engine.tensors.ports import TensorSpec
from engine.torch_private import Op, tree_leaves

_USE_PYTORCH = re.compile(r",? or(?: send|, for)[^.]*runtime=auto[^.]*")
"""A remedy in a conversion's error, which no longer applies."""
_CALLS_FOR_STATE = 3


def describe_for_pytorch(interface: Interface, cause: str | None = None) -> Converted:
    """`cause` says why the model is not served as ONNX, unless PyTorch was asked for."""
    results = [interface.run(example) for example in interface.examples]
    found_leaves = [leaf for result in results for leaf in _leaves(result, interface.script.result_type, "", ())]
    labels = {path: label for path, label, _ in found_leaves}
    texts = {path for path, _, value in found_leaves if isinstance(value, str)}
    if not labels:
        raise GraphferryError(Code.INVALID_MODEL, "The model returns nothing. Make it return a tensor.")
    taken = {entry.name for entry in interface.inputs}
    inputs = [_input_port(entry, interface.sample(position)) for position, entry in enumerate(interface.inputs)]
    found, warnings = _state(interface), [*interface.warnings, *_training_warnings(interface)]
    state: dict[str, InputTree] = {}
    carried: dict[str, Any] = {}
    for path, value in found.items():
        if slot := _slot_of(value, unique_name(path, taken)):
            state[path] = slot
            carried |= slot.split(value)
        else:
            detail = f"No input can carry {path!r}, so each request starts from the value that was saved."
            warnings.append({"code": "state_reset", "detail": detail})
    for path in sorted(interface.script.autograd.accumulating) if interface.script.autograd else ():
        detail = f"No input can carry the .grad of {path!r}, so each request starts without earlier ones' gradients."
        warnings.append({"code": "state_reset", "detail": detail})
    outputs = name_outputs(labels, results[0], taken)
    taken |= {output.name for output in outputs}
    state_outputs = {name: unique_name(name, taken) for name in carried}
    if cause:
        warnings.append({"code": "not_converted", "detail": f"PyTorch runs this model. {_USE_PYTORCH.sub('', cause)}"})
    detail = "PyTorch runs the original file, so there is nothing to compare."
    description = {
        "inputs": [
            port.to_json()
            for port in (*inputs, *(_port(name, [datum], "state", optional=True) for name, datum in carried.items()))
        ],
        "outputs": [_output_port(output, results, is_text=output.path in texts).to_json() for output in outputs]
        + [_port(state_outputs[name], [datum], "state").to_json() for name, datum in carried.items()],
        "graph": list_graph(interface.script),
        "constraints": [],
        "verification": {"status": "skipped", "runs": len(results), "detail": detail},
        "warnings": warnings,
        "call": {
            "method": interface.script.method,
            "arguments": list(map(asdict, interface.input_trees)),
            "outputs": {output.name: output.path for output in outputs},
            "state": {path: asdict(slot) for path, slot in state.items()},
            "state_outputs": state_outputs,
        },
    }
    return Converted(None, description)


def _leaves(value: Any, kind: Type | None, label: str, path: Path) -> Iterator[tuple[Path, str, Any]]:
    """Yields the path, the name and a value of each output.

    A list may have another length for another input, so it becomes one sequence output, unless it is inside one.
    """
    if kind and kind.kind == "Optional":
        kind = kind.parts[0]
    value = _placeholder(kind) if value is None else value
    inner = kind.parts if kind and kind.kind in ("List", "Tuple", "Dict") else ()
    fields = dict(zip(kind.fields, kind.parts, strict=False)) if kind else {}
    if type(value) is list and EACH not in path:
        for item in value or [None]:
            yield from _leaves(item, inner[0] if inner else None, label, (*path, EACH))
    elif (parts := children(value, label)) is not None:
        for key, name, item in parts:
            own = inner[key if isinstance(value, tuple) else -1] if inner else fields.get(key)
            yield from _leaves(item, own, name, (*path, key))
    elif isinstance(value, Tensor | int | float | str):
        yield path, label, value
    elif value is not None:
        what = f"result of type {type(value).__name__}"
        raise GraphferryError(
            Code.UNSUPPORTED_OP,
            f"A {what} cannot be sent in a reply. "
            "Return tensors, numbers and text, or lists, tuples and dicts of those.",
            unsupported=[finding(what)],
        )


def _placeholder(kind: Type | None) -> Any:
    """A placeholder, built from its declared type, for a result that is None in every example."""
    if kind and kind.kind == "Class":
        return dict.fromkeys(kind.fields)
    if kind and kind.kind == "Tuple":
        nothing: list[Any] = [None] * len(kind.parts)
        return namedtuple("Fields", kind.fields, rename=True)(*nothing) if kind.fields else tuple(nothing)
    return {"List": [], "Tensor": 0.0, "int": 0, "float": 0.0, "bool": False, "str": ""}.get(kind.kind if kind else "")


def _port(name: str, samples: Sequence[Any], role: str | None = None, *, optional: bool = False) -> TensorSpec:
    arrays = [as_datum(leaf) for leaf in tree_leaves(list(samples)) if leaf is not None]
    ranks = {array.ndim for array in arrays}
    shape = (None,) * ranks.pop() if len(ranks) == 1 and not role else None
    kind = "sequence" if any(isinstance(sample, list) for sample in samples) else "tensor"
    dtype = name_of(arrays[0].dtype) if arrays else "float32"
    return TensorSpec(name, dtype, shape, kind, optional or any(sample is None for sample in samples), role=role)


def _output_port(output: Output, results: Sequence[Any], *, is_text: bool) -> TensorSpec:
    """An example's list of strings may be empty, and then tells neither its dtype nor that it is a sequence."""
    port = _port(output.name, [pick(result, output.path) for result in results])
    return (
        replace(port, dtype="string", shape=(), kind="sequence" if EACH in output.path else "tensor")
        if is_text
        else port
    )


def _input_port(entry: InputSpec, sample: Any) -> TensorSpec:
    """Only the signature restricts the sizes, since PyTorch itself rejects those that it cannot run."""
    if entry.kind in NUMBERS:
        return TensorSpec(entry.name, NUMBERS[entry.kind], (), optional=entry.optional)
    if entry.kind in TEXTS:
        shape = () if entry.kind == "str" else entry.axes if len(entry.axes or ()) == 1 else (None,)
        return TensorSpec(entry.name, "string", shape, optional=entry.optional)
    port = _port(entry.name, [sample], optional=entry.optional)
    return TensorSpec(port.name, port.dtype, entry.axes or port.shape, port.kind, port.optional)


def _state(interface: Interface) -> dict[str, Any]:
    """The attributes that a call may change, each with its value after a few consecutive calls."""
    script, attributes = interface.script, interface.script.attributes
    found = {
        path: attributes.read(path) for path in changeable_attributes(script) if path not in find_caches(interface)
    }
    for example in interface.examples:
        with attributes.holding({}), suppress(*PYTORCH_ERRORS):
            for _ in range(_CALLS_FOR_STATE):
                script.run(interface.arguments(example))
                changed = ((path, attributes.read(path)) for path in attributes.changed() if path in found)
                found |= {
                    path: value for path, value in changed if any(leaf is not None for leaf in tree_leaves(value))
                }
    # Batch norm counts its calls in training mode, but no result depends on that count.
    return {path: value for path, value in found.items() if path.rpartition(".")[2] != "num_batches_tracked"}


def _slot_of(value: Any, name: str) -> InputTree | None:
    kinds = {type(item) for item in value} if type(value) is list else set()
    if isinstance(value, Tensor | int | float):
        return InputTree("tensor" if isinstance(value, Tensor) else type(value).__name__, name)
    if len(kinds) == 1 and kinds <= {Tensor, int, float, bool}:
        return InputTree("sequence" if Tensor in kinds else "scalars", name)
    parts = [_slot_of(item, label) for _, label, item in children(value, name) or ()] if type(value) is not list else []
    if not parts or None in parts:
        return None
    keys = tuple(value) if isinstance(value, dict) else ()
    return InputTree("dict" if keys else "tuple", name, tuple(filter(None, parts)), keys)


class _TrainingFinder(PathRecorder):
    found = False

    def apply(self, node: ScriptNode, op: Op, args: list[Any]) -> Any:
        named = {parameter.name: arg for parameter, arg in zip(operators.parameters(op), args, strict=True)}
        is_layer = named.get("running_mean") is not None or (
            operators.is_random(op) and named.get("p", named.get("dropout", 1))
        )
        self.found |= bool(is_layer and named.get("train", named.get("training")))
        return super().apply(node, op, args)


def _training_warnings(interface: Interface) -> list[dict[str, str]]:
    finder = _TrainingFinder(interface.script, interface.limits)
    with interface.script.attributes.holding({}):
        finder.follow(interface.arguments(interface.examples[0]))
    detail = "Dropout or batch norm is in training mode. Call model.eval() before tracing or saving."
    return [{"code": "training_mode", "detail": detail}] if finder.found else []
