"""One model of a Triton repository: its versions, and its config.pbtxt as a signature."""

from __future__ import annotations

import json
import pickletools
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, message_factory, text_format

from app.commands.sources import Source, storable

_CONFIG = "config.pbtxt"
_MOST_TEXT = 1 << 20
_DTYPES = ("INVALID", "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64", "FP16", "FP32",
           "FP64", "STRING", "BF16")  # fmt: skip
_SCHEMA = """
name: "triton.proto" syntax: "proto2"
enum_type { name: "DataType" }
message_type { name: "Reshape" field { name: "shape" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
message_type {
  name: "Input"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "data_type" number: 2 type: TYPE_ENUM type_name: "DataType" }
  field { name: "dims" number: 3 type: TYPE_INT64 label: LABEL_REPEATED }
  field { name: "reshape" number: 4 type: TYPE_MESSAGE type_name: "Reshape" }
  field { name: "allow_ragged_batch" number: 5 type: TYPE_BOOL }
}
message_type {
  name: "Config"
  field { name: "platform" number: 1 type: TYPE_STRING }
  field { name: "backend" number: 2 type: TYPE_STRING }
  field { name: "max_batch_size" number: 3 type: TYPE_INT32 }
  field { name: "input" number: 4 type: TYPE_MESSAGE type_name: "Input" label: LABEL_REPEATED }
  field { name: "default_model_filename" number: 5 type: TYPE_STRING }
}
"""
"""The fields of Triton's ModelConfig that matter here. The parser passes over the others."""
_BEFORE_LIST = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?|\b(\w++)(?=(?:\s|#.*)*+\[)""")
"""A field's name before a list, outside comments and strings. The parser passes over it only if a colon follows."""
_FILES = {"pytorch": ("model.pt", "model.pt2"), "onnxruntime": ("model.onnx",)}
_PLATFORMS = {"pytorch_libtorch": "pytorch", "torch_aoti": "AOTInductor", "onnxruntime_onnx": "onnxruntime"}


def is_model(folder: Path) -> bool:
    """Triton needs no config.pbtxt for some back ends. The folder then holds only versions, and perhaps labels."""
    if (folder / _CONFIG).is_file():
        return True
    found = _version_folders(folder)
    others = [path for path in {*folder.iterdir()} - {*found} if path.suffix != ".txt" and path.name[0] != "."]
    return not others and any(any(version.glob("model.*")) for version in found)


def versions(folder: Path, place: Path) -> Iterator[Source]:
    """Oldest first, so that a server numbers them in the same order."""
    whole = Source(str(folder), None, place, storable(place.name), version_of=folder)
    config = _config_class()()
    try:
        if (folder / _CONFIG).is_file():
            with (folder / _CONFIG).open(encoding="utf-8-sig", errors="replace") as file:
                text = _BEFORE_LIST.sub(lambda found: found[0] + ":" * bool(found[1]), file.read(_MOST_TEXT))
            text_format.Parse(text, config, allow_unknown_field=True)
    except (text_format.ParseError, RecursionError) as error:
        yield replace(whole, obstacle=f"Its {_CONFIG} cannot be read: {error!s:.200}")
        return
    backend = _PLATFORMS.get(config.platform) or config.backend or config.platform
    if backend == "ensemble":
        yield replace(whole, obstacle="It is an ensemble, which has no file of its own. Its steps convert one by one.")
    elif backend and backend not in _FILES:
        yield replace(whole, obstacle=f"It is for Triton's {backend} back end. Only PyTorch and ONNX files convert.")
    elif not (folders := _version_folders(folder)):
        yield replace(whole, obstacle="It has no version folder, such as 1/.")
    else:
        usual = _FILES.get(backend) or [name for each in _FILES.values() for name in each]
        names = [config.default_model_filename] if config.default_model_filename else usual
        for version in folders:
            source = replace(whole, label=str(version), stem=place / version.name / "model")
            source = replace(source, is_superseded=version != folders[-1])
            yield _version(source, version, config, names)


def _version(source: Source, folder: Path, config: Any, names: Sequence[str]) -> Source:
    entries = {path.name: path for path in folder.iterdir()}  # so a name from the config cannot lead elsewhere
    found = [entries[name] for name in names if name in entries]
    found = [path / "model.onnx" if path.is_dir() else path for path in found]  # as a large ONNX model is laid out
    if not (path := next(filter(Path.is_file, found), None)):
        others = f", only {', '.join(sorted(entries)[:3])}" if entries else ""
        return replace(source, obstacle=f"It has no {' or '.join(names)}{others}.")
    is_onnx = path.suffix == ".onnx" or "onnx" in config.platform + config.backend  # which has its own signature
    fields = {} if is_onnx or not config.input else {"signature": json.dumps(_signature(config, path))}
    return replace(source, label=str(path), path=path, fields=fields)


def _version_folders(folder: Path) -> list[Path]:
    found = [path for path in folder.iterdir() if re.fullmatch("[0-9]+", path.name) and path.is_dir()]
    return sorted(found, key=lambda path: int(path.name))


def _signature(config: Any, path: Path) -> list[dict[str, Any]]:
    """Triton matches inputs to `forward` by its arguments' names, else by NAME__INDEX, else in the config's order."""
    entries = [_declared(entry, batched=config.max_batch_size > 0) for entry in config.input]
    arguments = _arguments(path)
    if [*arguments.values()] == ["Dict"]:
        return [entry | {"name": f"{next(iter(arguments))}.{entry['name']}"} for entry in entries]
    if all(entry["name"] in arguments for entry in entries):
        return sorted(entries, key=lambda entry: list(arguments).index(entry["name"]))
    if all(re.search("__[0-9]{1,9}$", entry["name"]) for entry in entries):
        return sorted(entries, key=lambda entry: int(entry["name"].rpartition("__")[2]))
    return entries


def _declared(entry: Any, *, batched: bool) -> dict[str, Any]:
    axes = list(entry.reshape.shape if entry.HasField("reshape") else entry.dims)
    shape = [-1] if entry.allow_ragged_batch else ["batch", *axes] if batched else axes
    return {"name": entry.name, "dtype": _DTYPES[entry.data_type] if entry.data_type else None, "shape": shape}


def _arguments(path: Path) -> dict[str, str]:
    """The names and kinds of `forward`'s arguments, read as text from a TorchScript file. Nothing in it is run."""
    with suppress(OSError, LookupError, ValueError, RuntimeError, StopIteration, zipfile.BadZipFile, zlib.error):
        with zipfile.ZipFile(path) as archive:
            root = archive.namelist()[0].partition("/")[0]
            with archive.open(f"{root}/data.pkl") as file:
                opcodes = islice(pickletools.genops(file.read(4096)), 4)
                module, name = next(str(text) for opcode, text, _ in opcodes if opcode.name == "GLOBAL").split(" ")
            with archive.open(f"{root}/code/{module.replace('.', '/')}.py") as file:
                code = file.read(16 * _MOST_TEXT).decode(errors="replace")
        method = code.partition(f"class {name}(")[2].partition("  def forward(self")[2]
        return dict(re.findall(r"^ +(\w+): (\w+)", method.partition(" -> ")[0], re.MULTILINE))
    return {}


@cache
def _config_class() -> Any:
    schema = text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto())
    for number, name in enumerate(_DTYPES):
        schema.enum_type[0].value.add(name=f"TYPE_{name}", number=number)
    return message_factory.GetMessages([schema])["Config"]
