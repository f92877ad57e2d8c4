"""The API's requests and replies, for the OpenAPI document. These classes parse and serialise nothing."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from pydantic import BaseModel, Field

from app.http.errors import MEDIA_TYPE, status_of
from engine.backends.base import BACKENDS
from engine.errors import Code
from engine.options import PROCESSING_FIELDS
from engine.store.publication import TEXT_FIELDS

Runtime: TypeAlias = Literal[tuple(BACKENDS)]  # type: ignore[valid-type]


class Port(BaseModel):
    name: str
    dtype: str = Field(examples=["float32"])
    shape: list[int | str | None] | None = Field(
        description="A number is a fixed axis and a string a free one. Null is unknown.", examples=[["batch", 4]]
    )
    kind: Literal["tensor", "sequence", "map"] = "tensor"
    optional: bool = False
    key: str | None = Field(None, description="The dtype of a map's keys.")
    role: Literal["state"] | None = Field(None, description="Send a state output back as the next call's input.")


class NodeSource(BaseModel):
    op: str = Field(examples=["aten::prelu"])
    module: str = Field(description="The module's path; empty for the top module.", examples=["act"])


class Node(BaseModel):
    name: str
    op_type: str
    domain: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = Field(description="`If` and `Loop` bodies nest here as graphs.")
    source: NodeSource | None = Field(description="Null in an ONNX upload.")


class Graph(BaseModel):
    opset: int | None = Field(description="Null under the `torch` runtime.")
    nodes: list[Node]
    initializers: list[Port] = Field(description="Names, dtypes and shapes only: never the weights.")
    values: list[Port]


class Source(BaseModel):
    format: Literal["torchscript", "onnx", "pt2"]
    sha256: str
    bytes: int


class Verification(BaseModel):
    """A conversion is compared with PyTorch, and an ONNX upload with the file as it was sent."""

    status: Literal["passed", "partial", "skipped", "withdrawn"] = Field(
        description="`skipped` is for a model that PyTorch runs. A `withdrawn` one was found wrong after it was stored."
    )
    runs: int
    unfinished: bool = Field(False, description="Probes were left out to save work. A repeated upload runs them.")
    max_abs_error: float | None = Field(None, description="Over the examples and the other sizes that were tried.")
    detail: str | None = Field(None, description="Why it is not `passed`.")


class ModelWarning(BaseModel):
    code: str = Field(examples=["axis_fixed", "training_mode", "kernel_corrected"])
    detail: str


class Batching(BaseModel):
    possible: bool = Field(description="Whether its rows were shown to be independent.")
    reason: str
    enabled: bool = Field(description="It is possible or works across lengths, and has not been turned off.")
    across_lengths: bool = Field(description="On the CPU, requests of different shapes share a run, with no padding.")
    across_sequences: bool | None = Field(None, description="With state: requests of different sequences share a run.")


class PrecisionError(BaseModel):
    """Against the float32 graph. The figures are null for a model whose results are random."""

    max_abs_error: float | None
    relative_error: float | None = Field(description="Root mean square, over that of the result, of the worst output.")
    mismatched: float | None = Field(description="The share of integers, flags, texts and shapes that changed.")
    machine: str | None = Field(None, description="For bfloat16: the instructions and OpenVINO that it was built for.")
    runs: int
    detail: str


class CpuNodes(BaseModel):
    op_type: str
    count: int
    reason: str


class CudaSupport(BaseModel):
    opset_supported: bool = Field(description="No operator lacks a CUDA kernel only because of the opset.")
    cpu_nodes: list[CpuNodes] = Field(description="What a GPU worker has to run on the CPU.")


class DeviceCheck(BaseModel):
    device: str = Field(description="A kind of GPU.", examples=["NVIDIA L4, CUDA 13.0"])
    status: Literal["passed", "partial", "failed", "unchecked"] = Field(description="If `failed`, the CPU serves it.")
    detail: str | None = None


class TextInput(BaseModel):
    max_tokens: int | None = Field(description="Null if no limit is known.")


class ImageInput(BaseModel):
    size: list[int] | None = Field(description="The height and width that the model gets, unless they vary.")


class ModelProcessing(BaseModel):
    """A part that the model does not have is left out."""

    text: TextInput | None = None
    image: ImageInput | None = None
    pooling: Literal["mean", "cls", "last", "model"] | None = None
    dimensions: int | None = Field(None, description="Of an embedding.")
    labels: int | None = Field(None, description="How many there are.")
    scores: Literal["softmax", "sigmoid", "none"] | None = Field(None, description="What turns outputs into scores.")


class ModelSummary(BaseModel):
    id: str = Field(examples=["9f2c41d07be35a68"])
    names: list[str] = Field(examples=[["mlp:1"]])
    default_versions: dict[str, int] | None = Field(None, description="The pinned version of each name that has one.")
    runtime: Runtime
    source: Source
    inputs: list[Port]
    outputs: list[Port]
    constraints: list[str] = Field(description="Further conditions on the free axes.", examples=[["sequence <= 512"]])
    verification: Verification
    precision: Literal["float32", "tf32", "float16", "bfloat16", "int8"]
    precision_error: PrecisionError | None = None
    warnings: list[ModelWarning]
    metadata: dict[str, str] = Field(description="PyTorch's extra files, or ONNX's `metadata_props`: text by name.")
    processing: ModelProcessing | None = None
    state: dict[str, str] | None = Field(None, description="Each input that a sequence carries, and its output.")
    gradient: bool = Field(False, description="It is another model's gradient.")
    batching: Batching | None = None
    cuda: CudaSupport | None = None
    devices: list[DeviceCheck] | None = Field(None, description="Its checks on GPUs, since the server started.")
    revision: str = Field(description="Of the converter that made it.")


class Model(ModelSummary):
    graph: Graph


class ModelList(BaseModel):
    models: list[ModelSummary]


class Tensor(BaseModel):
    dtype: str = Field(examples=["float32"])
    shape: list[int] = Field(examples=[[1, 3]])
    data: Any = Field(
        description='Nested lists. Non-finite values are "NaN", "Infinity" and "-Infinity".',
        examples=[[[0.2, 0.5, 0.3]]],
    )


class Label(BaseModel):
    label: str
    index: int
    score: float | Literal["NaN", "Infinity", "-Infinity"]


class Inference(BaseModel):
    model: str = Field(description="The model's id.")
    runtime: Runtime
    device: str = Field(description="Where it really ran.", examples=["cpu", "cuda:0"])
    outputs: dict[str, Tensor | list[Any] | dict[str, Any] | None]
    top: list[list[Label]] | None = Field(None, description="If the model has labels: the best of each row.")


class FormInference(Inference):
    """The reply to a multipart request."""

    warnings: list[ModelWarning] | None = Field(None, description="The model's warnings, if it has any.")


class Operator(BaseModel):
    op: str = Field(examples=["aten::prelu"])
    by: Literal["rule", "decomposition"]


class OperatorList(BaseModel):
    ops: list[Operator]


class Health(BaseModel):
    status: Literal["ok"]


def _property(kind: str | list[str], description: str, **keywords: Any) -> dict[str, Any]:
    return {"type": kind, **keywords, "description": description}


def _text_field(field: dict[str, Any]) -> dict[str, Any]:
    schema = {"type": "integer" if field["type"] is int else "string", **field.get("schema", {})}
    if field["choices"]:
        schema["enum"] = ["", *field["choices"]]
    # Without a default, Swagger UI would fill in and send a placeholder, or the first choice.
    return schema | {"default": "", "description": field["description"]}


_FILE = {"type": "string", "format": "binary"}
_MODEL_FILE = "TorchScript, .pt2 or ONNX, or a zip or .mar around one. `make run` writes examples/mlp.pt."
CONVERT_FIELDS = {
    "model": _FILE | {"description": _MODEL_FILE},
    "example": _property(
        "array", "Real arguments: .npz, .npy, CSV, or JSON like /infer's `inputs`.", items=_FILE, default=[]
    ),
    **{name: _FILE | {"description": description} for name, description in PROCESSING_FIELDS.items()},
    **{name: _text_field(field) for name, field in TEXT_FIELDS.items()},
}
_INPUTS = "An object of tensors by name or, for a model with one input, the tensor itself."
_TEXT, _IMAGES = (f"In place of `inputs`, for a model with a `{name}`." for name in ("tokenizer", "preprocessor"))
_TRUNCATE = "Cuts a text that is too long for the model, which is otherwise refused."
_TOP_K = "How many labels `top` has for each row; 5 by default."


def _form(fields: dict[str, Any], required: list[str]) -> dict[str, Any]:
    return {"multipart/form-data": {"schema": {"type": "object", "properties": fields, "required": required}}}


CONVERT_BODY = {"requestBody": {"required": True, "content": _form(CONVERT_FIELDS, ["model"])}}
NAMING_FIELDS = {
    "name": _property("string", TEXT_FIELDS["name"]["description"]),
    "unique_name": _property("boolean", TEXT_FIELDS["unique_name"]["description"]),
}
_CHANGE = {
    "type": "object",
    "minProperties": 1,
    "additionalProperties": False,
    "properties": {
        "batching": {"type": "boolean"},
        "default_version": _property(["integer", "null"], "What the bare name means; null is the newest."),
        **NAMING_FIELDS,
    },
}
_CHANGES = {
    "pin": {"summary": "Pin a version", "value": {"default_version": 1}},
    "name": {"summary": "Add a name", "value": {"name": "backup", "unique_name": True}},
    "batching": {"summary": "Turn batching off", "value": {"batching": False}},
}
CHANGE_BODY = {
    "requestBody": {"required": True, "content": {"application/json": {"schema": _CHANGE, "examples": _CHANGES}}}
}
_SEQUENCE = {
    "type": "object",
    "description": "Makes it part of a sequence, whose state the server keeps.",
    "required": ["id"],
    "additionalProperties": False,
    "properties": {"id": {"type": ["string", "integer"]}, "start": {"type": "boolean"}, "end": {"type": "boolean"}},
}
_INFER_JSON = {
    "schema": {
        "type": "object",
        "required": ["model"],
        "anyOf": [{"required": [name]} for name in ("inputs", "text", "images", "sequence")],
        "additionalProperties": False,
        "properties": {
            "model": {"type": "string", "description": "An id, a name (its default version), or `name:version`."},
            "inputs": {
                "description": f"{_INPUTS} A tensor is a nested list, or an object with `dtype`, `shape` and `data`."
            },
            "text": _property(["string", "array"], f"{_TEXT} A string, a list of strings, or a list of pairs."),
            "images": _property(["string", "array"], f"{_IMAGES} One file as base64, or a list of those."),
            "sequence": _SEQUENCE,
            "truncate": _property("boolean", _TRUNCATE),
            "top_k": _property("integer", _TOP_K, minimum=1),
            "outputs": _property("array", "The outputs wanted; all by default.", items={"type": "string"}),
            "timeout": {"type": "number", "description": "The seconds that it may wait for a worker."},
        },
    },
    "examples": {
        "lists": {
            "summary": "Nested lists (convert examples/mlp.pt first)",
            "value": {"model": "mlp", "inputs": {"x": [[1, 2, 3, 4]]}},
        },
        "flat": {
            "summary": "Flat data with a shape",
            "value": {
                "model": "mlp",
                "inputs": {"x": {"dtype": "float32", "shape": [2, 4], "data": [1, 2, 3, 4, 5, 6, 7, 8]}},
            },
        },
        "text": {"summary": "Text, for a model with a tokenizer", "value": {"model": "minilm", "text": "A fine film."}},
    },
}
INFER_FIELDS = {
    "stored_model": _property("string", "In place of `model`: an id, a name, or `name:version`.", default=""),
    "model": _FILE | {"description": f"A file to convert, or as text a stored model. {_MODEL_FILE}"},
    "inputs": _FILE | {"description": f"{_INPUTS} An .npz, .npy, CSV or JSON file, or JSON as text."},
    "inputs_json": _property("string", "In place of `inputs`: up to 1 MiB, such as `[[1, 2, 3, 4]]`.", default=""),
    "text": _property("array", _TEXT, items={"type": "string"}, default=[]),
    "image": _property("array", _IMAGES, items=_FILE, default=[]),
    "truncate": _property("string", _TRUNCATE, enum=["", "true", "false"], default=""),
    "top_k": _property("string", _TOP_K, default=""),
    "outputs": {"type": "string", "default": "", "description": "The outputs wanted, as a JSON list."},
}
INFER_FIELDS |= {name: field for name, field in CONVERT_FIELDS.items() if name != "model"}
TEXT_ALIASES = {"stored_model": "model", "inputs_json": "inputs"}
"""`model` and `inputs` take a file or text, but a field of a form such as Swagger UI's is only ever one of the two."""
INFER_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/json": _INFER_JSON, **_form(INFER_FIELDS, [])},
    }
}

PROBLEM = {
    "type": "object",
    "required": ["status", "title", "code", "detail"],
    "properties": {
        "status": {"type": "integer"},
        "title": {"type": "string"},
        "code": {"type": "string", "enum": [code.value for code in Code]},
        "detail": {"type": "string", "description": "The cause and the remedy."},
        "unsupported": _property("array", "With `unsupported_op`: every such operator.", items={"type": "object"}),
        "mismatch": _property("object", "With `verification_failed`: the operator, the probe and both values."),
        "field": _property("string", "The processing field of `/convert` that is at fault, if one is."),
        "snippet": _property("string", "With `not_a_model`: the remedy's code. `FILE` stands for the file's name."),
        "misfit": _property("boolean", "With `field`: it is sound, but does not suit this model."),
        "arguments": _property("array", "With `inputs_required`.", items={"type": "object"}),
        "signature": _property("array", "With `inputs_required`: one to fill in.", items={"type": "object"}),
    },
}


def problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {
        status: {
            "description": ", ".join(f"`{code}`" for code in Code if status_of(code) == status),
            "content": content,
        }
        for status in statuses
    }
