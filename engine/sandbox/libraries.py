"""The files that every sandboxed process may read: its code, and what the libraries read about the machine."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from engine.sandbox.linux.landlock import Grant, Right

_LOADER_CACHE = Path("/etc/ld.so.cache")
_SYSTEM_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/nix/store", "/gnu/store")
_MACHINE = (
    "/dev/urandom", "/dev/zero", "/etc/localtime", "/proc/self", "/proc/cpuinfo", "/proc/meminfo",
    "/sys/bus/pci", "/sys/class", "/sys/devices", "/sys/fs/cgroup", "/sys/kernel/mm/transparent_hugepage",
)  # fmt: skip
_GPU_FACTS = (
    "/proc/devices", "/proc/driver", "/proc/filesystems", "/proc/modules", "/proc/sys/vm",
    "/sys/module", "/usr/local/cuda", "/usr/share/nvidia",
)  # fmt: skip
_GPU_DEVICES = ("nvidia*", "dxg", "nvgpu", "nvhost*", "nvmap")
"""Those of a server, of WSL and of a Jetson."""


def common_grants(hidden: Path | None) -> Iterator[Grant]:
    for folder in _library_folders():
        yield from _grants_without(folder, hidden)
    yield from ((Path(path), Right.READ) for path in (*_MACHINE, _LOADER_CACHE))
    yield Path(os.devnull), Right.USE


def gpu_grants() -> Iterator[Grant]:
    yield from ((Path(path), Right.READ) for path in _GPU_FACTS)
    yield from ((path, Right.USE) for pattern in _GPU_DEVICES for path in Path("/dev").glob(pattern))
    yield Path("/dev/zero"), Right.USE
    yield Path("/proc/self/task"), Right.USE  # the driver names its threads there, and gives up if it cannot


def _library_folders() -> set[Path]:
    """In a checkout, only our own package is included, since the rest may hold anything."""
    prefixes = [Path(sys.prefix), Path(sys.base_prefix)]
    folders = [Path(__file__).parent.parent, *(prefix / "lib" for prefix in prefixes), *map(Path, _SYSTEM_LIBRARIES)]
    for entry in map(Path, sys.path):
        with suppress(OSError):
            if entry.is_relative_to(Path(os.__file__).parent) or any(entry.glob("*.dist-info")):
                # Spack's views and uv's symlink mode leave only links here, and Landlock judges what they point to.
                folders += [entry, *(file.resolve().parent.parent for file in entry.glob("*.dist-info/METADATA"))]
    folders += [Path(entry) for entry in os.environ.get("LD_LIBRARY_PATH", "").split(":") if entry.startswith("/")]
    with suppress(OSError):
        known = set(re.findall(rb"\0(/[^\0]+)/[^/\0]+\.so", _LOADER_CACHE.read_bytes()))
        folders += [Path(os.fsdecode(folder)) for folder in known]
    return {folder.resolve() for folder in folders}


def _grants_without(folder: Path, hidden: Path | None) -> Iterator[Grant]:
    """Landlock has no way to deny, so a folder that holds `hidden` is granted entry by entry."""
    if hidden is None or not hidden.is_relative_to(folder):
        yield folder, Right.READ
    elif folder != hidden:
        yield folder, Right.LIST  # Python lists a folder to import from it
        with suppress(OSError):
            for entry in folder.iterdir():
                if not entry.is_symlink():
                    yield from _grants_without(entry, hidden)
