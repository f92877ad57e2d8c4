"""The route that makes a gradient model: the same source and examples, stored with other options."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Request
from starlette.responses import Response

from app.errors import bad_request
from app.http.asgi import cancel_on_disconnect
from app.routes import schemas
from app.routes.core import Reference, json_object, json_response, read_naming, registry_of, usable_model
from app.routes.models.description import model_json
from app.routes.schemas import problems
from engine.errors import Code, GraphferryError, excerpt
from engine.options import Options
from engine.store.folder import BuildSpec
from engine.store.reader import StoredModel
from engine.tensors.ports import TensorSpec

router = APIRouter()
_NAMES = {"type": "array", "items": {"type": "string"}, "minItems": 1}
_FIELDS = {
    "inputs": _NAMES | {"description": "The inputs to give the gradient for; all floating-point ones by default."},
    "outputs": _NAMES | {"description": "The outputs to differentiate; all floating-point ones by default."},
    **schemas.NAMING_FIELDS,
}
_SCHEMA = {"type": "object", "additionalProperties": False, "properties": _FIELDS}
_BODY = {"requestBody": {"required": False, "content": {"application/json": {"schema": _SCHEMA, "example": {}}}}}


@router.post(
    "/models/{ref}/gradient", tags=["models"], response_model=schemas.Model,
    responses=problems(400, 404, 413, 422, 503, 504, 507), openapi_extra=_BODY,
)  # fmt: skip
async def make_gradient(request: Request, ref: Reference) -> Response:
    """Stores a model that takes this one's inputs and a gradient for each output, and gives one for each input."""
    fields, registry = await json_object(request), registry_of(request)
    if unknown := fields.keys() - _FIELDS.keys():
        raise bad_request(f"The field {excerpt(min(unknown))} is unknown. The fields are {', '.join(_FIELDS)}.")
    publication = read_naming(fields)
    async with registry.store.staging() as staged:
        original = await usable_model(request, ref)
        folder = registry.store.folder(original.id)
        stored = folder.read_request()
        options = _options(original, Options.from_json(stored["options"]), fields)
        folder.link_upload(staged)
        for path in staged.processing_files():  # a gradient model takes and gives only tensors
            path.unlink()
        spec = BuildSpec(stored["sha256"], stored["examples"], options)
        model = await cancel_on_disconnect(request.receive, registry.add(spec, staged, publication))
    return json_response(model_json(registry, model, publication.name))


def _options(original: StoredModel, options: Options, fields: dict[str, Any]) -> Options:
    """The gradient model's options. The original's runtime and precision do not affect it."""
    if original.description(graph=False)["source"]["format"] == "onnx":
        raise GraphferryError(
            Code.INVALID_MODEL,
            "A gradient is made by PyTorch's autograd, and this model was uploaded as ONNX. "
            "Convert the TorchScript or .pt2 file that it came from, and ask for the gradient of that.",
        )
    if options.gradient:
        raise GraphferryError(
            Code.INVALID_MODEL, "This is a gradient model, and second derivatives are not made. Name the original."
        )
    sides = {"inputs": original.inputs, "outputs": original.outputs}
    gradient = {side: _selected(side, fields.get(side), ports) for side, ports in sides.items()}
    return replace(options, runtime=None, precision=None, pooling=None, max_tokens=None, gradient=gradient)


def _selected(side: str, names: Any, ports: Sequence[TensorSpec]) -> list[str] | None:
    """The names in the model's order, or None for all of them, so that equivalent requests get the same id."""
    floats = [port.name for port in ports if "float" in port.dtype and port.role != "state"]
    if not floats:
        remedy = "For token ids, save a model that takes their embeddings" if side == "inputs" else "Return scores too"
        have = ", ".join(map(str, ports)) or "none"
        raise GraphferryError(
            Code.INVALID_MODEL, f"A gradient needs floating-point {side}, and this model's are {have}. {remedy}."
        )
    if names is None:
        return None
    names, choice = [names] if isinstance(names, str) else names, ", ".join(map(repr, floats))
    if not isinstance(names, list) or not names or not all(isinstance(name, str) for name in names):
        raise bad_request(f"'{side}' must be a list of one or more names. Choose among {choice}, or leave it out.")
    if others := [name for name in names if name not in floats]:
        port = next((port for port in ports if port.name == others[0]), None)
        what = f"is {port.role or port.dtype} and has no gradient" if port else f"is not among the model's {side}"
        raise bad_request(f"'{side}' has {excerpt(others[0])}, which {what}. Choose among {choice}.")
    return None if set(names) == set(floats) else [name for name in floats if name in names]
