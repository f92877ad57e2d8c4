"""The requests that a benchmark sends: the user's inputs or synthetic ones, encoded once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from app.cli.errors import usage
from app.dataplane.codecs.oip_tensors import DATATYPES, is_expressible, write_binary
from engine.optimise.samples import Sampler
from engine.tensors.files import read_arguments
from engine.tensors.json_in import read_inputs
from engine.tensors.json_out import write_datum
from engine.tensors.ports import Datum, TensorSpec, check_shapes

Feed = Mapping[str, Datum]


class Request(NamedTuple):
    path: str
    headers: dict[str, str]
    body: bytes


def feeds_of(model: Mapping[str, Any], files: Sequence[bytes]) -> list[Feed]:
    """One for each file, or else one synthetic row."""
    specs = _specs(model, "inputs")
    if not files:
        specs = [spec for spec in specs if not spec.optional]
        if other := next((spec for spec in specs if spec.kind != "tensor" or spec.shape is None), None):
            raise usage(f"No synthetic value can be made for input {other.name!r}. Pass --example inputs.npz.")
        return [Sampler(specs, []).draw(1)]
    feeds: list[Feed] = []
    for content in files:
        feeds.append(read_inputs(specs, read_arguments(content, [spec.name for spec in specs], "The inputs")))
        check_shapes(specs, feeds[-1])
    return feeds


def shapes_of(feed: Feed) -> dict[str, list[int] | None]:
    return {name: list(value.shape) if isinstance(value, np.ndarray) else None for name, value in feed.items()}


def encode(model: Mapping[str, Any], feed: Feed) -> Request:
    """Binary tensors on `/v2`, which is the quickest form. JSON on `/infer` if the model has lists or maps."""
    specs = _specs(model, "inputs")
    if not all(map(is_expressible, (*specs, *_specs(model, "outputs")))):
        inputs = {name: write_datum(value) for name, value in feed.items()}
        body = orjson.dumps({"model": model["id"], "inputs": inputs})
        return Request("/infer", {"Content-Type": "application/json"}, body)
    entries, blocks = [], []
    for spec in specs:
        if isinstance(array := feed.get(spec.name), np.ndarray):
            blocks.append(block := bytes(write_binary(array)))
            entry = {"name": spec.name, "datatype": DATATYPES[spec.dtype], "shape": array.shape}
            entries.append(entry | {"parameters": {"binary_data_size": len(block)}})
    head = orjson.dumps({"inputs": entries, "parameters": {"binary_data_output": True}})
    headers = {"Content-Type": "application/octet-stream", "Inference-Header-Content-Length": str(len(head))}
    return Request(f"/v2/models/{model['id']}/infer", headers, b"".join([head, *blocks]))


def _specs(model: Mapping[str, Any], side: str) -> list[TensorSpec]:
    return [TensorSpec.from_json(entry) for entry in model[side]]
