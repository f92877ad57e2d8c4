# ruff: noqa: RUF001 - the page writes shapes with a multiplication sign
import itertools
import re

import numpy as np
import pytest
import torch
from onnx import helper
from playwright.sync_api import expect
from torch import nn

from tests.browser.steps import MARKUP, press, show
from tests.support.browser import item, laid_out
from tests.support.models import from_source, onnx_file, port, traced
from tests.support.onnx_models import parsed

BOXES = "items => items.map(item => item.querySelector('.box').getBoundingClientRect().toJSON())"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(2, 2, 3, padding=1), nn.LayerNorm(4), nn.ReLU()

    def forward(self, x):
        return self.act(self.act(self.norm(self.conv(x))) + x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(6)))

    def forward(self, x):
        return self.blocks(x)


@pytest.fixture(scope="module")
def net():
    return {"content": traced(Net().eval(), torch.ones(2, 2, 4, 4)), "signature": [{"shape": ["batch", 2, 4, 4]}]}


def chain(names, weights=()):
    """Each node adds its weight, or else the model's input, to the last result."""
    values = ["x", *(f"v{i}" for i in range(len(names) - 1)), "y"]
    others = weights or ["x"] * len(names)
    nodes = [helper.make_node("Add", [values[i], others[i]], [values[i + 1]], name) for i, name in enumerate(names)]
    constants = {name: np.ones(2, np.float32) for name in weights if name != "x"}
    return onnx_file(nodes, [port("x", "float32", [2])], [port("y", "float32", [2])], **constants)


def titles(page, state):
    return laid_out(page).locator(f".{state} > .title").all_text_contents()


def assert_no_boxes_overlap(page):
    boxes = laid_out(page).locator(".leaf, .folded").evaluate_all(BOXES)
    for a, b in itertools.combinations(boxes, 2):
        assert a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]


def test_modules_fold_and_a_node_shows_its_origin(page, service, net):
    show(page, service, **net)
    assert titles(page, "folded") == [f"blocks.{i}" for i in range(6)]
    assert laid_out(page).locator(".edge-label").all_text_contents() == ["batch × 2 × 4 × 4"] * 7
    item(page, "blocks.1").click()
    assert titles(page, "leaf") == ["x", "Conv", "LayerNormalization", "Relu", "Add", "Relu", "output"]
    assert_no_boxes_overlap(page)
    item(page, "Conv").click()
    details = page.get_by_role("complementary", name="Node details")
    for text in (
        "aten::_convolution",
        "blocks.1.conv",
        "pads[1, 1, 1, 1]",
        "blocks.1.conv.weightfloat32 · 2 × 2 × 3 × 3",
    ):
        expect(details).to_contain_text(text)
    details.get_by_role("button").last.click()
    expect(details.get_by_role("heading").first).to_have_text("LayerNormalization")
    press(page, "Fold all")
    assert titles(page, "leaf") == ["x", "output"]


def test_it_pans_and_zooms(page, service, net):
    show(page, service, **net)
    title = item(page, "blocks.0")
    before = title.bounding_box()
    page.mouse.move(before["x"] + 5, before["y"] + 5)
    page.mouse.down()
    page.mouse.move(before["x"] + 45, before["y"] + 35, steps=3)
    page.mouse.up()
    after = title.bounding_box()
    assert (after["x"] - before["x"], after["y"] - before["y"]) == pytest.approx((40, 30), abs=1)
    assert titles(page, "open") == []
    laid_out(page).dispatch_event("wheel", {"deltaY": -100, "ctrlKey": True})
    assert title.bounding_box()["width"] > 1.2 * before["width"]
    press(page, "Fit to the window")
    expect(item(page, "output")).to_be_in_viewport()
    page.set_viewport_size({"width": 240, "height": 1600})
    expect(item(page, "output")).to_be_in_viewport(ratio=0.99)


