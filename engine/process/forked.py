"""Runs a function in a forked process, so that a crash in ONNX Runtime does not end the converter."""

from __future__ import annotations

import faulthandler
import os
import pickle
import resource
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

from engine.errors import GraphferryError

_T = TypeVar("_T")


class CrashError(Exception):
    """The forked process ended without a result."""


def run_forked(function: Callable[[], _T]) -> _T:
    """Gives the function's result, or raises its exception. It cannot use a session of the calling process."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            torch.set_num_threads(1)  # the parent's threads do not exist here
            with os.fdopen(writing, "wb") as pipe:
                pickle.dump(_outcome(function), pipe)
        finally:
            os._exit(0)
    os.close(writing)
    try:
        with os.fdopen(reading, "rb") as pipe:
            result, error = pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        raise CrashError from None
    finally:
        with suppress(ChildProcessError):  # where SIGCHLD is ignored
            os.waitpid(child, 0)
    if error:
        raise GraphferryError.from_json(error) if isinstance(error, dict) else error
    found: _T = result
    return found


def _outcome(function: Callable[[], object]) -> tuple[object, object]:
    try:
        return function(), None
    except GraphferryError as error:  # its arguments are not those that pickle would pass
        return None, error.to_json()
    except Exception as error:
        return None, error
