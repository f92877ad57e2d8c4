"""Determines a model's inputs from the file, the examples and the signature."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.errors import excerpt
from engine.importer.interface.inference.dict_keys import dict_keys
from engine.importer.interface.input_layout import flatten_argument, input_tree
from engine.importer.interface.interface import InputSpec, InputValues, Interface
from engine.importer.interface.pytree import NUMBERS, TEXTS, InputTree
from engine.importer.interface.synthetic_inputs import synthetic_example, torch_dtype
from engine.importer.interpreter.execution_path import NO_LIMITS
from engine.importer.ir.arguments import Argument, show_call
from engine.importer.ir.script import Script
from engine.options import Declared
from engine.tensors.files import NUMPY_MAGIC, inputs_of, read_file, unnamed_arrays
from engine.tensors.json_in import TENSOR_KEYS, convert, read_tensor
from engine.tensors.ports import TensorSpec, check_names, check_shapes, invalid_input, show_shape
from engine.tensors.torch_arrays import dtype_name, to_array, to_tensor
from engine.torch_private import tree_leaves, tree_map

_MADE_UP_TEXT = {"str": "text", "strings": np.array(["some", "text"], object)}


def discover(
    script: Script, signature: Sequence[Declared], example_files: Sequence[bytes], *, any_text: bool = False
) -> Interface:
    """With `any_text`, the runtime takes any text, so a text argument is an input even if no example gives it."""
    signature = [entry for entry in signature if not _names_state(script, entry)]
    arguments = _renamed(script.arguments, signature)
    recorded = {name: value for a in arguments for name, value in flatten_argument(a.type, a.name, a.recorded).items()}
    files = [_read_file(content, arguments, recorded, number) for number, content in enumerate(example_files, 1)]
    declared = _declared(script, arguments, signature, recorded | {k: v for file in files for k, v in file.items()})
    mentioned = dict.fromkeys(name for name, entry in declared.items() if entry.shape is not None and not files)
    mentioned |= {} if files else recorded
    mentioned |= {name: value for file in files for name, value in file.items()}
    unkeyed = [i for i, a in enumerate(arguments) if _is_open_dict(a, mentioned)] if not files else []
    if unkeyed:
        mentioned |= {f"{arguments[i].name}.{key}": None for i, key in dict_keys(script) if i in unkeyed}
    if any_text:
        mentioned = dict.fromkeys(argument.name for argument in arguments if argument.type.is_text) | mentioned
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
    if any_text:
        known = {
            entry.name: _MADE_UP_TEXT[entry.kind] for entry in inputs if entry.kind in TEXTS and not entry.optional
        } | known
    interface.examples = interface.examples or [synthetic_example(interface, specs, known)]
    return interface


def _is_open_dict(argument: Argument, mentioned: Collection[str]) -> bool:
    is_mentioned = any(name.startswith(f"{argument.name}.") for name in mentioned)
    return argument.type.kind == "Dict" and not argument.has_default and not is_mentioned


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
    given = read_file(content, f"Example {number}")
    if not content.startswith(NUMPY_MAGIC):
        given = inputs_of(given, [f"{name}.*" if kind.kind == "Dict" else name for name, kind in types.items()])
    needed = [argument for argument in arguments if not argument.has_default] or arguments
    if not isinstance(given, dict) or (len(needed) == 1 and _is_one_value(given, needed[0], types)):
        if len(needed) != 1:
            listed = ", ".join(map(repr, types)) or "none"
            raise invalid_input(f"Example {number} must name the model's inputs ({listed}), but is {excerpt(given)}.")
        given = {needed[0].name: given}
    unnamed = unnamed_arrays(given, types)
    names = dict(zip(unnamed, _unnamed(arguments, recorded, len(unnamed)), strict=False))
    flat: dict[str, Any] = {}
    for key, value in given.items():
        name = names.get(key, key)
        flat |= flatten_argument(types[name], name, value) if name in types else {name: value}
    return flat


def _is_one_value(given: Mapping[str, Any], argument: Argument, names: Collection[str]) -> bool:
    """Whether an object is the only argument's own value, a dict or a tensor, and not the arguments by name."""
    if argument.type.kind == "Dict":
        return not any(key.partition(".")[0] in names or key.startswith("arr_") for key in given)
    return "data" in given and given.keys() <= TENSOR_KEYS and not given.keys() <= {*names}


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
    """Collects the `name.index` items of each sequence or list of strings into one list."""
    values = {name: value for name, value in flat.items() if value is not None}
    for leaf in (leaf for leaf in leaves if leaf.kind in ("sequence", "strings") and leaf.name not in values):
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
    if leaf.kind == "strings":
        return TensorSpec(leaf.name, "string", entry.shape, optional=optional)
    if leaf.kind in NUMBERS:
        return TensorSpec(leaf.name, NUMBERS[leaf.kind], (), optional=optional)
    if leaf.kind == "numbers":
        return TensorSpec(leaf.name, NUMBERS[leaf.keys[0]], entry.shape, optional=optional)
    dtype = entry.dtype or next((dtype_name(tensor.dtype) for tensor in tree_leaves(known.get(leaf.name, []))), "")
    return TensorSpec(leaf.name, dtype, entry.shape, leaf.kind, optional)


def _read_example(given: Mapping[str, Any], inputs: Sequence[InputSpec], specs: Sequence[TensorSpec]) -> InputValues:
    check_names(specs, given)

    def read(entry: InputSpec, spec: TensorSpec, value: Any) -> Any:
        if entry.kind == "strings" and isinstance(value, list):  # each item may be an array or a tensor's object
            value = [
                item if isinstance(item, str) else read(replace(entry, kind="str"), replace(spec, shape=()), item)
                for item in value
            ]
        array = read_tensor(spec.name, value, spec.dtype or None)
        if entry.kind in (*NUMBERS, "str") and array.size == 1:
            array = array.reshape(())
        shape = (None,) if entry.kind in ("numbers", "strings") else spec.shape
        check_shapes([replace(spec, kind="tensor", shape=shape)], {spec.name: array})
        if entry.kind in TEXTS:
            return array.item() if entry.kind == "str" else array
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
