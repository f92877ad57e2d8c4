"""Confinement and the store, as a running server has them."""

import ctypes
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from engine.sandbox.platform import unsupported_reason
from tests.app.processes import eventually
from tests.support.models import from_source, one_node
from tests.support.onnx_models import parsed
from tests.support.parity import refusal
from tests.support.service import children, serving, succeeded

X = np.ones((1, 600), np.float32)


def product(seed):
    """Large enough to have prepared weights."""
    weights = np.random.default_rng(seed).random((600, 600), np.float32)
    return one_node("MatMul", "float32", [1, 600], weights), X @ weights


@pytest.mark.skipif(bool(unsupported_reason()), reason=str(unsupported_reason()))
def test_a_confined_worker_maps_the_stores_own_weights_until_the_model_is_deleted(service):
    file, expected = product(0)
    model = succeeded(service.convert(file))
    np.testing.assert_allclose(service.outputs(model, [X])[0], expected, rtol=1e-5)
    data = Path(service.process.args[service.process.args.index("--data-dir") + 1])
    (stored,) = data.glob(f"models/{model['id']}/build-1/cpu-*/weights")
    workers = children(service, "engine.worker.onnx_worker")
    assert all("Seccomp:\t2" in Path(f"/proc/{worker.pid}/status").read_text() for worker in workers)
    mapped = {Path(region.path) for worker in workers for region in worker.memory_maps()}
    lent = [path for path in data.glob("staging/worker-*/*/weights") if path.samefile(stored)]
    assert mapped & set(lent)
    assert service.client.delete(f"/models/{model['id']}").is_success
    eventually(lambda: not any(path.exists() for path in lent))


def test_a_model_that_asks_for_a_terabyte_fails_alone(service, mlp):
    workers = children(service, "engine.worker.onnx_worker")
    greedy = from_source("return x + torch.ones([1000000, 250000]).cumsum(0).sum()")
    assert "--process-memory-mb" in refusal(service.convert(greedy, b"[1.0]"), 422, "limit_exceeded")
    model = succeeded(service.convert(parsed("(int64[2] s) => (float[?, ?] y) {y = ConstantOfShape(s)}")))
    assert "--process-memory-mb" in refusal(service.infer(model, [np.array([10**6, 250_000])]), 422, "limit_exceeded")
    assert service.infer(mlp, [np.ones((1, 4), np.float32)]).is_success
    assert children(service, "engine.worker.onnx_worker") == workers


def test_the_same_upload_at_once_converts_once_and_deleting_it_in_use_is_safe(service):
    file, expected = product(1)
    with ThreadPoolExecutor(4) as threads:
        models = [succeeded(reply) for reply in threads.map(service.convert, [file] * 3)]
        assert models == [models[0]] * 3
        path = f"/models/{models[0]['id']}"
        download = service.client.get(f"{path}/onnx").content
        inferences = [threads.submit(service.infer, models[0], [X]) for _ in range(3)]
        downloads = [threads.submit(service.client.get, f"{path}/onnx") for _ in range(8)]
        assert service.client.delete(path).is_success
    for reply in (future.result() for future in inferences):
        if reply.status_code != 404:
            np.testing.assert_allclose(succeeded(reply)["outputs"]["y"]["data"], expected, rtol=1e-5)
    assert all(future.result().status_code == 404 or future.result().content == download for future in downloads)


def mount_a_small_disk(folder):
    """In a mount namespace of the server's own, which goes when it does."""
    libc, new_namespace, all_private = ctypes.CDLL(None), 0x20000, 0x44000
    if libc.unshare(new_namespace) or libc.mount(None, b"/", None, all_private, None):
        raise OSError
    if libc.mount(b"small", os.fsencode(folder), b"tmpfs", 0, b"size=8m"):
        raise OSError


def test_a_full_disk_is_refused_and_leaves_the_store_whole(tmp_path):
    try:
        subprocess.run(["true"], preexec_fn=lambda: mount_a_small_disk(tmp_path), check=True)
    except subprocess.SubprocessError:
        pytest.skip("mounting a small disk needs root")
    with serving("--workers", "1", data_dir=tmp_path, preexec_fn=lambda: mount_a_small_disk(tmp_path)) as service:
        disk = Path(f"/proc/{service.process.pid}/root{tmp_path}")
        small = one_node("Neg", "float32", [1, 600])
        kept = succeeded(service.convert(small, name="kept"))
        for room in (
            2 << 20,
            1 << 20,
            0,
        ):  # for the upload but not its build, then not for the upload, then for nothing
            eventually(lambda: not list(disk.glob("staging/tmp*")))
            with (disk / "filler").open("ab") as filler:
                filler.write(bytes(os.statvfs(disk).f_bavail * os.statvfs(disk).f_frsize - room))
            refusal(service.convert(product(2)[0], name="large"), 507, "store_full")
        refusal(service.convert(small, name="another"), 507, "store_full")
        assert [model["names"] for model in service.client.get("/models").json()["models"]] == [["kept:1"]]
        np.testing.assert_array_equal(service.outputs(kept, [X])[0], -X)
        assert service.client.delete("/models/kept").is_success
        (disk / "filler").unlink()
        succeeded(service.convert(product(2)[0], name="large"))
