"""From an uploaded form to a stored model, and from a stored model to its JSON."""

from __future__ import annotations

from typing import Any

from app.http.errors import bad_request
from app.routes.models.signatures import signature_warnings
from app.routes.multipart import Form
from engine.errors import excerpt
from engine.options import Options, parse_signature
from engine.registry.registry import ModelRegistry, Publication
from engine.store.folder import BuildSpec, ModelFolder
from engine.store.names import check_name
from engine.store.reader import StoredModel
from engine.store.store import Store
from engine.tensors.json_in import parse_json

CONVERT_FIELDS = ("model", "example", "signature", "name", "opset", "runtime", "method", "precision", "batching")
RUNTIMES = ("onnxruntime", "torch", "auto")
PRECISIONS = ("float32", "tf32", "float16", "int8")
_PRECISION_ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16"}
_SWITCH = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}


def check_form(form: Form, runtime: str = "onnxruntime") -> tuple[BuildSpec, Publication]:
    """`runtime` holds unless the form names one."""
    if form.model_sha256 is None:
        got = f"the text {excerpt(text)}" if (text := form.text("model")) else "none"
        raise bad_request(f"Expected a file in the field 'model', but got {got}. With curl, use -F model=@model.pt.")
    name = form.text("name")
    options = _options(form, runtime)
    batching = (form.text("batching") or "").lower()
    if batching and batching not in _SWITCH:
        raise bad_request(f"'batching' must be true or false, not {excerpt(batching)}.")
    if name:
        check_name(name)
    return BuildSpec(form.model_sha256, form.example_sha256s, options), Publication(name, _SWITCH.get(batching))


async def convert_form(registry: ModelRegistry, form: Form, staged: ModelFolder) -> StoredModel:
    order, publication = check_form(form)
    return await registry.add(order, staged, publication)


def _options(form: Form, default_runtime: str) -> Options:
    runtime, opset, method = (form.text("runtime") or default_runtime).lower(), form.text("opset"), form.text("method")
    if runtime not in RUNTIMES:
        raise bad_request(f"'runtime' must be onnxruntime, torch or auto, not {excerpt(runtime)}.")
    if method and not method.isidentifier():
        raise bad_request(f"'method' must be the name of a method, such as forward, not {excerpt(method)}.")
    if opset and not (opset.isascii() and opset.isdecimal() and len(opset) < 4 and int(opset)):
        raise bad_request(f"'opset' must be a whole number such as 21, not {excerpt(opset)}.")
    signature = parse_json(form.fields["signature"], "'signature'") if form.text("signature") else []
    return Options(
        parse_signature(signature),
        int(opset) if opset else None,
        None if method == "forward" else method,
        None if runtime == "onnxruntime" else runtime,
        _precision(form),
    )


def _precision(form: Form) -> str | None:
    given = (form.text("precision") or "float32").lower()
    precision = _PRECISION_ALIASES.get(given, given)
    if precision not in PRECISIONS:
        raise bad_request(f"'precision' must be float32, tf32, float16 or int8, not {excerpt(given)}.")
    return None if precision == "float32" else precision


def model_json(store: Store, model: StoredModel, reference: str | None = None, *, graph: bool = True) -> dict[str, Any]:
    """If it was asked for by a name, the warnings about its other names are left out."""
    hidden = ("call",) if graph else ("call", "graph")
    description = {key: value for key, value in model.description(graph=graph).items() if key not in hidden}
    description.setdefault("precision", "float32")
    if withdrawal := model.withdrawal:
        description["verification"] = {"status": "withdrawn", "runs": 0, "detail": withdrawal.detail}
    if "batching" in description:
        description["batching"]["enabled"] = model.servable.batchable
    names = store.names(model.id)
    asked = [each for each in names if reference in (each, each.partition(":")[0])][-1:]
    description["warnings"] = [*description.get("warnings", ()), *signature_warnings(store, asked or names)]
    pins = {name: store.default_version(name) for name in (each.partition(":")[0] for each in names)}
    if pinned := {name: version for name, version in pins.items() if version is not None}:
        description["default_versions"] = pinned
    return {"id": model.id, "names": names, **description}
