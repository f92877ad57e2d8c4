"""A filter that refuses every system call but those that computing needs.

It closes what Landlock leaves open: sockets, new programs, other processes, and files' modes, owners and times.
"""

from __future__ import annotations

import ctypes
import errno
import os
import signal
import struct
from typing import NamedTuple

from engine.sandbox.linux.libc import PR_SET_PDEATHSIG, syscall
from engine.sandbox.linux.syscalls import CONNECT, FIRST_RECENT, MACHINES, NUMBERS, SECCOMP

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER_AT, _MACHINE_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _FAIL, _KILL = 0x7FFF0000, 0x00050000, 0x80000000
_SET_FILTER, _IS_ACTION_AVAILABLE = 1, 2
_ALL_THREADS, _KEEP_SPECULATION = 1, 4
"""Without `_KEEP_SPECULATION`, kernels before 5.16 turn on mitigations that slow a filtered process down."""

_CLONE_THREAD, _CLONE_PARENT, _CLONE_NAMESPACES = 0x10000, 0x8000, 0x7E020000
_SHARED_ANONYMOUS = 0x21
_AF_UNIX, _CONNECTED_SOCKETS, _SOCKET_KIND = 1, (1, 5), 0xF
_PLAIN_FCNTLS = (0, 1, 2, 3, 4, 1030, 1033, 1034)
"""Duplicating, flags and seals. Locks and leases would stall other processes, and an owner is sent signals."""
_PLAIN_IOCTLS = (0x5401, 0x5413, 0x541B, 0x5421, 0x5450, 0x5451)
"""Asking about a terminal or waiting bytes, and setting a descriptor's own flags."""
_FILE_AND_SOCKET_IOCTLS = (0x5800, 0x6600, 0x8900, 0x9400)
_HARMLESS_PRCTLS = (2, 3, 15, 16, 23, 50, 51, 63, 64, 0x53564D41, 0x41555856)
"""Reading its own state, naming threads and mappings, and the length of Arm's vectors."""
_FOR_CUDA = ("memfd_create", "bind", "listen", "accept4")

_Instruction = tuple[int, int, int, int]


class _Test(NamedTuple):
    """Whether the low 32 bits of an argument, masked, are among `values`."""

    argument: int
    values: tuple[int, ...]
    mask: int = 0xFFFFFFFF
    among: bool = True


_Cases = list[list[_Test]]
"""A call is allowed if it passes all the tests of any case."""


def is_available() -> bool:
    try:
        syscall(SECCOMP[_column()], _IS_ACTION_AVAILABLE, 0, struct.pack("I", _KILL))
    except OSError:
        return False
    return True


def restrict(*, forks: bool, gpu: bool, signals_are_scoped: bool) -> None:
    """Installs the filter for every thread of this process, and for its forks."""
    rules: dict[str, _Cases] = {name: [[]] for name in NUMBERS}
    rules |= _on_files(gpu) | _on_sockets(gpu) | _on_processes(forks)
    if not signals_are_scoped:
        rules["kill"] = rules["tgkill"] = [[_Test(0, (os.getpid(),))]]
    if not gpu:
        rules |= {name: [] for name in _FOR_CUDA}
        rules["mmap"] = [[_Test(3, (_SHARED_ANONYMOUS,), _SHARED_ANONYMOUS, among=False)]]  # RLIMIT_DATA misses it
    instructions = _program(rules)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    if syscall(SECCOMP[_column()], _SET_FILTER, _ALL_THREADS | _KEEP_SPECULATION, program):
        raise RuntimeError("A running thread could not be given the seccomp filter.")


def _on_files(gpu: bool) -> dict[str, _Cases]:
    def opening(flags: int) -> _Cases:
        """Before its third version, Landlock lets a file that may only be read be opened with O_TRUNC."""
        return [[_Test(flags, (os.O_TRUNC, os.O_TRUNC | os.O_ACCMODE), os.O_TRUNC | os.O_ACCMODE, among=False)]]

    return {
        "open": opening(1),
        "openat": opening(2),
        "fcntl": [[_Test(1, _PLAIN_FCNTLS)]],
        "ioctl": [[_Test(1, _FILE_AND_SOCKET_IOCTLS, 0xFF00, among=False) if gpu else _Test(1, _PLAIN_IOCTLS)]],
    }


def _on_sockets(gpu: bool) -> dict[str, _Cases]:
    """CUDA's driver listens on a Unix socket. `connect` is refused, as are datagram sockets, which do not need it."""
    local = [_Test(0, (_AF_UNIX,)), _Test(1, _CONNECTED_SOCKETS, _SOCKET_KIND)]
    return {"socketpair": [local], "socket": [local] if gpu else []}


def _on_processes(forks: bool) -> dict[str, _Cases]:
    """A fork cannot leave its process group or clear its parent-death signal, so it ends with its job."""
    itself = _Test(0, (0,))
    clone = [_Test(0, (0,), _CLONE_PARENT | _CLONE_NAMESPACES)]
    return {
        "clone": [clone if forks else [*clone, _Test(0, (_CLONE_THREAD,), _CLONE_THREAD)]],
        "fork": [[]] if forks else [],
        "vfork": [[]] if forks else [],
        "prctl": [[_Test(0, _HARMLESS_PRCTLS)], [_Test(0, (PR_SET_PDEATHSIG,)), _Test(1, (signal.SIGKILL,))]],
        "prlimit64": [[itself]],
        "sched_setscheduler": [[itself]],
        "setpriority": [[_Test(0, (os.PRIO_PROCESS,)), _Test(1, (0,))]],
    }


def _program(rules: dict[str, _Cases]) -> list[_Instruction]:
    """An instruction is an operation, how far to jump if its test holds and if it does not, and a constant."""
    program = [(_LOAD, 0, 0, _MACHINE_AT), (_IF_EQUAL, 1, 0, MACHINES[os.uname().machine]), _return(_KILL)]
    program.append((_LOAD, 0, 0, _NUMBER_AT))
    for name, cases in rules.items():
        if (number := NUMBERS[name][_column()]) is not None:
            body = [each for tests in cases for each in _case(tests)] + [_return(_FAIL | errno.EPERM)]
            program += [(_IF_EQUAL, 0, len(body), number), *body]
    # CUDA looks for its multi-process service, and goes on if there is none.
    program += [(_IF_EQUAL, 0, 1, CONNECT[_column()]), _return(_FAIL | errno.ENOENT)]
    return [*program, (_IF_AT_LEAST, 0, 1, FIRST_RECENT), _return(_FAIL | errno.ENOSYS), _return(_FAIL | errno.EPERM)]


def _case(tests: list[_Test]) -> list[_Instruction]:
    """Compiles one case: the code allows the call if all tests pass, and otherwise falls through."""
    code = [_return(_ALLOW)]
    for test in reversed(tests):
        comparisons = []
        for left, value in enumerate(reversed(test.values)):
            if test.among:
                comparisons.append((_IF_EQUAL, left, 0 if left else len(code), value))
            else:
                comparisons.append((_IF_EQUAL, left + len(code), 0, value))
        load = [(_LOAD, 0, 0, _ARGUMENTS_AT + 8 * test.argument), (_AND, 0, 0, test.mask)]
        code = [*load, *reversed(comparisons), *code]
    return code


def _return(action: int) -> _Instruction:
    return _RETURN, 0, 0, action


def _column() -> int:
    return list(MACHINES).index(os.uname().machine)
