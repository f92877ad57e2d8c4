"""Reads an uploaded ONNX file or zip, repairs the defects that exporters commonly leave, and rejects invalid models."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes import common as passes

from engine.convert.formats.archive import UploadZip, is_zip
from engine.convert.onnx_import.errors import MALFORMED, invalid, malformed, unsupported
from engine.convert.onnx_import.weights import Weights
from engine.errors import Code, GraphferryError, excerpt
from engine.graph.maps import HiddenMaps
from engine.options import DEFAULT_OPSET
from engine.passes.finalise import ONE_FILE_LIMIT
from engine.passes.legalise.kernels import own_operators
from engine.sandbox.limits import check_nesting, check_nodes

_PROTOBUF_LIMIT = 2**31
_UNCHECKED = "graphferry.unchecked"
_GRAPH_KINDS = (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS)


@dataclass(frozen=True)
class Upload:
    skeleton: bytes
    """The validated, sorted model without its large tensors and maps, and with its local functions inlined."""
    opset: int
    weights: Weights
    maps: HiddenMaps

    def model(self) -> ir.Model:
        """Returns a new copy."""
        return ir.from_proto(onnx.load_model_from_string(self.skeleton))


@contextmanager
def read_onnx(path: Path) -> Iterator[Upload]:
    with ExitStack() as stack:
        archive = stack.enter_context(UploadZip(path)) if is_zip(path) else None
        weights = Weights(path, archive, Path(stack.enter_context(TemporaryDirectory())))
        try:
            upload = _checked(_skeleton(_parse(path, archive), weights), weights)
        except MALFORMED as error:
            raise malformed(error) from None
        yield upload


def _parse(path: Path, archive: UploadZip | None) -> onnx.ModelProto:
    entry = archive.onnx_file() if archive else None
    size = entry.file_size if entry else path.stat().st_size
    if size >= _PROTOBUF_LIMIT:
        raise GraphferryError(
            Code.TOO_LARGE,
            f"The ONNX file has {size} bytes, and the format stops at 2 GiB. Save it with "
            "onnx.save(model, 'model.onnx', save_as_external_data=True), and send both files in a zip.",
        )
    with archive.open(entry) if archive and entry else path.open("rb") as file:
        try:
            proto = onnx.load_model_from_string(file.read())
        except DecodeError as error:
            if "MaxDepth" in str(error):
                detail = (
                    "The model's branches and loops nest deeper than the 30 or so levels that ONNX's libraries read, "
                    "whatever --max-nesting is. Flatten them."
                )
                raise GraphferryError(Code.LIMIT_EXCEEDED, detail) from None
            raise invalid(
                f"The file starts like an ONNX model, but its {size} bytes are not a whole one: "
                "it is truncated or damaged. Copy or download it again."
            ) from None
    if proto.HasField("graph") and proto.ir_version in (1, 2) and not proto.opset_import:  # from before opsets
        proto.opset_import.add(version=1)
    if not proto.HasField("graph") or not proto.opset_import:
        missing = "opset" if proto.HasField("graph") else "graph"
        raise invalid(f"The file starts like an ONNX model, but has no {missing}: it may be truncated. Copy it again.")
    return proto


def _skeleton(proto: onnx.ModelProto, weights: Weights) -> onnx.ModelProto:
    proto.ClearField("training_info")
    _check_size(proto)
    _densify(proto, weights)
    weights.detach(_all(proto, onnx.TensorProto))
    return onnx.load_model_from_string(proto.SerializeToString())  # protobuf frees memory only with the message


def _checked(proto: onnx.ModelProto, weights: Weights) -> Upload:
    for message in _all(proto, onnx.NodeProto, onnx.OperatorSetIdProto):
        message.domain = "" if message.domain == "ai.onnx" else message.domain
    imports = {"": DEFAULT_OPSET} | {entry.domain: entry.version for entry in proto.opset_import}
    if not 1 <= imports[""] <= (newest := onnx.defs.onnx_opset_version()):
        raise invalid(
            f"The model has opset {imports['']}, but only opsets 1 to {newest} are known here. "
            f"Export it again with opset_version={DEFAULT_OPSET}."
        )
    del proto.opset_import[:]
    proto.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in imports.items())
    needed = onnx.helper.find_min_ir_version_for(proto.opset_import[:1], ignore_unknown=True)
    proto.ir_version = min(max(proto.ir_version, needed, 4), onnx.IR_VERSION)  # before 4, constants had to be inputs
    _refuse_foreign_operators(proto)
    if proto.functions:
        proto = onnx.inliner.inline_local_functions(proto, convert_version=True)
    for graph in _all(proto, onnx.GraphProto):
        graph.name = graph.name or "graph"
    _drop_constant_inputs(proto.graph)
    maps = HiddenMaps.hide(proto)
    model = ir.from_proto(proto)
    model.graph.sort()  # the standard requires this, but ONNX Runtime does not, so unsorted files exist
    passes.RemoveUnusedOpsetsPass()(model)
    skeleton = ir.to_proto(model).SerializeToString()
    _check(onnx.load_model_from_string(skeleton))
    return Upload(skeleton, imports[""], weights, maps)


def _all(message: Any, *kinds: type) -> list[Any]:
    """Every message of these types inside `message`. It never reads a tensor's data."""
    found = [message] if isinstance(message, kinds) else []
    if not isinstance(message, onnx.TensorProto | onnx.ValueInfoProto):
        for field, value in message.ListFields():
            if field.message_type is not None:
                for item in value if field.is_repeated else [value]:
                    found += _all(item, *kinds)
    return found


