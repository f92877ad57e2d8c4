"""Arguments other than plain tensors."""

import io
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor, nn

from engine.errors import Code, GraphferryError
from tests.support.models import from_source, saved, scripted
from tests.support.parity import Local, as_json, assert_same, pytorch_results, refusal, warning_codes
from tests.support.service import decode, succeeded

X = torch.tensor([[1.0, -2.0, 0.5], [3.0, 4.0, -1.0]])
Y = torch.randn(5, 3, generator=torch.Generator().manual_seed(0))


def ports(local):
    return {port["name"]: (port["dtype"], port.get("kind"), port.get("optional")) for port in local.model["inputs"]}


def agrees(local, arguments, inputs):
    results = [leaf for value in local.run(inputs).values() for leaf in (value if isinstance(value, list) else [value])]
    assert_same([leaf for leaf in results if leaf is not None], pytorch_results(local.file, arguments))


def test_an_unused_input_stays():
    assert list(ports(Local(from_source("return b * 2", "a, b"), [X, X]).matches(X, -X))) == ["a", "b"]


def test_numbers_are_inputs():
    body = "y = x.repeat(1, n) * scale\nfor _ in range(n):\n    y = y.sin()\nif flip:\n    y = y.flip(1)\nreturn y, y.topk(n)[0]"
    local = Local(from_source(body, "x, n: int, scale: float, flip: bool"), {"x": X, "n": 1, "scale": 1, "flip": False})
    assert [dtype for dtype, _, _ in ports(local).values()] == ["float32", "int64", "float64", "bool"]
    local.matches(Y, 3, -0.25, True).matches(X, 2, 0.0, False)
    assert local.model["warnings"] == []


def test_a_default_may_be_left_out_or_given():
    local = Local(
        from_source("return x * scale + (1 if shift else 0)", "x, scale: float = 2.5, shift: bool = True"), [X]
    )
    assert [optional for _, _, optional in ports(local).values()] == [None, True, True]
    local.matches(Y).matches(Y, -1.0).matches(Y, 0.5, False)


def test_an_optional_number():
    local = Local(from_source("return x if limit is None else x[:limit]", "x, limit: Optional[int] = None"), [X])
    local.matches(Y).matches(Y, 2).matches(Y, -1)


def test_an_optional_tensor_that_the_example_gives():
    body = "if mask is not None:\n    x = x.masked_fill(~mask, -1e9)\nreturn x.softmax(1)"
    local = Local(from_source(body, "x, mask: Optional[Tensor] = None"), [X[:1], X[:1] > 0])
    assert ports(local)["mask"] == ("bool", None, True)
    local.matches(Y).matches(Y, Y > 0).matches(Y, Y[:1] > 0)


def test_an_optional_tensor_that_no_example_gives_is_reported():
    local = Local(
        from_source("return x if bias is None else x + bias", "x, bias: Optional[Tensor] = None"), [X]
    ).matches(Y)
    assert (list(ports(local)), warning_codes(local.model)) == (["x"], ["argument_fixed"])


@pytest.mark.parametrize(
    ("body", "argument", "value", "other"),
    [
        ("return x.softmax(a)", "a: int", 1, 0),
        ("return x.sum(1, a)", "a: bool", True, False),
        ("return x.sum(a)", "a: List[int]", [1], [0]),
        ("return x.sum(1) if a == 'sum' else x.mean(1)", "a: str", "sum", "mean"),
        (
            "return torch.batch_norm(x, None, None, torch.zeros(3), torch.ones(3), False, 0.1, a, False)",
            "a: float",
            0.5,
            0.25,
        ),
        ("return x.transpose(0, a)", "a: int = 1", 1, 0),
    ],
)
def test_an_argument_that_must_be_frozen_is_reported_and_enforced(body, argument, value, other):
    local = Local(from_source(body, f"x, {argument}"), {"x": X, "a": value}).matches(Y, value)
    assert "argument_fixed" in warning_codes(local.model)
    with pytest.raises(GraphferryError, match=r"'a'|a ==") as raised:
        local(Y, other)
    assert raised.value.code == Code.INVALID_INPUT


def test_other_arguments_stay_dynamic_when_one_is_frozen():
    local = Local(from_source("return x.softmax(dim) * k", "x, dim: int, k: int"), {"x": X, "dim": 1, "k": 3}).matches(
        Y, 1, -7
    )
    assert len(local.model["warnings"]) == 1


def test_a_number_that_must_equal_a_size_is_checked():
    local = Local(from_source("return x + torch.ones(n, 3)", "x, n: int"), {"x": X, "n": 2}).matches(Y, 5)
    with pytest.raises(GraphferryError):
        local(Y, 4)


def test_a_list_of_numbers_has_any_length():
    body = "t = torch.zeros(3)\nfor k in rows:\n    t = t + x[k]\nreturn t"
    Local(from_source(body, "x, rows: List[int]"), {"x": X, "rows": [0, 1]}).matches(Y, [4, 0, -2]).matches(Y, [])


