"""The pool on real devices. It needs only `engine/`, NumPy, onnx, ONNX Runtime, orjson and uvloop."""

import asyncio

import numpy as np
import onnx
import pytest

from engine.errors import GraphferryError
from engine.pool.client import Pool, read_answer
from engine.pool.config import PoolConfig
from engine.runtimes.onnx_runtime import Session, prove

MODEL = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["" : 21]>
    test (float[n, 2] x) => (float[n, 2] y) <float[2] slope = {0.5, 0.25}> { y = PRelu(x, slope) }
""").SerializeToString()


def why_no_gpu():
    try:
        prove("cuda:0")
    except GraphferryError as error:
        return error.detail
    return None


@pytest.mark.parametrize("device", ["cpu", "cuda:0", "auto"])
def test_a_reply_names_the_device_that_really_ran_it(device, tmp_path):
    if device == "cuda:0" and (reason := why_no_gpu()):
        pytest.skip(reason)
    (tmp_path / "model.onnx").write_bytes(MODEL)

    async def run():
        pool = Pool(PoolConfig(device, workers=1))
        await pool.start()
        try:
            return await pool.submit(tmp_path, {"x": np.array([[-4, -4], [1, 2]], np.float32)})
        finally:
            await pool.stop()

    outputs, ran_on = read_answer(asyncio.run(run()))
    assert outputs["y"].tolist() == [[-2, -1], [1, 2]]
    assert ran_on == (device if device != "auto" else "cpu" if why_no_gpu() else "cuda:0")


def test_a_quiet_fall_back_to_the_cpu_is_noticed():
    try:
        assert Session(MODEL, "cuda:99").device == "cpu"
    except GraphferryError as error:  # with CUDA's libraries at hand, ONNX Runtime refuses instead
        assert "cuda:99" in error.detail
