import re
import shutil
import urllib.error
import urllib.request
from dataclasses import replace

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from app.auth.api_keys import GENERATED_KEY_FILE
from app.auth.bind_check import decide_access
from app.settings import Settings
from engine.errors import GraphferryError
from tests.app.clients import FULL, INFER, NATIVE, bearer, detail, head, reply_on
from tests.app.test_server import failed_start
from tests.support.models import one_node
from tests.support.parity import refusal

OPEN = {"/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"}


@pytest.mark.parametrize("key", [*FULL, *INFER])
def test_each_key_runs_models_by_every_path(guarded, key):
    assert {reply.status_code for reply in guarded.by_every_path({"authorization": f"bearer  {key}"})} == {200}


@pytest.mark.parametrize("sent", [None, "Bearer", "Bearer full-key-", "Bearer FULL-KEY-1", "Basic full-key-1", "full-key-1", "Bearer # of the team", b"Bearer \xe9"])  # fmt: skip
def test_anything_but_a_valid_bearer_key_is_unauthorized(guarded, sent):
    for reply in guarded.by_every_path({"Authorization": sent} if sent else {}):
        assert "key" in detail(reply, 401, "unauthorized")
        assert reply.headers["WWW-Authenticate"] == "Bearer"
        assert ("error" in reply.json()) == reply.url.path.startswith("/v2")


def test_a_key_counts_for_its_request_and_not_its_connection(guarded):
    good = head("/infer", len(NATIVE)) + NATIVE
    for _ in range(2):
        with guarded.connect() as connection:
            for request, status in [(good, 200)] * 6 + [(good.replace(b"key-1", b"key-9"), 401), (good, 200)]:
                connection.sendall(request)
                assert reply_on(connection).status_code == status


def test_every_route_needs_a_key_and_an_infer_key_changes_and_downloads_nothing(guarded):
    allowed = set()
    with httpx.Client(base_url=guarded.url, trust_env=False, timeout=120) as client:
        for path, operations in client.get("/openapi.json").json()["paths"].items():
            for method, operation in operations.items():
                url = re.sub(r"\{\w+\}", "nothing", path)
                assert (client.request(method, url).status_code != 401) == (path in OPEN) == ("security" not in operation)  # fmt: skip
                if client.request(method, url, headers=bearer(INFER[0])).status_code != 403:
                    allowed.add((method, path))
        assert client.get("/docs").is_success
        assert client.get("/models/neg%2Fonnx", headers=bearer(INFER[0])).status_code == 403
        assert client.get("/static-offline-docs/%2e%2e/models").status_code == 404
    beyond_v2 = {entry for entry in allowed if entry[1] not in OPEN and not entry[1].startswith("/v2")}
    assert beyond_v2 == {
        ("post", "/infer"),
        ("post", "/v1/embeddings"),
        *(("get", path) for path in ("/models", "/models/{ref}", "/ops", "/metrics", "/v1/models", "/v1/models/{ref}")),
    }
    assert {path.rpartition("/")[2] for method, path in allowed if method != "get"} == {"infer", "index", "embeddings"}


@pytest.mark.parametrize("name", ["m.onnx", None])
def test_an_infer_key_cannot_upload_through_infer(guarded, name):
    before = guarded.client.get("/models").json()
    files = {"model": (name, one_node("Abs", "float32", ["n" * 300])), "inputs": (None, "[1]")}
    assert "--api-key" in refusal(
        guarded.client.post("/infer", files=files, headers=bearer(INFER[0])), 403, "forbidden"
    )
    assert guarded.client.get("/models").json() == before


def test_a_client_that_sends_everything_before_it_reads_gets_the_error(guarded):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{guarded.url}/convert", bytes(16 << 20))


@pytest.mark.parametrize(
    ("headers", "setting"),
    [
        ({"Host": "evil.example"}, "--allowed-hosts"), ({"Host": "localhost.evil.example:8000"}, "--allowed-hosts"),
        ({"Host": "127.0.0.1.evil.example", "Origin": "http://127.0.0.1.evil.example"}, "--allowed-hosts"),
        ({"Origin": "https://evil.example"}, "--allowed-origins"), ({"Origin": "null"}, "--allowed-origins"),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, "--allowed-origins"),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, "--allowed-origins"), ({"Sec-Fetch-Site": "same-site"}, "--allowed-origins"),
        ({"Host": "LOCALHOST.:1"}, None), ({"Host": "[::1]:1", "Origin": "http://[::1]:1", "Sec-Fetch-Site": "same-origin"}, None),
        ({"Host": "models.example:443", "Origin": "https://models.example"}, None), ({"Origin": "https://app.example"}, None),
    ],
)  # fmt: skip
def test_other_origins_and_host_names(guarded, headers, setting):
    for reply in guarded.by_every_path(bearer(FULL[0]) | headers):
        assert setting in detail(reply, 403, "forbidden") if setting else reply.status_code == 200


