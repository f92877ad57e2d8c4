"""Loops that write rows or append to lists give PyTorch's answers, and copy nothing long in each iteration."""

import onnx
import onnx_ir as ir
import pytest
import torch

from engine.optimise.batchability.walk import unbatchable_reason
from engine.tensors.ports import TensorSpec
from tests.support.models import from_source
from tests.support.parity import Local

SIZES = (0, 1, 2, 3, 300)
"""The largest makes a list pause several times."""


def program(before, body, after, over="i in range(n)"):
    return "\n".join(["n = len(x)", before, f"for {over}:", *(f"    {line}" for line in body.splitlines()), after])


def writing(body, before="", **how):
    return program(f"y = x + 1\n{before}", body, "return y", **how)


def appending(body, result, first="", item="Tensor"):
    return program(f"k: List[{item}] = [{first}]", body, f"return {result}")


IDS = "ids = (x[:, 0].nan_to_num().abs().clamp(max=9) * 3).long() % (n + 1) // 2"
LINEAR = {
    "rows": writing("y[i] = x[i] * 2"),
    "columns, in float16": program("y = torch.ones(3, n).half()", "y[:, i] = x[i]", "return y"),
    "repeated and negative indices": writing("y[i // 3 - n] = x[i % n] + i", over="i in range(3 * n)"),
    "sums at repeated indices": writing("y[ids[i]] += x[i]\ny[i // 2] -= x[i]", IDS),
    "overlapping slices": writing("y[i : i + 3] += x[i]"),
    "a condition and a break": writing("if i == n - 2:\n    break\nif bool(x[i, 0] > 0):\n    y[c] = x[i]\n    c += 1", "c = 0"),
    "the rows before": writing("if bool(x[i, 0] > 0):\n    y[i] = y[i - 2 : i].sum(0) / 4\nelse:\n    y[i, 1:] = y[i - 1, :2]"),
    "each row twice, backwards": writing("y[i] = y[i] / 2 + y[i - 1] / 4", over="i in range(n - 1, -n, -1)"),
    "a counter": "y, i = x + 1, 0\nwhile i < len(x):\n    y[i] = y[i - 1] / 2 + x[i]\n    i += 1\nreturn y, i",
    "a table": writing("for j in range(i % 4):\n    y[i, j] = y[i - 1, j] / 2 + y[i, j - 1] / 4"),
    "rows from an inner loop": writing("for j in range(i % 3):\n    y[i - j] = x[i]"),
    "some items": appending("if bool(x[i, 0] > 0):\n    k.append(x[i])", "torch.stack(k, 1) if len(k) > 0 else x, k"),
    "items of any length": appending("k.append(x[i][x[i] > 0])", "torch.cat(k)", "torch.ones(1)"),
    "numbers from an inner loop": appending("for j in range(i % 4):\n    if bool(x[i, j] > 0):\n        k.append(i + j)", "torch.tensor(k, dtype=torch.long), k[-1] if len(k) > 0 else 0", item="int"),
    "the items before": appending("k.append(k[-1] / 2 - k[-2] / 4 + x[i])", "torch.stack(k)", "torch.ones(3), torch.zeros(3)"),
    "all at once": program("y, k, c = x + 1, [x.sum(0)], [x.sum(0) > 0]", "y[i] = y[i - 1] / 2\nk.append(y[i] + 1)\nif i % 2 == 0:\n    c.append(x[i] > 0)", "return y, torch.stack(k), c"),
}  # fmt: skip
UNCHANGED = {
    "a read at any index": writing("y[i] = y[i // 2] + x[i]"),
    "a sum that is read": program("y, t = x + 1, torch.zeros(3)", "y[i // 2] += x[i]\nt = t + y[i // 2]", "return y, t"),
    "an index that repeats in one sum": writing("y[ids[i].expand(2)] += x[i]", IDS),
    "items of any length as the result": appending("if i % 2 == 0:\n    k.append(x[: i % 5])", "k"),
    "a list that restarts": appending("if i % 200 == 199:\n    k = [x[i]]\nk.append(-x[i])", "k"),
}  # fmt: skip


def converted(body):
    local = Local(from_source(body), [torch.randn(5, 3)], signature=[{"shape": ["n", 3]}])
    assert (local.model["constraints"], local.model["warnings"]) == ([], [])
    for size in SIZES:
        local.matches(torch.randn(size, 3))
    return ir.from_proto(onnx.load_model_from_string(local.onnx))


def copies_in_each_iteration(model):
    """Whether a loop carries a tensor of all the rows, or grows a list without ever pausing to shorten it."""
    bodies = [node.attributes["body"].as_graph() for node in model.graph.all_nodes() if node.op_type == "Loop"]
    assert bodies
    grows = any(isinstance(value.type, ir.SequenceType) for body in bodies for value in body.inputs)
    pauses = any(node.op_type == "SequenceLength" for body in bodies for node in body)
    return (grows and not pauses) or any("n" in list(value.shape or ()) for body in bodies for value in body.inputs)


@pytest.mark.parametrize("body", LINEAR.values(), ids=LINEAR)
def test_a_common_form_is_linear(body):
    assert not copies_in_each_iteration(converted(body))


@pytest.mark.parametrize("body", UNCHANGED.values(), ids=UNCHANGED)
def test_a_form_that_needs_the_whole_value_keeps_it(body):
    assert copies_in_each_iteration(converted(body))


@pytest.mark.parametrize(
    "body",
    [
        "y = x + 1\nfor t in range(x.size(1)):\n    y[:, t] = y[:, t - 1] + x[:, t]\nreturn y",
        "k: List[Tensor] = []\nfor t in range(x.size(1)):\n    k += [x[:, t], -x[:, t]]\nreturn torch.stack(k, 1)",
    ],
)
def test_a_loop_over_time_can_be_batched(body):
    local = Local(from_source(body), [torch.randn(3, 5)], signature=[{"shape": ["b", "n"]}]).matches(torch.randn(2, 99))
    model = ir.from_proto(onnx.load_model_from_string(local.onnx))
    assert not copies_in_each_iteration(model)
    assert unbatchable_reason(model, list(map(TensorSpec.from_json, local.model["inputs"]))) is None