def _densify(proto: onnx.ModelProto, weights: Weights) -> None:
    """onnx-ir has no sparse tensors, and ONNX Runtime would make them dense anyway."""
    graphs = _all(proto, onnx.GraphProto)
    constants = [attribute for attribute in _all(proto, onnx.AttributeProto) if attribute.name == "sparse_value"]
    sparse = _all(proto, onnx.SparseTensorProto)
    sizes = (math.prod(t.dims) * ir.DataType(t.values.data_type).numpy().itemsize for t in sparse)
    weights.check_size(size := sum(map(abs, sizes)))
    if size > ONE_FILE_LIMIT:
        detail = "The model's sparse tensors expand to more than ONNX's limit of 2 GiB. Send them dense, in a zip."
        raise GraphferryError(Code.TOO_LARGE, detail)
    weights.detach([part for tensor in sparse for part in (tensor.values, tensor.indices)], keep_inline=True)
    for graph in graphs:
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
    for constant in constants:
        constant.CopyFrom(onnx.helper.make_attribute("value", _dense(constant.sparse_tensor)))


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    onnx.checker.check_sparse_tensor(sparse)
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return onnx.numpy_helper.from_array(dense, sparse.values.name)


def _drop_constant_inputs(graph: onnx.GraphProto) -> None:
    """Old exporters list every weight as an input, which keeps ONNX Runtime from folding it."""
    constants = {tensor.name for tensor in graph.initializer}
    real = [value for value in graph.input if value.name not in constants]
    del graph.input[:]
    graph.input.extend(real)


def _check(proto: onnx.ModelProto) -> None:
    """Runs onnx's checker without the requirements that ONNX Runtime does not have. It modifies `proto`."""
    for port in (*proto.graph.input, *proto.graph.output):
        if port.type.WhichOneof("value") in (None, "tensor_type"):  # the checker requires a dtype and a rank
            port.type.tensor_type.elem_type = port.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
            port.type.tensor_type.shape.SetInParent()
    imports = {entry.domain: entry.version for entry in proto.opset_import}
    proto.opset_import.add(domain=_UNCHECKED, version=1)
    for node in _all(proto, onnx.NodeProto):
        # ONNX Runtime has its own operators in the standard domain, and keeps some that the standard removed.
        version = imports.get(node.domain, 0)
        known = onnx.defs.has(node.op_type, version, node.domain)
        if version and (not known or onnx.defs.get_schema(node.op_type, version, node.domain).deprecated):
            node.domain = _UNCHECKED
    onnx.checker.check_model(proto)


