"""Confines the calling process, for good."""

from __future__ import annotations

import json
import os
import resource
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from engine.sandbox.libraries import common_grants, gpu_grants
from engine.sandbox.linux import landlock, seccomp
from engine.sandbox.linux.landlock import Right
from engine.sandbox.linux.libc import PR_SET_NO_NEW_PRIVS, call, prctl
from engine.sandbox.policy import in_force, unconfined_reason
from engine.sandbox.threads import fix_stack_size
from engine.settings import EngineSettings

_CAPABILITIES_VERSION = 0x20080522
_PAST_FILE_MODES = 0b110
"""CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH. Root may have its libraries in a user's home, and Landlock binds it."""


def confine(
    settings: EngineSettings,
    read: Sequence[Path],
    write: Sequence[Path] = (),
    *,
    forks: bool = False,
    gpu: bool = False,
) -> None:
    """Where the policy has an obstacle, only the caps apply. Any other failure raises, so nothing runs unconfined."""
    in_force.set(settings)
    _cap(settings, gpu)
    if unconfined_reason(settings):
        return
    grants = [*common_grants(settings.data_dir), *(gpu_grants() if gpu else ())]
    grants += [(path, Right.READ) for path in read] + [(path, Right.OWN) for path in write]
    os.chdir("/")
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    _drop_capabilities()
    abi = landlock.version()
    landlock.restrict(grants, abi)
    seccomp.restrict(forks=forks, gpu=gpu, signals_are_scoped=abi >= landlock.SCOPES_SINCE)


def confine_to(cell: str) -> None:
    """A worker, by the text that `cell_for` gave."""
    settings, folder, gpu = json.loads(cell)
    confine(EngineSettings.from_json(settings), [Path(folder)], gpu=gpu)


def _cap(settings: EngineSettings, gpu: bool) -> None:
    _lower(resource.RLIMIT_CORE, 0)
    _lower(resource.RLIMIT_FSIZE, settings.max_build_mb << 20)
    if sys.platform == "linux":
        fix_stack_size()
        inherited = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        if not gpu or settings.process_memory_mb:  # CUDA's driver may map far more than it uses
            _lower(
                resource.RLIMIT_DATA, inherited + settings.process_memory
            )  # unlike RLIMIT_AS, it leaves out files only read
        with suppress(OSError):  # when the machine runs out, the kernel kills this and not the server
            Path("/proc/self/oom_score_adj").write_text("1000")


def _lower(kind: int, most: int) -> None:
    if (present := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
        most = min(most, present)
    resource.setrlimit(kind, (most, most))


def _drop_capabilities() -> None:
    held = int(Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0], 16)
    kept = held & _PAST_FILE_MODES
    call("capset", struct.pack("Ii", _CAPABILITIES_VERSION, 0), struct.pack("6I", kept, kept, 0, 0, 0, 0))
