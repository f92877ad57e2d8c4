"""Landlock, which limits the files that a process may open. Each version adds rights, and we use those it has."""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Iterable
from enum import IntFlag
from pathlib import Path

from engine.sandbox.linux.libc import syscall

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _ALL_THREADS = 1, 1, 1 << 3
_RIGHTS_SINCE = {1: 13, 2: 14, 3: 15, 5: 16}
"""How many file access rights each ABI version has."""
SCOPES_SINCE, _THREADS_SINCE = 6, 8
_SOCKETS_AND_SIGNALS = 0b11


class Right(IntFlag):
    """The rights that are ever granted. Executing a file, and making symbolic links, FIFOs or devices, never are."""

    WRITE_FILE = 1 << 1
    READ_FILE = 1 << 2
    LIST = 1 << 3
    REMOVE_FOLDER = 1 << 4
    REMOVE_FILE = 1 << 5
    MAKE_FOLDER = 1 << 7
    MAKE_FILE = 1 << 8
    MOVE = 1 << 13
    TRUNCATE = 1 << 14
    CONTROL_DEVICE = 1 << 15

    READ = READ_FILE | LIST
    USE = READ | WRITE_FILE | TRUNCATE | CONTROL_DEVICE
    OWN = READ | WRITE_FILE | TRUNCATE | REMOVE_FOLDER | REMOVE_FILE | MAKE_FOLDER | MAKE_FILE | MOVE


_ON_A_FILE = Right.READ_FILE | Right.WRITE_FILE | Right.TRUNCATE | Right.CONTROL_DEVICE
Grant = tuple[Path, Right]
"""A grant covers everything beneath the path."""


def version() -> int:
    """Raises OSError where there is no Landlock."""
    return syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)


def restrict(grants: Iterable[Grant], abi: int) -> None:
    """Restricts this process and its forks to these grants. Paths that do not exist are skipped."""
    if abi < _THREADS_SINCE and len(list(Path("/proc/self/task").iterdir())) > 1:
        raise RuntimeError("A thread is running already, and this kernel's Landlock would leave it free.")
    known = (1 << max(count for since, count in _RIGHTS_SINCE.items() if since <= abi)) - 1
    attributes = struct.pack("QQQ", known, 0, _SOCKETS_AND_SIGNALS if abi >= SCOPES_SINCE else 0)
    ruleset = syscall(_CREATE_RULESET, attributes, len(attributes), 0)
    try:
        for path, rights in grants:
            _grant(ruleset, path, rights & known)
        syscall(_RESTRICT_SELF, ruleset, _ALL_THREADS if abi >= _THREADS_SINCE else 0)
    finally:
        os.close(ruleset)


def _grant(ruleset: int, path: Path, rights: int) -> None:
    try:
        descriptor = os.open(path, os.O_PATH)
    except OSError:
        return
    if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
        rights &= _ON_A_FILE
    if rights:
        syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
    # A grant is tied to an inode, and /proc makes a new one for an entry that nobody holds open.
    if not path.is_relative_to("/proc"):
        os.close(descriptor)
