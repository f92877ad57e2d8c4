"""Whether this machine can sandbox a process, and whether the settings ask for it."""

from __future__ import annotations

import errno
import os
import sys
from functools import cache

from engine.sandbox.linux import landlock, seccomp
from engine.sandbox.linux.syscalls import MACHINES
from engine.settings import EngineSettings

_GVISOR_BUILD = "#1 SMP Sun Jan 10 15:06:54 PST 2016"
"""What `uname -v` gives in every release of gVisor."""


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
        if os.uname().version == _GVISOR_BUILD:
            return (
                "this is gVisor, which has no Landlock; use a node without GKE Sandbox or Cloud Run's second "
                "generation, or let only trusted users upload, since gVisor protects the host but not the store"
            )
        return "the kernel offers no Landlock; that needs Linux 5.13 or later and, in a container, Docker 23 or later"
    if not seccomp.is_available():
        return "the kernel offers no seccomp filters"
    return None


def unconfined_reason(settings: EngineSettings) -> str | None:
    """Why converters and workers are not confined, or None if they are."""
    return unsupported_reason() if settings.confine else "--confine is off"
