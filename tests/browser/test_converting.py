# ruff: noqa: RUF001 - the page writes shapes with a multiplication sign
import io
import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from tests.browser.steps import MARKUP, choose, downloaded, file, press, run
from tests.support.browser import item
from tests.support.models import from_source, mlp_file, one_node, traced
from tests.support.service import npz

DROP = """([name, bytes]) => {
    const transfer = new DataTransfer();
    transfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer: transfer, bubbles: true, cancelable: true}));
}"""


class Exotic(nn.Module):
    def forward(self, x):
        return torch.detach_copy(x)


def open_options(page):
    if page.get_by_label("Opset").is_hidden():
        page.locator("summary").click()


def test_a_dropped_file_is_converted_drawn_run_downloaded_and_deleted(page, service):
    content = mlp_file(seed=81)
    page.evaluate(DROP, ["Café net (2).pt", list(content)])
    expect(page.get_by_role("heading", name="Cafe-net-2")).to_be_visible()
    summary = page.get_by_role("complementary", name="Summary")
    expect(summary).to_contain_text("Verification passed")
    expect(summary.get_by_role("region", name="Inputs")).to_have_text("Inputsxfloat32batch × 4")
    item(page, "PRelu").click()
    expect(page.get_by_role("complementary", name="Node details")).to_contain_text("aten::prelu")

    page.get_by_role("tab", name="Try it").click()
    page.get_by_role("tab", name="Paste").click()
    page.get_by_label("Inputs as JSON").fill("[[1, 2, 3, 4]]")
    run(page)
    shown = page.get_by_role("region", name="Values of output").locator("tbody td").all_inner_texts()
    expected = torch.jit.load(io.BytesIO(content))(torch.tensor([1.0, 2, 3, 4])[None])[0]
    assert list(map(float, shown)) == pytest.approx(expected.tolist(), abs=1e-5)

    name, download = downloaded(page, "Download ONNX")
    assert (name, download) == ("Cafe-net-2.onnx", service.client.get("/models/Cafe-net-2/onnx").content)

    page.reload()
    expect(page.get_by_role("tab", name="Try it")).to_have_attribute("aria-selected", "true")
    link = page.get_by_role("navigation").get_by_role("link", name="Cafe-net-2")
    expect(link).to_have_attribute("aria-current", "page")
    press(page, "Delete the model")
    press(page.get_by_role("dialog"), "Delete")
    expect(link).to_have_count(0)
    page.goto("/#/models/Cafe-net-2")
    expect(page.get_by_role("alert")).to_contain_text("There is no such model")


def test_options_are_sent_and_a_reduced_precision_shows_its_error(page, service):
    open_options(page)
    page.get_by_label("Name", exact=True).fill("halved")
    page.get_by_label("Opset").fill("19")
    page.get_by_label("Precision").select_option("float16")
    page.get_by_label("Signature").fill('[{"shape": ["rows", 4]}]')
    page.get_by_label("Example inputs").set_input_files(file("x.npz", npz([np.ones((2, 4), np.float32)])))
    choose(page, "net.pt", mlp_file())
    error = page.get_by_role("region", name="Error at float16").locator("dd").first.inner_text()
    model = service.client.get("/models/halved").json()
    assert (model["graph"]["opset"], model["inputs"][0]["shape"]) == (19, ["rows", 4])
    assert float(error) == pytest.approx(model["precision_error"]["max_abs_error"], rel=0.05)
    expect(page.get_by_role("region", name="Warnings")).to_contain_text("precision_reduced")


def test_a_file_s_name_never_replaces_a_served_model(page, service, mlp):
    for _ in range(2):  # the same file again gets no third name
        page.goto("/#/")
        choose(page, "mlp.onnx", one_node("Sign", "float32", [81]))
        expect(item(page, "Sign")).to_be_visible()
        expect(page.get_by_role("heading", level=1)).to_have_text("mlp-2")
    expect(page.get_by_role("navigation").get_by_role("link", name=re.compile(r"^mlp ?v"))).to_be_visible()
    assert service.client.get("/models/mlp-2").json()["names"] == ["mlp-2:1"]
    assert service.client.get("/models/mlp").json()["id"] == mlp["id"]


def test_an_unsupported_operator_is_named_and_pytorch_is_offered(page):
    choose(page, f"{MARKUP}.pt", traced(nn.Sequential(nn.ReLU(), Exotic()), torch.ones(2)))
    row = page.get_by_role("alert").get_by_role("row").last
    expect(row.locator("th, td")).to_contain_text(["aten::detach_copy", "1", "1", "test_converting.py"])
    expect(page.get_by_role("heading", name=f"{MARKUP}.pt")).to_be_visible()
    press(page, "Run it in PyTorch instead")
    expect(item(page, "aten::detach_copy")).to_be_visible()
    expect(page.get_by_role("region", name="Warnings")).to_contain_text("not_converted")
    expect(page.get_by_role("button", name="Download ONNX")).to_have_count(0)


