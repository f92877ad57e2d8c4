# ruff: noqa: RUF001 - the page writes shapes with a multiplication sign
import ast
import io
import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from tests.browser.steps import MARKUP, choose, downloaded, drop, file, hold, open_options, press, run, show
from tests.support.browser import item
from tests.support.models import from_source, mlp_file, one_node, traced
from tests.support.onnx_models import parsed
from tests.support.service import npz

ENDLESS = "while bool(x.sum() == x.sum()):\n    x = -x\nreturn x"


class Exotic(nn.Module):
    def forward(self, x):
        return torch.detach_copy(x)


def test_a_dropped_file_is_converted_drawn_run_downloaded_and_deleted(page, service):
    content = mlp_file(seed=81)
    drop(page, {"Café net (2).pt": content})
    expect(page.get_by_role("heading", name="Cafe-net-2")).to_be_visible()
    summary = page.get_by_role("complementary", name="Summary")
    expect(summary).to_contain_text("Verification passed")
    expect(summary.get_by_role("region", name="Inputs")).to_have_text("Inputsxfloat32batch × 4")
    expect(page.locator(".notes")).to_contain_text("75 weights")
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
        jobs = len(service.client.get("/jobs").json()["jobs"])
        choose(page, "mlp.onnx", one_node("Sign", "float32", [81]))
        expect(page.get_by_role("heading", level=1)).to_have_text("mlp-2")
        expect(page.locator("#notice")).to_contain_text("mlp.onnx is stored as mlp-2 v1.")
        assert len(service.client.get("/jobs").json()["jobs"]) == jobs + 1
    assert service.client.get("/models/mlp-2").json()["names"] == ["mlp-2:1"]
    assert service.client.get("/models/mlp").json()["id"] == mlp["id"]


def test_options_are_shown_and_stay_with_the_file_that_they_were_sent_with(page, service, mlp):
    open_options(page)
    page.get_by_label("Name", exact=True).fill("mlp")
    page.get_by_label("Precision").select_option("float16")
    page.get_by_label("Example inputs").set_input_files(file("x.json", b"[1]"))
    page.locator("summary").click()
    chips = page.locator(".chips li")
    expect(chips).to_have_text(["name mlp, as its next version", "example x.json", "precision float16"])
    choose(page, "notes.md", b"not a model")
    expect(page.get_by_role("alert")).to_contain_text("This file is not a model")
    press(page, "Remove example")
    expect(chips).to_have_count(2)
    choose(page, "unrelated.onnx", one_node("Sign", "float32", [82]))
    expect(page.locator("#notice")).to_contain_text("they were for notes.md: name mlp; precision float16.")
    assert service.client.get("/models/unrelated").json()["precision"] == "float32"
    assert service.client.get("/models/mlp").json()["id"] == mlp["id"]

    page.goto("/#/")
    open_options(page)
    page.get_by_label("Name", exact=True).fill("meant")
    choose(page, "notes.md", b"not a model")
    press(page, "Keep them for the next file")
    choose(page, "unrelated.onnx", one_node("Sign", "float32", [82]))
    expect(page.get_by_role("heading", level=1)).to_have_text("meant")


def test_an_interrupted_upload_a_second_file_and_a_folder_get_a_message(page, tmp_path):
    hold(page, "**/convert")
    with page.expect_request("**/convert"):
        choose(page, "slow.onnx", one_node("Sign", "float32", [83]))
    drop(page, {"second.onnx": b""})
    expect(page.locator("#notice")).to_contain_text("second.onnx was not taken, since slow.onnx")
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("The page was reloaded during the upload")
    press(page, "Dismiss")
    expect(page.get_by_role("alert")).to_have_count(0)

    devtools, data = (
        page.context.new_cdp_session(page),
        {"items": [], "files": [str(tmp_path)], "dragOperationsMask": 1},
    )
    for kind in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": kind, "x": 600, "y": 40, "data": data})
    expect(page.locator("#notice")).to_contain_text("A folder cannot be read")


