import numpy as np
import pytest

from tests.support.models import one_node
from tests.support.parity import refusal
from tests.support.service import succeeded


@pytest.fixture
def add(service, request):
    """Stores a model that adds `number`, under a name, with content that no other test has."""

    def store(number, name):
        file = one_node("Add", "float32", [request.node.name], np.float32(number))
        return succeeded(service.convert(file, name=name))

    return store


def result(service, reference):
    return succeeded(service.client.post("/infer", json={"model": reference, "inputs": [0]}))["outputs"]["y"]["data"][0]


def test_other_content_under_a_name_is_its_next_version(service, add):
    assert [add(number, "counted")["names"] for number in (1, 1, 2)] == [["counted:1"], ["counted:1"], ["counted:2"]]
    assert [result(service, reference) for reference in ("counted", "counted:1", "counted:2")] == [2, 1, 2]
    assert add(1, "counted")["names"] == ["counted:1", "counted:3"]
    assert result(service, "counted") == 1


def test_a_model_reads_as_it_was_returned_and_is_listed(service, add):
    model = add(1, "listed")
    assert (
        succeeded(service.client.get("/models/listed:1"))
        == succeeded(service.client.get(f"/models/{model['id']}"))
        == model
    )
    assert {key: value for key, value in model.items() if key != "graph"} in succeeded(service.client.get("/models"))[
        "models"
    ]


def test_a_deleted_version_s_number_is_never_used_again(service, add):
    add(1, "pruned")
    second = add(2, "pruned")
    assert result(service, "pruned") == 2
    assert service.client.delete("/models/pruned:2").status_code == 204
    assert result(service, "pruned") == 1
    refusal(service.client.get(f"/models/{second['id']}"), 404, "model_not_found")
    service.client.delete("/models/pruned")
    refusal(service.client.get("/models/pruned"), 404, "model_not_found")
    assert add(2, "pruned")["names"] == ["pruned:3"]
    assert result(service, "pruned") == 2


def test_a_model_goes_with_its_last_name(service, add):
    add(1, "first-name")
    model = add(1, "second-name")
    service.client.delete("/models/first-name")
    assert succeeded(service.client.get(f"/models/{model['id']}"))["names"] == ["second-name:1"]
    service.client.delete("/models/second-name")
    refusal(service.client.get(f"/models/{model['id']}/onnx"), 404, "model_not_found")


def test_deleting_an_id_drops_every_name(service, add):
    add(1, "left")
    service.client.delete(f"/models/{add(1, 'right')['id']}")
    for name in ("left", "right"):
        refusal(service.client.delete(f"/models/{name}"), 404, "model_not_found")


@pytest.mark.parametrize("reference", ["%2e%2e", "a:b", "0000000000000000", "x" * 300, "%00"])
def test_odd_references_are_not_found(service, reference):
    refusal(service.client.get(f"/models/{reference}"), 404, "model_not_found")


def pin(service, name, version):
    return service.client.patch(f"/models/{name}", json={"default_version": version})


def test_a_pinned_name_stays_on_its_version(service, add):
    first = add(1, "staged")
    assert succeeded(pin(service, "staged", 1))["default_versions"] == {"staged": 1}
    assert [result(service, "staged") for _ in range(6)] == [1] * 6  # the connection now has a request template
    add(2, "staged")
    assert (result(service, "staged"), result(service, "staged:2")) == (1, 2)
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [0]}]}
    assert succeeded(service.client.post("/v2/models/staged/infer", json=request))["model_version"] == "1"
    refusal(pin(service, "staged", 3), 404, "model_not_found")
    refusal(pin(service, "unheard-of", None), 404, "model_not_found")
    for name, version in (("staged", True), ("staged", "2"), ("staged", -1), ("staged:1", 2), (first["id"], 1)):
        refusal(pin(service, name, version), 400, "bad_request")
    for reference in ("staged:1", first["id"]):
        refusal(service.client.delete(f"/models/{reference}"), 409, "version_conflict")
    assert result(service, "staged") == 1
    assert "default_versions" not in succeeded(pin(service, "staged", None))
    assert result(service, "staged") == 2
    succeeded(pin(service, "staged", 1))
    assert service.client.delete("/models/staged").status_code == 204
    assert "default_versions" not in add(1, "staged")


