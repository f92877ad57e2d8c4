import ast
import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from onnx import TensorProto, helper
from PIL import Image
from playwright.sync_api import expect

from tests.browser.steps import MARKUP, choose, downloaded, drop, file, open_options, press, results, run, show
from tests.support.models import one_node, onnx_file, port
from tests.support.onnx_models import parsed
from tests.support.processing import MAX_TOKENS, encoder_file, saved, states, tokenizer_file
from tests.support.service import npz, serving

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")
SIZES = """async (model) => Object.fromEntries((await import("/page/trial/sizes.js")).chooseSizes(model).sizes)"""


def echo(**inputs):
    """Returns each input, given as `(dtype, shape)`, with `!` after its name."""
    nodes = [helper.make_node("Identity", [name], [f"{name}!"]) for name in inputs]
    return onnx_file(nodes, *([port(name + end, *kind) for name, kind in inputs.items()] for end in ("", "!")))


def paste(page, text):
    page.get_by_role("tab", name="Paste").click()
    page.get_by_label("Inputs as JSON").fill(text)


def assert_copied_calls_give(page, outputs, folder, **variables):
    for language, program, read in (("curl", "sh", json.loads), ("Python", sys.executable, ast.literal_eval)):
        page.get_by_role("tab", name=language).click()
        page.get_by_role("button", name="Cop").click()
        (folder / "call").write_text(page.evaluate("navigator.clipboard.readText()"))
        environment = {"PATH": os.environ["PATH"], "PYTHONUTF8": "1", **variables}
        printed = subprocess.check_output([program, "call"], cwd=folder, env=environment, text=True)
        assert read(printed).get("outputs") == outputs, printed[:500]


@needs_curl
def test_copied_calls_run_whatever_the_names_hold(page, service, tmp_path):
    show(page, service, echo(**{MARKUP: ("float32", ["n"]), "__proto__": ("bool", [2]), "s": ("string", [1])}), "/try")
    outputs = run(page)
    expect(page.get_by_role("heading", name=f"{MARKUP}!")).to_be_visible()
    assert_copied_calls_give(page, outputs, tmp_path)

    page.get_by_label("n", exact=True).fill("25000")  # too long for one argument of a program
    assert_copied_calls_give(page, run(page), tmp_path)

    paste(
        page,
        json.dumps({MARKUP: [np.nan], "__proto__": [True, False], "s": [f"@{MARKUP};"]}, indent=1, ensure_ascii=False),
    )
    outputs = run(page)
    assert outputs["s!"]["data"] == [f"@{MARKUP};"]
    assert_copied_calls_give(page, outputs, tmp_path)

    name, content = f"-{MARKUP},a;type=b.npz", npz([np.float32([7]), np.array([True, True]), np.array(["a"])])
    (tmp_path / name).write_bytes(content)
    page.get_by_role("tab", name="Upload").click()
    page.get_by_label("A file of inputs").set_input_files(file(name, content))
    outputs = run(page)
    assert outputs[f"{MARKUP}!"]["data"] == [7]
    assert_copied_calls_give(page, outputs, tmp_path)


@needs_curl
def test_typed_sentences_get_labels_and_similarities(page, tmp_path):
    labels, texts = ["north", "east", MARKUP, "west"], ["a fine film", "the dog"]
    open_options(page)
    page.get_by_label("Pooling").select_option("mean")
    page.get_by_label("Labels", exact=True).set_input_files(file("any.txt", "\n".join(labels).encode()))
    drop(page, {"sentences.onnx": encoder_file(), "tokenizer.json": tokenizer_file()})
    expect(page.get_by_role("region", name="Processing")).to_contain_text(f"Up to {MAX_TOKENS} tokens")
    page.get_by_role("tab", name="Try it").click()
    page.get_by_label("Sentences", exact=True).fill("\n\n".join(texts))
    run(page)
    means = np.stack([states(text).mean(0) for text in texts])
    expect(page.locator(".labelled q")).to_have_text(texts)
    expect(page.locator(".labelled .label")).to_have_text([labels[index] for index in np.argsort(-means).ravel()])
    cosine = means[0] @ means[1] / np.linalg.norm(means, axis=1).prod()
    expect(page.locator(".similarity tbody td")).to_have_text(["1.000", f"{cosine:.3f}", f"{cosine:.3f}", "1.000"])

    page.get_by_label("Sentences", exact=True).fill(MARKUP + " dog" * MAX_TOKENS)
    press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("truncate")
    page.get_by_label("Cut a text at").check()
    assert_copied_calls_give(page, run(page), tmp_path)
    expect(page.locator(".labelled q")).to_contain_text(MARKUP)