def test_a_cancel_that_comes_too_late_says_that_the_model_is_stored(page, service):
    content, held = one_node("Sign", "float32", [84]), hold(page, "**/convert")
    with page.expect_request("**/convert"):
        choose(page, "late.onnx", content)
    press(page, "Cancel")
    job = service.client.post(
        "/convert", files={"model": ("late.onnx", content)}, data={"name": "late"}, headers={"Prefer": "respond-async"}
    ).json()
    while not service.client.get(f"/jobs/{job['id']}").json()["finished"]:
        page.wait_for_timeout(50)
    held[0].fulfill(status=202, json=job)
    expect(page.locator("#notice")).to_contain_text("too late to cancel. late.onnx is stored as late v1.")


def test_an_unsupported_operator_is_named_and_pytorch_is_offered_even_after_a_reload(page, mlp):
    content, held = traced(nn.Sequential(nn.ReLU(), Exotic()), torch.ones(2)), hold(page, "**/jobs/*")
    with page.expect_request("**/jobs/*"):
        choose(page, f"{MARKUP}.pt", content)
    page.goto("/#/models/mlp")
    page.locator(".notes").wait_for()
    held[0].continue_()
    page.locator("#notice", has_text="was not converted").get_by_role("link").click()
    page.reload()
    row = page.get_by_role("alert").get_by_role("row").last
    expect(row.locator("th, td")).to_contain_text(["aten::detach_copy", "1", "1", "test_converting.py"])
    expect(page.get_by_role("heading", name=f"{MARKUP}.pt")).to_be_visible()
    with page.expect_file_chooser() as choosing:
        press(page, "Run it in PyTorch instead")
    choosing.value.set_files(file(f"{MARKUP}.pt", content))
    expect(item(page, "aten::detach_copy")).to_be_visible()
    expect(page.get_by_role("region", name="Warnings")).to_contain_text("not_converted")
    expect(page.get_by_role("region", name="Warnings")).not_to_contain_text("runtime=auto")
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


def test_a_signature_has_rows_for_dicts_and_optional_arguments(page, service):
    body = "y = torch.stack(parts.values()).sum(0)\nif bias is not None:\n    y = y + bias\nreturn y"
    arguments = "parts: Dict[str, Tensor], unused: Optional[Tensor] = None, bias: Optional[Tensor] = None"
    choose(page, "keyed.pt", from_source(body, arguments))
    press(page, "Add a key of parts")
    page.get_by_role("checkbox", name="bias").check()
    for key, box in zip("ab", page.get_by_label("Key", exact=True).all(), strict=True):
        box.fill(key)
    for box in page.locator(".argument:enabled").get_by_label("Shape").all():
        box.fill("n, 2")
    press(page, "Convert with this signature")
    expect(page.get_by_role("region", name="Inputs", exact=True).locator("code")).to_have_text(
        ["parts.a", "parts.b", "bias"]
    )


def test_examples_dropped_after_a_wrong_signature_take_its_place(page):
    choose(page, "doubler.pt", from_source("return x[:, 0] * 2"))
    page.get_by_label("Shape", exact=True).fill("3")
    press(page, "Convert with this signature")
    expect(page.get_by_role("alert")).to_contain_text("made-up inputs")
    drop(page, {"x.npz": npz([np.ones((3, 2), np.int32)])})
    expect(page.get_by_role("region", name="Inputs", exact=True)).to_contain_text("int32")


def test_a_wrong_file_and_a_mismatch_are_explained(page):
    weights = io.BytesIO()
    torch.save(nn.Linear(1, 1).state_dict(), weights)
    for name, output in ((MARKUP, "model.pt2"), ("model.pt2", "new-model.pt2")):
        choose(page, name, weights.getvalue())
        expect(page.get_by_role("alert")).to_contain_text(f"ndim]), '{output}')Cop")
        page.get_by_role("button", name="Cop").click()
        code = ast.parse(page.evaluate("navigator.clipboard.readText()"))
        assert {node.value for node in ast.walk(code) if isinstance(node, ast.Constant)} == {name, output}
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
    choose(page, "endless.pt", from_source(ENDLESS))
    expect(page.locator("[aria-current=step]")).to_have_text("Export")
    page.reload()
    expect(page.locator("[aria-current=step]")).to_have_text("Export")
    press(page, "Cancel")
    expect(page.get_by_text("The conversion was cancelled.")).to_be_visible()
    jobs = service.client.get("/jobs").json()["jobs"]
    assert [job["status"] for job in jobs if job["name"] == "endless"] == ["cancelled"]


