"""Runs checks in a forked process, because some kernels of both runtimes crash on an empty tensor."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Sequence

from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.errors import GraphferryError
from engine.process.forked import CrashError, ForkTimeoutError, run_forked

_CPU_SECONDS_PER_CHECK = 60
_DEADLOCK_SECONDS, _TIMEOUT_SECONDS = 5, 900


def run_isolated(checks: Sequence[Callable[[Session], bool]], session: Session | None, model: OnnxFiles) -> list[bool]:
    """Returns each check's result, or False for one that raises, crashes or does not end.

    The child reuses `session`, which saves loading `model`. That deadlocks if one of the session's threads held a lock
    at the fork, so a slow child is replaced by one that loads its own. The timeout therefore changes no result.
    """

    def run_all() -> list[bool]:
        os.close(2)  # hides the messages of kernels that abort
        own = session or Session(model, threads=1)
        return [_passes(check, own) for check in checks]

    try:
        return run_forked(run_all, _DEADLOCK_SECONDS if session else _TIMEOUT_SECONDS) if checks else []
    except (CrashError, GraphferryError) as error:
        if session and isinstance(error, ForkTimeoutError):
            return run_isolated(checks, None, model)
    return [len(checks) > 1 and run_isolated([check], session, model)[0] for check in checks]  # finds which one crashed


def _passes(check: Callable[[Session], bool], session: Session) -> bool:
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS_PER_CHECK)
    try:
        return check(session)
    except Exception:
        return False
