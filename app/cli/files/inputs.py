"""Turns the inputs on the command line into the fields of `/infer`."""

from __future__ import annotations

import io
import json
import os
import re
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

from app.cli.errors import usage
from engine.tensors.file_kinds import is_image
from engine.tensors.files import read_arguments, read_file
from engine.tensors.json_out import write_data

_JSON = re.compile(r'\s*(?:[\[{"]|(?:-?[0-9.]+(?:[eE][-+]?[0-9]+)?|true|false|null|NaN|-?Infinity)\s*$)')
_NPY = b"\x93NUMPY"


def read_images(words: Sequence[str]) -> list[bytes]:
    """The files' contents if the first is an image, and otherwise nothing."""
    paths = [Path(word.removeprefix("@")) for word in words]
    if not paths or not _is_file(str(paths[0])) or not paths[0].is_file():
        return []
    with paths[0].open("rb") as file:
        return [path.read_bytes() for path in paths] if is_image(file.read(256)) else []


def read_inputs(words: Sequence[str]) -> tuple[bytes, list[Path]]:
    """Returns the field's content, and the files that it was read from."""
    if not words:
        raise usage("Give the inputs after the model, as a .npz, .npy or .json file, or JSON such as '[[1, 2, 3, 4]]'.")
    pairs = [_split(word) for word in words]
    files = [Path(value) for _, value in pairs if _is_file(value)]
    if len(pairs) == 1 and pairs[0][0] is None:
        return _content(pairs[0][1]), files
    values = {name or f"arr_{position}": _content(value) for position, (name, value) in enumerate(pairs)}
    if len(values) < len(pairs):
        raise usage("An input is given twice. Give each once.")
    if all(value.startswith(_NPY) for value in values.values()):
        return _npz(values), files
    if not all(name for name, _ in pairs):
        raise usage("Several inputs need their names, as in x=x.npy scale=0.5, unless all are .npy files.")
    members = (b"%b:%b" % (json.dumps(name).encode(), _as_json(name, value)) for name, value in values.items())
    return b"{%b}" % b",".join(members), files


def _is_file(word: str) -> bool:
    return not _JSON.match(word) and os.path.exists(word)  # noqa: PTH110 - pathlib raises for a name that is too long


def _split(word: str) -> tuple[str | None, str]:
    name, equals, value = word.partition("=")
    if equals and name and not _JSON.match(word) and not _is_file(word):
        return name, value.removeprefix("@")
    return None, word.removeprefix("@")


def _content(word: str) -> bytes:
    if _JSON.match(word):
        return os.fsencode(word)
    if word != "-" and not _is_file(word):
        raise usage(f"{word:.80} is neither a file nor JSON such as '[[1, 2, 3, 4]]'. `infer` takes text after --text.")
    if content := sys.stdin.buffer.read() if word == "-" else Path(word).read_bytes():
        return content
    raise usage(f"{'Standard input' if word == '-' else word} is empty. Expected JSON, .npy or .npz.")


def _npz(arrays: dict[str, bytes]) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in arrays.items():
            archive.writestr(f"{name}.npy", content)
    return file.getvalue()


def _as_json(name: str, content: bytes) -> bytes:
    if content.startswith(b"PK"):
        raise usage(f"Input {name!r} is an .npz file, which holds all the inputs. Give it alone, with no name.")
    if not content.startswith(_NPY):
        return json.dumps(read_file(content, f"Input {name!r}")).encode()
    array = read_arguments(content, [], f"Input {name!r}")
    if array.dtype.kind not in "biufU":
        raise usage(f"Input {name!r} is {array.dtype}, which JSON cannot carry. Give all the inputs as one .npz file.")
    return b'{"shape":%b,"data":%b}' % (json.dumps(array.shape).encode(), write_data(array))
