"""`/infer` with a model file: no answer depends on an earlier caller, and no caller's values stay behind."""

import hashlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest
import torch

from engine.store.checksums import damaged_build_file
from engine.store.folder import ModelFolder
from tests.app.processes import FOREVER, eventually
from tests.support.models import countdown_file, from_source, one_node, traced
from tests.support.parity import refusal
from tests.support.service import decode, npz, serving, succeeded
from tests.support.stores import write_old_model

OLD_NAMELESS, OLD_ONE_STEP = one_node("Neg", "float32", ["old"]), one_node("Abs", "float32", ["old"])


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    root = tmp_path_factory.mktemp("store")
    write_old_model(root, None, OLD_NAMELESS, store_format=1)
    write_old_model(root, None, OLD_ONE_STEP, example=(hashlib.sha256(b"1").hexdigest(), b"[-7]"))
    return root


@pytest.fixture(scope="module")
def server(store, tmp_path_factory):
    """It gives requests no time to end after SIGTERM, so that no test has to wait for that."""
    command = tmp_path_factory.mktemp("bin") / "graphferry"
    code = "from app import cli\nfrom app.http import server\nserver._DRAIN_SECONDS = 0\ncli.main()"
    command.write_text(f"#!{sys.executable}\n{code}\n")
    command.chmod(0o700)
    flags = "--device", "cpu", "--workers", "1", "--converter-idle", "600"
    with serving(*flags, data_dir=store, executable=command) as running:
        yield running


def send(server, file, inputs, **fields):
    content = npz([inputs]) if isinstance(inputs, np.ndarray) else json.dumps(inputs).encode()
    return server.client.post("/infer", files={"model": file, "inputs": content}, data=fields)


def output(reply):
    return decode(next(iter(succeeded(reply)["outputs"].values())))


def listed(server):
    return {model["id"]: model["names"] for model in succeeded(server.client.get("/models"))["models"]}


def assert_not_kept(server, store, text):
    assert eventually(lambda: not list(store.glob("staging/*/example-0")))
    assert not [path for path in store.glob("models/**/*") if path.is_file() and text.encode() in path.read_bytes()]
    assert text not in server.client.get("/models").text


def test_each_dtype_gets_its_own_model_and_other_values_reuse_it(server, store):
    file = from_source("return x[1:] - x[:-1]")
    first = send(server, file, [1.5, 48151.625])
    stamps = output(send(server, file, np.array([1.7e9, 1.7e9 + 10, 1.7e9 + 30])))
    assert (stamps.dtype, stamps.tolist()) == (np.float64, [10, 20])
    assert output(send(server, file, np.array([200, 100], np.uint8))).tolist() == [156]
    assert output(send(server, file, [200, 100])).tolist() == [-100]
    before = listed(server)
    assert succeeded(send(server, file, [1, 2.5, 4]))["model"] == succeeded(first)["model"]
    assert listed(server) == before
    assert_not_kept(server, store, "48151")
    succeeded(server.client.post(f"/models/{first.json()['model']}/gradient"))


@pytest.mark.parametrize("runtime", ["auto", "onnxruntime"])
def test_text_and_numbers_that_a_graph_fixes_stay_with_their_caller(server, store, runtime):
    file = from_source("return x.sum(dim) * len(mode)", "x, dim: int, mode: str")
    x = [[1.0, 2.0], [3.0, 4.0]]
    first = send(server, file, {"x": x, "dim": 0, "mode": "swordfish"}, runtime=runtime)
    second = send(server, file, {"x": x, "dim": 1, "mode": "ab"}, runtime=runtime)
    assert (output(first).tolist(), output(second).tolist()) == ([36, 54], [6, 14])
    assert "swordfish" not in second.text
    assert_not_kept(server, store, "swordfish")
    is_reused = first.json()["model"] == second.json()["model"]
    assert (is_reused, first.json()["model"] in listed(server)) == (runtime == "auto",) * 2


def test_a_model_whose_warnings_were_redacted_matches_its_checksums(server, store):
    reply = succeeded(send(server, from_source("return x * len(mode) * 3", "x, mode: str"), {"x": [1.0], "mode": "a"}))
    assert "not_converted" in [warning["code"] for warning in reply["warnings"]]
    folder = ModelFolder(store / "models" / reply["model"])
    assert damaged_build_file(folder, folder.build(1)) is None


def test_a_version_that_breaks_the_last_one_s_clients_has_a_warning(server):
    def codes(dtype):
        reply = succeeded(send(server, one_node("Sqrt", dtype, ["n"]), [4], name="retyped"))
        return [warning["code"] for warning in reply.get("warnings", ())]

    assert codes("float32") == []
    assert codes("float64") == codes("float64") == ["signature_changed"]  # converted, and then reused


def test_outputs_that_the_values_name_are_not_reused(server, store):
    file = from_source("return {key: x}", "x, key: str")
    for key in ("swordfish", "other"):
        assert list(succeeded(send(server, file, {"x": [1.0], "key": key}))["outputs"]) == [key]
    assert_not_kept(server, store, "swordfish")