@needs_curl
def test_dropped_photos_get_labels(page, tmp_path):
    photos = {
        f"{MARKUP}.png": saved(Image.new("RGB", (9, 7), "blue")),
        "b.jpg": saved(Image.new("RGB", (5, 8), "red"), "JPEG"),
    }
    open_options(page)
    page.get_by_label("Image preset").select_option("imagenet")
    model = parsed("(float[b, 3, 224, 224] x) => (float[b, 3, 1, 1] y) { y = GlobalAveragePool(x) }")
    drop(page, {"tints.onnx": model, "labels.txt": b"red\ngreen\nblue"})
    expect(page.get_by_role("region", name="Processing")).to_contain_text("224")
    drop(page, photos)
    outputs = results(page)
    expect(page.locator(".labelled figcaption")).to_have_text(list(photos))
    expect(page.locator(".labelled .ranking li:first-child .label")).to_have_text(["blue", "red"])
    for name, content in photos.items():
        (tmp_path / name).write_bytes(content)
    assert_copied_calls_give(page, outputs, tmp_path)


@needs_curl
def test_a_result_goes_with_its_inputs_and_a_whole_request_is_obeyed(page, service, mlp, tmp_path):
    show(page, service, echo(a=("float32", ["n", 6]), b=("float32", [1])), "/try", name="twofold")
    page.get_by_label("n", exact=True).fill("3")
    run(page)
    expect(page.get_by_role("list", name="The largest values")).to_have_count(3)
    page.get_by_label("n", exact=True).fill("")
    expect(page.get_by_role("region", name="Results")).to_have_count(0)
    press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("Give a whole number for n")

    request = {"inputs": {"a": [[np.nan] * 6], "b": [1]}, "outputs": ["b!"]}
    for named in ({}, {"model": "twofold"}):
        paste(page, json.dumps(request | named))
        outputs = run(page)
        assert list(outputs) == ["b!"]
    assert_copied_calls_give(page, outputs, tmp_path)
    drop(page, {"request.json": json.dumps(request | {"model": "mlp"}).encode()})
    press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text('The request is for "mlp"')
    paste(page, json.dumps({"inputs": request["inputs"], "sequence": {"id": "a", "start": True}}))
    press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("state")
    drop(page, {"cat.jpg": b""})
    expect(page.get_by_role("alert")).to_contain_text("This model takes no photos")


def test_values_keep_every_digit_and_a_refusal_is_shown(page, service):
    show(page, service, echo(i=("int64", ["n"]), f=("float64", ["m"])), "/try")
    paste(
        page, '{"i": [9007199254740993, -9223372036854775808, 3], "f": [NaN, "-Infinity", -0.0, 0.30000000000000004]}'
    )
    run(page)
    cells = page.locator("tbody td")
    expect(cells).to_have_text(
        ["9007199254740993", "-9223372036854775808", "3", "NaN", "-Infinity", "-0", "0.30000000000000004"]
    )
    expect(page.get_by_role("region", name="Results")).to_contain_text(
        "min -9223372036854775808 · max 9007199254740993"
    )
    paste(page, '{"i": [1.5], "f": []}')
    press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("Input 'i' expects int64")


def test_a_large_output_is_summed_up(page, service):
    model = "(int64 n) => (int64[?] y) <int64 zero = {0}, int64 one = {1}> { y = Range(zero, n, one) }"
    show(page, service, parsed(model), "/try")
    page.get_by_label("n", exact=True).fill("100000")
    assert len(run(page)["y"]["data"]) == 100_000
    expect(page.get_by_role("region", name="Results")).to_contain_text("max 99999 · mean 50000 · 16 of 100,000 values")


