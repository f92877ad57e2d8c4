"""Verifies an upload, and recovers from crashes and optimiser bugs.

Every session runs in a forked process, because ONNX Runtime's optimiser and some of its kernels can crash.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from engine.backends.onnxruntime.session import Session
from engine.errors import Code, GraphferryError
from engine.process.forked import CrashError, run_forked
from engine.tensors.ports import TensorSpec
from engine.verify.optimiser import find_barriers
from engine.verify.report import MismatchError
from engine.verify.uploads.checker import RUN_TIMEOUT_SECONDS, Fault
from engine.verify.uploads.feeds import Feed
from engine.verify.uploads.runner import Depth, Outcome, ProbeRunner
from engine.verify.uploads.sessions import UploadGraphs, open_session

_MAX_BARRIER_SEARCHES = 6
_NOT_THE_FILE = "The file is not at fault. Please report it."


def verify_upload(
    graphs: UploadGraphs, ports: Sequence[TensorSpec], examples: Sequence[Feed]
) -> tuple[UploadGraphs, Outcome]:
    """Returns the graphs, with any barriers that the optimiser needs, and the report.

    Raises for a wrong answer, and with the code `invalid_model` for a graph that ONNX Runtime cannot load.
    """
    depth, barrier_searches = Depth.FULL, 0
    while True:
        try:
            outcome = run_forked(partial(_run, graphs, ports, examples, depth))
        except (CrashError, GraphferryError) as error:
            if isinstance(error, GraphferryError) and error.code != Code.INVALID_MODEL:
                raise
            if _survives(graphs, examples, optimise=True):
                if depth == Depth.EXAMPLES:
                    return graphs, _uncompared(len(examples))
                depth = Depth(depth - 1)
                continue
            _handle_crash(graphs, examples, error, may_add_barriers=barrier_searches < _MAX_BARRIER_SEARCHES)
        else:
            if not outcome.fault:
                return graphs, outcome
            _handle_fault(graphs, outcome.fault, may_add_barriers=barrier_searches < _MAX_BARRIER_SEARCHES)
        graphs, barrier_searches = replace(graphs, files=graphs.to_files(graphs.served)), barrier_searches + 1


def _run(graphs: UploadGraphs, ports: Sequence[TensorSpec], examples: Sequence[Feed], depth: Depth) -> Outcome:
    return ProbeRunner(graphs, ports, examples, depth).run()


def _uncompared(runs: int) -> Outcome:
    detail = "The model loads, but ONNX Runtime cannot run the file as it came, so there is nothing to compare with."
    return Outcome(None, {"status": "skipped", "runs": runs, "detail": detail})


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


def _handle_crash(graphs: UploadGraphs, examples: Sequence[Feed], error: Exception, *, may_add_barriers: bool) -> None:
    """Handles a graph that does not load or that crashes on an example: adds barriers if they help, or else raises."""
    if not _survives(graphs, examples, optimise=False):
        if isinstance(error, GraphferryError):
            raise error
        raise GraphferryError(
            Code.INVALID_MODEL, f"ONNX Runtime crashes when it loads the graph{' or runs an example' * bool(examples)}."
        )
    if not may_add_barriers or not find_barriers(
        graphs.served, partial(_run_examples, examples=examples), graphs.to_files
    ):
        reason = error.detail if isinstance(error, GraphferryError) else "It crashes."
        raise GraphferryError(
            Code.VERIFICATION_FAILED, f"ONNX Runtime's optimiser fails on this model. {reason} {_NOT_THE_FILE}"
        )


def _handle_fault(graphs: UploadGraphs, fault: Fault, *, may_add_barriers: bool) -> None:
    name, feed = fault.probe.name, fault.probe.feed

    def is_right(session: Session) -> bool:
        return not fault.is_wrong(session.run_within(RUN_TIMEOUT_SECONDS, feed))

    if not fault.caused_by_optimiser:
        detail = f"The model would be served wrongly. On {name}, {fault.detail}. {_NOT_THE_FILE}"
    elif may_add_barriers and find_barriers(graphs.served, is_right, graphs.to_files):
        return
    else:
        detail = f"ONNX Runtime's optimiser changes the answer to {name}, and no barrier stops it. {_NOT_THE_FILE}"
    raise MismatchError(detail, feed, fault.is_wrong, probe=name)
