"""Identifies the release, which must be the same on the server and on every node."""

from __future__ import annotations

import hashlib
from functools import cache
from importlib import metadata
from pathlib import Path

from engine.convert.revision import revision


@cache
def release() -> str:
    """It includes the converter's revision, and so the libraries' versions: other ones would make stale builds."""
    digest = hashlib.sha256(revision().encode())
    for path in sorted(Path(__file__).resolve().parent.parent.rglob("*.py")):
        digest.update(path.read_bytes())
    version = next((found.version for found in metadata.distributions(name="graphferry")), "from source")
    return f"{version} (build {digest.hexdigest()[:12]})"
