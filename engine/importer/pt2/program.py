"""Presents an exported program as a `Script`: a module of tensors, and one method."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.errors import Code, GraphferryError, summarise
from engine.importer.interpreter.builtins import ModelRaisedError
from engine.importer.interpreter.interpreter import Interpreter, UnsupportedError
from engine.importer.ir.arguments import Argument, Type
from engine.importer.ir.attributes import Attributes
from engine.importer.ir.script import Block, Module, Script
from engine.importer.pt2.archive import RESAVE, SCALAR_TYPES, Pt2Archive
from engine.importer.pt2.formulas import conditions
from engine.importer.pt2.graphs import GraphReader, name_of
from engine.importer.pt2.trees import Tree
from engine.importer.unsupported import by_operator, finding
from engine.torch_private import tree_leaves

_DAMAGED = (
    KeyError,
    IndexError,
    ValueError,
    TypeError,
    AttributeError,
    RuntimeError,
    SyntaxError,
    StopIteration,
    EOFError,
    zipfile.BadZipFile,
)
_TENSOR = Type("Tensor", "Tensor")


class ExportedProgram(Script):
    """`call` interprets the graph's operators in order, which is also all that PyTorch's own exported module does."""

    def __init__(self, path: Path, method: str | None = None) -> None:
        self.method = method or "forward"
        try:
            archive = Pt2Archive(path, None if method == "forward" else method)
            self._program = archive.program
            self.module = _module(archive.tensors())
            self._read_arguments(archive)
            reader = GraphReader()
            self._block = reader.block(1 + len(self.arguments), partial(self._forward, reader))
        except _DAMAGED as error:
            detail = (
                f"The file is a .pt2 archive, but cannot be read ({type(error).__name__}: {summarise(error, 200)})."
            )
            raise GraphferryError(Code.INVALID_MODEL, f"{detail} {RESAVE}") from None
        if reader.missing:
            self.missing_error = _missing_operators(reader.missing)
            if reader.always_reaches_missing:
                raise self.missing_error
        self.has_loops = reader.has_loops
        self.attributes = Attributes(
            self.module,
            lambda value: list(value.members) if isinstance(value, Module) else None,
            (),
            lambda: _module(Pt2Archive(path, None if method == "forward" else method).tensors()),
            untracked_writes=False,
        )

    def _read_arguments(self, archive: Pt2Archive) -> None:
        top = self._program["graph_module"]
        graph, call = top["graph"], top["module_call_graph"][0]["signature"]
        named_tuples = top.get("treespec_namedtuple_fields", {})
        tree, self._results = (Tree.parse(call[key], named_tuples) for key in ("in_spec", "out_spec"))
        positional, keywords = tree.children or ()
        self._trees = [*(positional.children or ()), *(keywords.children or ())]
        count = len(positional.children or ())
        names = [*(call.get("forward_arg_names") or [])[:count], *(f"arg{i}" for i in range(count))][:count]
        self._names = [*names, *keywords.keys]
        pairs = zip(top["signature"]["input_specs"], graph["inputs"], strict=True)
        entries = [entry for spec, entry in pairs if spec.keys() & {"user_input", "constant_input"}]
        self._expected = [_expectation(entry, graph) for entry in entries]
        examples = list(map(_placeholder, self._expected))
        saved = tree_leaves(archive.sample_inputs(list(tree.classes())))
        if len(saved) == len(examples):
            examples = [
                b if isinstance(a, Tensor) and isinstance(b, Tensor) and a.ndim == b.ndim else a
                for a, b in zip(examples, saved, strict=True)
            ]
        leaves, expected = iter(examples), iter(self._expected)
        self.arguments = []
        for name, part in zip(self._names, self._trees, strict=True):
            recorded, wanted = part.nest(leaves, keyed=False), part.nest(expected, keyed=False)
            is_constant = not isinstance(wanted, dict | tuple)
            default = recorded if is_constant else None
            self.arguments.append(Argument(name, _type(part, recorded), is_constant, default, recorded))

    def _forward(self, reader: GraphReader, module: int, *arguments: int) -> list[int]:
        top = self._program["graph_module"]

        def leaves(tree: Tree, value: int) -> list[int]:
            if tree.children is None:
                return [value]
            items = reader.add("prim::TupleUnpack", [value], len(tree.children))
            return [leaf for child, item in zip(tree.children, items, strict=True) for leaf in leaves(child, item)]

        def member(spec: Mapping[str, Any]) -> int:
            path = next(value for key, value in spec.items() if key.endswith("_name"))
            return reduce(lambda owner, name: reader.one("prim::GetAttr", owner, detail=name), path.split("."), module)

        def nested(tree: Tree, values: Iterator[int]) -> int:
            if tree.children is None:
                return next(values)
            items = [nested(child, values) for child in tree.children]
            if not tree.keys:
                return reader.one("prim::TupleConstruct", *items)
            pairs = zip(map(reader.constant, tree.keys), items, strict=True)
            return reader.one("prim::DictConstruct", *(value for pair in list(pairs) for value in pair))

        given = [leaf for tree, value in zip(self._trees, arguments, strict=True) for leaf in leaves(tree, value)]
        reader.add("prim::Require", given, 0, detail=self._conditions)
        inputs = iter(given)
        operands = []
        for entry in top["signature"]["input_specs"]:
            for kind, spec in entry.items():
                if kind in ("user_input", "constant_input"):
                    operands.append(next(inputs))
                else:
                    operands.append(reader.constant(None) if kind == "token" else member(spec))
        results = []
        for entry, value in zip(top["signature"]["output_specs"], reader.inline(top["graph"], operands), strict=True):
            if spec := entry.get("buffer_mutation") or entry.get("parameter_mutation"):
                reader.call(torch.ops.aten.copy_.default, {"self": member(spec), "src": value})
            elif entry.keys() & {"user_output", "loss_output"}:
                results.append(value)
        return [nested(self._results, iter(results))]

    def _conditions(self, *given: Any) -> Iterator[tuple[Any, str]]:
        leaves = iter(given)
        named = {name: tree.nest(leaves, keyed=True) for name, tree in zip(self._names, self._trees, strict=True)}
        for name in list(named):  # the items of `*args` are named `args_0`, `args_1`... but guarded as `args[0]`
            stem, _, index = name.rpartition("_")
            if index.isdecimal() and stem not in self._names:
                named.setdefault(stem, {})[int(index)] = named[name]
        named.setdefault("flat_args", given)  # the name that a strict export uses
        for expected, value in zip(self._expected, given, strict=True):
            if isinstance(value, Tensor) and value.dtype != (dtype := _placeholder(expected).dtype):
                yield False, f"it was exported for {dtype}"
        yield from conditions(self._program, list(zip(self._expected, given, strict=True)), named)

    def call(self, arguments: Sequence[Any]) -> Any:
        try:
            return Interpreter(self).run(arguments)
        except (ModelRaisedError, UnsupportedError, KeyError) as error:
            raise RuntimeError(str(error)) from None

    def function(self, qualified_name: str) -> Block | None:
        return self._block if qualified_name == f"{Module.CLASS_NAME}.{self.method}" else None


def _module(tensors: Mapping[str, Tensor]) -> Module:
    root = Module()
    for path, tensor in tensors.items():
        *owners, name = path.split(".")
        reduce(lambda owner, part: owner.members.setdefault(part, Module()), owners, root).setattr(name, tensor)
    return root


def _expectation(entry: Mapping[str, Any], graph: Mapping[str, Any]) -> Any:
    """The file's description of a tensor or dynamic integer input, or the value of a constant input."""
    ((kind, content),) = entry.items()
    if name := name_of(entry):
        return graph["tensor_values" if kind == "as_tensor" else "sym_int_values"][name]
    return None if kind == "as_none" else float(content) if kind == "as_float" else content


