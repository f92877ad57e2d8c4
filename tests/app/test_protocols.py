import numpy as np
import pytest

from benchmarks.serving.grpc_load import reply_times
from tests.support.grpc_requests import grpc_request
from tests.support.protocols import NATIVE, V2_BINARY, V2_JSON, request


@pytest.mark.parametrize("form", [NATIVE, V2_JSON, V2_BINARY])
def test_each_form_of_request_gets_the_same_answer(service, mlp, form):
    x = np.arange(4, dtype="f")[None]
    answer = request(form, service.url, "mlp", {mlp["inputs"][0]["name"]: x}).send(service.client)
    np.testing.assert_array_equal(answer, service.outputs(mlp, [x])[0])


def test_grpc_gets_it_too_and_its_load_generator_notices_a_failure(service, mlp):
    x, name = np.ones((10_000, 4), "f"), mlp["inputs"][0]["name"]  # past HTTP/2's first window
    good, bad = (grpc_request(service.grpc_address, model, {name: x}) for model in ("mlp", "none"))
    np.testing.assert_array_equal(good.send(), service.outputs(mlp, [x])[0])
    with pytest.raises(RuntimeError, match="There is no model"):
        reply_times([good, good, good, bad], 1, 60)
