"""Remakes the screenshots in docs/pictures/, from MiniLM and ResNet-50, which it downloads.

With `--url`, it uses a running service that has them as `all-MiniLM-L6-v2` and `resnet-50`.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from playwright.sync_api import expect

from tests.support.browser import chromium, item, laid_out
from tests.support.service import serving, succeeded

FOLDER = Path(__file__).parents[1] / "docs/pictures"


def photograph(url: str) -> None:
    with chromium() as browser:
        page = browser.new_page(base_url=url, viewport={"width": 1440, "height": 1050}, device_scale_factor=1.25)
        page.goto("/#/models/all-MiniLM-L6-v2")
        item(page, "layer.1").dispatch_event("click")
        for title in ("output", "intermediate", "LayerNormalization"):
            item(page, title).dispatch_event("click")
        frame = item(page, "layer.1").bounding_box()
        assert frame
        laid_out(page).dispatch_event("wheel", {"deltaX": frame["x"] - 390, "deltaY": frame["y"] - 284})
        page.screenshot(path=FOLDER / "page.png")

        page.emulate_media(color_scheme="dark")
        page.goto("/#/models/resnet-50/try")
        for _ in range(2):  # the first run also loads the model
            page.get_by_role("button", name="Run").click()
            expect(page.get_by_role("region", name="Results")).to_be_visible()
        page.mouse.move(0, 0)
        page.screenshot(path=FOLDER / "trying.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url")
    if url := parser.parse_args().url:
        return photograph(url)
    from benchmarks.pretrained import MODELS  # noqa: PLC0415 - transformers is slow to import

    with serving() as service:
        for model in MODELS[:2]:
            succeeded(service.convert(model.traced(model.load()), name=model.name.partition("/")[2]))
        return photograph(service.url)


if __name__ == "__main__":
    main()
