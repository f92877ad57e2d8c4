"""The way in. Every session lives in a forked process, since the optimiser and some kernels can crash."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from engine.backends.onnxruntime.session import Session
from engine.errors import Code, GraphferryError
from engine.process.forked import CrashError, run_forked
from engine.tensors.ports import TensorSpec
from engine.verify.counterexample import MismatchError
from engine.verify.optimiser import fence_optimiser
from engine.verify.uploads.diagnosis import SECONDS_A_RUN, Fault
from engine.verify.uploads.feeds import Feed
from engine.verify.uploads.forms import Forms, open_session
from engine.verify.uploads.probes import Course, Depth, Outcome

_MOST_FENCES = 6
_NOT_THE_FILE = "The file is not at fault. Please report it."


def verify_upload(forms: Forms, ports: Sequence[TensorSpec], examples: Sequence[Feed]) -> tuple[Forms, Outcome]:
    """The forms come back with any barriers that the optimiser needs. A wrong answer raises.

    So does a graph that ONNX Runtime cannot load, with the code `invalid_model`.
    """
    depth, fences = Depth.FULL, 0
    while True:
        try:
            outcome = run_forked(partial(_run, forms, ports, examples, depth))
        except (CrashError, GraphferryError) as error:
            if isinstance(error, GraphferryError) and error.code != Code.INVALID_MODEL:
                raise
            if _survives(forms, examples, optimise=True):
                if depth == Depth.EXAMPLES:
                    return forms, _uncompared(len(examples))
                depth = Depth(depth - 1)
                continue
            _fence_failure(forms, examples, error, may_fence=fences < _MOST_FENCES)
        else:
            if not outcome.fault:
                return forms, outcome
            _fence_fault(forms, outcome.fault, may_fence=fences < _MOST_FENCES)
        forms, fences = replace(forms, files=forms.to_files(forms.served)), fences + 1


def _run(forms: Forms, ports: Sequence[TensorSpec], examples: Sequence[Feed], depth: Depth) -> Outcome:
    return Course(forms, ports, examples, depth).run()


def _uncompared(runs: int) -> Outcome:
    detail = "The model loads, but ONNX Runtime cannot run the file as it came, so there is nothing to compare with."
    return Outcome(None, {"status": "skipped", "runs": runs, "detail": detail})


def _ends(session: Session, examples: Sequence[Feed]) -> bool:
    for feed in examples:
        with suppress(GraphferryError):
            session.run(feed)
    return True


def _survives(forms: Forms, examples: Sequence[Feed], *, optimise: bool) -> bool:
    try:
        return run_forked(lambda: _ends(open_session(forms.files, optimise=optimise), examples))
    except (CrashError, GraphferryError):
        return False


def _fence_failure(forms: Forms, examples: Sequence[Feed], error: Exception, *, may_fence: bool) -> None:
    """For a graph that does not load, or that crashes on an example."""
    if not _survives(forms, examples, optimise=False):
        if isinstance(error, GraphferryError):
            raise error
        raise GraphferryError(
            Code.INVALID_MODEL, f"ONNX Runtime crashes when it loads the graph{' or runs an example' * bool(examples)}."
        )
    if not may_fence or not fence_optimiser(forms.served, partial(_ends, examples=examples), forms.to_files):
        reason = error.detail if isinstance(error, GraphferryError) else "It crashes."
        raise GraphferryError(
            Code.VERIFICATION_FAILED, f"ONNX Runtime's optimiser fails on this model. {reason} {_NOT_THE_FILE}"
        )


def _fence_fault(forms: Forms, fault: Fault, *, may_fence: bool) -> None:
    name, feed = fault.probe.name, fault.probe.feed

    def is_right(session: Session) -> bool:
        return not fault.is_wrong(session.run_within(SECONDS_A_RUN, feed))

    if not fault.is_optimisers:
        detail = f"The model would be served wrongly. On {name}, {fault.detail}. {_NOT_THE_FILE}"
    elif may_fence and fence_optimiser(forms.served, is_right, forms.to_files):
        return
    else:
        detail = f"ONNX Runtime's optimiser changes the answer to {name}, and no barrier stops it. {_NOT_THE_FILE}"
    raise MismatchError(detail, feed, fault.is_wrong, probe=name)
