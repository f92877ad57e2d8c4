"""Finds the attributes that a model keeps between calls only to save work, such as a grid for each input size.

Such a cache is not state: every request can start from its saved value. It is found by calling the model, since
whether an attribute changes an answer cannot be read from the code.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from engine.importer.interface.axes import resize_axis
from engine.importer.interface.interface import InputValues, Interface
from engine.importer.interpreter.execution_path import PathRecorder
from engine.importer.interpreter.interpreter import Instance, Scope
from engine.importer.interpreter.visitor import attribute_writers
from engine.importer.ir.attributes import cloned
from engine.importer.ir.script import ScriptNode
from engine.torch_private import tree_leaves, tree_map

_MAX_OTHER_CALLS, _SMALL_AXIS = 16, 8
_COSTLY, _VERY_COSTLY = 1e8, 5e10
"""In multiply-adds. A costly call is not repeated with the very attributes that it leaves, after one such test.

A very costly one is tried with only one other set of values, and one of sizes.
"""
_READS_DATA = frozenset(
    f"aten::{name}{suffix}" for name in ("Bool", "Int", "Float", "Scalar", "item") for suffix in ("", "Implicit")
)
State = Mapping[str, Any]


class _Recorder(PathRecorder):
    """Makes one call, in which the attributes at `paths` are copies."""

    def __init__(self, interface: Interface, paths: Collection[str]) -> None:
        super().__init__(interface.script, interface.limits)
        self._prefixes = tuple(f"{path}." for path in paths)
        self._chosen: set[int] = set()
        self.nodes: set[ScriptNode] = set()
        self.data_reads: set[ScriptNode] = set()
        """The nodes that turned a tensor into a number."""
        self.idle_writes: set[ScriptNode] = set()
        """The nodes that assigned an attribute the very tensors that it held, as `self.x = self.x.to(device)` does."""

    def own(self, tensor: Tensor, name: str) -> Tensor:
        return super().own(tensor.clone() if f"{name}.".startswith(self._prefixes) else tensor, name)

    def evaluate(self, node: ScriptNode, args: list[Any], scope: Scope) -> Sequence[Any]:
        self.nodes.add(node)
        if node.kind in _READS_DATA and isinstance(args[0], Tensor):
            self.data_reads.add(node)
        if node.kind == "prim::SetAttr" and node.detail in args[0].attributes:
            old, new = (list(map(id, tree_leaves(value))) for value in (args[0].attributes[node.detail], args[1]))
            if old == new and self._chosen.isdisjoint(new) and {*map(type, tree_leaves(args[1]))} == {Tensor}:
                self.idle_writes.add(node)
        results = super().evaluate(node, args, scope)
        if node.kind == "prim::If":
            self._chosen.update(map(id, tree_leaves(results)))
        return results

    def read(self, paths: Collection[str]) -> State:
        return {path: _copied(self.get_attribute(*self.locate(path))) for path in paths}


@dataclass(frozen=True)
class _Call:
    inputs: InputValues
    result: Any
    state: State
    """The attributes after the call."""
    recorder: _Recorder


def find_caches(interface: Interface) -> frozenset[str]:
    """The paths of the caches. A cache does not depend on tensor data, stops changing, and changes no answer."""
    if interface.caches is None:
        interface.caches = frozenset(_Search(interface).caches())
    return interface.caches


class _Search:
    def __init__(self, interface: Interface) -> None:
        self._interface, self._writers = interface, attribute_writers(interface.script)

    def _call(self, inputs: InputValues, state: State) -> _Call | None:
        """None if the model fails."""
        interface, recorder = self._interface, _Recorder(self._interface, self._writers)
        script = interface.script
        with script.attributes.holding({}), script.calling(interface.arguments(inputs)) as copies:
            try:
                for path, value in state.items():
                    owner, name = recorder.locate(path)
                    owner.attributes[name] = _copied(value)
                result = _copied(recorder.run(copies))
            except Exception:
                return None
            return _Call(inputs, result, recorder.read(self._writers), recorder)

    def caches(self) -> set[str]:
        interface, example = self._interface, self._interface.examples[0]
        if not (self._writers and (first := self._call(example, {})) and (second := self._call(example, first.state))):
            return set()
        found = {path for path in self._writers if _equal(first.state[path], second.state[path])}
        cold = [first]
        limit = 1 if first.recorder.path.multiply_adds > _VERY_COSTLY else _MAX_OTHER_CALLS
        for inputs in islice(_other_values(interface), limit):
            if found and (call := self._call(inputs, {})):
                found = {path for path in found if _equal(first.state[path], call.state[path])}
                cold.append(call)
        if not found or len(cold) == 1 or not self._answers_alike(second, first.state, first, found):
            return set()
        accepted = (next(filter(None, (self._call(x, {}) for x in each)), None) for each in _other_inputs(interface))
        others = list(islice(filter(None, accepted), limit))
        constant = {path for path in found if all(_equal(first.state[path], call.state[path]) for call in others)}
        for paths in filter(None, [found] if constant == found else [found, constant]):
            if stream := self._stream([*others, first], second, paths):
                return self._fully_tested(stream[0], cold + others, stream[1])
        return set()

    def _stream(self, cold: list[_Call], start: _Call, paths: set[str]) -> tuple[set[str], list[_Call]] | None:
        """Makes the calls in a row, twice. If no answer changes, returns the paths that settle, and those calls."""
        warm, ends = [start], []
        for _ in range(2):
            for fresh in cold:
                state = warm[-1].state
                is_like_start = _equal(fresh.state, state) and _equal(start.state, state)
                if is_like_start and fresh.recorder.path.multiply_adds > _COSTLY:
                    continue
                later = self._call(fresh.inputs, state)
                if not self._answers_alike(later, state, fresh, paths):
                    return None
                warm += [later] if later else []
            ends.append(warm[-1].state)
        return {path for path in paths if _equal(ends[0][path], ends[1][path])}, warm

    def _answers_alike(self, warm: _Call | None, state: State, fresh: _Call, caches: Collection[str]) -> bool:
        """Whether `warm`, which started from `state`, would have given the same with its caches as they were saved."""
        rest = {path: value for path, value in state.items() if path not in caches}
        cold = self._call(fresh.inputs, rest) if rest else fresh
        if warm is None or cold is None:
            return warm is cold
        return all(_equal(warm.state[path], cold.state[path]) for path in rest) and _equal(
            warm.result, cold.result, rtol=1e-5, atol=1e-7
        )

    def _fully_tested(self, paths: set[str], cold: list[_Call], warm: list[_Call]) -> set[str]:
        """Leaves out the attributes that other data might change in a way that these calls did not show."""
        recorders = [call.recorder for call in (*cold, *warm)]
        if any(call.recorder.data_reads.difference(*(c.recorder.data_reads for c in cold)) for call in warm):
            return set()
        reached = set().union(*(recorder.nodes for recorder in recorders))
        idle = set.intersection(*(recorder.idle_writes for recorder in recorders))
        saved = _Recorder(self._interface, paths).read(paths)
        filled = {path for path in paths if not all(_equal(saved[path], call.state[path]) for call in (*cold, *warm))}
        return {path for path in paths if self._writers[path] <= (reached if path in filled else idle)}


def _with_tensors(interface: Interface, change: Callable[[Tensor], Tensor]) -> InputValues:
    pairs = zip(interface.inputs, interface.examples[0], strict=True)
    return [
        tree_map(change, datum) if entry.kind in ("tensor", "sequence") and datum is not None else datum
        for entry, datum in pairs
    ]


def _other_values(interface: Interface) -> Iterator[InputValues]:
    generator = torch.Generator().manual_seed(0)

    def large(x: Tensor) -> Tensor:
        return (torch.rand(x.shape, generator=generator) * 1e3).to(x.dtype) if x.is_floating_point() else x.flip(-1)

    yield _with_tensors(interface, lambda x: -x if x.is_floating_point() else torch.zeros_like(x))
    yield _with_tensors(interface, large)


def _other_inputs(interface: Interface) -> Iterator[list[InputValues]]:
    """Larger axes, the other examples, other arguments and longer lists. Each is a list of alternatives."""
    example = interface.examples[0]
    shapes = [leaf.shape for leaf in tree_leaves(example) if isinstance(leaf, Tensor)]
    axes = {(axis, size) for shape in shapes for axis, size in enumerate(shape)}
    groups = [frozenset(other for other in axes if other[by] == one[by]) for by in (0, 1) for one in sorted(axes)]

    def grow(group: Collection[tuple[int, int]], fraction: float, x: Tensor) -> Tensor:
        for axis, size in enumerate(x.shape):
            more = max(int(size * fraction), min(size, _SMALL_AXIS))
            x = resize_axis(x, axis, size + more) if (axis, size) in group else x
        return x

    for group in dict.fromkeys(groups):
        yield [_with_tensors(interface, partial(grow, group, fraction)) for fraction in (0.25, 1)]
    yield from ([other] for other in interface.examples[1:])
    for position, (entry, datum) in enumerate(zip(interface.inputs, example, strict=True)):
        if entry.kind in ("int", "float", "bool") and (number := interface.sample(position)) is not None:
            other = ~number if entry.kind == "bool" else number + 1
            yield [[*example[:position], other, *example[position + 1 :]]]
        elif entry.kind == "sequence" and datum:
            yield [[*example[:position], [*datum, datum[0]], *example[position + 1 :]]]


def _copied(value: Any) -> Any:
    def copy(leaf: Any) -> Any:
        return replace(leaf, attributes=_copied(leaf.attributes)) if isinstance(leaf, Instance) else cloned(leaf)

    return tree_map(copy, value)


def _equal(a: Any, b: Any, rtol: float = 0, atol: float = 0) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        is_plain = a.layout == b.layout == torch.strided and not a.is_quantized
        return is_plain and (a.shape, a.dtype) == (b.shape, b.dtype) and a.allclose(b, rtol, atol, equal_nan=True)
    if isinstance(a, Instance) and isinstance(b, Instance):
        return _equal(a.attributes, b.attributes, rtol, atol)
    if isinstance(a, dict) and isinstance(b, dict):
        return _equal(list(a.items()), list(b.items()), rtol, atol)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(_equal(x, y, rtol, atol) for x, y in zip(a, b, strict=True))
    return type(a) is type(b) and bool(a == b)
