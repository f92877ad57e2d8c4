"""The machine's own Chromium, headless, for the page's tests and pictures."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PATIENCE_MS = 120_000
# This list replaces Playwright's own. The first three would draw an address bar that nobody sees.
_FEATURES_OFF = (
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,PreloadTopChromeWebUI,SpareRendererForSitePerProcess,"
    "AimEnabled,HttpsUpgrades,LensOverlay,MediaRouter,NetworkTimeServiceQuerying,OptimizationHints,PaintHolding,"
    "PreconnectToSearch"
)
_FLAGS = (
    f"--disable-features={_FEATURES_OFF}",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextmanager
def chromium() -> Iterator[Browser]:
    expect.set_options(timeout=PATIENCE_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=CHROMIUM, args=_FLAGS) as browser,
    ):
        yield browser


def laid_out(page: Page) -> Locator:
    """The graph, once its layout is done."""
    # `expect` and `get_by_role` would read the whole page's accessibility tree at each try.
    page.locator("[role=tree][aria-busy=false]").wait_for()
    return page.locator("[role=tree]")


def item(page: Page, title: str) -> Locator:
    """The title of the graph's first item that has this one."""
    return laid_out(page).locator(".title").get_by_text(title, exact=True).first
