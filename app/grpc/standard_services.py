"""gRPC's standard health and reflection services. Like `/readyz` and `/openapi.json`, they need no key."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from app.dataplane.codecs.oip_grpc.messages import POOL, SERVICE, malformed
from app.grpc.calls import Calls, set_error
from engine.errors import GraphferryError

_REFRESH_SECONDS = 0.25
_Status = health_pb2.HealthCheckResponse


class StandardServices:
    """The libraries' servicers, given their messages by `Calls.read_public`."""

    def __init__(self, calls: Calls, is_ready: Callable[[], bool]) -> None:
        self._calls, self._is_ready = calls, is_ready
        self.health = health.aio.HealthServicer()
        for module in (health_pb2, reflection_pb2):
            POOL.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
        names = [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME]
        self._reflection: Any = reflection.aio.ReflectionServicer(names, POOL)  # its type stubs are wrong

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        checks: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Check": grpc.stream_unary_rpc_method_handler(self._check, None, _Status.SerializeToString),
            "Watch": grpc.stream_stream_rpc_method_handler(self._watch, None, _Status.SerializeToString),
        }
        reflects: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "ServerReflectionInfo": grpc.stream_stream_rpc_method_handler(self._reflect)
        }
        return [
            grpc.method_handlers_generic_handler(health.SERVICE_NAME, checks),
            grpc.method_handlers_generic_handler(reflection.SERVICE_NAME, reflects),
        ]

    async def keep_fresh(self) -> None:
        """For the clients that watch."""
        while True:
            await self._refresh()
            await asyncio.sleep(_REFRESH_SECONDS)

    async def _refresh(self) -> None:
        for name in (health.OVERALL_HEALTH, SERVICE.full_name):
            await self.health.set(name, _Status.SERVING if self._is_ready() else _Status.NOT_SERVING)

    async def _check(self, _: object, context: Any) -> Any:
        async for request in self._requests(health_pb2.HealthCheckRequest, context):
            await self._refresh()
            return await self.health.Check(request, context)
        return _Status()

    async def _watch(self, _: object, context: Any) -> None:
        async for request in self._requests(health_pb2.HealthCheckRequest, context):
            await self.health.Watch(request, context)

    async def _reflect(self, _: object, context: Any) -> None:
        requests = self._requests(reflection_pb2.ServerReflectionRequest, context)
        async for response in self._reflection.ServerReflectionInfo(requests, context):
            await context.write(response.SerializeToString())

    async def _requests(self, kind: Any, context: Any) -> AsyncIterator[Any]:
        """After an error there are no more, and the call's status is set."""
        try:
            while (message := await self._calls.read_public(context)) is not None:
                yield kind.FromString(message)
        except DecodeError:
            set_error(context, malformed(kind.__name__))
        except GraphferryError as error:
            set_error(context, error)
