"""A model's metadata, configuration and statistics, as the Open Inference Protocol and Triton report them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from app.dataplane.codecs.oip_tensors import DATATYPES, config_type, is_expressible
from engine.backends.base import BACKENDS
from engine.scheduler.batching import MAX_BATCH_ROWS
from engine.scheduler.stats import ModelStats, Total
from engine.store.reader import StoredModel
from engine.tensors.ports import TensorSpec
from engine.tensors.triton_config import TensorConfig


def metadata(name: str, versions: list[int], model: StoredModel) -> dict[str, Any]:
    def tensors(specs: list[TensorSpec]) -> list[dict[str, Any]]:
        return [{"name": p.name, "datatype": DATATYPES[p.dtype], "shape": _dims(p)} for p in specs if is_expressible(p)]

    return {
        "name": name,
        "versions": list(map(str, versions)),
        "platform": BACKENDS[model.servable.runtime].triton_names[0],
        "inputs": tensors(model.v2_inputs),
        "outputs": tensors(model.v2_outputs),
    }


def configuration(name: str, model: StoredModel) -> dict[str, Any]:
    """As in Triton, a model that batches leaves its first axis out of `dims`."""
    config = model.triton
    batched = config.max_batch_size > 0 if config else model.servable.batchable

    def tensors(
        specs: list[TensorSpec], given: Sequence[TensorConfig]
    ) -> Iterator[tuple[dict[str, Any], TensorSpec, TensorConfig]]:
        by_name = {each.name: each for each in given}
        for spec in filter(is_expressible, specs):
            tensor = by_name.get(spec.name) or TensorConfig(spec.name, spec.name, tuple(_dims(spec)[batched:]))
            entry: dict[str, Any] = {"name": spec.name, "data_type": config_type(spec.dtype), "dims": tensor.dims}
            yield entry | ({} if tensor.reshape is None else {"reshape": {"shape": tensor.reshape}}), spec, tensor

    scheduling: dict[str, Any] = {}  # a config has at most one kind
    if config and config.takes_sequences:
        scheduling["sequence_batching"] = {}
    elif batched and model.servable.batchable:
        scheduling["dynamic_batching"] = {"max_queue_delay_microseconds": 0}
    platform, backend = BACKENDS[model.servable.runtime].triton_names
    return {
        "name": name,
        "platform": platform,
        "backend": backend,
        "max_batch_size": config.max_batch_size if config else MAX_BATCH_ROWS * batched,
        "input": [
            entry | {"format": tensor.format, "optional": spec.optional}
            for entry, spec, tensor in tensors(model.v2_inputs, config.inputs if config else ())
        ],
        "output": [
            entry | {"label_filename": tensor.label_filename}
            for entry, _, tensor in tensors(model.v2_outputs, config.outputs if config else ())
        ],
        **scheduling,
    }


def statistics(name: str, version: int, stats: ModelStats) -> dict[str, Any]:
    return {
        "name": name,
        "version": str(version),
        "last_inference": int(stats.last_used * 1000),
        "inference_count": stats.rows,
        "execution_count": sum(total.count for total in stats.batches.values()),
        "inference_stats": {
            "success": _duration(stats.succeeded),
            "fail": _duration(stats.failed),
            "queue": _duration(stats.queued),
            **_compute_times(stats.computed),
            "cache_hit": _duration(Total()),
            "cache_miss": _duration(Total()),
        },
        "batch_stats": [{"batch_size": size, **_compute_times(total)} for size, total in sorted(stats.batches.items())],
    }


def _dims(spec: TensorSpec) -> list[int]:
    return [-1] if spec.shape is None else [axis if isinstance(axis, int) else -1 for axis in spec.shape]


def _compute_times(total: Total) -> dict[str, Any]:
    """Copying inputs and outputs is not timed separately, so it is reported as taking no time."""
    untimed = _duration(Total(total.count))
    return {"compute_input": untimed, "compute_infer": _duration(total), "compute_output": untimed}


def _duration(total: Total) -> dict[str, int]:
    return {"count": total.count, "ns": int(total.seconds * 1e9)}
