"""Works out what a model takes, from the file, the examples and the signature."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.errors import excerpt
from engine.importer.interface.input_layout import lay_out, spread
from engine.importer.interface.interface import Given, Input, Interface
from engine.importer.interface.pytree import NUMBERS, Slot
from engine.importer.interface.synthetic_inputs import make_up, torch_dtype
from engine.importer.interpreter.execution_path import NO_LIMITS
from engine.importer.ir.arguments import Argument, show_call
from engine.importer.ir.script import Script
from engine.options import Declared
from engine.tensors.files import read_arguments
from engine.tensors.json_in import convert, read_tensor
from engine.tensors.ports import TensorSpec, check_names, check_shapes, invalid_input, show_shape
from engine.tensors.torch_arrays import dtype_name, to_array, to_tensor
from engine.torch_private import tree_leaves, tree_map

_TENSOR_KEYS = {"dtype", "shape", "data"}


def discover(script: Script, signature: Sequence[Declared], example_files: Sequence[bytes]) -> Interface:
    signature = [entry for entry in signature if not _names_state(script, entry)]
    arguments = _renamed(script.arguments, signature)
    recorded = {name: value for a in arguments for name, value in spread(a.type, a.name, a.recorded).items()}
    files = [_read_file(content, arguments, recorded, number) for number, content in enumerate(example_files, 1)]
    declared = _declared(script, arguments, signature, recorded | {k: v for file in files for k, v in file.items()})
    mentioned = dict.fromkeys(name for name, entry in declared.items() if entry.shape is not None and not files)
    mentioned |= {} if files else recorded
    mentioned |= {name: value for file in files for name, value in file.items()}
    slots = [lay_out(argument, argument.name, mentioned) for argument in arguments]
    leaves = [leaf for slot in slots for leaf in slot.leaves()]
    optional = {name for slot in slots for name in _optional_names(slot)}
    defaults = _defaults(arguments, slots)
    known = defaults | _gathered(leaves, recorded)
    ports = [_port(leaf, declared.get(leaf.name, Declared()), known, leaf.name in optional) for leaf in leaves]
    inputs = [
        Input(port.name, leaf.kind, port.shape, port.optional, defaults.get(port.name))
        for port, leaf in zip(ports, leaves, strict=True)
    ]
    interface = Interface(script, slots, inputs, made_up=not files, warnings=_fixed_warnings(arguments, slots))

    examples = [_read_example(_gathered(leaves, file), inputs, ports) for file in files]
    for number, example in sorted(enumerate(examples, 1), key=lambda pair: sum(datum is None for datum in pair[1])):
        interface.examples.append(_runnable(interface, example, ports, number))
        if script.has_loops:
            interface.limits = (
                replace(interface, limits=NO_LIMITS).course(interface.examples[-1]).widen(interface.limits)
            )
    interface.examples = interface.examples or [make_up(interface, ports, known)]
    return interface


def _names_state(script: Script, entry: Declared) -> bool:
    """A reply's `inputs` may be sent back as the signature."""
    name = entry.name or ""
    return name in script.attributes and name.partition(".")[0] not in {a.name for a in script.arguments}


def _renamed(arguments: Sequence[Argument], signature: Sequence[Declared]) -> list[Argument]:
    """An entry renames the argument at its position, up to the first argument that has several parts."""
    names = [entry.name for entry in signature]
    if len(names) != len(arguments) and set(names) <= {argument.name for argument in arguments}:
        return list(arguments)  # the entries go by name, and skip some
    renamed = list(arguments)
    for position, (argument, name) in enumerate(zip(arguments, names, strict=False)):
        if re.search("Tuple|Dict|__torch__", argument.type.text) or (name or "").startswith(f"{argument.name}."):
            break
        renamed[position] = replace(argument, name=name or argument.name)
    if len({argument.name for argument in renamed}) < len(renamed):
        raise invalid_input("'signature' gives an input the name of another argument. Name them all, or none.")
    return renamed


def _positions(arguments: Sequence[Argument], mentioned: Mapping[str, Any]) -> list[Slot]:
    """What the entries of a signature, or the unnamed arrays of an example, stand for in turn."""
    slots = (lay_out(argument, argument.name, mentioned) for argument in arguments)
    return [leaf for slot in slots for leaf in [*slot.leaves()] or [slot]]


