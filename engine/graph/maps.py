"""Hides map types, which scikit-learn models use and onnx-ir cannot represent, and restores them afterwards."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from engine.backends.onnxruntime.session import OnnxFiles
from engine.graph.describe import dtype_name
from engine.tensors.ports import TensorSpec

_ZIP_MAP, _HIDDEN_ZIP_MAP = "ZipMap", "ZipMapInDisguise"
"""The operator is renamed so that shape inference does not give its output a map type."""
_SIDES = {"inputs": "input", "outputs": "output"}


@dataclass(frozen=True)
class HiddenMaps:
    types: dict[tuple[str, int], onnx.TypeProto]
    """Keyed by "inputs" or "outputs" and by position. Names would not do, since a signature may rename inputs."""

    @classmethod
    def hide(cls, proto: onnx.ModelProto) -> HiddenMaps:
        graph, types = proto.graph, {}
        if any(_map_in(value.type) for value in graph.input):  # infer the dependent types before the map is hidden
            graph.CopyFrom(onnx.shape_inference.infer_shapes(proto).graph)
        for side, field in _SIDES.items():
            for position, value in enumerate(getattr(graph, field)):
                if _map_in(value.type):
                    types[side, position] = onnx.TypeProto.FromString(value.type.SerializeToString())
        for value in (*graph.input, *graph.output, *graph.value_info):
            if _map_in(value.type):
                value.ClearField("type")
        for node in graph.node:
            node.op_type = _HIDDEN_ZIP_MAP if node.op_type == _ZIP_MAP else node.op_type
        return cls(types)

    @staticmethod
    def restore_nodes(model: ir.Model) -> None:
        for node in model.graph:
            node.op_type = _ZIP_MAP if node.op_type == _HIDDEN_ZIP_MAP else node.op_type

    def restore_ports(self, files: OnnxFiles) -> OnnxFiles:
        if not self.types:
            return files
        proto = onnx.load_model_from_string(files.graph)
        for (side, position), kind in self.types.items():
            getattr(proto.graph, _SIDES[side])[position].type.CopyFrom(kind)
        return files._replace(graph=proto.SerializeToString())

    def describe_ports(self, description: dict[str, Any]) -> dict[str, Any]:
        for (side, position), kind in self.types.items():
            description[side][position] = _port(description[side][position]["name"], kind).to_json()
        return description


def _map_in(kind: onnx.TypeProto) -> onnx.TypeProto.Map | None:
    """The map type, if `kind` is a map or a sequence of maps."""
    inner = kind.sequence_type.elem_type if kind.HasField("sequence_type") else kind
    return inner.map_type if inner.HasField("map_type") else None


def _port(name: str, kind: onnx.TypeProto) -> TensorSpec:
    found = _map_in(kind)
    assert found is not None
    key, dtype = (dtype_name(ir.DataType(code)) for code in (found.key_type, found.value_type.tensor_type.elem_type))
    return TensorSpec(name, dtype, None, "map" if kind.HasField("map_type") else "sequence", key=key)
