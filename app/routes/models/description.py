"""A stored model as JSON, with a warning for each version that would break the clients of the previous version."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from engine.errors import GraphferryError
from engine.processing.plan import Processing
from engine.registry.registry import ModelRegistry
from engine.store.reader import StoredModel, StoreReader
from engine.tensors.ports import Axis, TensorSpec

_MAX_CHANGES = 4
_INTERNAL = ("call", "restriction", "state_plan", "devices")
"""Not shown as stored. A converter must not be able to claim that a device was checked."""


def model_json(
    registry: ModelRegistry, model: StoredModel, reference: str | None = None, *, graph: bool = True
) -> dict[str, Any]:
    store = registry.store
    description = {key: value for key, value in model.description(graph=graph).items() if key not in _INTERNAL}
    description.setdefault("precision", "float32")
    description.setdefault("metadata", {})
    if "processing" in description:
        description["processing"] = model.processing.summary()
    if withdrawal := model.withdrawal:
        description["verification"] = {"status": "withdrawn", "runs": 0, "detail": withdrawal.detail}
    if "batching" in description:
        has_stages = model.servable.has_stages
        description["batching"] |= {"enabled": model.servable.batchable or has_stages, "across_lengths": has_stages}
    if model.state:
        description["state"] = model.state
        description.get("batching", {})["across_sequences"] = model.servable.merges_sequences
    if checks := registry.pool.device_checks.of(model.servable.key):
        description["devices"] = [{key: text for key, text in check._asdict().items() if text} for check in checks]
    description["warnings"] = [*description.get("warnings", ()), *signature_warnings(store, model.id, reference)]
    names = store.names(model.id)
    pins = {name: store.default_version(name) for name in (each.partition(":")[0] for each in names)}
    if pinned := {name: version for name, version in pins.items() if version is not None}:
        description["default_versions"] = pinned
    return {"id": model.id, "names": names, **description}


def signature_warnings(store: StoreReader, model_id: str, asked: str | None) -> list[dict[str, str]]:
    """For the name or `name:version` that was `asked` for or, if the model has no such name, for all of its names."""
    names, warnings = store.names(model_id), []
    for reference in [each for each in names if asked in (each, each.partition(":")[0])][-1:] or names:
        name, _, version = reference.partition(":")
        if not (earlier := [number for number in store.versions(name) if number < int(version)]):
            continue
        previous = f"{name}:{earlier[-1]}"
        with suppress(GraphferryError):  # a model that cannot be read has no signature to compare
            if changes := _changes(store.find(previous), store.find(reference))[:_MAX_CHANGES]:
                detail = (
                    f"{reference} does not fit the clients of {previous}: {'; '.join(changes)}. They can ask for "
                    f"{previous}, or PATCH /models/{name} can make it the default_version."
                )
                warnings.append({"code": "signature_changed", "detail": detail})
    return warnings


def _changes(old: StoredModel, new: StoredModel) -> list[str]:
    """As seen by clients of /infer, and by clients of /v2, where a Triton config's names apply."""
    sides = (
        (old.inputs, new.inputs, old.outputs, new.outputs),
        (old.v2_inputs, new.v2_inputs, old.v2_outputs, new.v2_outputs),
    )
    found = [change for ports in sides for change in (*_input_changes(*ports[:2]), *_output_changes(*ports[2:]))]
    return list(dict.fromkeys((*found, *_processing_changes(old.processing, new.processing))))


def _processing_changes(old: Processing, new: Processing) -> Iterator[str]:
    parts = {"text": "takes text", "image": "takes images", "pooling": "gives embeddings", "labels": "has labels"}
    yield from (f"it no longer {what}" for part, what in parts.items() if getattr(old, part) and not getattr(new, part))
    if old.pooling and new.pooling and old.pooling.dimensions != new.pooling.dimensions:
        yield f"its embeddings have {new.pooling.dimensions} dimensions, and not {old.pooling.dimensions}"


def _input_changes(old: Sequence[TensorSpec], new: Sequence[TensorSpec]) -> Iterator[str]:
    before, after = ({port.name: port for port in ports} for ports in (old, new))
    for port in old:
        if port.name not in after:
            yield f"input {port.name!r} is gone"
        elif not _covers(after[port.name], port):
            yield f"input {port} became {after[port.name]}"
    for port in new:
        if not port.optional and (port.name not in before or before[port.name].optional):
            yield f"input {port.name!r} is now required"
    tied: dict[str, Axis] = {}
    for port in new:
        if (earlier := before.get(port.name)) and port.shape and earlier.shape and _covers(port, earlier):
            for position, (axis, was) in enumerate(zip(port.shape, earlier.shape, strict=True)):
                identity = f"{port.name}[{position}]" if was is None else was
                if isinstance(axis, str) and tied.setdefault(axis, identity) != identity:
                    yield f"axis {position} of input {port.name!r} must now equal the other axes named {axis!r}"


def _output_changes(old: Sequence[TensorSpec], new: Sequence[TensorSpec]) -> Iterator[str]:
    after = {port.name: port for port in new}
    for port in old:
        if port.name not in after:
            yield f"output {port.name!r} is gone"
        elif not _has_type_of(after[port.name], port) or _shapes_differ(port, after[port.name]):
            yield f"output {port} became {after[port.name]}"
        elif after[port.name].optional and not port.optional:
            yield f"output {port.name!r} may now be absent"


def _has_type_of(port: TensorSpec, other: TensorSpec) -> bool:
    return (port.dtype, port.kind, port.key) == (other.dtype, other.kind, other.key)


def _covers(wide: TensorSpec, narrow: TensorSpec) -> bool:
    """Whether `wide` takes every tensor that `narrow` takes."""
    if not _has_type_of(wide, narrow) or wide.shape is None:
        return _has_type_of(wide, narrow)
    if narrow.shape is None or len(wide.shape) != len(narrow.shape):
        return False
    return all(not isinstance(axis, int) or axis == other for axis, other in zip(wide.shape, narrow.shape, strict=True))


def _shapes_differ(old: TensorSpec, new: TensorSpec) -> bool:
    """A free axis of an output depends on the inputs, so it does not count as different from a fixed one."""
    if old.shape is None or new.shape is None:
        return False
    return len(old.shape) != len(new.shape) or any(
        isinstance(was, int) and isinstance(axis, int) and was != axis
        for was, axis in zip(old.shape, new.shape, strict=True)
    )
