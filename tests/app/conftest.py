import pytest

from tests.app.clients import FULL, INFER, Guarded, bearer
from tests.support.models import countdown_file, one_node
from tests.support.service import free_port, serving, succeeded


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    """A server with keys, two frontends and tight limits. It has the models `neg` and `countdown`."""
    folder = tmp_path_factory.mktemp("guarded")
    (folder / "keys").write_text(f"\ufeff# of the team\r\n\r\n  {FULL[2]} \r\n")
    flags = (
        f"--device cpu --workers 1 --fronts 2 --api-key {FULL[0]} --api-key {FULL[1]} --api-key-file {folder}/keys "
        f"--infer-key {','.join(INFER)} --allowed-hosts models.example --allowed-origins https://app.example/ "
        "--max-body-mb 2 --max-upload-mb 4 --max-tensor-mb 1 --max-json-depth 40 --max-header-kb 8 --max-form-parts 4 "
        "--max-connections 40 --max-buffered-mb 2 --header-timeout 3 --body-timeout 3 --min-bytes-per-second 20 "
        f"--max-queue 2 --log-requests 10000 --converter-idle 600 --grpc-port {free_port()}"
    )
    with (folder / "log").open("wb") as log, serving(*flags.split(), stderr=log) as service:
        service.client.headers.update(bearer(FULL[0]))
        succeeded(service.convert(one_node("Neg", "float32", ["n"]), name="neg"))
        succeeded(service.convert(countdown_file(), name="countdown"))
        yield Guarded(service.process, service.client, service.url, folder / "log")
