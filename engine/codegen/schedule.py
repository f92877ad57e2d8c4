"""Orders the kernels into passes over the batch, and gives each buffer a place that it shares with dead ones."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from engine.codegen.ir.expressions import Buffer, Dtype, Role
from engine.codegen.ir.kernels import Kernel

_ALIGNMENT = 8
"""Elements."""


@dataclass(frozen=True)
class Stage:
    """Kernels that run once, or once for each row."""

    per_row: bool
    kernels: list[Kernel]


@dataclass(frozen=True)
class Memory:
    """There is one array for each dtype, and each scratch buffer is at an offset in it."""

    offsets: dict[Buffer, int]
    lengths: dict[Dtype, int]

    @property
    def size(self) -> int:
        return sum(dtype.itemsize * length for dtype, length in self.lengths.items())


def schedule(kernels: Sequence[Kernel]) -> list[Stage]:
    """What reads a total over the batch waits for the next pass, which computes again the row's values that it needs.

    Kernels that reach no output and no check are left out.
    """
    writers: dict[Buffer | None, list[Kernel]] = defaultdict(list)
    ready: dict[Buffer | None, int] = defaultdict(int)
    passes: dict[Kernel, int] = {}
    for kernel in kernels:
        passes[kernel] = max((ready[buffer] for buffer in kernel.sources), default=0)
        ready[kernel.target] = passes[kernel] + kernel.accumulates
        writers[kernel.target].append(kernel)

    def needed(wanted: set[Kernel], *, within_row: bool) -> list[Kernel]:
        for kernel in reversed(kernels):
            if kernel in wanted:
                buffers = [*kernel.sources, *[kernel.target] * kernel.accumulates]
                makers = (maker for buffer in buffers for maker in writers[buffer])
                wanted.update(each for each in makers if not within_row or (each.per_row and not each.accumulates))
        return [kernel for kernel in kernels if kernel in wanted]

    ends = {kernel for kernel in kernels if kernel.target is None or kernel.target.role == Role.OUTPUT}
    live, stages = needed(set(ends), within_row=False), []
    for number in sorted({passes[kernel] for kernel in live}):
        now = [kernel for kernel in live if passes[kernel] == number]
        last = {kernel for kernel in now if kernel.per_row and (kernel.accumulates or kernel in ends)}
        stages += [Stage(False, [k for k in now if not k.per_row]), Stage(True, needed(last, within_row=True))]
    return [stage for stage in stages if stage.kernels]


def plan_memory(stages: Sequence[Stage]) -> Memory:
    offsets: dict[Buffer, int] = {}
    lengths: dict[Dtype, int] = defaultdict(int)
    lives, alive = _lifetimes(stages), list[Buffer]()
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
    return Memory(offsets, lengths)


def _lifetimes(stages: Sequence[Stage]) -> dict[Buffer, tuple[int, int]]:
    """The first and the last call that needs each buffer. One that all rows share is needed until their pass ends."""
    lives: dict[Buffer, tuple[int, int]] = {}
    shared, start = set(), 0
    for stage in stages:
        end = start + len(stage.kernels)
        for now, kernel in enumerate(stage.kernels, start):
            if not stage.per_row:
                shared.add(kernel.target)
            for buffer in (*kernel.sources, kernel.target):
                if buffer and buffer.role == Role.SCRATCH:
                    last = end - 1 if stage.per_row and buffer in shared else now
                    lives[buffer] = lives.get(buffer, (now, now))[0], last
        start = end
    return lives
