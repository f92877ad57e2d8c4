import pytest

import graphferry


@pytest.fixture(scope="module")
def client(service):
    with graphferry.Client(service.url) as connected:
        yield connected
