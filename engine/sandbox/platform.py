"""Whether this machine can sandbox a process, and whether the settings ask for it."""

from __future__ import annotations

import errno
import os
import sys
from functools import cache

from engine.sandbox.linux import landlock, seccomp
from engine.sandbox.linux.syscalls import MACHINES
from engine.settings import EngineSettings


@cache
def unsupported_reason() -> str | None:
    """Why converters and workers cannot be confined here, or None if they can."""
    if sys.platform != "linux":
        return f"confinement needs Linux, and this is {sys.platform}"
    if (machine := os.uname().machine) not in MACHINES or sys.maxsize < 2**32:
        return f"confinement needs a 64-bit Python on {' or '.join(MACHINES)}, and this is not one ({machine})"
    try:
        landlock.version()
    except OSError as error:
        if error.errno == errno.EOPNOTSUPP:
            return "the kernel's Landlock is turned off; add landlock to its lsm= boot parameter"
        return "the kernel offers no Landlock; that needs Linux 5.13 or later and, in a container, Docker 23 or later"
    if not seccomp.is_available():
        return "the kernel offers no seccomp filters"
    return None


def unconfined_reason(settings: EngineSettings) -> str | None:
    """Why converters and workers are not confined, or None if they are."""
    return unsupported_reason() if settings.confine else "--confine is off"
