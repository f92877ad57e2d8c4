"""Loads a serialised model for rewriting, and serialises it again."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from engine.backends.onnxruntime.session import OnnxFiles
from engine.graph.describe import describe
from engine.graph.maps import HiddenMaps
from engine.passes.finalise import serialise
from engine.passes.nodes import producer_if
from engine.passes.rewriter import Replacement, infer_shapes, replace_nodes
from engine.passes.tied_weights import share_tied_weights
from engine.tensors.dtypes import Array

_FREE_INITIALIZERS = 4
"""Before this IR version, each initializer had to be an input too."""


class EditableModel:
    def __init__(self, files: OnnxFiles) -> None:
        proto = onnx.load_model_from_string(files.graph)
        self._maps = HiddenMaps.hide(proto)
        self.model = ir.from_proto(proto)
        self.model.ir_version = max(self.model.ir_version, _FREE_INITIALIZERS)
        passes.RemoveInitializersFromInputsPass()(self.model)
        passes.LiftConstantsToInitializersPass(size_limit=0)(self.model)
        if files.weights:
            _read_from(Path(files.weights.name), self.model)

    def rewrite(self, replacement: Replacement) -> bool:
        """Calls `replacement` on each standard node, but not on those it adds. Returns whether any was replaced."""
        offered = {node for node in self.model.graph.all_nodes() if not node.domain}
        return replace_nodes(self.model, lambda build, node: replacement(build, node) if node in offered else [])

    def finish(self) -> tuple[OnnxFiles, dict[str, Any]]:
        """Cleans up and serialises the model. Returns the files and the description of the graph."""
        passes.RemoveUnusedNodesPass()(self.model)
        share_tied_weights(self.model)
        passes.NameFixPass()(self.model)
        infer_shapes(self.model)
        self._maps.restore_nodes(self.model)
        return self._maps.restore_ports(serialise(self.model)), describe(self.model)["graph"]


def _read_from(path: Path, model: ir.Model) -> None:
    for name, value in model.graph.initializers.items():
        if isinstance(old := value.const_value, ir.ExternalTensor):
            value.const_value = ir.ExternalTensor(
                path.name, old.offset, old.length, old.dtype, shape=old.shape, name=name, base_dir=path.parent
            )


def float_constant(value: ir.Value | None) -> Array | None:
    """The data of a float32 constant or of its transpose, else None. Unlike `constant_array`, reads the data file."""
    if value is None:
        return None
    if node := producer_if(value, "Transpose"):
        inner = float_constant(node.inputs[0])
        return None if inner is None else inner.transpose(node.attributes.get_ints("perm"))
    tensor = value.const_value
    return tensor.numpy() if tensor is not None and tensor.dtype == ir.DataType.FLOAT and tensor.size else None
