"""Turns the arguments of `convert` into the form that `POST /convert` takes."""

from __future__ import annotations

import copy
import io
import json
import os
import tempfile
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from graphferry._uploads import open_model
from graphferry._values import file_content, is_a, is_tensor, leaves, to_array
from graphferry.errors import bad_request, invalid_input

_FILE_FIELDS = ("tokenizer", "preprocessor", "labels")
_NO_LIMIT = 1 << 20
"""In tokens. transformers gives a tokenizer without a limit a `model_max_length` of 1e30."""


def forms(model: Any, examples: Sequence[Any], options: Mapping[str, Any]) -> Generator[dict[str, Any], None, None]:
    """Yields httpx's `data` and `files`. A live module has a further form for each further way to capture it."""
    options = {name: value for name, value in options.items() if value is not None}
    parts = [(name, (name, _processing_file(name, options.pop(name)))) for name in _FILE_FIELDS if name in options]

    def form(file: IO[bytes], examples: Sequence[Any], fields: Mapping[str, Any]) -> dict[str, Any]:
        file.seek(0)
        data = {name: _field_text(name, value) for name, value in fields.items()}
        files = [("example", ("example", _example_file(example))) for example in examples]
        return {"data": data, "files": [("model", ("model", file)), *files, *parts]}

    if isinstance(model, str | os.PathLike):
        if not (path := Path(model).expanduser()).is_file():
            raise bad_request(f"{path} is not a regular file." if path.exists() else f"There is no file {path}.")
        with open_model(path) as file:
            yield form(file, examples, options)
    elif is_a(model, "torch.nn", "Module") or is_a(model, "torch.export", "ExportedProgram"):
        from graphferry._capture import captures  # noqa: PLC0415 - it imports torch

        with tempfile.TemporaryFile() as file:
            for capture in captures(model, examples, options, file):
                yield form(file, *capture)
    else:
        kinds = "an nn.Module, a ScriptModule, an ExportedProgram or a file's path"
        raise bad_request(f"A model is {kinds}, not a {type(model).__name__}.")


def _field_text(name: str, value: Any) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value)
    except TypeError as error:
        raise bad_request(
            f"{name!r} cannot be sent as an option: {error}. Tensors go in 'example', and a dtype is given by name."
        ) from None


def _example_file(example: Any) -> bytes:
    """A file as it is, or else the arguments by name or position."""
    if isinstance(example, str | os.PathLike | bytes):
        return file_content(example)
    if isinstance(example, tuple) and len(example) == 1 and isinstance(example[0], Mapping):
        example = example[0]
    if isinstance(example, Mapping):
        values = {name: value for key, each in example.items() for name, value in _arrays_in(each, key)}
    else:
        flat = (
            value for each in (example if isinstance(example, tuple) else [example]) for _, value in _arrays_in(each)
        )
        values = {f"arr_{position}": value for position, value in enumerate(flat)}
    arrays = {name: to_array(value) for name, value in values.items() if value is not None}
    if unknown := [name for name, array in arrays.items() if array.dtype.hasobject]:
        kind = type(values[unknown[0]]).__name__
        raise invalid_input(
            f"The example has a {kind}. It may hold tensors, numbers and text, and containers of those."
        )
    if any(array.dtype.name == "bfloat16" for array in arrays.values()):  # .npz has no such dtype
        tensors = {name: {"dtype": a.dtype.name, "shape": a.shape, "data": a.tolist()} for name, a in arrays.items()}
        return json.dumps(tensors).encode()
    with io.BytesIO() as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
        return file.getvalue()


def _arrays_in(argument: Any, name: str = "") -> list[tuple[str, Any]]:
    """Nested lists of numbers are one array."""
    found = list(leaves(argument, name))
    is_one = isinstance(argument, list) and not any(is_tensor(value) for _, value in found)
    return [(name, argument)] if is_one else found


def _processing_file(field: str, value: Any) -> bytes:
    if field == "preprocessor" and value == "imagenet":
        return b"imagenet"
    if isinstance(value, str | os.PathLike | bytes):
        return file_content(value)
    if field == "labels" and hasattr(value, "id2label"):  # its problem_type decides the scores
        return json.dumps({"id2label": value.id2label, "problem_type": getattr(value, "problem_type", None)}).encode()
    if field == "labels":
        if isinstance(value, set | frozenset):
            raise bad_request("'labels' is a set, which has no order. Give a list in the order of the classes.")
        labels = value.items() if isinstance(value, Mapping) else enumerate(value)
        return json.dumps({"id2label": {str(index): str(label) for index, label in labels}}).encode()
    if isinstance(value, Mapping):
        return json.dumps(value).encode()
    if hasattr(value, "backend_tokenizer"):
        return _transformers_tokenizer(value)
    if not (serialise := getattr(value, "to_str", None) or getattr(value, "to_json_string", None)):
        raise bad_request(f"A {type(value).__name__} cannot be the {field}. Give the path of its JSON file.")
    return str(serialise()).encode()


def _transformers_tokenizer(tokenizer: Any) -> bytes:
    """With the truncation that `truncation=True` would give. Its backend has that of whichever call came last."""
    backend = copy.deepcopy(tokenizer.backend_tokenizer)
    backend.no_truncation()
    if tokenizer.model_max_length < _NO_LIMIT or tokenizer.truncation_side == "left":
        backend.enable_truncation(int(min(tokenizer.model_max_length, _NO_LIMIT)), direction=tokenizer.truncation_side)
    return str(backend.to_str()).encode()