def test_generated_inputs_suit_their_dtypes_kinds_and_tables(page, service):
    dtypes = ("bool", "uint8", "int8", "uint64", "float16", "bfloat16", "float64", "string")
    nodes = [helper.make_node("Identity", [dtype], [f"{dtype}!"]) for dtype in dtypes]
    nodes += [helper.make_node("Gather", ["table", "ids"], ["rows"]), helper.make_node("Identity", ["list"], ["same"])]
    listed, same = (helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, [3]) for name in ("list", "same"))
    inputs = [*(port(dtype, dtype, ["batch", 2]) for dtype in dtypes), port("ids", "int64", [200]), listed]
    outputs = [*(port(f"{dtype}!", dtype, ["batch", 2]) for dtype in dtypes), port("rows", "int64", [200, 1]), same]
    show(page, service, onnx_file(nodes, inputs, outputs, table=np.arange(5)[:, None]), "/try")
    page.get_by_label("batch", exact=True).fill("3")
    results = run(page)
    assert all(results[f"{dtype}!"]["shape"] == [3, 2] for dtype in dtypes)
    assert np.unique(results["rows"]["data"]).tolist() == [0, 1, 2, 3, 4]
    assert [tensor["shape"] for tensor in results["same"]] == [[3], [3]]
    page.get_by_label("batch", exact=True).fill("1000000000")
    press(page, "Run")
    expect(page.get_by_role("alert")).to_contain_text("Choose smaller sizes")


def test_generated_sizes_meet_the_constraints(page):
    inputs = [
        {"name": "x", "dtype": "float32", "shape": ["batch", 3, "height", "width"]},
        {"name": "y", "dtype": "float32", "shape": ["a (b)"]},
    ]
    cases = [
        (["batch > 2", "a (b) <= 5"], {"batch": 3, "a (b)": 5}),
        (["Mod(height, 100) == 0", "width == 2*height + 1"], {"height": 200, "width": 401}),
        (["16*(((height//4)) - 3)*(((width//4)) - 3) == 400"], {"height": 35, "width": 35}),
        (["Max(1, batch**2) >= 17", "Eq(a (b), 1) | (a (b) > 20)", "Unheard(width) == 1"], {"batch": 5, "a (b)": 1}),
    ]
    usual = {"batch": 1, "height": 224, "width": 224, "a (b)": 8}
    for constraints, changed in cases:
        assert page.evaluate(SIZES, {"inputs": inputs, "constraints": constraints}) == usual | changed


@needs_curl
def test_a_key_is_asked_for_and_used_everywhere(page, tmp_path):
    def give(key):
        page.get_by_label("Key", exact=True).fill(key)
        page.keyboard.press("Enter")

    flags = ("--device", "cpu", "--workers", "1", "--api-key", "full-key", "--infer-key", "infer-key")
    with serving(*flags, ready="/healthz") as guarded:
        page.goto(guarded.url)
        press(page, "Cancel")
        press(page, "Enter a key")
        give("wrong")
        expect(page.get_by_role("dialog")).to_contain_text("refused that key")
        give("infer-key")
        expect(page.get_by_text("Models that you convert appear here.")).to_be_visible()
        choose(page, "guarded.onnx", one_node("Neg", "float32", [2]))
        expect(page.get_by_role("dialog")).to_contain_text("may only run stored models, and not upload")
        give(" Bearer full-key ")
        page.get_by_role("tab", name="Try it").click()
        page.reload()
        assert_copied_calls_give(page, run(page), tmp_path, GRAPHFERRY_API_KEY="full-key")
        assert "full-key" not in page.content()
        paste(page, "[1, 2]")
        press(page, "API key")
        give("")
        expect(page.get_by_role("button", name="Enter a key")).to_be_visible()
        expect(page.locator("pre:visible")).not_to_contain_text("Authorization")
        press(page, "Run")
        give("full-key")
        assert results(page)["y"]["data"] == [-1, -2]
        expect(page.locator("pre:visible")).to_contain_text("Authorization")
        expect(page.get_by_role("navigation").get_by_role("link", name="guarded")).to_be_visible()
        assert b"Neg" in downloaded(page, "Download ONNX")[1]
