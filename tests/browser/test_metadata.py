from playwright.sync_api import expect

from tests.app.routes.test_packaged_models import mar, with_extra_files
from tests.browser.steps import MARKUP, choose
from tests.support.models import mlp_file


def test_an_archive_converts_and_its_metadata_is_shown_as_text(page):
    file = with_extra_files(mlp_file(), {"<b>names": MARKUP})
    choose(page, "packed.mar", mar({"net.pt": file}, serializedFile="net.pt"))
    expect(page.get_by_role("region", name="Warnings")).to_contain_text("handler_ignored")
    metadata = page.get_by_role("region", name="Metadata")
    metadata.get_by_text("<b>names").click()
    expect(metadata.locator("pre")).to_have_text(MARKUP)
