"""How long a client may keep a connection waiting. A timer for each request would be dear, so this is polled."""

from __future__ import annotations

import fcntl
import sys
import termios
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from app.settings import HttpLimits


class Wait(Enum):
    """What the client has yet to do."""

    HEAD = auto()
    BODY = auto()
    REFUSED_BODY = auto()
    """To finish a body that has been answered already. Many clients read nothing until they have."""
    REPLY = auto()


class Patience:
    """A second's waiting uses one second up, and each `min_bytes_per_second` that moves gives one back."""

    def __init__(self, config: HttpLimits) -> None:
        self._config = config
        self.wait: Wait | None = None
        """Setting it to None starts afresh."""
        self._position = 0
        self._used = 0.0

    def runs_out(self, wait: Wait | None, position: int) -> bool:
        """Called once a second. `position` changes by the bytes that move."""
        config, moved, self._position = self._config, abs(position - self._position), position
        if wait is not self.wait or wait is None:
            self.wait, self._used = wait, 0
            return False
        earned = moved / config.min_bytes_per_second if wait in (Wait.BODY, Wait.REPLY) else 0
        self._used = max(0, self._used + 1 - earned)
        return self._used >= (config.header_timeout if wait is Wait.HEAD else config.body_timeout)


def unsent(transport: Any) -> int:
    """With the kernel's part, which holds megabytes and so would hide a slow reader's progress."""
    size: int = transport.get_write_buffer_size()
    with suppress(OSError, ValueError):
        queued = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
        size += int.from_bytes(queued, sys.byteorder)
    return size
