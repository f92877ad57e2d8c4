"""Chooses the probes for an upload, runs them within the work limit, and writes the report."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from engine.tensors.ports import TensorSpec
from engine.verify.probes.budget import Budget, bodies_of
from engine.verify.report import success_report
from engine.verify.uploads.analysis import cost, sizing_inputs
from engine.verify.uploads.checker import Fault, UploadChecker, UploadProbe, try_run
from engine.verify.uploads.evaluator import SUMMING
from engine.verify.uploads.feeds import Feed, Feeds
from engine.verify.uploads.sessions import UploadGraphs, UploadSessions

_MAX_TENSOR_ELEMENTS = 1 << 27
"""The most elements that one tensor may have in a run on a generated input."""
_LONG_RUN, _GROWTH = 1 << 21, 4
"""The total elements allowed in a run with a long axis, and the factor by which that axis grows at each step."""
_RUNS_PER_PROBE = 2
_SEND_AN_EXAMPLE = "Send a real input in the field 'example'."


class Depth(IntEnum):
    """Which probes run. After a crash, verification starts again at the next lower depth."""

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


class ProbeRunner:
    def __init__(
        self, graphs: UploadGraphs, ports: Sequence[TensorSpec], examples: Sequence[Feed], depth: Depth
    ) -> None:
        self._graphs, self._examples, self._depth = graphs, examples, depth
        self._sessions = UploadSessions(graphs)
        self._checker = UploadChecker(graphs, self._sessions)
        self._feeds = Feeds(ports, sizing_inputs(graphs.served.graph))
        self._runs, self._budget = 0, Budget()
        self._caveats: list[str] = []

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
            for operator, change in self._checker.correction_effects.items()
        ]
        return Outcome(None, self._report(), warnings)

    def _try_all(self) -> None:
        for number, feed in enumerate(self._examples, 1):
            if not self._check(UploadProbe(f"example {number}", feed)):
                self._sessions.served.run(feed)  # raises the model's own error
        if self._graphs.files.weights:
            self._caveats.append("To spare memory, a model past 2 GB is run only on the examples that are sent.")
            return
        if self._depth < Depth.FULL:
            self._caveats.append(
                "ONNX Runtime crashes on some of the inputs that were made up, so those were left out."
            )
        if self._depth == Depth.EXAMPLES:
            return
        synthetic = (feed for feed in self._feeds.synthetic() if self._try(UploadProbe("a made-up input", feed)))
        if (base := self._examples[0] if self._examples else next(synthetic, None)) is None:
            self._caveats.append(
                "The model refuses the inputs that were made up, or takes too long or too much memory."
            )
            return
        self._other_sizes(base)
        if self._depth == Depth.FULL:
            for probe in self._extremes(base):
                self._try(probe)

    def _other_sizes(self, base: Feed) -> None:
        """Changes all free axes at once if the model allows that, or else one at a time. It may reject any size."""
        sizes = self._feeds.sizes(base)
        others = {axis: [size // 2] if size > 32 else [size + 1, 2 * size] for axis, size in sizes.items()}

        def accepts(changes: dict[str, int]) -> bool:
            name = ", ".join(f"{axis} = {size}" for axis, size in changes.items())
            return self._try(UploadProbe(f"an input with {name}", self._feeds.resized(base, changes)))

        if others and not accepts({axis: choices[0] for axis, choices in others.items()}):
            for axis, choices in others.items():
                any(accepts({axis: size}) for size in choices)
        if self._checker.is_small and any(size > 1 for size in sizes.values()):
            accepts(dict.fromkeys(sizes, 1))

    def _extremes(self, base: Feed) -> Iterator[UploadProbe]:
        for name, feed in self._feeds.extremes(base):
            yield UploadProbe(name, feed, is_ordinary=False)
        if self._checker.is_small and any(node.op_type in SUMMING for node in self._sessions.evaluable):
            flat = self._feeds.flat(base)
            yield UploadProbe("equal values", flat, is_ordinary=False)
            if not any(map(bodies_of, self._graphs.served.graph)):  # tensors inside subgraphs are not measured
                for axis, size in self._feeds.sizes(base).items():
                    if (longest := self._longest(flat, axis, max(size, 1))) > size:
                        feed = self._feeds.resized(flat, {axis: longest})
                        yield UploadProbe(f"equal values with {axis} = {longest}", feed, is_ordinary=False)

    def _longest(self, base: Feed, axis: str, size: int) -> int:
        """Grows the axis in steps and measures each before the next, since memory may grow with a power of the size."""
        longest, before, own = 0, None, len(self._sessions.served.outputs)
        while counts := try_run(self._sessions.measuring, feed := self._feeds.resized(base, {axis: size})):
            elements = sum(int(counts[name]) for name in list(counts)[own:])
            elements += sum(getattr(value, "size", 0) for value in feed.values())
            longest = size
            if max(elements, size) * max(_GROWTH, elements / (before or elements or 1)) > _LONG_RUN:
                break
            size, before = size * _GROWTH, elements
        return longest

    def _try(self, probe: UploadProbe) -> bool:
        """Runs a generated probe if it fits the limits on memory, work and loops. Returns whether it was accepted."""
        work, largest = cost(self._graphs.served.graph, self._feeds.sizes(probe.feed))
        if largest > _MAX_TENSOR_ELEMENTS or not self._budget.allows(_RUNS_PER_PROBE * work):
            return False
        if self._sessions.has_loops and try_run(self._sessions.limited, probe.feed) is None:
            return False
        return self._check(probe)

    def _check(self, probe: UploadProbe) -> bool:
        if isinstance(verdict := self._checker.check(probe), Fault):
            raise _FaultError(verdict)
        self._runs += verdict
        return verdict

    def _report(self) -> dict[str, Any]:
        caveats, checker, unfinished = self._caveats, self._checker, self._budget.denied > 0
        if unfinished:
            caveats.append("The work allowed for verification ran out. Upload the model again to finish it.")
        if not self._runs:
            status = "partial" if unfinished or self._graphs.files.weights else "skipped"
            report = {"status": status, "runs": 0, "detail": " ".join([*caveats, _SEND_AN_EXAMPLE])}
            return report | ({"unfinished": True} if unfinished else {})
        if checker.random:
            caveats.append(f"Random results ({', '.join(map(repr, sorted(checker.random)))}) cannot be compared.")
        if checker.unexplained:
            caveats.append(f"On {checker.unexplained[0]}, the answer differs from the file's for an unknown reason.")
        if not checker.compared:
            caveats.append("The file does not run as it came, so only the optimiser and single nodes were checked.")
        return success_report(self._runs, checker.error, caveats, unfinished=unfinished)
