"""A model's metadata, configuration and statistics, in the protocol's terms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from app.dataplane.codecs.oip_tensors import DATATYPES, config_type, is_expressible
from engine.scheduler.batching import MAX_BATCH_ROWS
from engine.scheduler.stats import ModelStats, Total
from engine.store.reader import StoredModel
from engine.tensors.ports import TensorSpec
from engine.tensors.triton_config import TensorConfig

_PLATFORMS = {"onnxruntime": ("onnxruntime_onnx", "onnxruntime"), "torch": ("pytorch_libtorch", "pytorch")}


def metadata(name: str, versions: list[int], model: StoredModel) -> dict[str, Any]:
    def tensors(ports: list[TensorSpec]) -> list[dict[str, Any]]:
        return [{"name": p.name, "datatype": DATATYPES[p.dtype], "shape": _dims(p)} for p in ports if is_expressible(p)]

    return {
        "name": name,
        "versions": list(map(str, versions)),
        "platform": _PLATFORMS[model.servable.runtime][0],
        "inputs": tensors(model.v2_inputs),
        "outputs": tensors(model.v2_outputs),
    }


def has_batch_axis(model: StoredModel) -> bool:
    """Whether axis 0 counts examples. Turning batching off does not change that, or it would change answers."""
    if model.triton:
        return model.triton.max_batch_size > 0
    if model.servable.runtime != "torch":
        return model.has_independent_rows
    # Its rows are never analysed, so this is Triton's rule for a model without a config, for outputs that have rows.
    shapes = [port.shape for port in (*model.inputs, *model.outputs)]
    is_free = all(shape is None or (shape and not isinstance(shape[0], int)) for shape in shapes)
    return is_free and all(port.shape is None or len(port.shape) > 1 for port in model.outputs)


def configuration(name: str, model: StoredModel) -> dict[str, Any]:
    """As in Triton, a model that batches leaves its first axis out of `dims`."""
    config = model.triton
    batches = config.max_batch_size > 0 if config else model.servable.batchable

    def tensors(
        ports: list[TensorSpec], given: Sequence[TensorConfig]
    ) -> Iterator[tuple[dict[str, Any], TensorSpec, TensorConfig]]:
        by_name = {each.name: each for each in given}
        for port in filter(is_expressible, ports):
            tensor = by_name.get(port.name) or TensorConfig(port.name, port.name, tuple(_dims(port)[batches:]))
            entry: dict[str, Any] = {"name": port.name, "data_type": config_type(port.dtype), "dims": tensor.dims}
            yield entry | ({} if tensor.reshape is None else {"reshape": {"shape": tensor.reshape}}), port, tensor

    platform, backend = _PLATFORMS[model.servable.runtime]
    return {
        "name": name,
        "platform": platform,
        "backend": backend,
        "max_batch_size": config.max_batch_size if config else MAX_BATCH_ROWS * batches,
        "input": [
            entry | {"format": tensor.format, "optional": port.optional}
            for entry, port, tensor in tensors(model.v2_inputs, config.inputs if config else ())
        ],
        "output": [
            entry | {"label_filename": tensor.label_filename}
            for entry, _, tensor in tensors(model.v2_outputs, config.outputs if config else ())
        ],
        **({"dynamic_batching": {"max_queue_delay_microseconds": 0}} if batches and model.servable.batchable else {}),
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
            **_computing(stats.computed),
            "cache_hit": _duration(Total()),
            "cache_miss": _duration(Total()),
        },
        "batch_stats": [{"batch_size": size, **_computing(total)} for size, total in sorted(stats.batches.items())],
    }


def _dims(port: TensorSpec) -> list[int]:
    return [-1] if port.shape is None else [axis if isinstance(axis, int) else -1 for axis in port.shape]


def _computing(total: Total) -> dict[str, Any]:
    """Copying in and out is not timed apart from the run."""
    untimed = _duration(Total(total.count))
    return {"compute_input": untimed, "compute_infer": _duration(total), "compute_output": untimed}


def _duration(total: Total) -> dict[str, int]:
    return {"count": total.count, "ns": int(total.seconds * 1e9)}
