import pytest
from playwright.sync_api import expect

from tests.browser.steps import press
from tests.support.models import one_node
from tests.support.service import succeeded

FILES = {"a": one_node("Abs", "float32", ["library"]), "b": one_node("Neg", "float32", ["library"])}


@pytest.fixture
def add(service):
    return lambda file, name: succeeded(service.convert(FILES[file], name=name))["id"]


def names(service, model):
    return service.client.get(f"/models/{model}").json().get("names")


def visit(page, title):
    page.locator(f"#models a[title='{title}']").click()
    expect(page.locator("#models [aria-current]")).to_have_attribute("title", title)
    expect(page.locator(".identity .row")).to_have_text(title.replace(" ", ""))


def confirm(page, button):
    press(page.get_by_role("dialog"), button)
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_every_version_is_listed_and_only_what_was_shown_is_deleted(page, service, add):
    a, b, *_ = (add(*pair) for pair in (("a", "live"), ("b", "live"), ("a", "live"), ("a", "spare")))
    page.goto(f"/#/models/{b}")  # moving about lists what was added since the page loaded
    expect(page.locator("#models a[title^='live v']")).to_have_text(["v3librarydefault", "v2library", "v1library"])
    visit(page, "spare v1")
    press(page, "Delete the model")
    expect(page.get_by_role("dialog")).to_contain_text(f"The model {a} stays, as live v3, live v1.")
    confirm(page, "Delete")
    assert names(service, a) == ["live:1", "live:3"]

    visit(page, "live v3")
    press(page, "Delete the model")
    expect(page.get_by_role("dialog")).to_contain_text("Calls to live will run v2 in place of v3.")
    page.get_by_label("This model, under every name").check()
    add("a", "latecomer")
    press(page.get_by_role("dialog"), "Delete")
    expect(page.get_by_role("alert")).to_contain_text("would also delete latecomer:1")
    assert names(service, a) == ["latecomer:1", "live:1", "live:3"]
    page.get_by_label("Every version of live").check()
    expect(page.get_by_role("dialog")).to_contain_text("This deletes live v3, live v2, live v1.")
    confirm(page, "Delete")
    assert (names(service, a), names(service, b)) == (["latecomer:1"], None)
    expect(page.locator("#models a[title^=live]")).to_have_count(0)


def test_a_version_is_pinned_and_a_name_is_added(page, service, add):
    a, b, _ = add("a", "rollout"), add("b", "rollout"), add("b", "busy")
    page.goto("/#/models/rollout:1")
    press(page, "Pin rollout v1")
    confirm(page, "Pin")
    expect(page.locator("#models a[title^='rollout v']")).to_have_text(["v2library", "v1librarypinned"])
    assert service.client.get("/models/rollout").json()["id"] == a

    press(page, "Add a name")
    page.get_by_role("dialog").get_by_label("Name", exact=True).fill("busy")
    press(page, "Add the name")
    expect(page.get_by_role("alert")).to_contain_text("busy is in use")
    assert service.client.get("/models/busy").json()["id"] == b
    page.get_by_label("Make this its next version").check()
    confirm(page, "Add the name")
    expect(page.get_by_role("region", name="Names")).to_contain_text("busyv2default")
    assert service.client.get("/models/busy").json()["id"] == a

    press(page, "Unpin rollout v1")
    confirm(page, "Unpin")
    assert service.client.get("/models/rollout").json()["id"] == b