def test_a_missing_signature_can_be_filled_in_and_put_right(page):
    choose(page, "scripted.pt", from_source("return x @ torch.ones(5, 2) * scale", "x, scale: float = 2.0"))
    shape = page.get_by_role("group", name="x Tensor").get_by_label("Shape")
    expect(shape).to_have_value("batch, ...")
    shape.fill("rows x 4")
    shape.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("made-up inputs (float32 [2, 4]")
    expect(shape).to_have_value("rows x 4")
    shape.fill('["rows", 5]')
    press(page, "Convert with this signature")
    expect(page.get_by_role("region", name="Inputs", exact=True)).to_contain_text("rows × 5")


def test_examples_dropped_on_a_failure_are_used(page):
    choose(page, "doubler.pt", from_source("return x * 2"))
    expect(page.get_by_role("alert")).to_contain_text("inputs_required")
    page.evaluate(DROP, ["x.npz", list(npz([np.ones(3, np.int32)]))])
    expect(page.get_by_role("region", name="Inputs", exact=True)).to_contain_text("int32")


def test_a_wrong_file_and_a_mismatch_are_explained(page):
    choose(page, "notes.txt", b"not a model")
    expect(page.get_by_role("alert")).to_contain_text("This file is not a model")
    # No model is known to convert wrongly, so the job's reply is stood in for.
    mismatch = {"op": "aten::erf", "module": MARKUP, "probe": "ties", "index": [0, 1], "expected": "0.5", "got": "nan"}
    error = {"status": 422, "code": "verification_failed", "detail": "It differs.", "mismatch": mismatch}
    page.route("**/jobs/*", lambda route: route.fulfill(json={"status": "failed", "error": error}))
    press(page, "Try again")
    expect(page.get_by_role("alert").locator("dd")).to_have_text(["aten::erf", MARKUP, "ties", "[0,1]", "0.5", "nan"])
    expect(page.get_by_role("button", name="Run it in PyTorch instead")).to_be_visible()


def test_a_withdrawn_model_says_why_and_offers_no_download(page, mlp):
    withdrawn = mlp | {"verification": {"status": "withdrawn", "runs": 0, "detail": MARKUP}}
    page.route("**/models/withdrawn", lambda route: route.fulfill(json=withdrawn))
    page.goto("/#/models/withdrawn")
    expect(page.get_by_role("region", name="Verification")).to_have_text(f"Withdrawn{MARKUP}")
    expect(page.get_by_role("button", name="Download ONNX")).to_have_count(0)
    expect(page.get_by_role("button", name="Delete the model")).to_be_visible()


def test_a_job_shows_its_stage_outlives_a_reload_and_is_cancelled(page, service):
    open_options(page)
    page.get_by_label("Example inputs").set_input_files(file("x.json", b"[1.5]"))
    choose(page, "endless.pt", from_source("while bool(x.sum() == x.sum()):\n    x = -x\nreturn x"))
    expect(page.locator("[aria-current=step]")).to_have_text("Export")
    page.reload()
    expect(page.locator("[aria-current=step]")).to_have_text("Export")
    press(page, "Cancel")
    expect(page.get_by_text("The conversion was cancelled.")).to_be_visible()
    jobs = service.client.get("/jobs").json()["jobs"]
    assert [job["status"] for job in jobs if job["name"] == "endless"] == ["cancelled"]


def test_a_gradient_model_and_a_header_are_offered(page, service):
    service.convert(traced(nn.Tanh(), torch.ones(2, 3)), name="tanh", signature=[{"shape": ["batch", 3]}])
    page.goto("/#/models/tanh")
    press(page, "C++ header")
    page.get_by_label("Namespace").fill("no good")
    press(page, "Download the header")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("namespace")
    page.get_by_label("Namespace").fill("lab::net")
    name, header = downloaded(page, "Download the header")
    assert name == "tanh.hpp"
    assert b"namespace lab::net" in header

    press(page, "Gradient")
    press(page, "Make the gradient model")
    expect(page.get_by_role("heading", name="tanh-gradient")).to_be_visible()
    page.get_by_role("tab", name="Try it").click()
    for choice in page.get_by_label(re.compile("^Values of")).all():
        choice.select_option("ones")
    (gradient,) = run(page).values()
    assert gradient["data"] == [pytest.approx([1 - np.tanh(1) ** 2] * 3, abs=1e-5)]


def test_swagger_s_try_it_out_converts_and_infers(page, service, mlp):
    page.get_by_role("link", name="API docs").click()
    page.locator(".opblock").first.wait_for()
    page.add_style_tag(content="*, ::after { animation: none !important; transition: none !important }")
    for operation, answer in (("convert", '"PRelu"'), ("infer", '"device"')):
        block = page.locator(f".opblock[id$='-{operation}']")
        block.locator(".opblock-summary-control").click()
        if operation == "convert":
            block.locator("tr[data-property-name=model] input[type=file]").set_input_files(file("mlp.pt", mlp_file()))
            expect(block.locator("tr[data-property-name=name] input[type=text]")).to_have_value("mlp")
        block.locator("button.execute").click()
        block.locator(".live-responses-table").wait_for()  # a waiting `expect` is slow on so large a page
        expect(block.locator(".live-responses-table .response .response-col_status")).to_have_text("200")
        expect(block.locator(".live-responses-table")).to_contain_text(answer)
    assert service.client.get("/models/mlp").json()["id"] == mlp["id"]  # the form's defaults change nothing