def test_without_keys_too_another_page_can_only_link_here(service):
    foreign = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}
    for method, path in (("POST", "/convert"), ("POST", "/infer"), ("DELETE", "/models/x"), ("GET", "/models")):
        refusal(service.client.request(method, path, headers=foreign), 403, "forbidden")
    refusal(service.client.get("/healthz", headers={"Host": "evil.example"}), 403, "forbidden")
    linked = service.client.get("/models", headers=foreign | {"Sec-Fetch-Mode": "navigate"})
    assert (linked.status_code, linked.headers["X-Frame-Options"], linked.headers["Cache-Control"]) == (200, "DENY", "no-store")  # fmt: skip


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_swagger_ui_takes_a_key(guarded):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"]).new_page()
        page.set_default_timeout(120_000)
        page.route(
            "**/*", lambda route: route.continue_() if route.request.url.startswith(guarded.url) else route.abort()
        )
        page.goto(f"{guarded.url}/docs")
        page.locator(".auth-wrapper .authorize").click()
        page.locator(".auth-container input").fill(INFER[0])
        page.locator(".auth-btn-wrapper .authorize").click()
        page.locator(".auth-btn-wrapper .btn-done").click()
        block = page.locator(".opblock[id$='-list_models']")
        block.locator(".opblock-summary-control").click()
        block.get_by_role("button", name="Execute").click()
        expect(block.locator(".live-responses-table .response .response-col_status")).to_have_text(
            "200", timeout=60_000
        )


def test_it_does_not_start_beyond_loopback_without_a_key(tmp_path):
    assert "--allow-" in failed_start("--host", "0.0.0.0", "--data-dir", str(tmp_path))


@pytest.fixture
def exposed(monkeypatch):
    monkeypatch.setattr("engine.sandbox.platform.unsupported_reason", lambda: None)
    return Settings(host="0.0.0.0")


def answers(access, host, **headers):
    try:
        return access.check("GET", "/models", {name.encode(): value.encode() for name, value in {"host": host, **headers}.items()})  # fmt: skip
    except GraphferryError:
        return False


def test_host_names_beyond_loopback(exposed, tmp_path):
    hosts = ["192.0.2.1:8000", "graphferry:8000", "a.corp.example", "evil.example"]
    for changes, expected in [
        ({"allow_anonymous": True}, [True, True, False, False]),
        ({"api_key": ("k",)}, [True, True, True, True]),
        ({"api_key": ("k",), "allowed_hosts": ("*.corp.example",)}, [True, True, True, False]),
    ]:
        access = decide_access(replace(exposed, **changes), "0.0.0.0", tmp_path)
        assert [answers(access, host, authorization="Bearer k") for host in hosts] == expected


def test_reasons_not_to_start(exposed, tmp_path, monkeypatch, caplog):
    (tmp_path / "empty").write_text("# none yet\n")
    for changes, words in [
        ({}, "--allow-anonymous"), ({"api_key_file": tmp_path / "empty"}, "has no key"), ({"infer_key_file": tmp_path / "secret"}, "cannot be read"),
        ({"api_key": ("a secret",)}, "space"), ({"api_key": ("secret",), "infer_key": ("secret",)}, "both"),
    ]:  # fmt: skip
        with pytest.raises(GraphferryError, match=words) as raised:
            decide_access(replace(exposed, **changes), "0.0.0.0", tmp_path)
        assert "secret" not in raised.value.detail
    monkeypatch.setattr("engine.sandbox.platform.unsupported_reason", lambda: "the kernel is old")
    with pytest.raises(GraphferryError, match=r"the kernel is old.*--allow-unconfined"):
        decide_access(replace(exposed, api_key=("k",)), "0.0.0.0", tmp_path)
    decide_access(replace(exposed, api_key=("k",), allow_unconfined=True), "0.0.0.0", tmp_path)
    decide_access(Settings(), "127.0.0.1", tmp_path)
    assert caplog.text.count("the kernel is old") == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_as_windows_saves_it(exposed, tmp_path, encoding):
    (tmp_path / "keys").write_bytes("# é\r\nk\r\n".encode(encoding))
    access = decide_access(replace(exposed, api_key_file=tmp_path / "keys"), "0.0.0.0", tmp_path)
    assert answers(access, "localhost", authorization="Bearer k")


def test_a_generated_key_is_shown_once_and_not_stored(exposed, tmp_path, capsys):
    settings = replace(exposed, make_key=True)
    first, second = (decide_access(settings, "0.0.0.0", tmp_path) for _ in range(2))
    (key,) = re.findall(r"gf_\S{40,}", capsys.readouterr().out)
    assert key not in (tmp_path / GENERATED_KEY_FILE).read_text()
    assert [answers(each, "localhost", authorization=f"Bearer {key}") for each in (first, second)] == [True, True]
    assert not answers(second, "localhost")
    replaced = decide_access(replace(settings, api_key=("own",)), "0.0.0.0", tmp_path)
    assert not answers(replaced, "localhost", authorization=f"Bearer {key}")