def _declared(
    script: Script, arguments: Sequence[Argument], signature: Sequence[Declared], mentioned: Mapping[str, Any]
) -> dict[str, Declared]:
    names = [slot.name for slot in _positions(arguments, {e.name: None for e in signature if e.name} | dict(mentioned))]
    if len(signature) > len(names):
        call = show_call(script.method, arguments)
        raise invalid_input(f"'signature' has {len(signature)} entries, but the model takes {call}.")
    return {entry.name if entry.name in names else name: entry for name, entry in zip(names, signature, strict=False)}


def _read_file(
    content: bytes, arguments: Sequence[Argument], recorded: Mapping[str, Any], number: int
) -> dict[str, Any]:
    """By the names of the inputs, with each item of a list under its index."""
    types = {argument.name: argument.type for argument in arguments}
    given = read_arguments(content, [name for name in types if name == "inputs"], f"Example {number}")
    needed = [argument for argument in arguments if not argument.has_default] or arguments
    is_named = isinstance(given, dict) and (
        any(key.partition(".")[0] in types or key.startswith("arr_") for key in given)
        or not (len(needed) == 1 and (needed[0].type.kind == "Dict" or ("data" in given and {*given} <= _TENSOR_KEYS)))
    )
    if not is_named:
        if len(needed) != 1:
            listed = ", ".join(map(repr, types)) or "none"
            raise invalid_input(f"Example {number} must name the model's inputs ({listed}), but is {excerpt(given)}.")
        given = {needed[0].name: given}
    unnamed = [key for key in given if key.startswith("arr_") and key not in types]
    names = dict(
        zip((f"arr_{i}" for i in range(len(unnamed))), _unnamed(arguments, recorded, len(unnamed)), strict=False)
    )
    flat: dict[str, Any] = {}
    for key, value in given.items():
        name = names.get(key, key)
        flat |= spread(types[name], name, value) if name in types else {name: value}
    return flat


def _unnamed(arguments: Sequence[Argument], recorded: Mapping[str, Any], count: int) -> Iterator[str]:
    """A list of unknown length takes the arrays that the other required arguments leave over."""
    spare = count - len(_positions([argument for argument in arguments if not argument.has_default], recorded))
    for slot in _positions(arguments, {argument.name: None for argument in arguments} | dict(recorded)):
        if slot.kind == "sequence":
            length = sum(name.startswith(f"{slot.name}.") for name in recorded) or max(spare, 0) + 1
            spare -= length - 1
            yield from (f"{slot.name}.{index}" for index in range(length))
        else:
            yield slot.name


def _gathered(leaves: Sequence[Slot], flat: Mapping[str, Any]) -> dict[str, Any]:
    """With the items of each sequence in one list."""
    values = {name: value for name, value in flat.items() if value is not None}
    for leaf in (leaf for leaf in leaves if leaf.kind == "sequence"):
        while (name := f"{leaf.name}.{len(values.get(leaf.name, ()))}") in values:
            values.setdefault(leaf.name, []).append(values.pop(name))
    return values


def _optional_names(slot: Slot) -> Iterator[str]:
    if slot.kind == "optional":
        yield from (leaf.name for leaf in slot.leaves())
    for part in slot.parts:
        yield from _optional_names(part)


def _defaults(arguments: Sequence[Argument], slots: Sequence[Slot]) -> dict[str, Any]:
    pairs = ((a.default, slot) for a, slot in zip(arguments, slots, strict=True) if slot.parts and a.has_default)
    found = {name: datum for default, slot in pairs for name, datum in slot.split(default).items()}
    numbers = {leaf.name for slot in slots for leaf in slot.leaves() if leaf.kind not in ("tensor", "sequence")}
    return {name: datum for name, datum in found.items() if name in numbers}


def _fixed_warnings(arguments: Sequence[Argument], slots: Sequence[Slot]) -> list[dict[str, str]]:
    return [
        {
            "code": "argument_fixed",
            "detail": f"Argument {argument.name!r} is fixed at {argument.default!r:.60}. "
            "Put it in the example to make it an input.",
        }
        for argument, slot in zip(arguments, slots, strict=True)
        if slot.kind == "optional" and not slot.parts
    ]


def _port(leaf: Slot, entry: Declared, known: Mapping[str, Any], optional: bool) -> TensorSpec:
    if leaf.kind == "str":
        return TensorSpec(leaf.name, "string", (), optional=optional)
    if leaf.kind in NUMBERS:
        return TensorSpec(leaf.name, NUMBERS[leaf.kind], (), optional=optional)
    if leaf.kind == "numbers":
        return TensorSpec(leaf.name, NUMBERS[leaf.keys[0]], entry.shape, optional=optional)
    dtype = entry.dtype or next((dtype_name(tensor.dtype) for tensor in tree_leaves(known.get(leaf.name, []))), "")
    return TensorSpec(leaf.name, dtype, entry.shape, leaf.kind, optional)


def _read_example(given: Mapping[str, Any], inputs: Sequence[Input], ports: Sequence[TensorSpec]) -> Given:
    check_names(ports, given)

    def read(entry: Input, port: TensorSpec, value: Any) -> Any:
        array = read_tensor(port.name, value, port.dtype or None)
        if entry.kind in (*NUMBERS, "str") and array.size == 1:
            array = array.reshape(())
        check_shapes(
            [replace(port, kind="tensor", shape=(None,) if entry.kind == "numbers" else port.shape)], {port.name: array}
        )
        if entry.kind == "str":
            return array.item()
        torch_dtype(port.name, array.dtype.name)
        return to_tensor(array)

    example = [
        None
        if (value := given.get(port.name)) is None
        else [read(entry, port, item) for item in value]
        if entry.kind == "sequence"
        else read(entry, port, value)
        for entry, port in zip(inputs, ports, strict=True)
    ]
    pairs = zip(ports, example, strict=True)
    check_shapes(ports, {port.name: datum for port, datum in pairs if isinstance(datum, Tensor)})
    return [_one_dtype(datum) if isinstance(datum, list) else datum for datum in example]


def _one_dtype(tensors: list[Tensor]) -> list[Tensor]:
    """In JSON, one item of a list may happen to hold only whole numbers."""
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), tensors[0].dtype)
    return [tensor.to(dtype) for tensor in tensors]


def _kinds(interface: Interface, example: Given) -> str:
    return ", ".join(
        f"{name!r} {dtype_name(tensor.dtype)} {show_shape(tensor.shape)}"
        for name, datum in interface.by_name(example).items()
        for tensor in tree_leaves(datum)[:1]
        if isinstance(tensor, Tensor)
    )


def _like_first(interface: Interface, example: Given, number: int) -> Given:
    def like(name: str, datum: Any, model: Any) -> Any:
        if isinstance(datum, list):
            return [like(name, item, model) for item in datum]
        if not isinstance(datum, Tensor) or not isinstance(model, Tensor):
            return datum
        if datum.ndim != model.ndim:
            ours, first = _kinds(interface, example), _kinds(interface, interface.examples[0])
            raise invalid_input(f"Example {number} has {ours}, but the first has {first}.")
        return to_tensor(convert(name, to_array(datum), dtype_name(model.dtype)))

    rows = zip(interface.inputs, example, interface.examples[0], strict=True)
    return [like(entry.name, datum, tree_leaves(first)[0]) for entry, datum, first in rows]


def _runnable(interface: Interface, example: Given, ports: Sequence[TensorSpec], number: int) -> Given:
    """The example, as float32 where no dtype is fixed and PyTorch refuses NumPy's float64 or JSON's integers."""
    if interface.examples:
        example = _like_first(interface, example, number)
    try:
        reason = interface.failure(example, trusted=True)
    except KeyError as error:
        raise invalid_input(f"Example {number} gives only part of an argument: {error} is missing.") from None
    if reason is None:
        return example
    for loose in () if interface.examples else ((torch.float64,), (torch.float64, torch.int64)):
        other = [
            datum if port.dtype or datum is None else tree_map(lambda t: t.float() if t.dtype in loose else t, datum)  # noqa: B023
            for datum, port in zip(example, ports, strict=True)
        ]
        if interface.failure(other, trusted=True) is None:
            return other
    raise invalid_input(
        f"PyTorch itself cannot run the model on example {number} ({_kinds(interface, example)}): {reason}. "
        "Send an example that the model takes."
    )
