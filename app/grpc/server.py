"""The gRPC server, on the main process's event loop: its port, limits and shutdown."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

import grpc

from app.auth.access import Access
from app.dataplane.handler import DataPlane
from app.errors import bad_request
from app.grpc.calls import Calls
from app.grpc.service import InferenceService
from app.grpc.standard_services import StandardServices
from app.settings import HttpLimits
from engine.registry.registry import ModelRegistry

_IDLE_SECONDS, _STOP_SECONDS = 300, 1
_MAX_OPTION = 2**31 - 2


class GrpcServer:
    def __init__(
        self, dataplane: DataPlane, access: Access, registry: ModelRegistry, check_ready: Callable[[], None]
    ) -> None:
        self._calls = Calls(dataplane, access)
        service = InferenceService(self._calls, registry, check_ready)
        self._standard = StandardServices(self._calls, service.is_ready)
        handlers = [service.handler(), *self._standard.handlers()]
        self._server = grpc.aio.server(handlers=handlers, options=_options(dataplane.limits))
        self._health_task: asyncio.Task[None] | None = None

    def bind(self, ip: str, port: int) -> str:
        """Returns the address with its port, which the system picks if it is 0."""
        host = f"[{ip}]" if ":" in ip else ip
        try:
            return f"{host}:{self._server.add_insecure_port(f'{host}:{port}')}"
        except RuntimeError:
            raise bad_request(
                f"cannot listen on {host}:{port}: the port is in use, or not allowed. Choose another --grpc-port."
            ) from None

    async def start(self) -> None:
        self._health_task = asyncio.create_task(self._standard.keep_fresh())
        await self._server.start()

    async def drain(self) -> None:
        """Refuses new calls, other than health checks, and waits for the open ones."""
        await self._standard.health.enter_graceful_shutdown()
        await self._calls.drain()

    async def stop(self) -> None:
        if self._health_task:
            self._health_task.cancel()
        await self._server.stop(_STOP_SECONDS)


def _options(limits: HttpLimits) -> list[tuple[str, int]]:
    options = {
        "so_reuseport": 0,  # or two servers would share a port without an error
        # gRPC's own refusal names no setting and ends a stream, so it is kept for messages far past the limit.
        "max_receive_message_length": 2 * limits.max_body_mb << 20,
        "max_metadata_size": limits.max_header_kb << 10,
        "absolute_max_metadata_size": limits.max_header_kb << 10,
        "max_allowed_incoming_connections": limits.max_connections,
        "server.max_pending_requests": limits.max_connections,
        "server.max_pending_requests_hard_limit": limits.max_connections,
        "server_handshake_timeout_ms": limits.header_timeout * 1000,
        "max_connection_idle_ms": _IDLE_SECONDS * 1000,
        # By default, a client with keep-alive pings would be disconnected for sending too many.
        "keepalive_permit_without_calls": 1,
        "http2.min_ping_interval_without_data_ms": 1000,
    }
    return [(f"grpc.{name}", min(value, _MAX_OPTION)) for name, value in options.items()]
