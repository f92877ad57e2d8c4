"""What a user does on the page."""

import json

from tests.support.service import succeeded

MARKUP = """<img src=x onerror="alert('1')">&amp;$(false)`false`\\é😀"""
"""Would break HTML, a shell's quotes and a Python string alike."""

_DROP = """(files) => {
    const transfer = new DataTransfer();
    for (const [name, bytes] of files) transfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer: transfer, bubbles: true, cancelable: true}));
}"""


def file(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def choose(page, name, content):
    page.get_by_label("Model file").set_input_files(file(name, content))


def drop(page, files):
    page.evaluate(_DROP, [[name, list(content)] for name, content in files.items()])


def hold(page, address):
    """The next request to the address waits, and is put in the returned list."""
    held = []
    page.route(address, lambda route, _: held.append(route), times=1)
    return held


def open_options(page):
    if page.get_by_label("Opset").is_hidden():
        page.locator("summary").click()


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def show(page, service, content, tab="", **fields):
    model = succeeded(service.convert(content, **fields))
    page.goto(f"/#/models/{model['id']}{tab}")
    page.locator(".notes", has_text=model["id"]).wait_for()
    return model


def downloaded(page, button):
    with page.expect_download() as waiting:
        page.get_by_role("button", name=button).click()
    return waiting.value.suggested_filename, waiting.value.path().read_bytes()


def run(page):
    """The outputs, as the page saves them."""
    press(page, "Run")
    return results(page)


def results(page):
    page.locator("[aria-label=Results], [role=alert]").wait_for()
    assert page.get_by_role("alert").all_inner_texts() == []
    return json.loads(downloaded(page, "Save JSON")[1])["outputs"]
