"""A real server on a store whose files are damaged, and on a backup of one."""

import asyncio
import json
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from app.cli import run
from app.routes import schemas
from engine.store.publication import Publication
from engine.store.store import Store
from tests.app.processes import eventually
from tests.app.test_isolation import X, product
from tests.support.models import mlp_file, one_node
from tests.support.parity import refusal
from tests.support.service import serving, succeeded
from tests.support.stores import write_old_model

FLAGS = ("--device", "cpu", "--workers", "1")


def data_of(service):
    return service.process.args[service.process.args.index("--data-dir") + 1]


def adder(number):
    return one_node("Add", "float32", ["n"], np.float32(number))


def add_to_one(service, name):
    return service.client.post("/infer", json={"model": name, "inputs": {"x": [1]}})


def zero_the_middle(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 4)
        file.write(bytes(path.stat().st_size // 2))


def cut(path):
    path.write_bytes(path.read_bytes()[:40])


@pytest.fixture(scope="module")
def restored(service, tmp_path_factory):
    """A backup that was taken during uploads, and then damaged."""
    root, log = tmp_path_factory.mktemp("backup") / "data", tmp_path_factory.mktemp("log") / "text"
    names = ("whole", "graph", "description", "source", "both", "gone")
    ids = {name: succeeded(service.convert(adder(n), name=f"d-{name}"))["id"] for n, name in enumerate(names, 70)}
    succeeded(service.convert(adder(69), name="d-whole"))
    succeeded(service.client.patch("/models/d-whole", json={"default_version": 1}))
    with ThreadPoolExecutor() as threads:
        upload = threads.submit(service.convert, adder(68), name="d-meanwhile")
        assert run(["backup", str(root), "--data-dir", data_of(service)]) == 0
        succeeded(upload.result())
    for name in (*names, "meanwhile"):
        service.client.delete(f"/models/d-{name}")
    with closing(Store(root)) as store:
        for other in set(store.ids()) - set(ids.values()):
            if store.names(other) != ["d-whole:2"]:
                shutil.rmtree(store.folder(other).path)
    folders = {name: root / "models" / model_id for name, model_id in ids.items()}
    shutil.copytree(folders["whole"] / "build-1", folders["whole"] / "build-1.bak")
    for path in ("graph/build-1/model.onnx", "source/source", "both/source", "both/build-1/model.onnx"):
        name, _, rest = path.partition("/")
        zero_the_middle(folders[name] / rest)
    cut(folders["description"] / "build-1/model.json")
    shutil.rmtree(folders["gone"] / "build-1")
    cut(folders["gone"] / "source")
    for number, name in enumerate(("old-json", "old-v2", "old-form"), 80):
        cut(root / "models" / write_old_model(root, name, adder(number)) / "build-1/model.json")
    Store(root).close()  # copies the names
    (root / "names.sqlite").write_bytes(b"")
    with log.open("w") as file, serving(*FLAGS, data_dir=root, ready="/healthz", stderr=file) as running:
        yield running, folders, log


def test_a_request_waits_for_the_rebuild_of_an_old_build_whose_description_is_cut(restored):
    """Formats 1 and 2 have no second copy of the inputs, so the request cannot even be decoded until then."""
    server, _, _ = restored
    v2 = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}
    with ThreadPoolExecutor() as threads:
        replies = [
            threads.submit(add_to_one, server, "old-json"),
            threads.submit(server.client.post, "/v2/models/old-v2/infer", json=v2),
            threads.submit(server.client.post, "/infer", data={"model": "old-form"}, files={"inputs": b"[1]"}),
        ]
    plain, v2, form = (succeeded(reply.result())["outputs"] for reply in replies)
    assert [plain["y"]["data"], v2[0]["data"], form["y"]["data"]] == [[81], [82], [83]]


def test_a_damaged_build_is_made_again_and_the_names_come_back(restored):
    server, _, log = restored
    for number, name in enumerate(("whole", "graph", "description", "source"), 70):
        assert succeeded(add_to_one(server, f"d-{name}"))["outputs"]["y"]["data"] == [number + 1]
    for words in ("names were restored", "model.onnx is not as it was written", "has a new build"):
        eventually(lambda words=words: words in log.read_text())


def test_a_model_beyond_repair_is_listed_and_an_upload_repairs_it(restored):
    server, folders, _ = restored
    for name in ("d-both", "d-gone"):
        assert "damaged" in refusal(add_to_one(server, name), 422, "model_damaged")
    listed = {model.id: model for model in schemas.ModelList(**succeeded(server.client.get("/models"))).models}
    assert "damaged" in listed[folders["both"].name].verification.detail
    assert server.client.post("/v2/repository/index").is_success
    assert server.client.delete("/models/d-gone").status_code == 204
    for name, number in (("both", 74), ("source", 73)):
        assert succeeded(server.convert(adder(number)))["names"] == [f"d-{name}:1"]
        assert succeeded(add_to_one(server, f"d-{name}"))["outputs"]["y"]["data"] == [number + 1]
        assert (folders[name] / "source").read_bytes() == adder(number)


def test_weights_that_are_zeroed_under_a_running_server_are_not_served(restored):
    server, folders, _ = restored
    file, expected = product(7)
    model = succeeded(server.convert(file))
    np.testing.assert_allclose(server.outputs(model, [X])[0], expected, rtol=1e-5)
    build = folders["whole"].with_name(model["id"]) / "build-1"
    zero_the_middle(next(build.glob("cpu-*/weights"), build / "model.onnx"))
    np.testing.assert_allclose(server.outputs(model, [X])[0], expected, rtol=1e-5)


def test_a_damaged_source_is_not_served_by_pytorch(restored):
    server, folders, _ = restored
    model = succeeded(server.convert(mlp_file(), runtime="torch"))
    zero_the_middle(folders["whole"].with_name(model["id"]) / "source")
    refusal(server.infer(model, [np.ones((1, 4), np.float32)]), 422, "model_damaged")


def test_a_backup_reports_damage_and_replaces_nothing(tmp_path, capsys):
    model_id = write_old_model(tmp_path / "data", "net", adder(1))
    cut(tmp_path / "data/models" / model_id / "source")
    command = ["backup", str(tmp_path / "copy"), "--data-dir", str(tmp_path / "data"), "--json"]
    assert run(command) == 1
    assert json.loads(capsys.readouterr().out)["damaged"] == {model_id: "source"}
    assert run(command) == 2


@pytest.mark.parametrize("store_format", [1, 2])
def test_an_earlier_format_opens_whole(tmp_path, store_format):
    ids = [write_old_model(tmp_path, name, adder(n), store_format=store_format) for n, name in enumerate("abc")]
    with closing(sqlite3.connect(tmp_path / "names.sqlite", isolation_level=None)) as names:
        names.execute("DELETE FROM versions WHERE name != 'a'")
        names.executemany("INSERT INTO versions VALUES ('a', ?, ?)", [(2, ids[1]), (3, None)])
    with closing(Store(tmp_path)) as store:
        assert [store.find(reference).id for reference in ("a:1", "a", ids[2])] == ids
        asyncio.run(store.publish(ids[2], Publication("a")))
        assert store.versions("a") == [1, 2, 4]
    assert (tmp_path / "format").read_text() == "3\n"


def test_names_without_a_copy_are_set_aside_and_reported(tmp_path, caplog):
    model_id = write_old_model(tmp_path, "net", adder(1))
    cut(tmp_path / "names.sqlite")
    with closing(Store(tmp_path)) as store:
        assert store.find(model_id).id == model_id
    assert "names are lost" in caplog.text
    assert list(tmp_path.glob("names.sqlite.damaged-*"))
