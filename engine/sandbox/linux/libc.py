"""Linux system calls that Python does not wrap."""

from __future__ import annotations

import ctypes
import os

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 1, 36, 38
_LIBC = ctypes.CDLL(None, use_errno=True)
_Argument = int | bytes | None


def syscall(number: int, *arguments: _Argument) -> int:
    return call("syscall", number, *arguments)


def prctl(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)


def call(function: str, *arguments: _Argument) -> int:
    """Calls a function of the C library that sets errno. Bytes are passed by address."""
    widened = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    if (result := int(getattr(_LIBC, function)(*widened))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
