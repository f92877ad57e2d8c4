"""The Open Inference Protocol's calls other than inference, for every transport. Replies are in their JSON form."""

from __future__ import annotations

from collections.abc import Iterator
from importlib import metadata
from typing import Any

from app.dataplane import oip_metadata
from app.dataplane.build_guard import BuildGuard
from app.dataplane.codecs.oip import find_model
from app.errors import bad_request
from engine.registry.registry import ModelRegistry
from engine.store.reader import StoredModel

_EXTENSIONS = [
    "classification", "sequence", "model_repository", "model_configuration", "binary_tensor_data", "statistics"
]  # fmt: skip


def server_metadata() -> dict[str, Any]:
    return {"name": "graphferry", "version": metadata.version("graphferry"), "extensions": _EXTENSIONS}


def model_metadata(registry: ModelRegistry, name: str, version: str | None) -> dict[str, Any]:
    return oip_metadata.metadata(name, _versions(registry, name, version), find_model(registry.store, name, version)[0])


def model_configuration(registry: ModelRegistry, name: str, version: str | None) -> dict[str, Any]:
    return oip_metadata.configuration(name, find_model(registry.store, name, version)[0])


def check_model_ready(registry: ModelRegistry, name: str, version: str | None) -> None:
    model = find_model(registry.store, name, version)[0]
    if withdrawal := model.withdrawal:
        raise withdrawal
    if registry.pool.scheduler.stats(model.servable).unloaded:
        raise bad_request("The model has been unloaded. Load it, or send it a request.")


def statistics(registry: ModelRegistry, name: str | None = None, version: str | None = None) -> dict[str, Any]:
    """Without a name, of every model."""
    models = _versions_of(registry, name, version) if name else _all_versions(registry)
    stats = registry.pool.scheduler.stats
    return {"model_stats": [oip_metadata.statistics(name, n, stats(model.servable)) for name, n, model in models]}


def repository_index(registry: ModelRegistry, only_ready: bool) -> list[dict[str, str]]:
    entries = []
    for name, version, model in sorted(_all_versions(registry), key=lambda entry: entry[:2]):
        if not model.withdrawal and not registry.pool.scheduler.stats(model.servable).unloaded:
            entries.append({"name": name, "version": str(version), "state": "READY"})
        elif not only_ready:
            reason = "withdrawn" if model.withdrawal else "unloaded"
            entries.append({"name": name, "version": str(version), "state": "UNAVAILABLE", "reason": reason})
    return entries


async def load_model(registry: ModelRegistry, build_guard: BuildGuard, name: str, has_parameters: bool) -> None:
    if has_parameters:
        raise bad_request("A load takes no configuration or files. Use POST /convert, and PATCH /models/{ref}.")
    default = await build_guard.usable(registry.store.find(find_model(registry.store, name, None)[0].id))
    await registry.pool.run(default.servable, None)
    for _, _, model in _versions_of(registry, name, None):
        registry.pool.scheduler.stats(model.servable).unloaded = False


def unload_model(registry: ModelRegistry, name: str) -> None:
    for _, _, model in _versions_of(registry, name, None):
        registry.pool.scheduler.unload(model.servable, for_good=False)


def _versions(registry: ModelRegistry, name: str, version: str | None) -> list[int]:
    """The given version, or else all versions of the name."""
    number = find_model(registry.store, name, version)[1]
    return [number] if version else registry.store.versions(name) or [number]


def _versions_of(registry: ModelRegistry, name: str, version: str | None) -> Iterator[tuple[str, int, StoredModel]]:
    for number in _versions(registry, name, version):
        yield name, number, find_model(registry.store, name.partition(":")[0], str(number))[0]


def _all_versions(registry: ModelRegistry) -> Iterator[tuple[str, int, StoredModel]]:
    """Each version of each name. A model without a name goes by its id."""
    for model_id in registry.store.ids():
        for reference in registry.store.names(model_id) or [f"{model_id}:1"]:
            name, _, version = reference.partition(":")
            yield name, int(version), registry.store.find(model_id)
