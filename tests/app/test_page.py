import re
from pathlib import Path

import app.page

STATIC = Path(app.page.__file__).with_name("static")


def test_the_page_may_load_only_its_own_files(service):
    for path, media_type in (("/", "text/html"), ("/page/graph/layout-worker.js", "text/javascript")):
        reply = service.client.get(path)
        assert reply.headers["content-type"].startswith(media_type)
        policy = dict(rule.split(" ", 1) for rule in reply.headers["content-security-policy"].split("; "))
        assert (policy["default-src"], set(policy.values())) == ("'none'", {"'none'", "'self'"})
        assert service.client.get(path, headers={"if-none-match": reply.headers["etag"]}).status_code == 304


def test_nothing_outside_the_page_s_folder_is_served(service):
    for path in ("%2e%2e/routes.py", f"/{app.page.__file__}", "graph", "missing.js", "a%00b", "a" * 5000):
        assert service.client.get(f"/page/{path}").status_code == 404


def test_no_module_writes_markup():
    assert [path for path in STATIC.rglob("*.js") if re.search(r"(inner|outer|Adjacent)HTML", path.read_text())] == []
