"""A model as a sequence of ONNX graphs, each for OpenVINO or for ONNX Runtime, and the file that holds them."""

from __future__ import annotations

import io
import zipfile
from collections.abc import Sequence
from typing import IO, NamedTuple

import orjson

PARTS_FILE = "openvino.zip"
_INDEX = "index.json"


class Part(NamedTuple):
    """It reads the model's inputs and the results of earlier parts, by name."""

    graph: bytes
    on_openvino: bool
    inputs: list[str]
    outputs: list[str]
    masks: list[str]
    """The inputs that only reach a softmax, and so may hold -inf."""
    is_costly: bool
    """Whether it is worth several threads."""


class PartitionedModel(NamedTuple):
    parts: Sequence[Part]
    outputs: list[str]

    def to_bytes(self, machine: str) -> bytes:
        """`machine` is the one on which it was checked."""
        file, parts = io.BytesIO(), [part[1:] for part in self.parts]
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(_INDEX, orjson.dumps({"machine": machine, "parts": parts, "outputs": self.outputs}))
            for number, part in enumerate(self.parts):
                archive.writestr(f"{number}.onnx", part.graph)
        return file.getvalue()

    @classmethod
    def read(cls, file: IO[bytes], machine: str) -> PartitionedModel | None:
        """None if it was checked on another kind of machine."""
        with zipfile.ZipFile(file) as archive:
            index = orjson.loads(archive.read(_INDEX))
            if index["machine"] != machine:
                return None
            parts = [Part(archive.read(f"{number}.onnx"), *fields) for number, fields in enumerate(index["parts"])]
        return cls(parts, index["outputs"])