def test_a_unique_name_is_numbered_once_and_a_stored_model_gets_another_name(service, add):
    add(1, "sole")
    second, long = add(2, "x" * 128), "x" * 128
    for _ in range(2):
        named = service.client.patch(f"/models/{second['id']}", json={"name": "sole", "unique_name": True})
        assert succeeded(named)["names"] == ["sole-2:1", f"{long}:1"]
    form = {
        "files": {"model": ("m", one_node("Abs", "float32", ["sole"]))},
        "data": {"name": long, "unique_name": "true"},
    }
    job = service.client.post("/convert", headers={"Prefer": "respond-async"}, **form).json()
    assert succeeded(service.client.post("/convert", **form))["names"] == [f"{long[:120]}-2:1"]
    while not job["finished"]:
        job = service.client.get(f"/jobs/{job['id']}").json()
    assert (job["name"], result(service, "sole"), result(service, long)) == (f"{long[:120]}-2", 1, 2)
    for fields in ({"name": ""}, {"name": "a b"}, {"unique_name": True}, {"name": "a", "default_version": 1}):
        refusal(service.client.patch("/models/sole", json=fields), 400, "bad_request")


def test_a_free_name_is_given_to_a_model_whose_name_looks_numbered(service, add):
    add(3, "deep-50")
    named = service.client.patch("/models/deep-50", json={"name": "deep", "unique_name": True})
    assert "deep:1" in succeeded(named)["names"]
    for name in ("deep", "deep-50"):
        service.client.delete(f"/models/{name}")


def test_a_delete_removes_nothing_unless_only_lists_all_that_would_go(service, add):
    model = add(1, "guarded")["id"]
    for reference, only in (("guarded", "guarded:1"), ("guarded:1", model), (model, ""), (model, model)):
        refusal(service.client.delete(f"/models/{reference}", params={"only": only}), 409, "version_conflict")
    assert service.client.delete("/models/guarded", params={"only": f"guarded:1, {model}"}).status_code == 204


def test_a_version_that_breaks_the_last_one_s_clients_has_a_warning(service):
    def warnings(dtype, shape, name="reshaped"):
        model = succeeded(service.convert(one_node("Sign", dtype, shape), name=name))
        return [each["detail"] for each in model["warnings"] if each["code"] == "signature_changed"]

    assert warnings("float32", [1, 4]) == warnings("float32", ["n", 4]) == []
    assert "became 'x' (float32 [1, 4])" in warnings("float32", [1, 4])[0]
    assert warnings("float32", [1, 4], "another-name") == []
    assert "float64" in warnings("float64", [1, 4])[0]
    codes = [[each["code"] for each in service.client.get(f"/models/reshaped:{n}").json()["warnings"]] for n in (1, 3)]
    assert ["signature_changed" in each for each in codes] == [False, True]
    promoted = succeeded(service.client.patch("/models/another-name", json={"name": "reshaped"}))
    assert promoted["warnings"][-1]["detail"].startswith("reshaped:5 does not fit the clients of reshaped:4")


def test_an_import_keeps_its_numbers_and_takes_none_from_other_content(service, add):
    one, two = (add(number, f"source-{number}")["id"] for number in (1, 2))

    def put(served, withheld=()):
        versions = [{"version": version, "model": model} for version, model in served.items()]
        body = {"served": versions, "withheld": [{"version": version} for version in withheld]}
        return service.client.put("/models/numbered/versions", json=body)

    succeeded(put({0: one, 20260101120000: two}))
    assert [result(service, each) for each in ("numbered", "numbered:0")] == [2, 1]
    refusal(put({0: two, 5: one}), 409, "version_conflict")
    refusal(service.client.get("/models/numbered:5"), 404, "model_not_found")
    succeeded(pin(service, "numbered", 20260101120000))
    succeeded(put({0: one}, [20260101120000, 20260101120001]))
    assert result(service, "numbered") == 1
    refusal(put({20260101120000: one}), 409, "version_conflict")
    assert "numbered:20260101120002" in add(2, "numbered")["names"]
    succeeded(put({20260101120001: one}))
    service.client.delete("/models/numbered")
    succeeded(put({0: two}))
    for served, withheld in (({}, ()), ({-1: one}, ()), ({0: two}, [0])):
        refusal(put(served, withheld), 400, "bad_request")
