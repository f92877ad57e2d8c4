"""Every private PyTorch name that the engine uses, so that an upgrade has one file to check.

Private members of the objects named here are used too: an operator's `_schema`, and the methods of
TorchScript's graphs and modules (in `engine.importer` alone), and the methods of `ShapeEnv` that
`engine.lower.symbolic.shape_env` overrides.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import Enum
from typing import Any

import sympy
import torch
import torch.fx.experimental._config as _shape_config
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import Source as _Source
from torch._ops import OpOverload as _OpOverload
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND as Promotion
from torch._prims_common import elementwise_dtypes
from torch._sources import make_source_context
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.jit._state import _name_to_pyclass, _python_cu
from torch.jit._trace import trace  # PyTorch 2.16 no longer exports it from torch.jit
from torch.jit.frontend import build_class_def, build_def
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

__all__ = [
    "FakeTensor", "FakeTensorMode", "GuardOnDataDependentSymNode", "Promotion", "ShapeEnv", "TorchDispatchMode",
    "decomposition_table", "elementwise_dtypes", "enable_python_dispatcher", "trace", "tree_leaves", "tree_map",
]  # fmt: skip

Op = _OpOverload[..., Any]
untraced: Callable[[], AbstractContextManager[Any]] = _disable_current_modes
assume: Callable[[Any], None] = torch._check
_C: Any = torch._C
buffers_of, children_of = _C.BufferDict, _C.ModuleDict
compile_script, parse_schema = _C.CompilationUnit, _C.parse_schema


def load_script(path: str, device: str) -> tuple[Any, Any]:
    """Like `torch.jit.load`, but also returns the compilation unit, which holds the functions that graphs call."""
    unit = _C.CompilationUnit()
    return _C.import_ir_module(unit, path, torch.device(device), {}, False), unit


def load_from_memory(file: Any, device: str) -> tuple[Any, Any]:
    unit = _C.CompilationUnit()
    return _C.import_ir_module_from_buffer(unit, file.read(), torch.device(device), {}, False), unit


def register_class(qualified_name: str, python_class: Any, attributes: Sequence[str] = ()) -> None:
    """Makes PyTorch return a scripted class's objects as `python_class`. A compiled stub names the attributes."""
    _name_to_pyclass[qualified_name] = python_class
    if issubclass(python_class, Enum) or _python_cu.get_class(qualified_name) is not None:
        return
    name, body = qualified_name.rpartition(".")[2], "".join(f"\n        self.{each} = 0" for each in attributes)
    source = f"class {name}:\n    def __init__(self):\n        pass{body}"
    context = make_source_context(source, None, 0, 0, False)
    tree: Any = ast.parse(source).body[0]
    methods = [build_def(context, tree.body[0], None, "__init__", self_name=name)]
    definition = build_class_def(context, tree, methods, [], name, [])
    # This hangs unless each method has an entry for its defaults.
    _C._jit_script_class_compile(qualified_name, definition, {"__init__": {}}, lambda _: None)


def is_operator(name: str) -> bool:
    return bool(_C._jit_get_schemas_for_operator(name))


def in_dispatcher(op: Op) -> bool:
    """False for the operators that only TorchScript's interpreter knows, such as `aten::add.int`."""
    return bool(torch._C._dispatch_has_kernel(op.name()))


def is_composite(op: Op) -> bool:
    return in_dispatcher(op) and op._can_decompose()


def same_storage(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(_C._is_alias_of(a, b))


def size_oblivious() -> AbstractContextManager[Any]:
    """Stops shape functions from taking a special path because the example's size happens to allow it."""
    return _shape_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined,no-any-return]


def new_symbol(shapes: ShapeEnv, example: float, *, is_size: bool) -> Any:
    """A symbolic number whose hint is `example`. A size is assumed to be positive."""
    from torch._dynamo.source import ConstantSource  # noqa: PLC0415 - slow, and only tracing needs it

    source: _Source = ConstantSource(f"input{len(shapes.var_to_range)}")
    symbol = shapes.create_symbol(
        example, source, DimDynamic.DYNAMIC, positive=is_size or None, do_not_specialize_zero_one=True
    )
    create = shapes.create_symfloatnode if isinstance(example, float) else shapes.create_symintnode
    return create(symbol, hint=example, source=source)


def write_count(tensor: torch.Tensor) -> int:
    return tensor._version


def expression(number: Any) -> sympy.Expr:
    symbolic = isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool)
    return number.node.expr if symbolic else sympy.sympify(number)


def hint(number: Any) -> Any:
    """The value in the example, or None for a number that depends on tensor data."""
    return number.node.hint if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool) else number


def all_operators() -> list[Op]:
    packets = {
        name[6:].partition(".")[0] for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")
    }
    found = (
        getattr(packet, overload)
        for name in packets
        if (packet := getattr(torch.ops.aten, name))
        for overload in packet.overloads()
    )
    return [op for op in found if in_dispatcher(op)]


@contextmanager
def unfused() -> Iterator[None]:
    """Keeps TorchScript's executor in its profiling stage. Later stages compile kernels, again for each new shape."""
    before = _C._jit_set_num_profiled_runs(2**30)
    try:
        yield
    finally:
        _C._jit_set_num_profiled_runs(before)


def frozen_method(module: Any, name: str) -> Callable[..., Any]:
    """Like `torch.jit.freeze`, for a module that has no Python wrapper. The weights are shared."""
    frozen = _C._freeze_module(module, [] if name == "forward" else [name])
    method: Any = frozen._get_method(name)
    _C._jit_pass_optimize_frozen_graph(method.graph, True)

    def call(*arguments: Any, _keep: Any = frozen) -> Any:  # a method does not keep its module alive
        return method(*arguments)

    return call
