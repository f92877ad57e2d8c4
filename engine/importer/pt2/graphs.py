"""Converts an exported graph's JSON to the blocks that the interpreter runs."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

import engine.importer.vision.kernels  # noqa: F401 - defines torchvision's operators
from engine.importer.interpreter import operators
from engine.importer.ir.script import Block, ScriptNode, user_source_line
from engine.importer.pt2.archive import SCALAR_TYPES
from engine.importer.unsupported import not_available
from engine.torch_private import Op

Json = Mapping[str, Any]
Names = dict[str, int]
_NO_TRIP_LIMIT = 2**63 - 1
_FRAME = re.compile(r'File "(.+)", line (\d+)')
_FORMATS = {1: torch.contiguous_format, 2: torch.channels_last, 3: torch.channels_last_3d, 4: torch.preserve_format}
_ON_NUMBERS = (
    "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "pos", "abs", "eq", "ne", "lt", "le", "gt", "ge",
    "and_", "or_", "xor", "lshift", "rshift",
)  # fmt: skip
_PYTHON: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ON_NUMBERS},
    **{f"math.{name}": getattr(math, name) for name in ("floor", "ceil", "trunc")},
    **{
        f"torch.sym_{name}": getattr(torch, f"sym_{name}")
        for name in ("float", "int", "max", "min", "not", "ite", "sum")
    },
    **dict.fromkeys(("torch.sym_sqrt", "torch._sym_sqrt"), torch.sym_sqrt),
    "builtins.round": round,
}


class GraphReader:
    def __init__(self) -> None:
        self.nodes: list[ScriptNode] = []
        self.missing: Counter[tuple[str, str, str]] = Counter()
        """The operators that this PyTorch does not have, each with a module and a source line."""
        self.always_reaches_missing = False
        self.has_loops = False
        self._depth = 0
        self._ids = itertools.count()
        self._module = self._source = ""

    def new_values(self, count: int) -> list[int]:
        return list(itertools.islice(self._ids, count))

    def add(
        self, kind: str, inputs: Sequence[int], outputs: int = 1, *, detail: Any = None, op: Op | None = None,
        blocks: Sequence[Block] = (),
    ) -> list[int]:  # fmt: skip
        results = self.new_values(outputs)
        self.nodes.append(
            ScriptNode(kind, list(inputs), results, list(blocks), op, detail, module=self._module, line=self._source)
        )
        return results

    def one(self, kind: str, *inputs: int, detail: Any = None) -> int:
        return self.add(kind, inputs, detail=detail)[0]

    def constant(self, value: Any) -> int:
        return self.one("prim::Constant", detail=value)

    def call(self, op: Op, named: Mapping[str, int], outputs: int = 1) -> list[int]:
        inputs = [named[p.name] if p.name in named else self.constant(p.default) for p in operators.parameters(op)]
        return self.add(operators.base_name(op), inputs, outputs, op=op)

    def block(self, inputs: int, body: Callable[..., Sequence[int]]) -> Block:
        outer, self.nodes = self.nodes, []
        values = self.new_values(inputs)
        self._depth += 1
        outputs = list(body(*values))
        self._depth -= 1
        nodes, self.nodes = self.nodes, outer
        return Block(values, nodes, outputs)

    def inline(self, graph: Json, operands: Sequence[int]) -> list[int]:
        """Adds the graph's nodes to the current block, and returns its results."""
        names = {
            name: value for entry, value in zip(graph["inputs"], operands, strict=True) if (name := name_of(entry))
        }
        outer = self._module, self._source
        for node in graph["nodes"]:
            metadata = node["metadata"]
            self._module = (metadata.get("nn_module_stack", "").rpartition(";")[2].split(",")[1:2] or [""])[0]
            self._source = user_source_line(_FRAME.findall(metadata.get("stack_trace", ""))[::-1])
            self._node(node, names)
        self._module, self._source = outer
        return [self._argument(entry, names) for entry in graph["outputs"]]

    def _argument(self, entry: Json, names: Names) -> int:
        ((kind, content),) = entry.items()
        if name := name_of(entry):
            return names[name]
        if isinstance(content, list):
            return self.one("prim::ListConstruct", *(self._item(kind, item, names) for item in content))
        if kind.startswith(("as_sym_", "as_optional_")):
            return self._argument(content, names)
        match kind:
            case "as_none":
                return self.constant(None)
            case "as_scalar_type":
                return self.constant(SCALAR_TYPES[content])
            case "as_memory_format":
                return self.constant(_FORMATS[content])
            case "as_layout":
                return self.constant(torch.sparse_coo if content == 1 else torch.strided)
            case "as_device":
                return self.constant(operators.CPU)
            case "as_complex":
                return self.constant(complex(content["real"], content["imag"]))
        return self.constant(float(content) if kind == "as_float" else content)  # an infinity is written as text

    def _item(self, kind: str, item: Any, names: Names) -> int:
        return self._argument({"as_ints" if isinstance(item, list) else kind.removesuffix("s"): item}, names)

    def _node(self, node: Json, names: Names) -> None:
        target, outputs = node["target"], node["outputs"]
        arguments = [entry["arg"] for entry in node["inputs"]]
        name = target.removeprefix("torch.ops.").replace(".", "::", 1).removesuffix(".default")
        results: Sequence[int] | None = None
        if target in _PYTHON:
            results = self.add("prim::PythonOp", [self._argument(a, names) for a in arguments], detail=_PYTHON[target])
        elif name.startswith("higher_order::"):
            results = self._higher_order(name.partition("::")[2], arguments, names)
            if outputs and "as_tensors" in outputs[0]:
                outputs = [{"as_tensor": item} for item in outputs[0]["as_tensors"]]
        elif target.startswith("torch.ops.") and (op := operators.find(name)):
            results = self.call(op, {e["name"]: self._argument(e["arg"], names) for e in node["inputs"]}, len(outputs))
        if results is None:
            self.missing[name.partition(".")[0], self._module, self._source] += 1
            self.always_reaches_missing |= self._depth == 1
            results = self.add("prim::RaiseException", [self.constant(not_available(name))], len(outputs))
        for entry, value in zip(outputs, results, strict=False):
            items = entry.get("as_tensors")
            if items is not None:
                unpacked = self.add("prim::ListUnpack", [value], len(items))
                names.update(zip((item["name"] for item in items), unpacked, strict=True))
            elif result := name_of(entry):
                names[result] = value

    def _higher_order(self, name: str, arguments: list[Json], names: Names) -> Sequence[int] | None:
        graphs = [entry["as_graph"]["graph"] for entry in arguments if "as_graph" in entry]
        last = max((i for i, entry in enumerate(arguments) if "as_graph" in entry), default=-1)
        groups = [self._operands(entry, names) for entry in arguments[last + 1 :]]
        operands = [value for group in groups for value in group]
        match name:
            case "cond":
                condition = self.one("aten::Bool", self._argument(arguments[0], names))
                branches = [self.block(0, lambda graph=graph: self.inline(graph, groups[0])) for graph in graphs]
                return self.add("prim::If", [condition], len(branches[0].outputs), blocks=branches)
            case "while_loop":
                return self._while(graphs[0], graphs[1], groups[0], groups[1])
            case "map_impl":
                return self._scan(graphs[0], [], groups[0], groups[1])
            case "scan":
                return self._scan(graphs[0], *groups[:3])
            case "wrap_with_autocast" if arguments[2].get("as_bool") and arguments[0].get("as_string") == "cpu":
                return None
            case "wrap_with_set_grad_enabled":
                before = self.one("aten::is_grad_enabled")
                self.add("aten::set_grad_enabled", [self._argument(arguments[0], names)], 0)
                results = self.inline(graphs[0], operands)
                self.add("aten::set_grad_enabled", [before], 0)
                return results
            case "wrap_with_autocast" | "invoke_subgraph":
                return self.inline(graphs[0], operands[-len(graphs[0]["inputs"]) :])
        return None

    def _operands(self, entry: Json, names: Names) -> list[int]:
        ((kind, content),) = entry.items()
        if isinstance(content, list):
            return [self._item(kind, item, names) for item in content]
        return [self._argument(entry, names)]

    def _while(self, test: Json, body: Json, carried: list[int], rest: list[int]) -> list[int]:
        def keep_going(values: Sequence[int]) -> int:
            return self.one("aten::Bool", self.inline(test, [*values, *rest])[0])

        def step(_index: int, *values: int) -> list[int]:
            results = self.inline(body, [*values, *rest])
            return [keep_going(results), *results]

        self.has_loops = True
        start = [self.constant(_NO_TRIP_LIMIT), keep_going(carried), *carried]
        return self.add("prim::Loop", start, len(carried), blocks=[self.block(1 + len(carried), step)])

    def _scan(self, body: Json, carried: list[int], sliced: list[int], rest: list[int]) -> list[int]:
        collected = [self.one("prim::ListConstruct") for _ in body["outputs"][len(carried) :]]
        zero, always = self.constant(0), self.constant(True)

        def step(index: int, *values: int) -> list[int]:
            rows = [self.call(torch.ops.aten.select.int, {"self": x, "dim": zero, "index": index})[0] for x in sliced]
            results = self.inline(body, [*values, *rows, *rest])
            for items, result in zip(collected, results[len(carried) :], strict=True):
                self.one("aten::append", items, result)
            return [always, *results[: len(carried)]]

        start = [self.one("aten::size", sliced[0], zero), always, *carried]
        finals = self.add("prim::Loop", start, len(carried), blocks=[self.block(1 + len(carried), step)])
        return [*finals, *(self.call(torch.ops.aten.stack.default, {"tensors": items})[0] for items in collected)]


def name_of(entry: Json) -> str | None:
    """The name of the value that an argument refers to. None for a constant or a list."""
    ((_, content),) = entry.items()
    if not isinstance(content, dict) or "graph" in content:
        return None
    return content.get("name") or content.get("as_name") or content.get("as_tensor", {}).get("name")  # type: ignore[no-any-return]
