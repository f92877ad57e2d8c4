"""Reads the records of a `.pt2` archive: the program's JSON, its weights and its sample inputs."""

from __future__ import annotations

import io
import json
import mmap
import pickle
import struct
import zipfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.errors import Code, GraphferryError, excerpt
from engine.importer.interpreter.operators import DTYPES
from engine.sandbox.limits import check_expansion, check_nesting, check_nodes, is_allowed, refuse_operators
from engine.torch_private import is_operator

SCALAR_TYPES = dict(enumerate(DTYPES[:12], 1))
SCALAR_TYPES |= {13: torch.bfloat16, 28: torch.uint16, 34: torch.uint32, 35: torch.uint64}
RESAVE = "Export and save it again with torch.export.save(torch.export.export(model, example), 'model.pt2')."
_OLD_PROGRAM = "serialized_exported_program.json"
_LOCAL_HEADER = struct.Struct("<26xHH")


class Pt2Archive:
    def __init__(self, path: Path, method: str | None) -> None:
        self._file = path.open("rb")
        self._zip = zipfile.ZipFile(self._file)
        entries = self._zip.infolist()
        is_old = any(entry.filename == _OLD_PROGRAM for entry in entries)
        self._records = {entry.filename if is_old else entry.filename.partition("/")[2]: entry for entry in entries}
        self._name = "" if is_old else self._choose(method)
        record = f"models/{self._name}.json" if self._name else _OLD_PROGRAM
        self.program: dict[str, Any] = json.loads(self._read(record))
        targets = list(_targets(self.program["graph_module"]["graph"], 0))
        check_nodes(len(targets))
        names = ("::".join(target.split(".")[2:4]) for target in targets if target.startswith("torch.ops."))
        refuse_operators(name for name in names if not is_allowed(name) and is_operator(name))

    def _choose(self, method: str | None) -> str:
        names = [name[7:-5] for name in self._records if name.startswith("models/") and name.endswith(".json")]
        if not names:
            raise GraphferryError(
                Code.NOT_A_MODEL,
                "The file is an AOTInductor package, which holds machine code and no program. "
                "Save the exported program itself: torch.export.save(program, 'model.pt2').",
            )
        if (chosen := method or (names[0] if len(names) == 1 else "model")) not in names:
            detail = (
                f"The archive has no program {excerpt(chosen)}. Choose one with the field 'method': {', '.join(names)}."
            )
            raise GraphferryError(Code.BAD_REQUEST, detail)
        return chosen

    def _read(self, name: str) -> bytes:
        return self._zip.read(self._records[name])

    def tensors(self) -> dict[str, Tensor]:
        """Parameters, buffers and constants, by their paths."""
        found: dict[str, Tensor] = {}
        for folder, old in (("weights", "state_dict"), ("constants", "constants")):
            config = f"data/{folder}/{self._name}_{folder}_config.json"
            if config not in self._records:
                pickled = f"data/{folder}/{self._name}.pt" if self._name else f"serialized_{old}.pt"
                found |= self._unpickle(pickled) or {}
                continue
            storages: dict[str, Tensor] = {}  # tied weights share a record
            for path, entry in json.loads(self._read(config))["config"].items():
                record, meta = f"data/{folder}/{entry['path_name']}", entry["tensor_meta"]
                if meta is None:
                    raise _not_plain(f"the object {path!r}")
                if entry["use_pickle"]:
                    found[path] = self._unpickle(record)
                    continue
                if record not in storages:
                    storages[record] = self._raw(record).view(SCALAR_TYPES[meta["dtype"]])
                sizes, strides = ([size["as_int"] for size in meta[key]] for key in ("sizes", "strides"))
                found[path] = storages[record].as_strided(sizes, strides, meta["storage_offset"]["as_int"])
        if odd := [path for path, value in found.items() if type(value) not in (Tensor, torch.nn.Parameter)]:
            raise _not_plain(f"the object {odd[0]!r}")
        return {path: tensor.detach() for path, tensor in found.items()}

    def _raw(self, name: str) -> Tensor:
        """A record's bytes. Large, aligned, uncompressed records are mapped, so they cost memory only when read."""
        entry = self._records[name]
        if not entry.file_size:
            return torch.empty(0, dtype=torch.uint8)
        self._file.seek(entry.header_offset)
        name_and_extra = sum(_LOCAL_HEADER.unpack(self._file.read(_LOCAL_HEADER.size)))
        start = entry.header_offset + _LOCAL_HEADER.size + name_and_extra
        if entry.compress_type != zipfile.ZIP_STORED or start % 16 or entry.file_size < 1 << 24:
            return torch.frombuffer(bytearray(self._read(name)), dtype=torch.uint8)
        lead = start % mmap.ALLOCATIONGRANULARITY  # map only this record: mappings count towards the memory limit
        mapped = mmap.mmap(self._file.fileno(), lead + entry.file_size, access=mmap.ACCESS_COPY, offset=start - lead)
        return torch.frombuffer(mapped, dtype=torch.uint8, offset=lead)

    def sample_inputs(self, containers: Collection[str]) -> Any:
        """`(args, kwargs)`. None if absent, or if unpickling needs `containers`, the program's own input classes."""
        name = f"data/sample_inputs/{self._name}.pt" if self._name else "serialized_example_inputs.pt"
        return self._unpickle(name, skip_for=containers) if name in self._records else None

    def _unpickle(self, name: str, skip_for: Collection[str] = ()) -> Any:
        if not (content := self._read(name)):
            return None
        if is_zip := content.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(content)) as inner:
                check_expansion(sum(entry.file_size for entry in inner.infolist()), len(content), is_pytorch=True)
        try:
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(content)) if is_zip else []
        if names and {name.rpartition(".")[2] for name in names} <= {name.rpartition(".")[2] for name in skip_for}:
            return None
        raise _not_plain(f"a pickle of {', '.join(names)[:200] or 'other objects'}")


def _targets(graph: Mapping[str, Any], depth: int) -> Iterator[str]:
    """The target of each node, including those in branches and loops."""
    check_nesting(depth)
    for node in graph["nodes"]:
        yield node["target"]
        for entry in node["inputs"]:
            if "as_graph" in entry["arg"]:
                yield from _targets(entry["arg"]["as_graph"]["graph"], depth + 1)


def _not_plain(what: str) -> GraphferryError:
    return GraphferryError(
        Code.INVALID_MODEL,
        f"The archive holds {what}. Only plain tensors and containers are read, since anything else could run code. "
        "Export the model without tensor subclasses and custom objects.",
    )
