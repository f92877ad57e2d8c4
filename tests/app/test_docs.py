import json
import re
import subprocess
import sys
from pathlib import Path

from app.routes import schemas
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
    assert {name.removeprefix("aten::") for name in listed} <= set(re.findall(r"`([\w:]+)`", page))
    assert (listed["aten::prelu"], listed["aten::mish"]) == ("rule", "decomposition")
    assert not {"aten::detach_copy", "aten::linalg_eigvals", "aten::save"} & listed.keys()


def test_replies_follow_their_schemas(service, mlp):
    assert schemas.Model(**mlp).model_dump(exclude_unset=True) == mlp
    reply = service.client.post("/infer", json={"model": "mlp", "inputs": [[1, 2, 3, 4]]}).json()
    assert schemas.Inference(**reply).model_dump(exclude_unset=True) == reply


def test_every_setting_and_error_code_is_documented():
    manual, errors = "".join(map(Path.read_text, ROOT.glob("docs/*.md"))), (ROOT / "docs" / "errors.md").read_text()
    assert [name for name in Settings.__dataclass_fields__ if f"`--{name.replace('_', '-')}`" not in manual] == []
    assert all(f"`{code}`" in errors for code in Code)


def test_links_between_pages_lead_to_a_heading():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}

    broken = [
        (page.name, path, anchor)
        for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text())
        if not (target := page.parent / (path or page.name)).exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []
