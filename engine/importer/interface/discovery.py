"""Determines a model's inputs from the file, the examples and the signature."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.errors import excerpt
from engine.importer.interface.input_layout import flatten_argument, input_tree
from engine.importer.interface.interface import InputSpec, InputValues, Interface
from engine.importer.interface.pytree import NUMBERS, InputTree
from engine.importer.interface.synthetic_inputs import synthetic_example, torch_dtype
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
    recorded = {name: value for a in arguments for name, value in flatten_argument(a.type, a.name, a.recorded).items()}
    files = [_read_file(content, arguments, recorded, number) for number, content in enumerate(example_files, 1)]
    declared = _declared(script, arguments, signature, recorded | {k: v for file in files for k, v in file.items()})
    mentioned = dict.fromkeys(name for name, entry in declared.items() if entry.shape is not None and not files)
    mentioned |= {} if files else recorded
    mentioned |= {name: value for file in files for name, value in file.items()}
    input_trees = [input_tree(argument, argument.name, mentioned) for argument in arguments]
    leaves = [leaf for tree in input_trees for leaf in tree.leaves()]
    optional = {name for tree in input_trees for name in _optional_names(tree)}
    defaults = _defaults(arguments, input_trees)
    known = defaults | _gathered(leaves, recorded)
    specs = [_tensor_spec(leaf, declared.get(leaf.name, Declared()), known, leaf.name in optional) for leaf in leaves]
    inputs = [
        InputSpec(spec.name, leaf.kind, spec.shape, spec.optional, defaults.get(spec.name))
        for spec, leaf in zip(specs, leaves, strict=True)
    ]
    interface = Interface(
        script, input_trees, inputs, is_synthetic=not files, warnings=_fixed_warnings(arguments, input_trees)
    )

    examples = [_read_example(_gathered(leaves, file), inputs, specs) for file in files]
    for number, example in sorted(enumerate(examples, 1), key=lambda pair: sum(datum is None for datum in pair[1])):
        interface.examples.append(_runnable(interface, example, specs, number))
        if script.has_loops:
            path = replace(interface, limits=NO_LIMITS).execution_path(interface.examples[-1])
            interface.limits = path.widen(interface.limits)
    interface.examples = interface.examples or [synthetic_example(interface, specs, known)]
    return interface


def _names_state(script: Script, entry: Declared) -> bool:
    """Whether the entry is a state input. Users may send a response's `inputs` back as the signature."""
    name = entry.name or ""
    return name in script.attributes and name.partition(".")[0] not in {a.name for a in script.arguments}


def _renamed(arguments: Sequence[Argument], signature: Sequence[Declared]) -> list[Argument]:
    """Renames each argument after the signature entry at its position, up to the first argument with several parts."""
    names = [entry.name for entry in signature]
    if len(names) != len(arguments) and set(names) <= {argument.name for argument in arguments}:
        return list(arguments)  # the entries match by name, and skip some arguments
    renamed = list(arguments)
    for position, (argument, name) in enumerate(zip(arguments, names, strict=False)):
        if re.search("Tuple|Dict|__torch__", argument.type.text) or (name or "").startswith(f"{argument.name}."):
            break
        renamed[position] = replace(argument, name=name or argument.name)
    if len({argument.name for argument in renamed}) < len(renamed):
        raise invalid_input("'signature' gives an input the name of another argument. Name them all, or none.")
    return renamed


def _positions(arguments: Sequence[Argument], mentioned: Mapping[str, Any]) -> list[InputTree]:
    """The inputs that a signature's entries, or an example's unnamed arrays, correspond to, in order."""
    input_trees = (input_tree(argument, argument.name, mentioned) for argument in arguments)
    return [leaf for tree in input_trees for leaf in [*tree.leaves()] or [tree]]


def _declared(
    script: Script, arguments: Sequence[Argument], signature: Sequence[Declared], mentioned: Mapping[str, Any]
) -> dict[str, Declared]:
    names = [tree.name for tree in _positions(arguments, {e.name: None for e in signature if e.name} | dict(mentioned))]
    if len(signature) > len(names):
        call = show_call(script.method, arguments)
        raise invalid_input(f"'signature' has {len(signature)} entries, but the model takes {call}.")
    return {entry.name if entry.name in names else name: entry for name, entry in zip(names, signature, strict=False)}


def _read_file(
    content: bytes, arguments: Sequence[Argument], recorded: Mapping[str, Any], number: int
) -> dict[str, Any]:
    """Reads an example file into values by input name. Each item of a list is under `name.index`."""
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
    count = sum(key.startswith("arr_") and key not in types for key in given)
    names = dict(zip((f"arr_{i}" for i in range(count)), _unnamed(arguments, recorded, count), strict=False))
    flat: dict[str, Any] = {}
    for key, value in given.items():
        name = names.get(key, key)
        flat |= flatten_argument(types[name], name, value) if name in types else {name: value}
    return flat


def _unnamed(arguments: Sequence[Argument], recorded: Mapping[str, Any], count: int) -> Iterator[str]:
    """Names for an example's unnamed arrays. A list of unknown length gets those that the other arguments leave."""
    spare = count - len(_positions([argument for argument in arguments if not argument.has_default], recorded))
    for tree in _positions(arguments, {argument.name: None for argument in arguments} | dict(recorded)):
        if tree.kind == "sequence":
            length = sum(name.startswith(f"{tree.name}.") for name in recorded) or max(spare, 0) + 1
            spare -= length - 1
            yield from (f"{tree.name}.{index}" for index in range(length))
        else:
            yield tree.name


def _gathered(leaves: Sequence[InputTree], flat: Mapping[str, Any]) -> dict[str, Any]:
    """Collects the `name.index` items of each sequence input into one list."""
    values = {name: value for name, value in flat.items() if value is not None}
    for leaf in (leaf for leaf in leaves if leaf.kind == "sequence"):
        while (name := f"{leaf.name}.{len(values.get(leaf.name, ()))}") in values:
            values.setdefault(leaf.name, []).append(values.pop(name))
    return values


def _optional_names(tree: InputTree) -> Iterator[str]:
    if tree.kind == "optional":
        yield from (leaf.name for leaf in tree.leaves())
    for part in tree.parts:
        yield from _optional_names(part)


def _defaults(arguments: Sequence[Argument], input_trees: Sequence[InputTree]) -> dict[str, Any]:
    pairs = ((a.default, tree) for a, tree in zip(arguments, input_trees, strict=True) if tree.parts and a.has_default)
    found = {name: datum for default, tree in pairs for name, datum in tree.split(default).items()}
    numbers = {leaf.name for tree in input_trees for leaf in tree.leaves() if leaf.kind not in ("tensor", "sequence")}
    return {name: datum for name, datum in found.items() if name in numbers}


def _fixed_warnings(arguments: Sequence[Argument], input_trees: Sequence[InputTree]) -> list[dict[str, str]]:
    return [
        {
            "code": "argument_fixed",
            "detail": f"Argument {argument.name!r} is fixed at {argument.default!r:.60}. "
            "Put it in the example to make it an input.",
        }
        for argument, tree in zip(arguments, input_trees, strict=True)
        if tree.kind == "optional" and not tree.parts
    ]


def _tensor_spec(leaf: InputTree, entry: Declared, known: Mapping[str, Any], optional: bool) -> TensorSpec:
    if leaf.kind == "str":
        return TensorSpec(leaf.name, "string", (), optional=optional)
    if leaf.kind in NUMBERS:
        return TensorSpec(leaf.name, NUMBERS[leaf.kind], (), optional=optional)
    if leaf.kind == "numbers":
        return TensorSpec(leaf.name, NUMBERS[leaf.keys[0]], entry.shape, optional=optional)
    dtype = entry.dtype or next((dtype_name(tensor.dtype) for tensor in tree_leaves(known.get(leaf.name, []))), "")
    return TensorSpec(leaf.name, dtype, entry.shape, leaf.kind, optional)


def _read_example(given: Mapping[str, Any], inputs: Sequence[InputSpec], specs: Sequence[TensorSpec]) -> InputValues:
    check_names(specs, given)

    def read(entry: InputSpec, spec: TensorSpec, value: Any) -> Any:
        array = read_tensor(spec.name, value, spec.dtype or None)
        if entry.kind in (*NUMBERS, "str") and array.size == 1:
            array = array.reshape(())
        shape = (None,) if entry.kind == "numbers" else spec.shape
        check_shapes([replace(spec, kind="tensor", shape=shape)], {spec.name: array})
        if entry.kind == "str":
            return array.item()
        torch_dtype(spec.name, array.dtype.name)
        return to_tensor(array)

    example: InputValues = []
    for entry, spec in zip(inputs, specs, strict=True):
        if (value := given.get(spec.name)) is not None:
            value = (
                [read(entry, spec, item) for item in value] if entry.kind == "sequence" else read(entry, spec, value)
            )
        example.append(value)
    pairs = zip(specs, example, strict=True)
    check_shapes(specs, {spec.name: datum for spec, datum in pairs if isinstance(datum, Tensor)})
    return [_one_dtype(datum) if isinstance(datum, list) else datum for datum in example]


def _one_dtype(tensors: list[Tensor]) -> list[Tensor]:
    """Gives a list's tensors the same dtype. In JSON, an item of a float list may happen to hold only integers."""
    dtype = next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), tensors[0].dtype)
    return [tensor.to(dtype) for tensor in tensors]


def _describe(interface: Interface, example: InputValues) -> str:
    return ", ".join(
        f"{name!r} {dtype_name(tensor.dtype)} {show_shape(tensor.shape)}"
        for name, datum in interface.by_name(example).items()
        for tensor in tree_leaves(datum)[:1]
        if isinstance(tensor, Tensor)
    )


def _like_first(interface: Interface, example: InputValues, number: int) -> InputValues:
    def like(name: str, datum: Any, model: Any) -> Any:
        if isinstance(datum, list):
            return [like(name, item, model) for item in datum]
        if not isinstance(datum, Tensor) or not isinstance(model, Tensor):
            return datum
        if datum.ndim != model.ndim:
            ours, first = _describe(interface, example), _describe(interface, interface.examples[0])
            raise invalid_input(f"Example {number} has {ours}, but the first has {first}.")
        return to_tensor(convert(name, to_array(datum), dtype_name(model.dtype)))

    rows = zip(interface.inputs, example, interface.examples[0], strict=True)
    return [like(entry.name, datum, tree_leaves(first)[0]) for entry, datum, first in rows]


def _runnable(interface: Interface, example: InputValues, specs: Sequence[TensorSpec], number: int) -> InputValues:
    """Runs the example, and returns it. If PyTorch rejects it, undeclared float64 or int64 inputs become float32."""
    if interface.examples:
        example = _like_first(interface, example, number)
    try:
        reason = interface.failure(example, trusted=True)
    except KeyError as error:
        raise invalid_input(f"Example {number} gives only part of an argument: {error} is missing.") from None
    if reason is None:
        return example
    for wide in () if interface.examples else ((torch.float64,), (torch.float64, torch.int64)):
        other = [
            datum if spec.dtype or datum is None else tree_map(lambda t: t.float() if t.dtype in wide else t, datum)  # noqa: B023
            for datum, spec in zip(example, specs, strict=True)
        ]
        if interface.failure(other, trusted=True) is None:
            return other
    raise invalid_input(
        f"PyTorch itself cannot run the model on example {number} ({_describe(interface, example)}): {reason}. "
        "Send an example that the model takes."
    )
