"""The methods of `inference.GRPCInferenceService`, and the key that each needs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
import orjson
from google.protobuf.json_format import Parse

from app.auth.access import is_public
from app.dataplane import oip_service
from app.dataplane.codecs.oip_grpc.messages import SERVICE, message_class, parse
from app.dataplane.memory_budget import check_body_size
from app.grpc.calls import Call, Calls, Context, Method, UnimplementedError, set_error
from app.grpc.inference import InferenceStream, infer
from app.telemetry.access_log import RequestContext, RouteLabel
from engine.errors import GraphferryError
from engine.registry.registry import ModelRegistry

_PUBLIC, _INFER_KEY = ("GET", "/v2/health/live"), ("GET", "/v2")
_FULL_KEY = "POST", "/v2/repository/models/{name}/load"
_UNIMPLEMENTED = {
    **{
        f"{kind}SharedMemory{action}": "Shared memory is not supported. Send the tensors in the request."
        for kind in ("System", "Cuda")
        for action in ("Status", "Register", "Unregister")
    },
    "TraceSetting": "Tracing is not supported. ModelStatistics and GET /metrics have the times of requests.",
    "LogSettings": "The log cannot be changed while the server runs. Start it with --log-requests.",
}
_ROUTES = {
    **dict.fromkeys(("ServerLive", "ServerReady"), _PUBLIC),
    **dict.fromkeys(("ServerMetadata", "ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics"), _INFER_KEY),
    **dict.fromkeys(("ModelInfer", "ModelStreamInfer", "RepositoryIndex", *_UNIMPLEMENTED), _INFER_KEY),
}
"""An HTTP route that needs the same key. A method that is not listed needs a full key."""
_Respond = Callable[[Call, bytes, RequestContext], Awaitable[bytes]]


class InferenceService:
    def __init__(self, calls: Calls, registry: ModelRegistry, check_ready: Callable[[], None]) -> None:
        self._calls, self._registry, self._check_ready = calls, registry, check_ready

    def is_ready(self) -> bool:
        return _passes(self._check_ready)

    def handler(self) -> grpc.GenericRpcHandler:
        responders: dict[str, _Respond] = {name: partial(self._manage, name) for name in SERVICE.methods_by_name}
        responders |= {name: partial(_refuse, detail) for name, detail in _UNIMPLEMENTED.items()}
        responders["ModelInfer"] = _infer
        handlers = {name: self._unary(_method(name), respond) for name, respond in responders.items()}
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)

    def _unary(self, method: Method, respond: _Respond) -> grpc.RpcMethodHandler[Any, Any]:
        """It claims to take a stream, which is the same on the wire, so that the key is checked before the read."""

        async def handle(_: object, grpc_context: Context) -> bytes:
            call = Call(self._calls, method, grpc_context)
            try:
                with call.request() as (context, reservation):
                    call.admit()
                    body = await call.read()
                    call.hold(reservation, body)
                    response = await respond(call, body, context)
            except GraphferryError as error:
                set_error(grpc_context, error)
                return b""
            grpc_context.set_trailing_metadata((("x-request-id", context.request_id.decode()),))
            return response

        return grpc.stream_unary_rpc_method_handler(handle)

    async def _stream(self, _: object, grpc_context: Context) -> None:
        call = Call(self._calls, _method("ModelStreamInfer"), grpc_context)
        try:
            try:
                call.admit()
            except GraphferryError:
                with call.request():  # a stream is otherwise logged by its requests
                    raise
            await InferenceStream(call).run()
        except GraphferryError as error:
            set_error(grpc_context, error)

    async def _manage(self, method: str, call: Call, body: bytes, context: RequestContext) -> bytes:
        check_body_size(len(body), 1, None)
        fields = await self._answer(method, parse(f"{method}Request", body))
        response: bytes = Parse(orjson.dumps(fields), message_class(f"{method}Response")()).SerializeToString()
        return response

    async def _answer(self, method: str, request: Any) -> dict[str, Any]:
        registry, version = self._registry, getattr(request, "version", None) or None
        match method:
            case "ServerLive":
                return {"live": True}
            case "ServerReady":
                return {"ready": self.is_ready()}
            case "ServerMetadata":
                return oip_service.server_metadata()
            case "ModelReady":
                return {"ready": _passes(partial(oip_service.check_model_ready, registry, request.name, version))}
            case "ModelMetadata":
                return oip_service.model_metadata(registry, request.name, version)
            case "ModelConfig":
                return {"config": oip_service.model_configuration(registry, request.name, version)}
            case "ModelStatistics":
                return oip_service.statistics(registry, request.name, version)
            case "RepositoryIndex":
                return {"models": oip_service.repository_index(registry, request.ready)}
            case "RepositoryModelLoad":
                build_guard = self._calls.dataplane.build_guard
                await oip_service.load_model(registry, build_guard, request.model_name, bool(request.parameters))
            case "RepositoryModelUnload":
                oip_service.unload_model(registry, request.model_name)
        return {}


def _method(name: str) -> Method:
    path, route = f"/{SERVICE.full_name}/{name}", _ROUTES.get(name, _FULL_KEY)
    return Method(RouteLabel("POST", path, path), route, is_public(*route))


def _passes(check: Callable[[], None]) -> bool:
    try:
        check()
    except GraphferryError:
        return False
    return True


async def _infer(call: Call, body: bytes, context: RequestContext) -> bytes:
    return b"".join(await infer(call, body, context))


async def _refuse(detail: str, *_: object) -> bytes:
    raise UnimplementedError(detail)
