"""Keeps an upload's large tensors out of its graph, so that checking and rewriting the graph never copies them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipInfo

import onnx
import onnx_ir as ir

from engine.convert.formats.archive import UploadZip
from engine.convert.onnx_import.errors import invalid
from engine.errors import excerpt
from engine.sandbox.limits import check_expansion

_MIN_DETACHED_ELEMENTS = 1024


class Weights:
    """`archive` is None for a single ONNX file. Files are unpacked into `scratch` under generated names."""

    def __init__(self, upload: Path, archive: UploadZip | None, scratch: Path) -> None:
        self._archive, self._scratch = archive, scratch
        self._packed = upload.stat().st_size
        self._numbers = itertools.count()
        self._detached: dict[str, ir.TensorProtocol] = {}

    def check_size(self, size: int) -> None:
        check_expansion(size, self._packed)

    def detach(self, tensors: Sequence[onnx.TensorProto], *, keep_inline: bool = False) -> None:
        """Afterwards each tensor either holds its data or refers to it by a key, and no tensor names a file."""
        extents = [_extent(tensor) for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]
        self.check_size(sum(extent.size for extent in extents))
        files = self._unpack(extents)
        for tensor in tensors:
            small = keep_inline or math.prod(tensor.dims) < _MIN_DETACHED_ELEMENTS
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                data = _in_file(tensor, files)
            elif small or not tensor.HasField("raw_data"):
                continue
            else:
                data = _in_memory(tensor)
            tensor.ClearField("external_data")
            if small:
                tensor.ClearField("data_location")
                tensor.raw_data = data.tobytes()
                continue
            key = f"#{len(self._detached)}"  # onnx's checker does not look for a file whose name starts with #
            self._detached[key] = data
            tensor.ClearField("raw_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=key)

    def reattach(self, model: ir.Model) -> None:
        for graph in model.graphs():
            for value in graph.initializers.values():
                if isinstance(value.const_value, ir.ExternalTensor):
                    value.const_value = self._detached[str(value.const_value.location)]
            for node in graph:
                for name, attribute in list(node.attributes.items()):
                    if isinstance(attribute.value, ir.ExternalTensor):
                        node.attributes[name] = ir.AttrTensor(name, self._detached[str(attribute.value.location)])

    def _unpack(self, extents: Sequence[_Extent]) -> dict[str, Path]:
        """Returns the path of the unpacked file for each location."""
        entries = self._entries(list(dict.fromkeys(extent.location for extent in extents)))
        ends: dict[ZipInfo, int] = {}
        for extent in extents:
            entry, end = entries[extent.location], extent.offset + extent.size
            if end > entry.file_size:
                raise invalid(
                    f"The data file {excerpt(extent.location, 200)} has {entry.file_size} bytes, but a tensor in it "
                    f"ends at byte {end}: it is cut off, a Git LFS pointer, or another model's. Download it again."
                )
            ends[entry] = max(end, ends.get(entry, 0))
        self.check_size(sum(ends.values()))
        paths = {entry: self._scratch / str(next(self._numbers)) for entry in ends}
        for entry, path in paths.items():
            assert self._archive
            self._archive.extract(entry, ends[entry], path)
        return {location: paths[entry] for location, entry in entries.items()}

    def _entries(self, locations: Sequence[str]) -> dict[str, ZipInfo]:
        found = {name: entry for name in locations if self._archive and (entry := self._archive.data_file(name))}
        if missing := [excerpt(name, 200) for name in locations if name not in found]:
            others = f" (and {len(missing) - 1} more)" if missing[1:] else ""
            raise invalid(
                f"The model keeps weights in a separate data file, {missing[0]}{others}, which "
                f"{'is not in the zip' if self._archive else 'was not sent'}. Send all in one zip, made with: "
                f"python -m zipfile -c model.zip model.onnx {missing[0]}{' ...' if others else ''}. Under 2 GB, "
                "onnx.save(onnx.load('model.onnx'), 'whole.onnx') makes one file of them."
            )
        return found


class _Extent(NamedTuple):
    location: str
    offset: int
    size: int


def _extent(tensor: onnx.TensorProto) -> _Extent:
    given = {entry.key: entry.value for entry in tensor.external_data if isinstance(entry.value, str)}
    size = _size_in_bytes(tensor)
    offset, length = int(given.get("offset") or 0), int(given.get("length") or size)
    if offset < 0 or length != size:
        raise invalid(
            f"The tensor {excerpt(tensor.name)} takes {size} bytes, but its data is said to be {length} bytes at "
            f"offset {offset}. Export the model again."
        )
    return _Extent(given.get("location", ""), offset, size)


def _in_file(tensor: onnx.TensorProto, files: Mapping[str, Path]) -> ir.TensorProtocol:
    location, offset, size = _extent(tensor)
    path, dtype, shape = files[location], ir.DataType(tensor.data_type), ir.Shape(tensor.dims)
    # Reopened for each use, since an open tensor holds a file descriptor and a memory mapping.
    opened = partial(ir.ExternalTensor, path.name, offset, size, dtype, shape=shape, name="", base_dir=path.parent)
    return ir.LazyTensor(opened, dtype, shape)


def _size_in_bytes(tensor: onnx.TensorProto) -> int:
    try:
        if min(tensor.dims, default=0) >= 0:
            return -(-math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth // 8)
    except (TypeError, ValueError):
        pass
    raise invalid(f"The tensor {excerpt(tensor.name)} has no valid dtype and shape for raw data. Export it again.")


def _in_memory(tensor: onnx.TensorProto) -> ir.TensorProtocol:
    copy = onnx.TensorProto()
    copy.CopyFrom(tensor)
    if (size := len(copy.raw_data)) != _size_in_bytes(copy):
        raise invalid(
            f"The tensor {excerpt(copy.name)} holds {size} bytes, but its shape needs {_size_in_bytes(copy)}: "
            "the file is damaged. Copy or export it again."
        )
    return ir.serde.TensorProtoTensor(copy)
