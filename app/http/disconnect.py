"""Work that is only wanted while its client waits."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import Receive

T = TypeVar("T")


async def cancel_on_disconnect(receive: Receive, work: Awaitable[T]) -> T:
    """Cancels `work` if the client leaves first. The body has been read, so that is the only message to come."""
    task, gone = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        gone.cancel()
        if task.cancel():
            await asyncio.wait([task])  # it cleans up before its caller does
    if task.cancelled():
        raise ClientDisconnect
    return task.result()
