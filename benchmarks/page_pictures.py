"""Remakes the screenshots in docs/pictures/, from MiniLM and ResNet-50, which it downloads.

With `--url`, it uses a running service that has them as `all-MiniLM-L6-v2` and `resnet-50`.
"""

from __future__ import annotations

import argparse
import io
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, expect

from benchmarks.browser import chromium, item, laid_out
from benchmarks.service import serving, succeeded

FOLDER = Path(__file__).parents[1] / "docs/pictures"


def save(page: Page, name: str) -> None:
    """A palette makes the file a third of the size."""
    picture = Image.open(io.BytesIO(page.screenshot())).convert("RGB")
    picture.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(FOLDER / name, optimize=True)


def photograph(url: str) -> None:
    with chromium() as browser:
        page = browser.new_page(base_url=url, viewport={"width": 1440, "height": 860}, device_scale_factor=1.5)
        page.goto("/#/models/all-MiniLM-L6-v2")
        for title in ("layer.0", "attention", "self"):
            item(page, title).dispatch_event("click")
        item(page, "Transpose").dispatch_event("click")
        laid_out(page)
        save(page, "page.png")

        page.emulate_media(color_scheme="dark")
        page.goto("/#/models/resnet-50/try")
        page.get_by_role("button", name="Run").click()
        expect(page.get_by_role("region", name="Results")).to_be_visible()
        save(page, "trying.png")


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
