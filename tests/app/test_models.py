import numpy as np
import pytest

from benchmarks.service import succeeded
from tests.models import one_node
from tests.parity import refusal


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
