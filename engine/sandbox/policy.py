"""Whether converters and workers are sandboxed."""

from __future__ import annotations

from engine.sandbox import platform
from engine.settings import EngineSettings


def unconfined_reason(settings: EngineSettings) -> str | None:
    """Why converters and workers are not confined, or None if they are."""
    return platform.unsupported_reason() if settings.confine else "--confine is off"
