"""Calls a live module without changing it or the example."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from graphferry._values import children, is_tensor, leaves, map_tensors
from graphferry.errors import invalid_input


def copy_of(module: nn.Module) -> nn.Module:
    """On the CPU, in evaluation mode, and without gradients for its parameters."""
    replacements: dict[int, Any] = {}
    for value in (value for each in module.modules() for value in vars(each).values()):
        if isinstance(value, Tensor):  # deepcopy refuses a computed one, such as weight_norm's
            replacements[id(value)] = value.detach().to("cpu", copy=True)
        elif not isinstance(value, nn.Module):
            try:
                copy.copy(value)
            except Exception:  # a lock, a file or a Python module
                replacements[id(value)] = value
    with torch.no_grad():  # or a scripted submodule's parameters would be computed from the originals
        copied = copy.deepcopy(module, replacements).cpu().requires_grad_(False)
    copied.eval()
    if hasattr(config := getattr(copied, "config", None), "use_cache"):  # transformers would return a cache object
        config.use_cache = False  # type: ignore[union-attr]
    return copied


@dataclass(frozen=True)
class Call:
    """An example, bound to the parameters of the module's method."""

    signature: inspect.Signature
    arguments: dict[str, Any]

    @classmethod
    def of(cls, signature: inspect.Signature, example: Any) -> Call:
        """A dict or list is the arguments if they fit, and otherwise the only argument."""
        example = map_tensors(lambda tensor: torch.as_tensor(tensor).detach().to("cpu", copy=True), example)
        readings: list[tuple[tuple[Any, ...], Mapping[str, Any]]]
        if isinstance(example, Mapping):
            readings = [((), example), ((example,), {})]
        elif isinstance(example, list) and len(example) > 1:
            readings = [((example,), {}), (tuple(example), {})]
        else:
            readings = [(example if type(example) is tuple else (example,), {})]
        for positional, named in readings:
            try:
                call = cls(signature, dict(signature.bind(*positional, **named).arguments))
            except TypeError as error:
                reason = error
            else:
                return call
        raise invalid_input(f"The example does not fit the arguments ({', '.join(signature.parameters)}): {reason}.")

    def named(self) -> dict[str, Any]:
        """With those of `**kwargs` under their own names."""
        named: dict[str, Any] = {}
        for name, value in self.arguments.items():
            named |= value if self.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD else {name: value}
        return named

    @property
    def names(self) -> list[str]:
        return [name for name, value in leaves(self.named()) if is_tensor(value)]

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(value for _, value in leaves(self.arguments) if is_tensor(value))

    def tensors_like(self, first: Call) -> tuple[Tensor, ...]:
        """In the order of `first`, whose dicts may have their keys in another."""
        if sorted(self.names) != sorted(first.names):
            raise invalid_input(f"A traced module's examples need the same tensors, but have ({first}) and ({self}).")
        by_name = dict(zip(self.names, self.tensors, strict=True))
        return tuple(by_name[name] for name in first.names)

    def with_tensors(self, tensors: Iterable[Tensor]) -> Call:
        remaining = iter(tensors)
        return replace(self, arguments=map_tensors(lambda _: next(remaining), self.arguments))

    def copied(self) -> Call:
        """A module may write to its inputs."""
        return self.with_tensors(tensor.clone() for tensor in self.tensors)

    def run(self, method: Callable[..., Any], *, copied: bool = True) -> Any:
        bound = inspect.BoundArguments(self.signature, (self.copied() if copied else self).arguments)
        return method(*bound.args, **bound.kwargs)

    def __str__(self) -> str:
        pairs = zip(self.names, self.tensors, strict=True)
        return ", ".join(f"{name} {str(t.dtype).removeprefix('torch.')} {list(t.shape)}" for name, t in pairs)


def results(value: Any, label: str = "") -> Iterator[tuple[str, Any]]:
    """Depth first and without None. As on the server, positions are part of a label only below a key or a field."""
    items = enumerate(value) if type(value) in (list, tuple) else children(value)
    if items is None and value is not None:
        yield label, value
    is_positional = isinstance(value, list | tuple) and not hasattr(value, "_fields")
    for key, item in items or ():
        yield from results(item, f"{label}.{key}" if label else "" if is_positional else str(key))


class Flattened(nn.Module):
    """Takes and returns only tensors, as tracing needs. The example's other values are constants."""

    def __init__(self, module: nn.Module, method: str, example: Call) -> None:
        super().__init__()
        self.model, self._method, self._example = module, method, example
        self.training = False
        self.context: AbstractContextManager[Any] = nullcontext()
        """What the module runs in."""

    def forward(self, *inputs: Tensor) -> Tensor | dict[str, Tensor]:
        method = self.model if self._method == "forward" else getattr(self.model, self._method)
        with self.context:
            result = self._example.with_tensors(inputs).run(method, copied=False)
        if isinstance(result, Tensor):
            return result
        outputs = {}
        for number, (label, value) in enumerate(results(result)):
            if not isinstance(value, Tensor | int | float):
                raise TypeError(f"it returns a {type(value).__name__}, where tensors or numbers are needed")
            dtype = torch.float64 if isinstance(value, float) else None
            name = label or ("output" if value is result else f"output_{number}")
            outputs[name] = value if isinstance(value, Tensor) else torch.tensor(value, dtype=dtype)
        return outputs
