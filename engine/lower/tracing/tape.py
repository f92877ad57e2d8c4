"""A record of the calls that a gradient has to go back through.

It follows contents rather than tensors. The tracer has by then turned each write in place into calls that make new
contents, so views and writes need no derivatives of their own.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from engine.importer.interpreter import operators
from engine.importer.interpreter.interpreter import Origin, UnsupportedError
from engine.lower.tracing import in_place
from engine.lower.tracing.aliasing import Binding, Content, binding_of
from engine.torch_private import FakeTensor, tree_leaves, tree_map

if TYPE_CHECKING:
    from engine.lower.tracing.tracer import Tracer

_ENDS_GRADIENTS = re.compile(r"aten::(detach(_copy)?|\w+_like|new_\w+)")


@dataclass(frozen=True)
class Step:
    """Its tensors are copies, which later writes do not reach."""

    call: Any
    """An operator, or a function that is marked `primitive`."""
    args: list[Any]
    results: list[Tensor]
    origin: Origin | None


class Tape:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._followed: set[Content] = set()
        self.steps: list[Step] = []

    def content(self, tensor: Tensor) -> Content:
        return in_place.read(self._tracer, binding_of(tensor))

    def follows(self, leaf: Any) -> bool:
        return isinstance(leaf, FakeTensor) and self.content(leaf) in self._followed

    def renew(self, structure: Any) -> bool:
        """Computes the views in it that are out of date, while that is recorded. Says whether any is followed."""
        return sum(map(self.follows, tree_leaves(structure))) > 0

    def watch(self, tensor: Tensor) -> Tensor:
        """Follows `tensor` from here on, apart from others with the same data. Gives it as it is now."""
        self._followed.add(_set_apart(binding_of(tensor)))
        return self._tracer.copy(tensor)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._tracer.taping(self), torch.enable_grad():
            yield

    def add(self, call: Any, args: list[Any], results: Iterable[Tensor]) -> None:
        """A step that has been traced already. Later writes must not reach `args`."""
        self.steps.append(Step(call, args, list(map(self.watch, results)), self._tracer.origin))

    def equate(self, tensor: Tensor, source: Tensor) -> None:
        """The gradient for `tensor` goes to `source` as it is."""
        if self.follows(source):
            self.add(torch.ops.aten.clone.default, [self._tracer.copy(source), None], [tensor])

    def record(self, call: Any, args: list[Any], run: Callable[[], Any]) -> Any:
        """`run()`, as one step whose inner calls are not recorded."""
        tracer = self._tracer
        is_followed = self.renew(args)
        before = tree_map(lambda leaf: tracer.copy(leaf) if isinstance(leaf, FakeTensor) else leaf, args)
        origin = tracer.origin
        with tracer.taping(None):
            result = run()
        if not is_followed:
            return result
        given = [binding_of(leaf) for leaf in tree_leaves(args) if isinstance(leaf, FakeTensor)]
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if any(binding_of(tensor) in given for tensor in tensors):
            return result  # it gave its argument back
        contents = [_set_apart(binding_of(tensor)) for tensor in tensors]
        if torch.is_grad_enabled() and not _ends_gradients(call):
            self._followed.update(c for c, tensor in zip(contents, tensors, strict=True) if tensor.is_floating_point())
            self.steps.append(Step(call, before, list(map(tracer.copy, tensors)), origin))
        return result

    def check_read(self, content: Content) -> None:
        """Call where data goes into an ONNX node outside any step, which would lose its gradient."""
        if content in self._followed:
            raise UnsupportedError(
                "its derivative is not converted"
                if self._tracer.calls
                else "it must carry real tensors of one shape, in lists that are only appended to, outside any branch"
            )

    @contextmanager
    def writing(self, binding: Binding) -> Iterator[None]:
        """Autograd does not see a write under `no_grad`, so the gradient passes to the value that it replaces."""
        root = binding.root
        before = self._tracer.copy(root.tensor) if root.content in self._followed else None
        if before is not None and _is_detached(binding):
            raise UnsupportedError("it writes through detach() or .data, which changes what autograd has saved")
        yield
        if before is not None and not torch.is_grad_enabled():
            self.equate(root.tensor, before)


def _is_detached(binding: Binding) -> bool:
    view = binding.view
    return view is not None and (_ends_gradients(view.op) or _is_detached(view.parent))


def _set_apart(binding: Binding) -> Content:
    """A copy or a view that changes nothing shares its content with the original."""
    binding.content = replace(binding.content)
    return binding.content


def _ends_gradients(call: Any) -> bool:
    return hasattr(call, "_schema") and bool(_ENDS_GRADIENTS.fullmatch(operators.base_name(call)))
