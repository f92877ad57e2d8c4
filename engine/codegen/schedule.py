"""Orders the kernels into passes over the batch, and plans scratch memory so that dead buffers are reused."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from engine.codegen.ir.expressions import Buffer, Dtype, Role
from engine.codegen.ir.kernels import Kernel

_ALIGNMENT = 8
"""In elements, not bytes."""


@dataclass(frozen=True)
class BatchPass:
    """Kernels that run once, or once for each row."""

    per_row: bool
    kernels: list[Kernel]


@dataclass(frozen=True)
class MemoryPlan:
    """There is one array for each dtype, and each scratch buffer is at an offset in it."""

    offsets: dict[Buffer, int]
    lengths: dict[Dtype, int]

    @property
    def size(self) -> int:
        return sum(dtype.itemsize * length for dtype, length in self.lengths.items())


def schedule(kernels: Sequence[Kernel]) -> list[BatchPass]:
    """Groups the kernels into passes, and drops those that no output or check needs.

    A kernel that reads a total over the batch goes in the next pass, which recomputes the per-row values that it needs.
    """
    writers: dict[Buffer | None, list[Kernel]] = defaultdict(list)
    ready: dict[Buffer | None, int] = defaultdict(int)
    pass_of: dict[Kernel, int] = {}
    for kernel in kernels:
        pass_of[kernel] = max((ready[buffer] for buffer in kernel.sources), default=0)
        ready[kernel.target] = pass_of[kernel] + kernel.accumulates
        writers[kernel.target].append(kernel)

    def needed(wanted: set[Kernel], *, within_row: bool) -> list[Kernel]:
        for kernel in reversed(kernels):
            if kernel in wanted:
                buffers = [*kernel.sources, *[kernel.target] * kernel.accumulates]
                producers = (producer for buffer in buffers for producer in writers[buffer])
                wanted.update(each for each in producers if not within_row or (each.per_row and not each.accumulates))
        return [kernel for kernel in kernels if kernel in wanted]

    ends = {kernel for kernel in kernels if kernel.target is None or kernel.target.role == Role.OUTPUT}
    live, passes = needed(set(ends), within_row=False), []
    for number in sorted({pass_of[kernel] for kernel in live}):
        now = [kernel for kernel in live if pass_of[kernel] == number]
        last = {kernel for kernel in now if kernel.per_row and (kernel.accumulates or kernel in ends)}
        passes += [BatchPass(False, [k for k in now if not k.per_row]), BatchPass(True, needed(last, within_row=True))]
    return [batch_pass for batch_pass in passes if batch_pass.kernels]


def plan_memory(passes: Sequence[BatchPass]) -> MemoryPlan:
    offsets: dict[Buffer, int] = {}
    lengths: dict[Dtype, int] = defaultdict(int)
    lives, alive = _lifetimes(passes), list[Buffer]()
    for buffer in sorted(lives, key=lives.__getitem__):
        alive = [other for other in alive if lives[other][1] >= lives[buffer][0]]
        offset = 0
        for other in sorted((other for other in alive if other.dtype == buffer.dtype), key=offsets.__getitem__):
            if offset + buffer.size <= offsets[other]:
                break
            offset = -(-(offsets[other] + other.size) // _ALIGNMENT) * _ALIGNMENT
        offsets[buffer] = offset
        lengths[buffer.dtype] = max(lengths[buffer.dtype], offset + buffer.size)
        alive.append(buffer)
    return MemoryPlan(offsets, lengths)


def _lifetimes(passes: Sequence[BatchPass]) -> dict[Buffer, tuple[int, int]]:
    """The first and last call that needs each buffer. A buffer that all rows share lives until their pass ends."""
    lives: dict[Buffer, tuple[int, int]] = {}
    shared, start = set(), 0
    for batch_pass in passes:
        end = start + len(batch_pass.kernels)
        for now, kernel in enumerate(batch_pass.kernels, start):
            if not batch_pass.per_row:
                shared.add(kernel.target)
            for buffer in (*kernel.sources, kernel.target):
                if buffer and buffer.role == Role.SCRATCH:
                    last = end - 1 if batch_pass.per_row and buffer in shared else now
                    lives[buffer] = lives.get(buffer, (now, now))[0], last
        start = end
    return lives
