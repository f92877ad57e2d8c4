"""The pool on real devices. It needs only `engine/`, NumPy, onnx, ONNX Runtime, orjson and uvloop."""

import asyncio

import numpy as np
import onnx
import pytest

from engine.backends.onnxruntime.session import Session, check_device
from engine.errors import GraphferryError
from engine.pool.pool import Pool, cpu_specs, gpu_specs
from engine.resources import usable_cores, usable_memory
from engine.scheduler.types import Servable
from engine.scheduler.workers import WorkerSpec
from engine.settings import EngineSettings

MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 21]>
    test (float[n, 2] x) => (float[n, 2] y) <float[2] slope = {0.5, 0.25}> { y = PRelu(x, slope) }
""").SerializeToString()


def why_no_gpu():
    try:
        check_device("cuda:0")
    except GraphferryError as error:
        return error.detail
    return None


@pytest.mark.parametrize("device", ["cpu", "cuda:0", "auto"])
def test_a_reply_names_the_device_that_really_ran_it(device, tmp_path):
    if device == "cuda:0" and (reason := why_no_gpu()):
        pytest.skip(reason)
    (tmp_path / "model.onnx").write_bytes(MODEL)
    model = Servable("model", "onnxruntime", {"graph": str(tmp_path / "model.onnx")}, len(MODEL))

    async def run():
        pool = Pool(EngineSettings(device, workers=1))
        await pool.start()
        try:
            return await pool.run(model, {"x": np.array([[-4, -4], [1, 2]], np.float32)})
        finally:
            await pool.stop()

    answer = asyncio.run(run())
    assert answer.outputs["y"].tolist() == [[-2, -1], [1, 2]]
    assert answer.device == (device if device != "auto" else "cpu" if why_no_gpu() else "cuda:0")


def test_a_model_that_counts_as_a_gigabyte_is_batched_on_the_cpu(tmp_path):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    model = Servable("model", "onnxruntime", {"graph": str(tmp_path / "model.onnx")}, 1 << 30, batchable=True)

    async def run():
        pool = Pool(EngineSettings("cpu", workers=2))
        await pool.start()
        try:
            for _ in range(10):
                results = await asyncio.gather(*(pool.run(model, {"x": np.float32([[n, -4]])}) for n in range(8)))
                assert [result.outputs["y"].tolist() for result in results] == [[[n, -1]] for n in range(8)]
            return pool.scheduler.snapshot()
        finally:
            await pool.stop()

    stats = asyncio.run(run())
    assert max(stats.batches) > 1
    assert stats.devices["cpu"].sessions == 1


def test_a_quiet_fall_back_to_the_cpu_is_noticed():
    try:
        assert Session(MODEL, "cuda:99").device == "cpu"
    except GraphferryError as error:  # with CUDA's libraries at hand, ONNX Runtime refuses instead
        assert "cuda:99" in error.detail


def test_cores_and_gpus_are_divided_among_workers():
    assert cpu_specs(None, 4) == [WorkerSpec("cpu", 1)] * 4
    many = cpu_specs(None, 256)
    assert len(many) < 256 == sum(spec.threads for spec in many)
    assert cpu_specs(2, 8) == [WorkerSpec("cpu", 4)] * 2
    assert [spec.device for spec in gpu_specs("auto", None, 8, 2)] == ["cuda:0", "cuda:1"]
    assert [spec.device for spec in gpu_specs("cuda:3,1", 3, 8, 4)] == ["cuda:3", "cuda:1", "cuda:3"]
    with pytest.raises(GraphferryError, match="cuda:2 was asked for, but the driver finds 2"):
        gpu_specs("cuda:2", None, 8, 2)


def test_a_container_s_quota_limits_the_cores(tmp_path):
    unlimited = usable_cores(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert usable_cores(tmp_path) == unlimited
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert usable_cores(tmp_path) == 1


def test_a_container_s_limit_bounds_the_memory(tmp_path):
    unlimited = usable_memory(tmp_path)
    for text, expected in (("max", unlimited), ("1048576", 1 << 20)):
        (tmp_path / "memory.max").write_text(text)
        assert usable_memory(tmp_path) == expected
