import numpy as np
import pytest

from tests.support.protocols import NATIVE, V2_BINARY, V2_JSON, request


@pytest.mark.parametrize("form", [NATIVE, V2_JSON, V2_BINARY])
def test_each_form_of_request_gets_the_same_answer(service, mlp, form):
    x = np.arange(4, dtype="f")[None]
    answer = request(form, service.url, "mlp", {mlp["inputs"][0]["name"]: x}).send(service.client)
    np.testing.assert_array_equal(answer, service.outputs(mlp, [x])[0])