def _is_known(node: onnx.NodeProto) -> bool:
    if node.op_type in ("EPContext", "Snpe"):  # these embed a program that ONNX Runtime would load
        return False
    return bool(onnx.defs.has(node.op_type, node.domain)) or (
        node.domain in ("", "com.microsoft") and (node.domain, node.op_type) in own_operators()
    )


def _refuse_foreign_operators(proto: onnx.ModelProto) -> None:
    nodes = _all(proto, onnx.NodeProto)
    if not all(isinstance(text, str) for node in nodes for text in (node.name, node.domain, node.op_type)):
        raise invalid("A node's name is not UTF-8 text, so the file is damaged. Copy or export it again.")
    local = {(function.domain, function.name, function.overload) for function in proto.functions}
    local = {key for key in local if key[:2] not in own_operators()}  # unless inlined, ONNX Runtime would run its own
    if foreign := [n for n in nodes if (n.domain, n.op_type, n.overload) not in local and not _is_known(n)]:
        raise unsupported(
            foreign, "operators that are not standard", "They need an extension: export it with standard ones."
        )


class _Size(NamedTuple):
    nodes: int = 0
    depth: int = 0
    graph_parameters: int = 0
    """How many graph attributes a function takes from its caller. Each gets a copy of the caller's graph."""


def _check_size(model: onnx.ModelProto) -> None:
    """Limits the node count and nesting that the model will have once its functions are inlined, without inlining."""
    measurer = _Measurer(model.functions)
    measurer.nodes(model.graph.node)
    check_nodes(sum(len(function.node) for function in model.functions))  # unused functions are parsed too


class _Measurer:
    def __init__(self, functions: Iterable[onnx.FunctionProto]) -> None:
        self._functions = {(each.domain, each.name, each.overload): each for each in functions}
        self._sizes: dict[tuple[str, str, str], _Size | None] = {}

    def nodes(self, nodes: Sequence[onnx.NodeProto]) -> _Size:
        check_nodes(count := len(nodes))
        depth = graph_parameters = 0
        for node in nodes:
            inner = self._bodies(node.attribute)
            called = self._function((node.domain, node.op_type, node.overload))
            copies = max(1, called.graph_parameters)
            count += called.nodes + copies * inner.nodes
            graph_parameters += copies * inner.graph_parameters
            depth = max(depth, called.depth + inner.depth)
            check_nodes(count)
        check_nesting(depth)
        return _Size(count, depth, graph_parameters)

    def _bodies(self, attributes: Iterable[onnx.AttributeProto]) -> _Size:
        count = depth = graph_parameters = 0
        for attribute in attributes:
            graph_parameters += bool(attribute.ref_attr_name) and attribute.type in _GRAPH_KINDS
            for graph in (attribute.g, *attribute.graphs) if attribute.HasField("g") else attribute.graphs:
                body = self.nodes(graph.node)
                count, depth, graph_parameters = (
                    count + body.nodes,
                    max(depth, body.depth + 1),
                    graph_parameters + body.graph_parameters,
                )
        return _Size(count, depth, graph_parameters)

    def _function(self, key: tuple[str, str, str]) -> _Size:
        if (function := self._functions.get(key)) is None:
            return _Size()
        if key not in self._sizes:
            self._sizes[key] = None
            body, defaults = self.nodes(function.node), self._bodies(function.attribute_proto)
            self._sizes[key] = _Size(
                body.nodes + body.graph_parameters * defaults.nodes, body.depth + defaults.depth, body.graph_parameters
            )
        if (size := self._sizes[key]) is None:
            raise invalid(f"The function {excerpt(function.name)} calls itself, which ONNX forbids. Use a Loop.")
        return size
