"""Records the calls that the backward pass must differentiate.

The tape tracks `TensorData`, not tensors. The tracer has already turned each in-place write into calls that produce new
data, so views and writes need no derivatives of their own.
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
from engine.lower.tracing.aliasing import Binding, TensorData, binding_of
from engine.torch_private import FakeTensor, tree_leaves, tree_map

if TYPE_CHECKING:
    from engine.lower.tracing.tracer import Tracer

_ENDS_GRADIENTS = re.compile(r"aten::(detach(_copy)?|\w+_like|new_\w+)")


@dataclass(frozen=True)
class TapeStep:
    """One recorded call. Its tensors are copies, so later writes do not affect them."""

    call: Any
    """An operator, or a function that is marked `primitive`."""
    args: list[Any]
    results: list[Tensor]
    origin: Origin | None


class Tape:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._tracked: set[TensorData] = set()
        self.steps: list[TapeStep] = []

    def content(self, tensor: Tensor) -> TensorData:
        return in_place.read(self._tracer, binding_of(tensor))

    def tracks(self, leaf: Any) -> bool:
        return isinstance(leaf, FakeTensor) and self.content(leaf) in self._tracked

    def refresh(self, structure: Any) -> bool:
        """Recomputes the stale views in `structure`, on the tape. Returns whether any of its tensors is tracked."""
        return sum(map(self.tracks, tree_leaves(structure))) > 0

    def watch(self, tensor: Tensor) -> Tensor:
        """Starts tracking `tensor`, but not others that share its data. Returns a copy of its current value."""
        self._tracked.add(_unshare(binding_of(tensor)))
        return self._tracer.copy(tensor)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._tracer.taping(self), torch.enable_grad():
            yield

    def add(self, call: Any, args: list[Any], results: Iterable[Tensor]) -> None:
        """Appends a step that has already been traced. `args` must be copies that later writes cannot affect."""
        self.steps.append(TapeStep(call, args, list(map(self.watch, results)), self._tracer.origin))

    def pass_gradient(self, tensor: Tensor, source: Tensor) -> None:
        """Makes the gradient of `tensor` flow unchanged to `source`."""
        if self.tracks(source):
            self.add(torch.ops.aten.clone.default, [self._tracer.copy(source), None], [tensor])

    def record(self, call: Any, args: list[Any], run: Callable[[], Any]) -> Any:
        """Records `run()` as one step, without the calls that it makes."""
        tracer = self._tracer
        is_tracked = self.refresh(args)
        before = tree_map(lambda leaf: tracer.copy(leaf) if isinstance(leaf, FakeTensor) else leaf, args)
        origin = tracer.origin
        with tracer.taping(None):
            result = run()
        if not is_tracked:
            return result
        given = [binding_of(leaf) for leaf in tree_leaves(args) if isinstance(leaf, FakeTensor)]
        tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        if any(binding_of(tensor) in given for tensor in tensors):
            return result  # the call returned one of its arguments
        contents = [_unshare(binding_of(tensor)) for tensor in tensors]
        if torch.is_grad_enabled() and not _ends_gradients(call):
            self._tracked.update(c for c, tensor in zip(contents, tensors, strict=True) if tensor.is_floating_point())
            self.steps.append(TapeStep(call, before, list(map(tracer.copy, tensors)), origin))
        return result

    def check_read(self, content: TensorData) -> None:
        """Refuses tracked data as the input of an ONNX node outside any step, since its gradient would be lost."""
        if content in self._tracked:
            raise UnsupportedError(
                "its derivative is not converted"
                if self._tracer.calls
                else "it must carry real tensors of one shape, in lists that are only appended to, outside any branch"
            )

    @contextmanager
    def writing(self, binding: Binding) -> Iterator[None]:
        """Wraps a write. Autograd does not see one under `no_grad`, so the gradient flows to the replaced value."""
        root = binding.root
        before = self._tracer.copy(root.tensor) if root.content in self._tracked else None
        if before is not None and _is_detached(binding):
            raise UnsupportedError("it writes through detach() or .data, which changes what autograd has saved")
        yield
        if before is not None and not torch.is_grad_enabled():
            self.pass_gradient(root.tensor, before)


def _is_detached(binding: Binding) -> bool:
    view = binding.view
    return view is not None and (_ends_gradients(view.op) or _is_detached(view.parent))


def _unshare(binding: Binding) -> TensorData:
    """Gives `binding` its own `TensorData`. Copies and no-op views otherwise share the original's."""
    binding.content = replace(binding.content)
    return binding.content


def _ends_gradients(call: Any) -> bool:
    return hasattr(call, "_schema") and bool(_ENDS_GRADIENTS.fullmatch(operators.base_name(call)))
