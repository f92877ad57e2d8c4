import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from app import schemas
from app.settings import Settings
from engine.errors import Code

ROOT = Path(__file__).parents[2]


def test_the_openapi_file_is_current(service):
    stored = json.loads((ROOT / "openapi/openapi.json").read_text())
    assert service.client.get("/openapi.json").json() == stored, "run: make generated"


def test_the_operator_page_is_current_and_agrees_with_the_route(service):
    page = subprocess.check_output([sys.executable, "-m", "engine.lower.support"], text=True)
    assert page == (ROOT / "docs/operators.md").read_text(), "run: make generated"
    listed = {
        entry["op"]: entry["by"]
        for entry in schemas.OperatorList(**service.client.get("/ops").json()).model_dump()["ops"]
    }
    assert {name.removeprefix("aten::") for name in listed} <= set(re.findall(r"`(\w+)`", page))
    assert (listed["aten::prelu"], listed["aten::mish"]) == ("rule", "decomposition")
    assert not {"aten::special_airy_ai", "aten::linalg_eigvals", "aten::save"} & listed.keys()


def test_replies_follow_their_schemas(service, mlp):
    assert schemas.Model(**mlp).model_dump(exclude_unset=True) == mlp
    reply = service.client.post("/infer", json={"model": "mlp", "inputs": [[1, 2, 3, 4]]}).json()
    assert schemas.Inference(**reply).model_dump() == reply


def test_every_setting_and_error_code_is_documented():
    manual, errors = "".join(map(Path.read_text, ROOT.glob("docs/*.md"))), (ROOT / "docs" / "errors.md").read_text()
    assert [name for name in Settings.__dataclass_fields__ if f"`--{name.replace('_', '-')}`" not in manual] == []
    assert all(f"`{code}`" in errors for code in Code)


def test_swagger_ui_converts_and_infers_offline(service, mlp, tmp_path):
    (tmp_path / "mlp.pt").write_bytes(service.client.get("/models/mlp/onnx").content)
    outside = []

    def keep_local(route):
        if route.request.url.startswith(service.url):
            route.continue_()
        else:
            outside.append(route.request.url)
            route.abort()

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"]).new_page()
        page.route(
            "**/*", lambda route: route.continue_() if route.request.url.startswith("data:") else keep_local(route)
        )
        page.goto(service.url)
        for operation, answer in (("convert", '"PRelu"'), ("infer", '"device"')):
            block = page.locator(f".opblock[id$='-{operation}']")
            block.locator(".opblock-summary-control").click()
            if operation == "convert":
                block.locator("tr[data-property-name=model] input[type=file]").set_input_files(tmp_path / "mlp.pt")
                expect(block.locator("tr[data-property-name=name] input[type=text]")).to_have_value("mlp")
                block.locator("tr[data-property-name=name] input[type=text]").fill("from-swagger")
                page.wait_for_timeout(600)  # Swagger UI takes typed text in after a pause
            block.get_by_role("button", name="Execute").click()
            expect(block.locator(".live-responses-table .response .response-col_status")).to_have_text(
                "200", timeout=60_000
            )
            expect(block.locator(".live-responses-table")).to_contain_text(answer)
    assert outside == []
