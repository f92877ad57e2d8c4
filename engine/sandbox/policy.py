"""Whether processes are sandboxed, and the settings that limit this one."""

from __future__ import annotations

from contextvars import ContextVar

from engine.sandbox import platform
from engine.settings import EngineSettings

_DEFAULTS = EngineSettings()
in_force: ContextVar[EngineSettings] = ContextVar("in_force", default=_DEFAULTS)
"""The settings of this process, for the code that reads an upload."""


def unconfined_reason(settings: EngineSettings) -> str | None:
    """Why converters and workers are not confined, or None if they are."""
    return platform.unsupported_reason() if settings.confine else "--confine is off"
