"""Records the calls that the backward pass must differentiate.

The tape tracks `TensorData`, not tensors. The tracer has already turned each in-place write into calls that produce new
data, so views and writes need no derivatives of their own.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
import torch
from torch import Tensor

from engine.importer.interpreter import operators
from engine.importer.interpreter.interpreter import Origin, UnsupportedError
from engine.lower.tracing import in_place
from engine.lower.tracing.aliasing import Binding, TensorData, binding_of
from engine.lower.tracing.side_effects import tick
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


@dataclass
class OpenBody:
    """A branch or loop body that is being recorded."""

    outer_steps: list[TapeStep]
    tracked: list[Tensor]
    """What a loop carries from the iteration before, if the tape follows that."""
    untracked: list[ir.Value]
    """Otherwise, its floating-point inputs."""
    started: int = field(default_factory=tick)


class Tape:
    """With `defers_refusals`, a use that would lose a gradient is refused only if a backward pass follows it."""

    def __init__(self, tracer: Tracer, *, defers_refusals: bool = False) -> None:
        self._tracer, self._defers_refusals = tracer, defers_refusals
        self._tracked: dict[TensorData, int] = {}
        """Each with the time at which tracking began."""
        self._lost = 0, ""
        """The time and the reason of the last deferred refusal."""
        self.steps: list[TapeStep] = []
        """Those of the innermost body."""
        self.open_bodies: list[OpenBody] = []
        self.leaves: dict[Binding, TensorData] = {}
        """The tensors that the model set `requires_grad` on, with the data that each had then."""
        self._follows_detach = False

    def steps_so_far(self) -> list[TapeStep]:
        return [*(step for body in self.open_bodies for step in body.outer_steps), *self.steps]

    def content(self, tensor: Tensor) -> TensorData:
        return in_place.read(self._tracer, binding_of(tensor))

    def tracks(self, leaf: Any) -> bool:
        return isinstance(leaf, FakeTensor) and self.content(leaf) in self._tracked

    def refresh(self, structure: Any) -> bool:
        """Recomputes the stale views in `structure`, on the tape. Returns whether any of its tensors is tracked."""
        return sum(map(self.tracks, tree_leaves(structure))) > 0

    def watch(self, tensor: Tensor) -> Tensor:
        """Starts tracking `tensor`, but not others that share its data. Returns a copy of its current value."""
        self.content(tensor)  # a stale view would otherwise be recomputed afterwards
        self._tracked[_unshare(binding_of(tensor))] = tick()
        return self._tracer.copy(tensor)

    def require_grad(self, tensor: Tensor) -> None:
        if not self.tracks(tensor):
            self.watch(tensor)
        self.leaves.setdefault(binding_of(tensor), self.content(tensor))

    def forget(self, tensor: Tensor) -> None:
        """Stops tracking `tensor`. The steps so far keep their own copies."""
        self.leaves.pop(binding_of(tensor), None)
        _unshare(binding_of(tensor))

    @contextmanager
    def recording(self) -> Iterator[None]:
        with self._tracer.taping(self), torch.enable_grad():
            yield

    @contextmanager
    def following_detach(self) -> Iterator[None]:
        """Wraps PyTorch's own autograd, which detaches the tensors that it saves, and restores their history unseen."""
        outer, self._follows_detach = self._follows_detach, True
        try:
            yield
        finally:
            self._follows_detach = outer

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
        is_saved = self._follows_detach and call is torch.ops.aten.detach.default
        if torch.is_grad_enabled() and (is_saved or not _ends_gradients(call)):
            self._tracked |= {c: tick() for c, x in zip(contents, tensors, strict=True) if x.is_floating_point()}
            call, before = (torch.ops.aten.clone.default, [*before, None]) if is_saved else (call, before)
            self.steps.append(TapeStep(call, before, list(map(tracer.copy, tensors)), origin))
        return result

    def check_read(self, content: TensorData) -> None:
        """Refuses tracked data as the input of an ONNX node outside any step, since its gradient would be lost."""
        if content in self._tracked:
            self._refuse(
                "its derivative is not converted"
                if self._tracer.calls
                else "it must carry real tensors of one shape, in lists that are only appended to"
            )

    def _refuse(self, reason: str) -> None:
        if not self._defers_refusals:
            raise UnsupportedError(reason)
        self._lost = tick(), f"its gradient may go through {self._tracer.origin}: {reason}"

    def check_complete(self, content: TensorData) -> None:
        """Raises a deferred refusal that may affect the gradient of `content`."""
        time, reason = self._lost
        if self._tracked.get(content, time) < time:
            raise UnsupportedError(reason)

    @contextmanager
    def writing(self, binding: Binding) -> Iterator[None]:
        """Wraps a write. Autograd does not see one under `no_grad`, so the gradient flows to the replaced value."""
        leaf, is_detached = binding, False
        while (view := leaf.view) and not (leaf in self.leaves and _ends_gradients(view.op)):
            leaf, is_detached = view.parent, is_detached or _ends_gradients(view.op)
        # `x.detach().requires_grad_()` shares the memory of `x`, but has a history of its own.
        written = [own.tensor for own in dict.fromkeys([binding.root, leaf]) if self.tracks(own.tensor)]
        before = list(map(self._tracer.copy, written))
        if written and is_detached:
            self._refuse("it writes through detach() or .data, which changes what autograd has saved")
        yield
        for tensor, old in zip(written, before, strict=True) if not torch.is_grad_enabled() else ():
            self.pass_gradient(tensor, old)


def _unshare(binding: Binding) -> TensorData:
    """Gives `binding` its own `TensorData`. Copies and no-op views otherwise share the original's."""
    binding.content = replace(binding.content)
    return binding.content


def _ends_gradients(call: Any) -> bool:
    return hasattr(call, "_schema") and bool(_ENDS_GRADIENTS.fullmatch(operators.base_name(call)))