def test_an_example_does_not_restart_a_cancelled_conversion(page):
    for address in ("**/convert", "**/jobs/ended"):
        page.route(address, lambda route: route.fulfill(json={"id": "ended", "status": "cancelled"}), times=1)
    choose(page, "unwanted.onnx", b"not a model")
    expect(page.get_by_text("The conversion was cancelled.")).to_be_visible()
    drop(page, {"x.json": b"[1.5]"})
    press(page, "Remove example")
    expect(page.get_by_text("The conversion was cancelled.")).to_be_visible()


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
    page.get_by_role("dialog").get_by_label("Name", exact=True).fill("tanh")
    press(page, "Make the gradient model")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("tanh is in use")
    page.get_by_role("dialog").get_by_label("Name", exact=True).fill("tanh-gradient")
    press(page, "Make the gradient model")
    expect(page.get_by_role("heading", name="tanh-gradient")).to_be_visible()
    expect(page.locator(".actions button")).to_have_text(["Download ONNX", "C++ header", ""])
    assert service.client.get("/models/tanh").json()["names"] == ["tanh:1"]
    page.get_by_role("tab", name="Try it").click()
    for choice in page.get_by_label(re.compile("^Values of")).all():
        choice.select_option("ones")
    (gradient,) = run(page).values()
    assert gradient["data"] == [pytest.approx([1 - np.tanh(1) ** 2] * 3, abs=1e-5)]


def test_a_header_is_not_offered_where_it_cannot_work_and_a_refusal_has_its_cause(page, service):
    show(page, service, mlp_file(), precision="int8")
    expect(page.get_by_role("region", name="Serving")).to_contain_text("C++ headerNone. It is int8")
    expect(page.get_by_role("button", name="C++ header")).to_have_count(0)
    expect(page.locator(".notes")).to_contain_text("75 weights")
    show(page, service, parsed("(float[batch, length] x) => (float[batch, length] y) { y = Neg(x) }"))
    press(page, "C++ header")
    press(page, "Download the header")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("cannot be a C\\+\\+ header.*leaves axis 1 free"))
    press(page, "Cancel")


def test_swagger_s_forms_convert_and_infer_and_change_no_other_model(page, service, mlp):
    def execute(answer):
        block.locator("button.execute").click()
        # A waiting `expect` is slow on so large a page.
        block.locator(".live-responses-table", has_text=answer).wait_for()
        assert block.locator(".live-responses-table .response .response-col_status").inner_text() == "200"

    def control(name):
        return block.locator(f"tr[data-property-name={name}] input:not([type=checkbox])")

    page.get_by_role("link", name="API docs").click()
    page.locator(".opblock").first.wait_for()
    page.add_style_tag(content="*, ::after { animation: none !important; transition: none !important }")
    block = page.locator(".opblock[id$='-convert']")
    block.locator(".opblock-summary-control").click()
    control("model").set_input_files(file("sign.onnx", one_node("Sign", "float32", [81])))
    execute('"Sign"')
    block.locator(".opblock-summary-control").click()

    block = page.locator(".opblock[id$='-infer']")
    block.locator(".opblock-summary-control").click()
    execute('"device"')
    block.locator(".body-param-content-type select").select_option("multipart/form-data")
    control("stored_model").fill("mlp")
    control("inputs").set_input_files(file("x.npz", npz([np.ones((7, 4), np.float32)])))
    execute(re.compile(r'"shape": \[\s*7,|"detail"'))
    assert service.client.get("/models/mlp").json()["id"] == mlp["id"]
