"""What converters and workers are allowed. Each field is the setting of the same name."""

from __future__ import annotations

import json
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from pathlib import Path

from engine.confine import platform
from engine.pool.devices import usable_memory

_LEAST_DEFAULT_MEMORY = 4 << 30
"""The cap counts address space that is never touched, such as most of each thread's stack."""


@dataclass(frozen=True)
class Policy:
    data_dir: Path | None = None
    """It stays unreadable even where it lies among the libraries."""
    confine: bool = True
    process_memory_mb: int | None = None
    max_build_mb: int = 65536
    max_expanded_mb: int = 8192
    max_entries: int = 50_000
    max_nodes: int = 250_000
    max_nesting: int = 50

    def obstacle(self) -> str | None:
        """Why converters and workers are not confined, or None if they are."""
        return platform.obstacle() if self.confine else "--confine is off"

    @property
    def memory(self) -> int:
        """In bytes."""
        if self.process_memory_mb:
            return self.process_memory_mb << 20
        return max(usable_memory() * 3 // 4, _LEAST_DEFAULT_MEMORY)

    def to_text(self) -> str:
        return json.dumps(asdict(self), default=lambda path: str(path.expanduser().resolve()))

    @classmethod
    def from_text(cls, text: str) -> Policy:
        fields = json.loads(text)
        return cls(**fields | {"data_dir": fields["data_dir"] and Path(fields["data_dir"])})


DEFAULT_POLICY = Policy()
in_force: ContextVar[Policy] = ContextVar("in_force", default=DEFAULT_POLICY)
"""The policy of this process, for the code that reads an upload."""
