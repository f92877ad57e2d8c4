"""Runs the probes for an upload, writes the report, and recovers from crashes and from bugs in the optimiser.

Every session runs in a forked process, because ONNX Runtime's optimiser and some of its kernels can crash.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import partial
from typing import Any

from engine.backends.onnxruntime.session import Session
from engine.errors import Code, GraphferryError
from engine.passes.nodes import subgraphs
from engine.process.forked import CrashError, run_forked
from engine.tensors.ports import TensorSpec
from engine.verify.barrier_search import find_barriers
from engine.verify.probes.budget import Budget
from engine.verify.report import MismatchError, success_report
from engine.verify.uploads.analysis import cost, sizing_inputs
from engine.verify.uploads.checker import RUN_TIMEOUT_SECONDS, Fault, UploadChecker, UploadProbe, try_run
from engine.verify.uploads.evaluator import SUMMING
from engine.verify.uploads.feeds import Feed, Feeds
from engine.verify.uploads.sessions import UploadGraphs, UploadSessions, open_session

_MAX_RESTARTS = 6
_NO_REFERENCE = "The model loads, but ONNX Runtime cannot run the file as it came, so there is nothing to compare with."
_NOT_THE_FILE = "The file is not at fault. Please report it."
_MAX_TENSOR_ELEMENTS = 1 << 27
"""The most elements that one tensor may have in a run on a generated input."""
_LONG_RUN, _GROWTH = 1 << 21, 4
"""The total elements allowed in a run with a long axis, and the factor by which that axis grows at each step."""
_RUNS_PER_PROBE = 2
_SEND_AN_EXAMPLE = "Send a real input in the field 'example'."


def verify_upload(
    graphs: UploadGraphs, ports: Sequence[TensorSpec], examples: Sequence[Feed]
) -> tuple[UploadGraphs, Outcome]:
    """Returns the graphs, with any barriers that the optimiser needs, and the report.

    Raises for a wrong answer, and with the code `invalid_model` for a graph that ONNX Runtime cannot load.
    """

    def run_probes(graphs: UploadGraphs, depth: Depth) -> Outcome:
        return ProbeRunner(graphs, ports, examples, depth).run()

    depth, restarts = Depth.FULL, 0
    while True:
        try:
            outcome = run_forked(partial(run_probes, graphs, depth))
        except (CrashError, GraphferryError) as error:
            if isinstance(error, GraphferryError) and error.code != Code.INVALID_MODEL:
                raise
            if _survives(graphs, examples, optimise=True):
                if depth == Depth.EXAMPLES:
                    return graphs, Outcome(None, {"status": "skipped", "runs": len(examples), "detail": _NO_REFERENCE})
                depth = Depth(depth - 1)
                continue
            _handle_crash(graphs, examples, error, may_retry=restarts < _MAX_RESTARTS)
        else:
            if not outcome.fault:
                return graphs, outcome
            _handle_fault(graphs, outcome.fault, may_retry=restarts < _MAX_RESTARTS)
        graphs, restarts = replace(graphs, files=graphs.to_files(graphs.served)), restarts + 1


def _run_examples(session: Session, examples: Sequence[Feed]) -> bool:
    for feed in examples:
        with suppress(GraphferryError):
            session.run(feed)
    return True


def _survives(graphs: UploadGraphs, examples: Sequence[Feed], *, optimise: bool) -> bool:
    try:
        return run_forked(lambda: _run_examples(open_session(graphs.files, optimise=optimise), examples))
    except (CrashError, GraphferryError):
        return False


def _handle_crash(graphs: UploadGraphs, examples: Sequence[Feed], error: Exception, *, may_retry: bool) -> None:
    """Handles a graph that does not load or that crashes on an example: adds barriers if they help, or else raises."""
    if not _survives(graphs, examples, optimise=False):
        if isinstance(error, GraphferryError):
            raise error
        raise GraphferryError(
            Code.INVALID_MODEL, f"ONNX Runtime crashes when it loads the graph{' or runs an example' * bool(examples)}."
        )
    if not may_retry or not find_barriers(graphs.served, partial(_run_examples, examples=examples), graphs.to_files):
        reason = error.detail if isinstance(error, GraphferryError) else "It crashes."
        raise GraphferryError(
            Code.VERIFICATION_FAILED, f"ONNX Runtime's optimiser fails on this model. {reason} {_NOT_THE_FILE}"
        )


def _handle_fault(graphs: UploadGraphs, fault: Fault, *, may_retry: bool) -> None:
    name, feed = fault.probe.name, fault.probe.feed

    def is_right(session: Session) -> bool:
        return not fault.is_wrong(session.run_within(RUN_TIMEOUT_SECONDS, feed))

    if not fault.caused_by_optimiser:
        detail = f"The model would be served wrongly. On {name}, {fault.detail}. {_NOT_THE_FILE}"
    elif may_retry and find_barriers(graphs.served, is_right, graphs.to_files):
        return
    else:
        detail = f"ONNX Runtime's optimiser changes the answer to {name}, and no barrier stops it. {_NOT_THE_FILE}"
    raise MismatchError(detail, feed, fault.is_wrong, probe=name)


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
            for operator, change in self._checker.effects.items()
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
            if not any(map(subgraphs, self._graphs.served.graph)):  # tensors inside subgraphs are not measured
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