def test_a_list_of_tensors_is_a_sequence_of_any_length():
    local = Local(
        from_source("return torch.cat([t.relu() for t in xs]).sum(0) * y", "xs: List[Tensor], y"), [X, Y, X[0]]
    )
    assert ports(local)["xs"] == ("float32", "sequence", None)
    local.matches([Y], X[1]).matches([X, Y, -X, Y[:1]], X[1])
    with pytest.raises(GraphferryError, match=r"an item of input 'xs' must have shape \[\?, \?\]"):
        local([X, X[0]], X[1])


def test_a_list_of_feature_maps():
    class Pyramid(nn.Module):
        def __init__(self):
            super().__init__()
            self.fine, self.coarse = nn.Conv2d(2, 3, 3), nn.Conv2d(4, 3, 1)

        def forward(self, maps: list[Tensor]):
            fine, coarse = maps
            return self.fine(fine).mean((2, 3)) + self.coarse(coarse).amax((2, 3))

    local = Local(scripted(Pyramid()), {"maps": [torch.randn(1, 2, 6, 6), torch.randn(1, 4, 3, 3)]})
    local.matches([torch.randn(3, 2, 9, 8), torch.randn(3, 4, 4, 5)])
    assert "2 items" in local.model["warnings"][0]["detail"]


class Pair(NamedTuple):
    left: Tensor
    count: int


class Nested(nn.Module):
    def forward(self, batch: dict[str, Tensor], pair: Pair, state: tuple[Tensor, Tensor] | None = None):
        y = batch["x"] * batch["mask"] + pair.left * pair.count
        return y if state is None else y + state[0] - state[1]


def test_dicts_and_tuples_are_flattened():
    example = {"batch": {"x": X, "mask": X > 0}, "pair": {"left": X, "count": 2}, "state": [X, X]}
    local = Local(scripted(Nested()), example)
    assert list(ports(local)) == ["batch.x", "batch.mask", "pair.left", "pair.count", "state.0", "state.1"]
    inputs = {"batch.x": Y, "batch.mask": Y < 0, "pair.left": -Y, "pair.count": 5}
    arguments = [{"x": Y, "mask": Y < 0}, Pair(-Y, 5)]
    agrees(local, arguments, inputs)
    agrees(local, [*arguments, (Y, Y * 2)], inputs | {"state.0": Y, "state.1": Y * 2})
    assert Local(local.file, example, signature=local.model["inputs"]).model["inputs"] == local.model["inputs"]


def test_a_file_traced_with_containers_needs_no_example():
    class Traced(nn.Module):
        def forward(self, xs, batch, pair):
            return xs[0] * xs[1] + batch["a"] + pair[0][pair[1]]

    index = torch.tensor([0, 1])
    local = Local(saved(torch.jit.trace(Traced(), ([X, X], {"a": X}, (X, index)))))
    assert ports(local)["pair.1"] == ("int64", None, None)
    index = torch.tensor([1, 0, 1, 1, 0])
    agrees(local, [[Y, -Y], {"a": Y}, (X, index)], {"xs": [Y, -Y], "batch.a": Y, "pair.0": X, "pair.1": index})


class Codec(nn.Module):
    def forward(self, x):
        return x

    @torch.jit.export
    def encode(self, samples, gain: float = 2.0):
        return samples.tanh() * gain


def test_another_method():
    local = Local(scripted(Codec()), [X], method="encode")
    assert_same(local(Y), [Y.tanh() * 2])
    with pytest.raises(GraphferryError, match="forward, encode"):
        Local(local.file, [X], method="decode")


def test_a_request_may_nest_its_inputs_as_the_arguments_do(service):
    nested = {"batch": {"x": X, "mask": X > 0}, "pair": [X, 2], "state": None}
    model = succeeded(service.convert(scripted(Nested()), as_json(nested | {"state": [X, X]})))
    flat = {"batch.x": X, "batch.mask": X > 0, "pair.left": X, "pair.count": 2}
    for inputs in (nested, flat, nested | {"pair": {"count": 2, "left": X}}):
        reply = succeeded(service.client.post("/infer", content=as_json({"model": model["id"], "inputs": inputs})))
        assert_same([decode(reply["outputs"]["output"])], [X * (X > 0) + X * 2])
    short = service.client.post("/infer", content=as_json({"model": model["id"], "inputs": nested | {"pair": [X]}}))
    assert "'pair.count' is missing" in refusal(short, 422, "invalid_input")


def test_one_step_takes_a_list_from_an_npz_file(service):
    np.savez(file := io.BytesIO(), **{"xs.0": X.numpy(), "xs.1": Y.numpy()})
    files = {"model": from_source("return torch.cat(xs)", "xs: List[Tensor]"), "inputs": file.getvalue()}
    assert_same(
        [decode(succeeded(service.client.post("/infer", files=files))["outputs"]["output"])], [torch.cat([X, Y])]
    )


def test_a_float_may_be_infinite_or_nan():
    body = "if not limit < float('inf'):\n    return x\nreturn x.clamp(max=limit)"
    Local(from_source(body, "x, limit: float"), {"x": X, "limit": 1.0}).matches(Y, float("inf")).matches(
        Y, float("nan")
    )


def test_a_union_takes_the_member_that_the_example_gives():
    file = from_source("return x * k if isinstance(k, int) else x + k", "x, k: Union[int, Tensor]")
    Local(file, {"x": X, "k": 2}).matches(Y, 3)
    Local(file, {"x": X, "k": X}).matches(Y, Y)
