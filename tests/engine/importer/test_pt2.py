""".pt2 files, compared with the module that `torch.export` itself makes of them."""

import io
import zipfile
from collections import namedtuple

import pytest
import torch
import torch.utils._pytree as pytree
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop
from torch.export import Dim

from engine.errors import Code, GraphferryError
from tests.support.models import Apply
from tests.support.parity import Local, assert_same, op_types, tensors_of, warning_codes

X, Y = torch.randn(4, 3), torch.randn(7, 3)


def saved(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return file.getvalue()


def with_record(file, suffix, content):
    changed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(file)) as old, zipfile.ZipFile(changed, "w") as new:
        for name in old.namelist():
            new.writestr(name, content(old.read(name)) if name.endswith(suffix) else old.read(name))
    return changed.getvalue()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.GELU(), nn.BatchNorm1d(4))
        self.body[3].running_var.uniform_(0.2, 0.8)
        self.register_buffer("offset", torch.ones(4), persistent=False)
        self.scale = torch.arange(4.0)

    def forward(self, x):
        with torch.no_grad():
            y = self.body(x) * self.scale + self.offset
        low, high = y.split(2, 1)
        return {
            "sum": y.view(x.shape[0] * 2, -1).clamp(max=torch.inf) / x.shape[0] ** 0.5,
            "rest": (low.max(1)[1], high[high > 1]),
        }


@pytest.fixture(scope="module")
def net():
    return torch.export.export(Net().eval(), (X,), dynamic_shapes=({0: Dim("rows", max=16)},))


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program_keeps_its_dynamic_shapes(net, decomposed):
    local = Local(saved(net.run_decompositions() if decomposed else net))
    assert (local.model["inputs"][0]["shape"], local.model["constraints"]) == (["batch", 3], ["batch <= 16"])
    assert [port["name"] for port in local.model["outputs"]] == ["sum", "rest.0", "rest.1"]  # and no state
    assert decomposed or "body.0" in {node["source"]["module"] for node in local.model["graph"]["nodes"]}
    for x in (Y, Y[:1]):
        assert_same(local(x), tensors_of(net.module()(x)))
    with pytest.raises(GraphferryError, match="batch <= 16"):
        local(torch.zeros(17, 3))


def test_a_static_axis_stays_fixed():
    file = saved(torch.export.export(Apply(lambda x: x / x.shape[0]), (X,)))
    assert Local(file).model["inputs"][0]["shape"] == [4, 3]
    with pytest.raises(GraphferryError) as raised:
        Local(file, signature=[{"shape": ["batch", 3]}])
    assert raised.value.code == Code.SHAPE_NOT_DYNAMIC


def test_what_export_assumed_is_enforced():
    program = torch.export.export(
        Apply(lambda x: x + 1 if x.shape[0] % 2 == 0 else x), (X,), dynamic_shapes=(({0: Dim.AUTO},),)
    )
    local = Local(saved(program))
    assert_same(local(Y[:6]), [Y[:6] + 1])
    with pytest.raises(GraphferryError, match="must satisfy"):
        local(Y)


Pair = namedtuple("Pair", ["left", "right"])
pytree._register_namedtuple(Pair, serialized_type_name="tests.Pair")


class Rich(nn.Module):
    def forward(self, pair, extra, k, *, y, nothing=None):
        return Pair(pair.left * k + pair.right, extra["u"][1:] + y)


def test_containers_keywords_constants_and_derived_sizes():
    n = Dim("n")
    shapes = {"pair": Pair({0: n}, {0: n}), "extra": {"u": {0: n + 1}}, "k": None, "y": {0: n}, "nothing": None}
    program = torch.export.export(
        Rich(), (Pair(X, -X), {"u": Y[:5]}, 2), {"y": X * 2, "nothing": None}, dynamic_shapes=shapes
    )
    local = Local(saved(program))
    assert [port["name"] for port in local.model["inputs"]] == ["pair.left", "pair.right", "extra.u", "k", "y"]
    assert ([port["name"] for port in local.model["outputs"]], warning_codes(local.model)) == (
        ["left", "right"],
        ["argument_fixed"],
    )
    assert_same(local(Y[:6], Y[1:], Y, None, Y[:6]), [Y[:6] * 2 + Y[1:], Y[1:] + Y[:6]])
    for bad in ((Y[:6], Y[1:], Y, 3, Y[:6]), (Y[:1], Y[:1], Y, 2, Y[:1])):
        with pytest.raises(GraphferryError, match="must satisfy"):
            local(*bad)


