"""Puts the calling process into the sandbox. That cannot be undone."""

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
from engine.sandbox.limits import current_settings
from engine.sandbox.linux import landlock, seccomp
from engine.sandbox.linux.landlock import Right
from engine.sandbox.linux.libc import PR_SET_NO_NEW_PRIVS, call, prctl
from engine.sandbox.platform import unconfined_reason
from engine.sandbox.threads import fix_stack_size
from engine.settings import EngineSettings

_CAPABILITIES_VERSION = 0x20080522
_OVERRIDE_FILE_MODES = 0b110
"""CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH, which root needs for libraries in a user's home. Landlock still applies."""


def confine(
    settings: EngineSettings,
    read: Sequence[Path],
    write: Sequence[Path] = (),
    *,
    forks: bool = False,
    gpu: bool = False,
) -> None:
    """If the sandbox is off or unsupported, only the resource limits apply. Any other failure raises."""
    current_settings.set(settings)
    _limit_resources(settings, gpu)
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


def sandbox_spec(settings: EngineSettings, folder: Path, device: str) -> str:
    """Encodes a worker's settings, and the one folder that it may read, for its command line."""
    return json.dumps([settings.to_json(), str(folder), device != "cpu"])


def confine_to(sandbox: str) -> None:
    """Confines a worker, by the text from `sandbox_spec`."""
    settings, folder, gpu = json.loads(sandbox)
    confine(EngineSettings.from_json(settings), [Path(folder)], gpu=gpu)


def _limit_resources(settings: EngineSettings, gpu: bool) -> None:
    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_FSIZE, settings.max_build_mb << 20)
    if sys.platform == "linux":
        fix_stack_size()
        inherited = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        if not gpu or settings.process_memory_mb:  # CUDA's driver may map far more than it uses
            # Unlike RLIMIT_AS, this does not count files that are mapped read-only.
            _lower_limit(resource.RLIMIT_DATA, inherited + settings.process_memory)
        with suppress(OSError):  # when the machine runs out, the kernel kills this and not the server
            Path("/proc/self/oom_score_adj").write_text("1000")


def _lower_limit(kind: int, limit: int) -> None:
    if (present := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
        limit = min(limit, present)
    resource.setrlimit(kind, (limit, limit))


def _drop_capabilities() -> None:
    held = int(Path("/proc/self/status").read_text().partition("CapEff:")[2].split()[0], 16)
    kept = held & _OVERRIDE_FILE_MODES
    call("capset", struct.pack("Ii", _CAPABILITIES_VERSION, 0), struct.pack("6I", kept, kept, 0, 0, 0, 0))
