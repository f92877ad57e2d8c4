from playwright.sync_api import expect

from tests.browser.steps import file, press
from tests.models import mlp_file


def test_try_it_out_converts_and_infers(page, service, mlp):
    page.goto("/")
    page.get_by_role("link", name="API docs").click()
    for operation, answer in (("convert", '"PRelu"'), ("infer", '"device"')):
        block = page.locator(f".opblock[id$='-{operation}']")
        block.locator(".opblock-summary-control").click()
        if operation == "convert":
            block.locator("tr[data-property-name=model] input[type=file]").set_input_files(file("mlp.pt", mlp_file()))
            expect(block.locator("tr[data-property-name=name] input[type=text]")).to_have_value("mlp")
        press(block, "Execute")
        expect(block.locator(".live-responses-table .response .response-col_status")).to_have_text("200")
        expect(block.locator(".live-responses-table")).to_contain_text(answer)
    assert service.client.get("/models/mlp").json()["id"] == mlp["id"]  # the form's defaults change nothing
