"""Runs tests in a forked process, since some kernels of both runtimes crash on an empty tensor."""

from __future__ import annotations

import faulthandler
import os
import resource
import signal
from collections.abc import Callable, Sequence

import torch

from engine.backends.onnxruntime.session import OnnxFiles, Session

_CPU_SECONDS = 60
"""For each test."""
_SECONDS_TO_RETRY, _SECONDS_TO_GIVE_UP = 5, 900

Test = Callable[[Session], bool]


def survived(tests: Sequence[Test], session: Session, model: OnnxFiles) -> list[bool]:
    """Each test's verdict, which is False where it crashes or does not end.

    The process uses the caller's `session`, which saves loading one. It deadlocks if one of that session's threads
    held a lock at the fork, so after a wait the model is loaded after all. The wait changes no verdict.
    """
    verdicts: list[bool] = []
    inherited: Session | None = session
    while len(verdicts) < len(tests):
        found, was_slow = _in_a_child(tests[len(verdicts) :], inherited, model)
        verdicts += found
        if was_slow and inherited:
            inherited = None
        elif len(verdicts) < len(tests):
            verdicts.append(False)
    return verdicts


def _in_a_child(tests: Sequence[Test], inherited: Session | None, model: OnnxFiles) -> tuple[list[bool], bool]:
    """The verdicts up to the test that ended the process, and whether the wait ended it."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            faulthandler.disable()
            os.close(2)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            torch.set_num_threads(1)  # the parent's threads do not exist here
            session = inherited or Session(model, threads=1)
            for test in tests:
                signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
                signal.alarm(_SECONDS_TO_RETRY if inherited else _SECONDS_TO_GIVE_UP)
                os.write(writing, bytes([test(session)]))
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        verdicts = list(map(bool, pipe.read()))
    return verdicts, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGALRM
