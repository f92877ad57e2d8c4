"""A model's metadata, configuration and statistics, in the protocol's terms."""

from __future__ import annotations

from typing import Any

from app.v2.tensors import DATATYPES, is_expressible
from engine.pool.merging import MOST_ROWS
from engine.pool.tally import Tally, Total
from engine.store.shelf import StoredModel
from engine.tensors.ports import Port

_PLATFORMS = {"onnxruntime": ("onnxruntime_onnx", "onnxruntime"), "torch": ("pytorch_libtorch", "pytorch")}


def metadata(name: str, versions: list[int], model: StoredModel) -> dict[str, Any]:
    def tensors(ports: list[Port]) -> list[dict[str, Any]]:
        return [{"name": p.name, "datatype": DATATYPES[p.dtype], "shape": _dims(p)} for p in ports if is_expressible(p)]

    return {
        "name": name,
        "versions": list(map(str, versions)),
        "platform": _PLATFORMS[model.servable.runtime][0],
        "inputs": tensors(model.inputs),
        "outputs": tensors(model.outputs),
    }


def configuration(name: str, model: StoredModel) -> dict[str, Any]:
    """As in Triton, a model that batches leaves its first axis out of `dims`."""
    batches = model.servable.mergeable

    def tensor(port: Port) -> dict[str, Any]:
        data_type = "TYPE_STRING" if port.dtype == "string" else f"TYPE_{DATATYPES[port.dtype]}"
        return {"name": port.name, "data_type": data_type, "dims": _dims(port)[batches:]}

    platform, backend = _PLATFORMS[model.servable.runtime]
    return {
        "name": name,
        "platform": platform,
        "backend": backend,
        "max_batch_size": MOST_ROWS if batches else 0,
        "input": [
            tensor(p) | {"format": "FORMAT_NONE", "optional": p.optional} for p in model.inputs if is_expressible(p)
        ],
        "output": [tensor(p) for p in model.outputs if is_expressible(p)],
        **({"dynamic_batching": {"max_queue_delay_microseconds": 0}} if batches else {}),
    }


def statistics(name: str, version: int, tally: Tally) -> dict[str, Any]:
    return {
        "name": name,
        "version": str(version),
        "last_inference": int(tally.last_used * 1000),
        "inference_count": tally.rows,
        "execution_count": sum(total.count for total in tally.batches.values()),
        "inference_stats": {
            "success": _duration(tally.succeeded),
            "fail": _duration(tally.failed),
            "queue": _duration(tally.queued),
            **_computing(tally.computed),
            "cache_hit": _duration(Total()),
            "cache_miss": _duration(Total()),
        },
        "batch_stats": [{"batch_size": size, **_computing(total)} for size, total in sorted(tally.batches.items())],
    }


def _dims(port: Port) -> list[int]:
    return [-1] if port.shape is None else [axis if isinstance(axis, int) else -1 for axis in port.shape]


def _computing(total: Total) -> dict[str, Any]:
    """Copying in and out is not timed apart from the run."""
    untimed = _duration(Total(total.count))
    return {"compute_input": untimed, "compute_infer": _duration(total), "compute_output": untimed}


def _duration(total: Total) -> dict[str, int]:
    return {"count": total.count, "ns": int(total.seconds * 1e9)}