def test_the_keyboard_reaches_everything_in_a_narrow_dark_window(page, service, net):
    page.set_viewport_size({"width": 360, "height": 640})
    page.emulate_media(color_scheme="dark")
    show(page, service, **net)
    graph, details = laid_out(page), page.get_by_role("complementary", name="Node details")
    for _ in range(12):
        if not graph.evaluate("graph => graph === document.activeElement"):
            page.keyboard.press("Tab")
    for key in ("ArrowDown", "ArrowDown", "Enter", "ArrowDown"):
        page.keyboard.press(key)
        laid_out(page)
    expect(details).to_contain_text("blocks.0.conv")
    page.keyboard.press("Escape")
    expect(details).to_be_hidden()
    page.keyboard.type("/layer_norm blocks.4\n")
    expect(details).to_contain_text("blocks.4.norm")
    expect(details).to_be_in_viewport(ratio=0.9)
    expect(page.get_by_role("search")).to_contain_text("1 of 1")
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    def brightness():
        return int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert brightness() < 40
    press(page, "Models")
    press(page, "Light or dark")
    page.reload()
    laid_out(page)
    assert brightness() > 200


@pytest.mark.parametrize(
    ("names", "weights"),
    [
        ([f"/net/layer.{i // 10}/Add_{i}" for i in range(30)], ()),
        ([""] * 30, [f"net.layer.{i // 10}.w{i}" if i % 10 != 5 else "x" for i in range(30)]),
    ],
    ids=["names", "weights"],
)
def test_an_onnx_upload_is_folded_by_its_scopes(page, service, names, weights):
    show(page, service, chain(names, weights))
    assert titles(page, "folded") == ["layer.0", "layer.1", "layer.2"]
    assert titles(page, "leaf") == ["x", "y"]


def test_a_flat_model_of_2000_nodes_stays_readable(page, service):
    show(page, service, chain([f"n{i}" for i in range(2000)]))
    assert len(titles(page, "folded")) == 10
    expect(page.locator(".folded").first).to_contain_text("200 nodes · 200 Add")
    page.keyboard.type("/n1234\n")
    expect(laid_out(page).locator(".item.current")).to_have_attribute("aria-label", "Add, n1234")
    expect(page.locator(".item.current")).to_be_in_viewport()
    assert len(titles(page, "item")) < 60
    assert_no_boxes_overlap(page)
    page.get_by_title("Unfold all").click()
    assert len(titles(page, "leaf")) == 2002


def test_bodies_are_drawn_with_the_values_that_they_capture(page, service):
    model = parsed("""(int64 n, bool c, float[2] x) => (float[2] y) {
        y = Loop(n, c, x) <body = step (int64 i, bool going, float[2] last) => (bool still, float[2] next) {
            still = Identity(going)
            next = If(c) <then_branch = yes () => (float[2] t) { t = Mul(last, x) },
                          else_branch = no () => (float[2] t) { t = Sin(last) }>
        }>
    }""")
    show(page, service, model)
    assert sorted(titles(page, "open")) == ["If", "Loop", "body", "else_branch", "then_branch"]
    assert_no_boxes_overlap(page)
    press(page, "Fit to the window")
    item(page, "Mul").click()
    details = page.get_by_role("complementary", name="Node details")
    press(details, "x")
    expect(page.locator(".item.current")).to_have_attribute("aria-label", "x, float32")


def test_the_torch_runtime_s_graph_is_drawn(page, service):
    source = from_source("if bool(x.sum() > 0):\n    x = x.clamp(max=9223372036854775807)\nreturn x")
    show(page, service, source, runtime="torch", signature=[{"shape": [2]}])
    assert titles(page, "open") == ["block_0", "block_1", "prim::If"]
    press(page, "Fit to the window")
    item(page, "aten::clamp").click()
    expect(page.get_by_role("complementary", name="Node details")).to_contain_text("= 9223372036854775807")


def test_names_that_hold_markup_stay_text(page, service):
    node = helper.make_node("Relu", [f"in{MARKUP}"], [f"out{MARKUP}"], f"node{MARKUP}")
    show(
        page,
        service,
        onnx_file([node], [port(f"in{MARKUP}", "float32", [MARKUP])], [port(f"out{MARKUP}", "float32", [MARKUP])]),
    )
    item(page, "Relu").click()
    for name in ("in", "out", "node"):
        expect(page.get_by_role("complementary", name="Node details")).to_contain_text(name + MARKUP)
    expect(page.get_by_role("region", name="Inputs", exact=True)).to_contain_text(f"in{MARKUP}float32{MARKUP}")
    assert page.locator("img").count() == 1  # the logo
