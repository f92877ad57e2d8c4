"""The request codecs, for a model that exists only as its input specs."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from app.dataplane.offload import make_codecs
from app.dataplane.types import RequestMeta
from app.http.errors import status_of
from app.settings import HttpLimits
from engine.errors import GraphferryError
from engine.scheduler.types import Servable
from engine.store.reader import StoredModel
from engine.tensors.dtypes import DTYPES
from engine.tensors.ports import Datum, TensorSpec

MODELS = (
    *((TensorSpec("x", dtype, None),) for dtype in DTYPES if "complex" not in dtype),
    (TensorSpec("x", "float32", ("n", 2)), TensorSpec("y.a", "int64", ("n",), optional=True)),
    (TensorSpec("x", "float32", ("n", 2), "sequence"),),
    (TensorSpec("x", "float32", (), "map", key="int64"),),
    (TensorSpec("x", "int64", (), "map", key="string"),),
)
_CODECS = make_codecs(HttpLimits(max_body_mb=1, max_tensor_mb=1))


def number_of(dtype: str) -> bytes:
    """The byte that chooses the model with one tensor of that dtype."""
    return bytes([MODELS.index((TensorSpec("x", dtype, None),))])


def specs_of(choice: int) -> tuple[TensorSpec, ...]:
    return MODELS[choice % len(MODELS)]


@cache
def _store(ports: tuple[TensorSpec, ...]) -> Any:
    model = StoredModel("id", Path(), "", list(ports), list(ports), Servable("", "onnxruntime", {}, 0))
    return SimpleNamespace(find=lambda _: model, find_version=lambda _: (model, 1))


def decoded(ports: tuple[TensorSpec, ...], meta: RequestMeta, body: bytes) -> dict[str, Datum] | None:
    """The inputs, which must have the model's dtypes, or None if the body is refused, which must be with a 4xx."""
    try:
        inputs = _CODECS[meta.codec].decode(_store(ports), meta, body, False).inputs
    except GraphferryError as error:
        assert 400 <= status_of(error.code) < 500, error.detail
        return None
    for port in ports:
        value: Any = inputs.get(port.name, [])
        arrays = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else [value]
        assert all(array.dtype == DTYPES[port.dtype] for array in arrays)
    return inputs


def comparable(value: Any) -> Any:
    """Equal for values that are the same, NaN included."""
    if isinstance(value, dict):
        return [(key, comparable(item)) for key, item in value.items()]
    if isinstance(value, list):
        return list(map(comparable, value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, repr(value.ravel().tolist())
    return value
