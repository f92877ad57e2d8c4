"""What every gRPC call passes through: the key check, the limits, the access log and draining."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import grpc

from app.auth.access import Access, host_name
from app.auth.api_keys import sent_key
from app.dataplane.handler import DataPlane
from app.dataplane.memory_budget import Reservation, check_body_size
from app.errors import RETRYABLE, bad_request, shutting_down, to_api_error
from app.http.errors import status_of
from app.telemetry.access_log import CLIENT_LEFT, RequestContext, RouteLabel
from engine.errors import Code, GraphferryError
from engine.logs import REQUEST_ID

Context = grpc.aio.ServicerContext[bytes, bytes]
_STATUSES = {
    Code.UNAUTHORIZED: grpc.StatusCode.UNAUTHENTICATED,
    Code.FORBIDDEN: grpc.StatusCode.PERMISSION_DENIED,
    Code.MODEL_NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Code.TOO_LARGE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    **dict.fromkeys(
        (Code.MODEL_FAILED, Code.INVALID_MODEL, Code.LIMIT_EXCEEDED, Code.STORE_FULL, Code.INTERNAL_ERROR),
        grpc.StatusCode.INTERNAL,
    ),
    **dict.fromkeys(
        (*RETRYABLE, Code.TIMEOUT, Code.MODEL_QUARANTINED, Code.MODEL_WITHDRAWN, Code.MODEL_DAMAGED),
        grpc.StatusCode.UNAVAILABLE,
    ),
}
"""As in Triton, where it has the error. Any other code is INVALID_ARGUMENT."""
_MAX_DETAIL_BYTES = 2000
"""Percent-encoding may triple this, and clients begin to refuse trailers at 8 KiB."""
_MAX_PUBLIC_READS, _MAX_PUBLIC_BYTES = 8, 1 << 16
_PUBLIC_GRACE_SECONDS = 0.5
"""For a read that is to be ended. In a burst of calls, a message may come after the next calls have begun."""


class UnimplementedError(GraphferryError):
    def __init__(self, detail: str) -> None:
        super().__init__(Code.BAD_REQUEST, detail)


@dataclass(frozen=True)
class Method:
    label: RouteLabel
    http_route: tuple[str, str]
    """The HTTP method and path that need the same key."""
    is_public: bool


class Calls:
    """The state that all calls share."""

    def __init__(self, dataplane: DataPlane, access: Access) -> None:
        self.dataplane, self.access = dataplane, access
        self.draining: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        """Done once the server has begun to shut down."""
        self._open: set[asyncio.Task[Any]] = set()
        self._public_reads: dict[asyncio.Timeout, None] = {}
        """The oldest first."""

    def admit(self) -> None:
        """Counts the current call as open until its task ends, which is when its reply has been sent."""
        if self.draining.done():
            raise shutting_down()
        if len(self._open) >= (limit := self.dataplane.limits.max_connections):
            detail = f"The server has {limit} gRPC calls open. Retry shortly, or raise --max-connections."
            raise GraphferryError(Code.OVERLOADED, detail)
        task = asyncio.current_task()
        assert task
        self._open.add(task)
        task.add_done_callback(self._open.discard)

    async def read_public(self, context: Context) -> bytes | None:
        """The next message of a call that needs no key, or None after its last.

        gRPC tells a message's size only once it holds all of it, so few are read at a time. A new read ends the oldest,
        since otherwise slow clients could keep health checks out.
        """
        try:
            async with asyncio.timeout(self.dataplane.limits.body_timeout) as timeout:
                self._public_reads[timeout] = None
                if len(self._public_reads) > _MAX_PUBLIC_READS:
                    del self._public_reads[oldest := next(iter(self._public_reads))]
                    if not oldest.expired():
                        oldest.reschedule(asyncio.get_running_loop().time() + _PUBLIC_GRACE_SECONDS)
                try:
                    message = await context.read()
                finally:
                    self._public_reads.pop(timeout, None)
        except TimeoutError:
            raise GraphferryError(Code.TIMEOUT, "The call's message came too slowly. Send it again.") from None
        if isinstance(message, bytes) and len(message) > _MAX_PUBLIC_BYTES:
            raise GraphferryError(Code.TOO_LARGE, f"This call's message may have {_MAX_PUBLIC_BYTES} bytes. Send less.")
        return message if isinstance(message, bytes) else None

    async def drain(self) -> None:
        self.draining.set_result(None)
        if self._open:
            await asyncio.wait(self._open)


class Call:
    """One call, which for a stream has many requests."""

    __slots__ = ("_client", "_method", "calls", "context", "headers", "key")

    def __init__(self, calls: Calls, method: Method, context: Context) -> None:
        self.calls, self._method, self.context, self._client = calls, method, context, _address(context.peer())
        metadata = context.invocation_metadata() or ()
        self.headers = {name: value.encode() for name, value in metadata if isinstance(value, str)}
        self.key = ""
        """For `RequestMeta`, once the call is admitted."""

    def admit(self) -> None:
        # Browsers cannot speak gRPC, so the checks of the host name and the origin have nothing to guard against.
        access, headers = self.calls.access, {b"authorization": self.headers.get("authorization", b"")}
        access.check(*self._method.http_route, headers)
        self.key = sent_key(headers, (*access.full_keys, *access.infer_keys))
        if not self._method.is_public:
            self.calls.admit()

    @contextmanager
    def request(self) -> Iterator[tuple[RequestContext, Reservation]]:
        """Logs and counts a request, under the status that HTTP would give. Its errors become `GraphferryError`."""
        access_log, reservation = self.calls.dataplane.access_log, Reservation(self.calls.dataplane.memory_budget)
        context = access_log.begin(self._method.label, self.headers.get("x-request-id"), self._client)
        REQUEST_ID.set(context.request_id.decode())
        status, body = CLIENT_LEFT, b""
        try:
            yield context, reservation
            status = 200
        except Exception as failure:
            error = to_api_error(failure)
            status, body = status_of(error.code), b'"code":"%b"' % error.code.encode()
            raise error from None
        finally:
            reservation.hold(0)
            access_log.record(context, status, body)

    def hold(self, reservation: Reservation, body: bytes) -> None:
        check_body_size(len(body), self.calls.dataplane.limits.max_body_mb)
        reservation.hold(len(body))

    async def read(self) -> bytes:
        """The one message of a call that is not a stream."""
        message = await (self.calls.read_public(self.context) if self._method.is_public else self.context.read())
        if not isinstance(message, bytes):
            raise bad_request("The call ended without a whole message.")
        return message


def set_error(context: Context, error: GraphferryError) -> None:
    """Sets the status that the call ends with."""
    status = _STATUSES.get(error.code, grpc.StatusCode.INVALID_ARGUMENT)
    context.set_code(grpc.StatusCode.UNIMPLEMENTED if isinstance(error, UnimplementedError) else status)
    context.set_details(detail_of(error))
    context.set_trailing_metadata((("x-request-id", REQUEST_ID.get() or ""), ("x-error-code", error.code.value)))


def detail_of(error: GraphferryError) -> str:
    """Valid UTF-8 that fits in a trailer. The end of a long one is kept, since the remedy is there."""
    text, half = error.detail.encode(errors="replace"), _MAX_DETAIL_BYTES // 2
    if len(text) > _MAX_DETAIL_BYTES:
        text = b"%b ... %b" % (text[:half], text[-half:])
    return text.decode(errors="ignore")


@lru_cache(maxsize=1024)
def _address(peer: str) -> tuple[str, int]:
    """`peer` is like `ipv6:%5B::1%5D:50312`."""
    address = unquote(peer).partition(":")[2]
    port = address.rpartition(":")[2]
    return host_name(address), int(port) if port.isdigit() else 0
