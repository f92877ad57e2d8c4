import pytest

from benchmarks.browser import CHROMIUM, PATIENCE_MS, chromium


# Playwright keeps an event loop running in this thread, which would break later tests that start their own.
@pytest.fixture(scope="module")
def browser():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, service):
    """A fresh tab, which must raise no error, break no content security policy, and ask nothing of another host."""
    faults = []

    def note_request(request):
        if not request.url.removeprefix("blob:").startswith(("http://127.0.0.1:", "data:")):
            faults.append(request.url)

    def note_message(message):
        if message.type == "error" and not message.text.startswith("Failed to load resource"):
            faults.append(message.text)

    with browser.new_context(
        base_url=service.url, reduced_motion="reduce", permissions=["clipboard-read", "clipboard-write"]
    ) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("request", note_request)
        tab = context.new_page()
        tab.on("console", note_message)
        tab.on("pageerror", lambda error: faults.append(error.stack))
        yield tab
    assert faults == []
