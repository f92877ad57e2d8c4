"""Chooses the inputs that an upload is tried on, and reports what they showed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from engine.tensors.ports import TensorSpec
from engine.verify.probes.budget import work_limit
from engine.verify.uploads.diagnosis import Fault, Inquiry, Probe, attempt, listed
from engine.verify.uploads.evaluator import SUMMING
from engine.verify.uploads.feeds import Feed, Feeds
from engine.verify.uploads.forms import Forms, Sessions
from engine.verify.uploads.graph import bodies, cost, sizing_inputs

_LARGEST_TENSOR = 1 << 27
"""Elements, in a run on an input of our own making."""
_LONG_RUN, _GROWTH = 1 << 21, 4
"""The elements of all tensors in a run with a long axis, and the factor by which that axis grows towards it."""
_RUNS_A_PROBE = 2
_SEND_ONE = "Send a real input in the field 'example'."


class Depth(IntEnum):
    """After a crash, verification starts again at a lower one."""

    EXAMPLES = 0
    ORDINARY = 1
    FULL = 2


@dataclass
class Outcome:
    fault: Fault | None = None
    report: dict[str, Any] = field(default_factory=dict)
    warnings: list[dict[str, str]] = field(default_factory=list)


class _FaultError(Exception):
    pass


class Course:
    def __init__(self, forms: Forms, ports: Sequence[TensorSpec], examples: Sequence[Feed], depth: Depth) -> None:
        self._forms, self._examples, self._depth = forms, examples, depth
        self._sessions = Sessions(forms)
        self._inquiry = Inquiry(forms, self._sessions)
        self._feeds = Feeds(ports, sizing_inputs(forms.served.graph))
        self._runs, self._work, self._unfinished = 0, 0, False
        self._gaps: list[str] = []

    def run(self) -> Outcome:
        try:
            self._try_all()
        except _FaultError as error:
            return Outcome(error.args[0])
        warnings = [
            {
                "code": "kernel_corrected",
                "detail": f"ONNX Runtime computes {operator} wrongly or inexactly, so it is corrected. On an ordinary "
                f"input, the correction changes {change}.",
            }
            for operator, change in self._inquiry.moved.items()
        ]
        return Outcome(None, self._report(), warnings)

    def _try_all(self) -> None:
        for number, feed in enumerate(self._examples, 1):
            if not self._judge(Probe(f"example {number}", feed)):
                self._sessions.served.run(feed)  # raises the model's own reason
        if self._forms.files.weights:
            self._gaps.append("To spare memory, a model past 2 GB is run only on the examples that are sent.")
            return
        if self._depth < Depth.FULL:
            self._gaps.append("ONNX Runtime crashes on some of the inputs that were made up, so those were left out.")
        if self._depth == Depth.EXAMPLES:
            return
        made_up = (feed for feed in self._feeds.made_up() if self._try(Probe("a made-up input", feed)))
        if (base := self._examples[0] if self._examples else next(made_up, None)) is None:
            self._gaps.append("The model refuses the inputs that were made up, or takes too long or too much memory.")
            return
        self._other_sizes(base)
        if self._depth == Depth.FULL:
            for probe in self._extremes(base):
                self._try(probe)

    def _other_sizes(self, base: Feed) -> None:
        """All free axes at once where the model allows it. A size that it refuses is no fault."""
        sizes = self._feeds.sizes(base)
        others = {axis: [size // 2] if size > 32 else [size + 1, 2 * size] for axis, size in sizes.items()}

        def takes(changes: dict[str, int]) -> bool:
            name = ", ".join(f"{axis} = {size}" for axis, size in changes.items())
            return self._try(Probe(f"an input with {name}", self._feeds.resized(base, changes)))

        if others and not takes({axis: choices[0] for axis, choices in others.items()}):
            for axis, choices in others.items():
                any(takes({axis: size}) for size in choices)
        if self._inquiry.is_quick and any(size > 1 for size in sizes.values()):
            takes(dict.fromkeys(sizes, 1))

    def _extremes(self, base: Feed) -> Iterator[Probe]:
        for name, feed in self._feeds.extremes(base):
            yield Probe(name, feed, is_ordinary=False)
        if self._inquiry.is_quick and any(node.op_type in SUMMING for node in self._sessions.trusted):
            level = self._feeds.level(base)
            yield Probe("equal values", level, is_ordinary=False)
            if not any(map(bodies, self._forms.served.graph)):  # what a body makes is not measured
                for axis, size in self._feeds.sizes(base).items():
                    if (longest := self._longest(level, axis, max(size, 1))) > size:
                        feed = self._feeds.resized(level, {axis: longest})
                        yield Probe(f"equal values with {axis} = {longest}", feed, is_ordinary=False)

    def _longest(self, base: Feed, axis: str, size: int) -> int:
        """Measures each step before the next, since memory may grow with a power of the size."""
        longest, before, own = 0, None, len(self._sessions.served.outputs)
        while counts := attempt(self._sessions.measuring, feed := self._feeds.resized(base, {axis: size})):
            elements = sum(int(counts[name]) for name in list(counts)[own:])
            elements += sum(getattr(value, "size", 0) for value in feed.values())
            longest = size
            if max(elements, size) * max(_GROWTH, elements / (before or elements or 1)) > _LONG_RUN:
                break
            size, before = size * _GROWTH, elements
        return longest

    def _try(self, probe: Probe) -> bool:
        """Whether the model took an input of our own making, within the limits on memory, work and rounds."""
        work, largest = cost(self._forms.served.graph, self._feeds.sizes(probe.feed))
        if largest > _LARGEST_TENSOR:
            return False
        if self._work + _RUNS_A_PROBE * work > work_limit.get():
            self._unfinished = True
            return False
        if self._sessions.has_loops and attempt(self._sessions.limited, probe.feed) is None:
            return False
        self._work += _RUNS_A_PROBE * work
        return self._judge(probe)

    def _judge(self, probe: Probe) -> bool:
        if isinstance(verdict := self._inquiry.judge(probe), Fault):
            raise _FaultError(verdict)
        self._runs += verdict
        return verdict

    def _report(self) -> dict[str, Any]:
        gaps, inquiry = self._gaps, self._inquiry
        if self._unfinished:
            gaps.append("The work allowed for verification ran out. Upload the model again to finish it.")
        if not self._runs:
            status = "partial" if self._unfinished or self._forms.files.weights else "skipped"
            report = {"status": status, "runs": 0, "detail": " ".join([*gaps, _SEND_ONE])}
        else:
            if inquiry.random:
                gaps.append(f"Random results ({listed(inquiry.random)}) cannot be compared.")
            if not inquiry.compared:
                gaps.append("The file does not run as it came, so only the optimiser and single nodes were checked.")
            report = {"status": "partial" if gaps else "passed", "runs": self._runs, "max_abs_error": inquiry.error}
            report |= {"detail": " ".join(gaps)} if gaps else {}
        return report | ({"unfinished": True} if self._unfinished else {})