class Flow(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(1)
        y = torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x * 3, (x,))
        _, y = while_loop(lambda i, y: (i < 9) & (y.abs().max() > 1), lambda i, y: (i + 1, y / 2), (torch.tensor(0), y))
        last, steps = scan(lambda c, row: (c + row, c * row), torch.zeros(3), y)
        return map_rows(lambda row, by: row * by, steps, last) * self.calls


def test_control_flow_and_state():
    local = Local(saved(torch.export.export(Flow(), (X,), dynamic_shapes=({0: Dim("n")},))))
    assert {"If", "Loop"} <= set(op_types(local.model))
    module, state = Flow(), {}
    for x in (Y.abs(), -X.abs(), Y * 9):
        outputs = local.run({"x": x, **state})
        state = {"calls": outputs["calls_out"]}
        y = x + 1 if x.sum() > 0 else x * 3
        while y.abs().max() > 1:
            y = y / 2
        module.calls += 1
        assert_same([outputs["output"]], [(y.cumsum(0) - y) * y * y.sum(0) * module.calls])


@pytest.mark.parametrize("place", ["sample_inputs/model.pt", "models/model.json"])
def test_nothing_in_the_file_is_run(net, tmp_path, place):
    marker = tmp_path / "marker"

    class Touch:
        def __reduce__(self):
            return marker.touch, ()

    def pickled(_):
        torch.save(Touch(), file := io.BytesIO())
        return file.getvalue()

    def guarded(text):
        return text.replace(
            b'"guards_code": [', b'"guards_code": ["open(%r, \'w\') is 0", "1"], "old": [' % str(marker)
        )

    with pytest.raises(GraphferryError, match=r"Only plain tensors|cannot be read"):
        Local(with_record(saved(net), place, pickled if place.endswith(".pt") else guarded))
    assert not marker.exists()


def test_missing_operators_are_named_together(net):
    def rename(text):
        return text.replace(b"aten.gelu.default", b"vision.nms.default").replace(
            b"aten.layer_norm.default", b"my.norm.default"
        )

    with pytest.raises(GraphferryError) as raised:
        Local(with_record(saved(net), "models/model.json", rename))
    assert [(entry["op"], entry["module"]) for entry in raised.value.extra["unsupported"]] == [
        ("my::norm", "body.1"),
        ("vision::nms", "body.2"),
    ]


def test_a_missing_operator_matters_only_in_the_branch_that_calls_it():
    model = Apply(lambda x: torch.cond(x.sum() > 1e4, torch.cos, torch.sin, (x,)))
    file = saved(torch.export.export(model, (torch.randn(3),)))
    local = Local(with_record(file, "models/model.json", lambda text: text.replace(b"aten.cos", b"my.cos")))
    assert_same(local(x := torch.randn(3)), [x.sin()])
    with pytest.raises(GraphferryError, match="needs my::cos"):
        local(x + 1e5)


def test_a_damaged_program_is_named(net):
    with pytest.raises(GraphferryError, match=r"\.pt2 archive, but cannot be read"):
        Local(with_record(saved(net), "models/model.json", lambda text: text[:500]))


def test_a_strict_export_with_guards():
    program = torch.export.export(
        nn.Conv1d(4, 2, 3, 2), (torch.randn(2, 4, 9),), dynamic_shapes=({2: Dim.AUTO},), strict=True
    )
    x = torch.randn(2, 4, 14)
    assert_same(Local(saved(program))(x), tensors_of(program.module()(x)))
