"""Traces a module so that the trace refuses the inputs that it would be wrong for.

When the module turns a tensor or a size into a Python value, as in `if x.sum() > 0` or `int(x.shape[1])`, the trace
keeps only what followed from the example's value. So each such value gets an assertion, which the conversion keeps.
"""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.jit._script import script  # PyTorch 2.16 no longer exports these from torch.jit
from torch.jit._trace import trace
from torch.overrides import TorchFunctionMode

from graphferry._capture.calls import Flattened
from graphferry._values import leaves

TAKES_A_BRANCH, HOLDS_ONLY = "takes a branch", "its trace holds only where that goes as in the example"
"""Words in the checks' messages, by which their failures are recognised."""
_BRANCHES: dict[str, Callable[..., Tensor]] = {
    "__bool__": lambda x: x,
    "is_nonzero": lambda x: x,
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
    "__contains__": lambda x, item: (x == item).any(),
}
"""The functions that give a Python bool, each with the tensor that it is the value of."""
_TESTS_FOR_ONE = {"eq": 1, "ne": 1, "gt": 1, "le": 1, "ge": 2, "lt": 2}
_READS = ("__int__", "__index__", "__float__", "__complex__", "item", "tolist", "numpy", "__array__")
_CONSTRUCTORS = ("tensor", "as_tensor", "asarray", "new_tensor")


# Tracing keeps the branches of a scripted function. The user can do nothing about torch.jit's deprecation notice.
with warnings.catch_warnings(action="ignore"):

    @script
    def _check_truth(x: Tensor, expected: bool, message: str) -> Tensor:
        assert bool(x) == expected, message
        return x

    @script
    def _check_integer(x: Tensor, expected: int, message: str) -> Tensor:
        assert int(x) == expected, message
        return x

    @script
    def _check_equality(x: Tensor, y: Tensor, expected: bool, message: str) -> Tensor:
        assert torch.equal(x, y) == expected, message
        return x


def trace_with_checks(module: Flattened, inputs: Sequence[Tensor], *, trust_size_one: bool) -> Any:
    """`trust_size_one` leaves out checks of whether an input's size is 1. Such a branch is mostly a shortcut to the
    same answer, as in transformers' attention, and a probe at that size tells.
    """
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    module.context = _Checking({size for tensor in inputs for size in tensor.shape if size > 1 and trust_size_one})
    traced = trace(module, tuple(inputs), check_trace=False, strict=False)
    for buffer, before in buffers:  # tracing ran the module, which may have state
        buffer.detach().copy_(before)
    return traced


class _Checking(TorchFunctionMode):
    def __init__(self, trusted_sizes: set[int]) -> None:
        super().__init__()
        self._trusted_sizes = trusted_sizes
        # Tensors hash by identity. While tracing, a size is a tensor.
        self._sizes: set[Tensor] = set()
        self._tests_for_one: set[Tensor] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()  # tracing would take `.data` for a constant
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        if name == "size" or isinstance(result, torch.Size):
            sizes: Any = result if isinstance(result, torch.Size) else [result]
            self._sizes.update(size for size in sizes if int(size) in self._trusted_sizes)
        elif len(args) == 2 and type(args[1]) is int and _TESTS_FOR_ONE.get(name.strip("_")) == args[1]:
            if args[0] in self._sizes:
                self._tests_for_one.add(result)
        elif name in _BRANCHES and args[0] not in self._tests_for_one:
            _check_truth(_BRANCHES[name](*args, **(kwargs or {})), result, _message(TAKES_A_BRANCH))
        elif name == "equal":
            _check_equality(*args, *(kwargs or {}).values(), result, _message(TAKES_A_BRANCH))
        elif name == "__len__":
            _check_integer(args[0].size(0), result, _message("uses len()"))
        elif name in _READS:
            _hold(args[0])
        elif name in _CONSTRUCTORS:
            for _, value in leaves([each for each in args if isinstance(each, list | tuple)]):
                if isinstance(value, Tensor):
                    _hold(value)
        return result


def _hold(tensor: Tensor) -> None:
    message = _message("reads a tensor or a size as a Python value")
    if tensor.ndim == 0 and tensor.dtype == torch.bool:
        _check_truth(tensor, bool(tensor), message)
    elif tensor.ndim == 0 and not tensor.is_floating_point():
        _check_integer(tensor, int(tensor), message)
    else:
        wide = tensor.detach().double() if tensor.is_floating_point() else tensor
        constant = torch.from_numpy(wide.numpy().copy())  # a clone would be traced
        _check_equality(wide, constant, True, message)


def _message(action: str) -> str:
    libraries = (Path(torch.__file__).parent, Path(__file__).parent)
    frames = (frame for frame, _ in traceback.walk_stack(None))
    frame = next(each for each in frames if not any(map(Path(each.f_code.co_filename).is_relative_to, libraries)))
    place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
    return f"The module {action} at {place}, and {HOLDS_ONLY}"
