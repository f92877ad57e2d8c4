"""The gRPC server, on the main process's event loop: its port, limits, health service, reflection and shutdown."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from app.auth.access import Access
from app.dataplane.codecs.oip_grpc.messages import POOL, SERVICE
from app.dataplane.handler import DataPlane
from app.errors import bad_request
from app.grpc.calls import Calls
from app.grpc.service import InferenceService
from app.settings import HttpLimits
from engine.registry.registry import ModelRegistry

_HEALTH_SECONDS, _IDLE_SECONDS, _STOP_SECONDS = 0.25, 300, 1
_MAX_OPTION = 2**31 - 2


class GrpcServer:
    def __init__(
        self, dataplane: DataPlane, access: Access, registry: ModelRegistry, check_ready: Callable[[], None]
    ) -> None:
        self._calls = Calls(dataplane, access)
        service = InferenceService(self._calls, registry, check_ready)
        self._server = grpc.aio.server(handlers=[service.handler()], options=_options(dataplane.limits))
        self._health = _Health(service.is_ready)
        self._health_task: asyncio.Task[None] | None = None
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        for module in (health_pb2, reflection_pb2):
            POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
        names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server, POOL)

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
        self._health_task = asyncio.create_task(self._health.keep_fresh())
        await self._server.start()

    async def drain(self) -> None:
        """Refuses new calls, other than health checks, and waits for the open ones."""
        await self._health.enter_graceful_shutdown()
        await self._calls.drain()

    async def stop(self) -> None:
        if self._health_task:
            self._health_task.cancel()
        await self._server.stop(_STOP_SECONDS)


class _Health(health.aio.HealthServicer):  # type: ignore[name-defined, misc]
    """Serving whenever `/readyz` is 200."""

    def __init__(self, is_ready: Callable[[], bool]) -> None:
        super().__init__()
        self._is_ready = is_ready

    async def Check(self, request: Any, context: Any) -> Any:
        await self._refresh()
        return await super().Check(request, context)

    async def keep_fresh(self) -> None:
        """For the clients that watch."""
        while True:
            await self._refresh()
            await asyncio.sleep(_HEALTH_SECONDS)

    async def _refresh(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in (health.OVERALL_HEALTH, SERVICE.full_name):
            await self.set(name, statuses.SERVING if self._is_ready() else statuses.NOT_SERVING)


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
