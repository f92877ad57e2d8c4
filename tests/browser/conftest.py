import pytest

from tests.support.browser import CHROMIUM, PATIENCE_MS, chromium

WINDOW = {"width": 1100, "height": 640}


# Playwright keeps an event loop running in this thread, which would break later tests that start their own.
@pytest.fixture(scope="module")
def tab(service):
    """A module's tests share it, since a new one costs more than most of them do."""
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with chromium() as browser:
        context = browser.new_context(
            base_url=service.url,
            viewport=WINDOW,
            reduced_motion="reduce",
            permissions=["clipboard-read", "clipboard-write"],
        )
        context.set_default_timeout(PATIENCE_MS)
        yield context.new_page()


@pytest.fixture
def page(tab):
    """The tab, which must raise no error, break no content security policy, and ask nothing of another host."""
    faults = []

    def note_request(request):
        if not request.url.removeprefix("blob:").startswith(("http://127.0.0.1:", "data:")):
            faults.append(request.url)

    def note_message(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    listeners = {"request": note_request, "console": note_message, "pageerror": lambda e: faults.append(e.stack)}
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.goto("/#/")  # only the first test loads the page; the others just change its view
    tab.locator(".converter").wait_for()
    yield tab
    tab.unroute_all()
    if tab.evaluate("sessionStorage.length"):  # a failed conversion outlives even a reload
        tab.evaluate("sessionStorage.clear()")
        tab.goto("about:blank")
    tab.set_viewport_size(WINDOW)
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert faults == []