def _placeholder(expected: Any) -> Any:
    """An input like the one that the program was exported with, using a meta tensor for a tensor."""
    if not isinstance(expected, dict):
        return expected
    if "sizes" not in expected:
        return expected["as_int"] if "as_int" in expected else expected["as_expr"]["hint"]["as_int"]
    return torch.empty(list(map(_placeholder, expected["sizes"])), dtype=SCALAR_TYPES[expected["dtype"]], device="meta")


def _type(tree: Tree, example: Any) -> Type:
    """The type of an argument. Exported lists and dicts have a fixed structure, so they are typed as tuples."""
    if tree.children is not None:
        parts = tuple(map(_type, tree.children, example))
        return Type("Tuple", f"Tuple[{', '.join(part.text for part in parts)}]", parts, tuple(map(str, tree.keys)))
    if example is None:
        return Type("None", "None")
    return _TENSOR if isinstance(example, Tensor) else Type(type(example).__name__, type(example).__name__)


def _missing_operators(missing: Mapping[tuple[str, str, str], int]) -> GraphferryError:
    found = by_operator(finding(*where, count=count) for where, count in missing.items())
    return GraphferryError(
        Code.UNSUPPORTED_OP,
        f"The model needs {', '.join(entry['op'] for entry in found)}, which cannot be run here under either runtime. "
        "Write those parts in PyTorch's built-in operators, or move them out of the model, and export it again. "
        "Saving program.run_decompositions() may be enough.",
        unsupported=found,
    )