def test_a_size_that_was_fixed_does_not_bind_the_next_caller(server):
    file = from_source("return torch.stack([row * 2 for row in x.unbind(0)]).squeeze()")
    for shape in ((2, 3), (1, 3), (2, 1), (1, 3)):
        got = output(send(server, file, np.ones(shape)))
        np.testing.assert_array_equal(got, np.full(shape, 2.0).squeeze(), strict=True)


def test_a_branch_that_needs_float32_does_not_round_another_branch_s_inputs(server):
    file = from_source("if x.size(0) == 2:\n    return x @ torch.ones(2, 2)\nreturn x[1:] - x[:-1]")
    assert output(send(server, file, np.array([1.0, 2.0]))).tolist() == [3, 3]
    assert output(send(server, file, np.array([1.7e9, 1.7e9 + 10, 1.7e9 + 30]))).tolist() == [10, 20]


def test_int8_is_calibrated_on_the_request_s_own_values(server):
    file, x = traced(torch.nn.Linear(64, 64), torch.ones(1, 64)), np.random.default_rng(0).random((8, 64), np.float32)
    before, alone = listed(server), output(send(server, file, x * 100, precision="int8"))
    succeeded(send(server, file, x, precision="int8"))
    np.testing.assert_array_equal(output(send(server, file, x * 100, precision="int8")), alone)
    assert listed(server) == before


def test_a_refusal_is_the_same_with_or_without_a_stored_model(server):
    file = from_source("assert bool(x.max() < 100), 'too high'\nreturn x + 3")
    alone = refusal(send(server, file, [200.0]), 422, "model_failed")
    succeeded(send(server, file, [1.0]))
    assert refusal(send(server, file, [200.0]), 422, "model_failed") == alone


def test_a_failed_request_publishes_nothing(server):
    file, before = one_node("Floor", "float32", ["n"]), listed(server)
    refusal(send(server, file, [1.5], name="prod", outputs="missing"), 422, "invalid_input")
    with_example = {"model": file, "example": b"[1]", "inputs": b"[[1]]"}
    refusal(server.client.post("/infer", files=with_example, data={"name": "prod"}), 422, "invalid_input")
    assert listed(server) == before
    model_id = succeeded(send(server, file, [1.5], name="prod"))["model"]
    succeeded(send(server, file, [2.5, 3], name="prod"))
    refusal(send(server, file, [1.5], name="other", outputs="missing", batching="false"), 422, "invalid_input")
    assert listed(server) == before | {model_id: ["prod:1"]}
    assert server.client.get("/models/prod").json()["batching"]["enabled"]
    assert server.client.delete("/models/prod").status_code == 204
    assert listed(server) == before


def test_an_earlier_release_s_one_step_model_opens_and_is_not_reused(server, store):
    (old,) = (path.parent.name for path in store.glob("models/*/example-0") if path.read_bytes() == b"[-7]")
    assert output(server.client.post("/infer", json={"model": old, "inputs": [-2]})).tolist() == [2]
    assert succeeded(send(server, OLD_ONE_STEP, [-2]))["model"] != old


@pytest.mark.parametrize(
    ("file", "names"),
    [
        (one_node("Ceil", "float32", ["n"]), ["", "trial"]),
        (one_node("Sign", "float32", ["n"]), ["trial", ""]),
        (OLD_NAMELESS, ["trial"]),
    ],
    ids=["named later", "named first", "from an earlier release"],
)
def test_a_model_stored_without_a_name_goes_only_by_its_id(server, file, names):
    (model_id,) = {succeeded(server.convert(file, name=name))["id"] for name in names}
    assert server.client.delete("/models/trial").status_code == 204
    assert listed(server)[model_id] == []
    assert server.client.delete(f"/models/{model_id}").status_code == 204
    assert model_id not in listed(server)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32", "utf-32-le"])
def test_the_limit_on_depth_holds_in_every_encoding(server, encoding):
    body = '{"model": "\u2200", "inputs": ' + "[" * 100 + "]" * 100 + "}"  # one byte of that character is a quote
    assert "--max-json-depth" in refusal(
        server.client.post("/infer", content=body.encode(encoding)), 400, "bad_request"
    )


def endless(server, path, **options):
    files = {"model": countdown_file(), "inputs" if path == "/infer" else "example": npz(FOREVER)}
    return server.client.post(path, files=files, data={"name": "prod"}, **options)


def test_a_cancelled_request_publishes_nothing(server, store):
    before = listed(server)
    for path in ("/infer", "/convert"):
        with pytest.raises(httpx.ReadTimeout):
            endless(server, path, timeout=0.3)
    job = endless(server, "/convert", headers={"Prefer": "respond-async"}).headers["Location"]
    assert succeeded(server.client.delete(job))["status"] == "cancelled"
    eventually(lambda: not list(store.glob("staging/*/source")))
    assert listed(server) == before


def test_a_conversion_that_shutdown_cuts_off_answers_with_a_problem(server, store):
    """It ends the server, so it comes last."""
    with ThreadPoolExecutor() as threads:
        replies = [threads.submit(endless, server, path) for path in ("/infer", "/convert")]
        eventually(lambda: len(list(store.glob("staging/*/request.json"))) == len(replies))
        server.process.terminate()
        for reply in replies:
            assert "stopped" in refusal(reply.result(), 503, "device_unavailable")
    assert server.process.wait() == 0
