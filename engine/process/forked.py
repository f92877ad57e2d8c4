"""Runs a function in a forked child, so that a crash or a hang in native code does not end the converter.

The result comes back as a pickle. That gives the child nothing: it inherits the converter's sandbox and memory, so
the reader is exactly as confined as the writer. Never use this to cross a sandbox boundary. The server cannot, since
its import contracts forbid torch, which this module imports.
"""

from __future__ import annotations

import faulthandler
import gc
import logging
import os
import pickle
import resource
import signal
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from engine.errors import GraphferryError
from engine.process.spawn import describe_exit

_T = TypeVar("_T")
log = logging.getLogger("graphferry")


class CrashError(Exception):
    """The child ended without a result."""


class ForkTimeoutError(CrashError):
    """The child was killed at its timeout."""


def run_forked(function: Callable[[], _T], timeout: int = 0) -> _T:
    """Returns the function's result, or raises its exception. `timeout` is in seconds, and 0 means none.

    The parent's threads do not exist in the child, so an ONNX Runtime session of the parent may deadlock there.
    """
    read_end, write_end = os.pipe()
    with os.fdopen(read_end, "rb") as reader:
        with os.fdopen(write_end, "wb") as writer:
            if (child := os.fork()) == 0:
                try:
                    writer.write(pickle.dumps(_call_in_child(function, timeout)))
                    writer.flush()
                finally:
                    os._exit(0)
        message = reader.read()
    exit_code = 0
    with suppress(ChildProcessError):  # raised if SIGCHLD is ignored
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if exit_code == -signal.SIGALRM:
        raise ForkTimeoutError(f"The forked process took more than {timeout} s")
    if exit_code or not message:
        raise CrashError(f"The forked process ended without a result ({describe_exit(exit_code)})")
    result: _T
    result, error = pickle.loads(message)
    if error:
        raise GraphferryError.from_json(error) if isinstance(error, dict) else error
    return result


def try_forked(step: str, function: Callable[[], _T], timeout: int, *, has_jit_forks: bool = False) -> _T | None:
    """`run_forked` for an optional step. Any failure is logged with its cause, and returns None.

    A step that `has_jit_forks` runs in this process, with no timeout. PyTorch gives the tasks of `torch.jit.fork` to a
    thread pool, and once this process has started that pool, a child would wait for its threads forever.
    """
    try:
        return function() if has_jit_forks else run_forked(function, timeout)
    except Exception as error:
        is_foreseen = isinstance(error, CrashError | GraphferryError)
        log.warning("%s failed, and is skipped: %s", step, error, exc_info=not is_foreseen)
        return None


def _call_in_child(function: Callable[[], object], timeout: int) -> tuple[object, object]:
    gc.freeze()  # collecting a session of the parent would wait forever for its threads
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    torch.set_num_threads(1)
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(timeout)
    try:
        return function(), None
    except GraphferryError as error:  # pickle would call its constructor with the wrong arguments
        return None, error.to_json()
    except Exception as error:
        error.add_note(f"In the forked process: {traceback.format_exc()}")  # pickle drops the traceback
        return None, error
