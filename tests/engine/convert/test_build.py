"""A failure in an optional step of a build loses only that step, and is logged with its cause."""

import os
import signal

import numpy as np
import orjson
import pytest

from engine.backends.onnxruntime.session import Session
from engine.convert import build, cpu_cache
from engine.options import Options
from engine.store.checksums import file_sha256
from engine.store.folder import BuildSpec, ModelFolder
from tests.support.models import one_node
from tests.support.onnx_models import with_weights


def crash(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def built(tmp_path, width=2):
    """Whether the model can be batched, and the names of the build's other files."""
    folder, output = ModelFolder(tmp_path), tmp_path / "build"
    folder.source.write_bytes(one_node("Add", "float32", ["n", width], np.ones(width, np.float32)))
    folder.write_request(BuildSpec(file_sha256(folder.source), [], Options()))
    output.mkdir()
    build.build(tmp_path, output)
    batching = orjson.loads((output / "model.json").read_bytes())["batching"]
    return batching["possible"], {path.name for path in output.iterdir()} - {"model.json", "model.onnx", "probes"}


@pytest.mark.parametrize(("fault", "cause"), [(crash, "SIGKILL"), (lambda _: signal.pause(), "took more than 1 s")])
def test_a_crash_or_a_hang_in_the_analysis_only_turns_batching_off(tmp_path, monkeypatch, caplog, fault, cause):
    monkeypatch.setattr(build, "_OPTIMISE_TIMEOUT", 1)
    monkeypatch.setattr(build.Optimiser, "batching", fault)
    assert built(tmp_path) == (False, set())
    assert cause in caplog.text


def test_a_crash_in_fusion_keeps_batching(tmp_path, monkeypatch):
    monkeypatch.setattr(build.Optimiser, "fused_graph", crash)
    assert built(tmp_path) == (True, set())


@pytest.mark.skipif(not cpu_cache.cache_folder_name(), reason="nothing is cached for this CPU")
def test_an_error_in_caching_leaves_no_cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cpu_cache, "tie_residuals", lambda _: 1 / 0)
    assert built(tmp_path, width=1 << 19) == (True, set())
    assert "ZeroDivisionError" in caplog.text


@pytest.mark.skipif(not cpu_cache.cache_folder_name(), reason="nothing is cached for this CPU")
def test_a_graph_is_cached_though_the_optimiser_repeats_its_names_in_a_body(tmp_path):
    """ONNX Runtime fuses each set of Gathers into a Split, and gives the results of both the same names."""
    graph = """(float[n, 2, 3] x, bool flag) => (float[n, 3] y) {
        a = Gather<axis = 1>(x, zero) b = Gather<axis = 1>(x, one) s = Sub(a, b)
        y = If(flag) <else_branch = f () => (float[n, 3] q) { q = Neg(s) }, then_branch = t () => (float[n, 3] p) {
            w = Mul(x, x) c = Gather<axis = 2>(w, zero) d = Gather<axis = 2>(w, one) e = Gather<axis = 2>(w, two)
            g = Sub(c, d) h = Mul(g, e) m = ReduceMax(h) p = Mul(m, s)
        }>
    }"""
    plain = with_weights(graph, zero=0, one=1, two=2)
    (tmp_path / "model.onnx").write_bytes(plain)
    ports = [{"name": "x", "dtype": "float32", "shape": ["n", 2, 3]}, {"name": "flag", "dtype": "bool", "shape": []}]
    (tmp_path / "model.json").write_bytes(orjson.dumps({"inputs": ports}))
    folder = tmp_path / "cache"
    assert cpu_cache._save(tmp_path / "model.onnx", folder)
    cached = (folder / "model.onnx").read_bytes()
    assert b"split_output inner" in cached
    for flag in (True, False):
        feed = {"x": np.random.default_rng(0).random((4, 2, 3), np.float32), "flag": np.array(flag)}
        got, expected = cpu_cache._open_cached(cached, folder).run(feed), Session(plain, optimise=False).run(feed)
        np.testing.assert_array_equal(got["y"], expected["y"])
