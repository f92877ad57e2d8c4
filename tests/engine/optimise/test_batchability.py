import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from engine.backends.onnxruntime.session import OnnxFiles, Session
from engine.errors import GraphferryError
from engine.optimise import optimiser
from engine.optimise.batchability.walk import signature_reason
from engine.optimise.optimiser import Optimiser
from engine.optimise.trials import Trials
from engine.tensors.compare import agree
from engine.tensors.ports import TensorSpec
from tests.engine.optimise.graphs import parsed
from tests.support.models import traced
from tests.support.parity import Local

_PRELUDE = """
    zero = Constant<value_int=0>()  one = Constant<value_int=1>()  first = Constant<value_ints=[0]>()  second = Constant<value_ints=[1]>()
    six = Constant<value_int=6>()  last = Constant<value_ints=[-1]>()  shape = Shape(x)  n = Gather(shape, zero)  ns = Unsqueeze(n, first)
    half = Constant<value_float=0.5>()  w = Constant<value=float[6] {1, 2, 3, 4, 5, 6}>()
"""


def ints(name, *values):
    return f"{name} = Constant<value_ints={list(values)}>() "


def check(reduction, negate=False):
    """The converter's check on `x < 0.5`, reduced over the batch."""
    condition = "Not(b)" if negate else "Identity(b)"
    return f"""{ints("two", 2)} c = Less(x, half) u = Cast<to=2>(c) m = {reduction}<keepdims=0>(u) b = Cast<to=9>(m) holds = {condition}
        s = Where(holds, second, two) z = Reshape(first, s) t = Add(shape, z) y = Expand(x, t)"""


def own_row(offset):
    """Reads the flattened input at 24 * row + offset."""
    return f"""r = Range(zero, n, one) k = Constant<value_int=24>() o = Constant<value_int={offset}>() m = Mul(r, k) i = Add(m, o)
        flat = Reshape(x, last) y = Gather(flat, i)"""


def appended(axis, stacked):
    """A loop appends `x` to a list six times, and the list is joined."""
    return f"""e = SequenceEmpty() l = Loop<body = b (int64 i, bool c, seq(float[?,4,6]) v) => (bool d, seq(float[?,4,6]) u) {{ d = Identity(c) u = SequenceInsert(v, x) }}>(six, , e)
        y = ConcatFromSequence<axis={axis}, new_axis={stacked}>(l)"""


INDEPENDENT = {
    "stacked_list": appended(1, stacked=1),
    "joined_list": appended(-1, stacked=0),
    "softmax": "y = Softmax<axis=1>(x)",
    "folded": ints("s", -1, 6) + "a = Reshape(x, s) b = Softmax(a) y = Reshape(b, shape)",
    "folded_behind": ints("s", -1, 6) + ints("t", 4, -1, 6) + "p = Transpose<perm=[1,0,2]>(x) a = Reshape(p, s) b = Softmax(a) c = Reshape(b, t) y = Transpose<perm=[1,0,2]>(c)",
    "products": "t = Transpose<perm=[0,2,1]>(x) a = MatMul(x, t) b = MatMul(a, x) y = MatMul(b, w)",
    "einsum": 'y = Einsum<equation="...ij,...kj">(x, x)',
    "repeated_token": ints("rest", 1, 6) + "s = Concat<axis=0>(ns, rest) t = Expand(w, s) y = Concat<axis=1>(t, x)",
    "whole_slice": "y = Slice(x, first, ns, first)",
    "own_row": own_row(23),
    "own_row_nd": "r = Range(zero, n, one) a = Unsqueeze(r, second) m = ReduceMax<keepdims=0>(x, last) b = ArgMax<axis=1>(m) i = Concat<axis=1>(a, b) y = GatherND(x, i)",
    "every_row_checked": check("ReduceMax", negate=True),
    "loop": "y = Loop<body = b (int64 i, bool c, float[?,4,6] v) => (bool d, float[?,4,6] u) { d = Identity(c) u = Softmax(v) }>(six, , x)",
}  # fmt: skip
DEPENDENT = {
    "list_stacked_first": (appended(0, stacked=1), "one row for each"),
    "list_joined_by_rows": (appended(0, stacked=0), "across the batch"),
    "softmax": ("y = Softmax<axis=0>(x)", "across the batch"),
    "mean": ("m = ReduceMean(x, first) y = Sub(x, m)", "across the batch"),
    "folded_softmax": (ints("s", -1, 6) + "a = Reshape(x, s) b = Softmax<axis=0>(a) y = Reshape(b, shape)", "across the batch"),
    "regrouped": (ints("s", 4, -1, 6) + "a = Reshape(x, s) b = Softmax<axis=0>(a) y = Reshape(b, shape)", "reshapes the batch axis"),
    "unfolded_wrongly": ("p = Transpose<perm=[1,0,2]>(x) y = Reshape(p, shape)", "reshapes the batch axis"),
    "transposed": ("y = Transpose<perm=[1,0,2]>(x)", "one row for each"),
    "gram": ("a = Flatten(x) g = Gemm<transB=1>(a, a) y = ReduceSum(g, second)", "across the batch"),
    "outer_broadcast": ("a = ReduceSum<keepdims=0>(x, last) b = Unsqueeze(a, second) c = Add(a, b) y = ReduceSum(c, second)", "across the batch"),
    "first_row": ("a = Gather(x, zero) y = Add(x, a)", "across the batch"),
    "reversed": (ints("end", -9999) + "y = Slice(x, last, end, first, last)", "across the batch"),
    "running_sum": ("y = CumSum(x, zero)", "across the batch"),
    "divided_by_size": ("f = Cast<to=1>(n) y = Div(x, f)", "batch size"),
    "filled_with_size": ("y = Expand(n, ns)", "batch size"),
    "sliced_by_size": ("y = Slice(x, first, ns, second)", "batch size"),
    "row_numbers": ("y = Range(zero, n, one)", "position in the batch"),
    "position_embedding": ("r = Range(zero, n, one) y = Gather(w, r)", "position in the batch"),
    "row_before": (own_row(-1), "position in the batch"),
    "some_row_checked": (check("ReduceMax"), "all the rows at once"),
    "branch": ("m = ReduceSum<keepdims=0>(x) c = Less(m, half) y = If<then_branch = a () => (float[?,4,6] p) { p = Neg(x) }, else_branch = b () => (float[?,4,6] q) { q = Relu(x) }>(c)", "across the batch"),
    "turn_for_each_row": ("y = Loop<body = b (int64 i, bool c, float[?,4,6] v) => (bool d, float[?,4,6] u) { d = Identity(c) u = Neg(v) }>(n, , x)", "batch size"),
    "quantised": ("y, s, z = DynamicQuantizeLinear(x)", "quantisation scale"),
    "random": ("r = RandomNormalLike(w) y = Add(x, r)", "random"),
    "pool_indices": ("p, y = MaxPool<kernel_shape=[2]>(x)", "count through the whole batch"),
    "blended_nan": ('l = Log(x) s = Constant<value_floats=[1.0, 1.0, 2.0]>() y = Resize<mode="linear">(l, , s)', "NaN"),
    "unknown": ("y = MeanVarianceNormalization<axes=[0, 2]>(x)", "not known"),
}  # fmt: skip


def graph(body):
    return parsed("float[n, 4, 6] x", _PRELUDE + body)


def merges_faithfully(files):
    session, random = Session(files, threads=1), np.random.default_rng(0)

    def run(x):
        try:
            return session.run({"x": x})["y"]
        except GraphferryError:
            return None

    for centres in ((0, 0), (9, -9), (9, 8), (-9, 20)):
        requests = [random.normal(centre, 1, (rows, 4, 6)).astype("f") for rows, centre in enumerate(centres, 1)]
        alone, merged = list(map(run, requests)), run(np.concatenate(requests))
        if any(answer is None for answer in alone):
            if merged is not None:
                return False
        elif merged is None or alone[0].shape[1:] != alone[1].shape[1:] or not agree(merged, np.concatenate(alone)):
            return False
    return True


@pytest.fixture
def no_trial(monkeypatch):
    monkeypatch.setattr(Trials, "changed_by_merging", lambda *_: None)


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_proved(name):
    files, description = graph(INDEPENDENT[name])
    assert merges_faithfully(files)
    assert Optimiser(files, description).batching() == {
        "possible": True,
        "reason": "Each row of the outputs depends on that row alone.",
    }


@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_rows_are_found_without_running_the_model(name, no_trial):
    body, reason = DEPENDENT[name]
    files, description = graph(body)
    assert not merges_faithfully(files)
    verdict = Optimiser(files, description).batching()
    assert not verdict["possible"] and reason in verdict["reason"]


def test_the_trial_catches_a_fault_in_the_proof(monkeypatch):
    monkeypatch.setattr(optimiser, "unbatchable_reason", lambda *_: None)
    assert "In a trial" in Optimiser(*graph(DEPENDENT["softmax"][0])).batching()["reason"]


def test_an_example_that_does_not_fit_the_inputs_is_ignored():
    assert Optimiser(*graph(INDEPENDENT["softmax"]), [b'{"other": 1}']).batching()["possible"]


def test_a_failure_of_the_analysis_only_turns_batching_off():
    _, description = graph(INDEPENDENT["softmax"])
    assert Optimiser(OnnxFiles(b"junk"), description).batching() == {
        "possible": False,
        "reason": "The graph could not be analysed.",
    }
    assert "PyTorch" in Optimiser(None, description).batching()["reason"]


@pytest.mark.parametrize(
    ("port", "reason"),
    [
        (TensorSpec("x", "float32", (1, 4)), "no free axis 0"),
        (TensorSpec("x", "float32", ()), "no free axis 0"),
        (TensorSpec("x", "float32", ("n", "n")), "other than axis 0"),
        (TensorSpec("x", "float32", ("n",), optional=True), "optional"),
        (TensorSpec("x", "float32", ("n",), kind="sequence"), "a sequence"),
        (TensorSpec("x", "float32", ("n",), role="state"), "state"),
    ],
)
def test_an_input_without_a_batch_axis_prevents_batching(port, reason):
    assert reason in signature_reason([port], [])


class Text(nn.Module):
    """Reads its mask by row number, as Hugging Face's models do."""

    def __init__(self):
        super().__init__()
        self.embed, self.recur = nn.Embedding(9, 8), nn.LSTM(8, 8, batch_first=True)
        self.attend, self.convolve = nn.MultiheadAttention(8, 2), nn.Conv1d(8, 4, 3, padding=1)

    def forward(self, ids, mask):
        rows, length = mask.shape
        allowed = mask.bool()[torch.arange(rows)[:, None, None], torch.arange(length)[None, None]]
        x = self.recur(self.embed(ids))[0]
        x = F.scaled_dot_product_attention(x, x, x, allowed).transpose(0, 1)
        x = self.attend(x, x, x)[0].permute(1, 2, 0)
        return self.convolve(x), ids[torch.arange(ids.shape[0]), ids.argmax(1)]


class Shares(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.Softmax(0)

    def forward(self, x):
        return self.norm(x)


def converted_verdict(module, *example):
    local = Local(traced(module.eval(), *example), example)
    return Optimiser(OnnxFiles(local.onnx), local.model).batching()


def test_a_converted_text_model_is_independent():
    verdict = converted_verdict(Text(), torch.randint(9, (2, 5)), torch.ones(2, 5).long())
    assert verdict["possible"], verdict["reason"]


def test_the_reason_names_the_module():
    verdict = converted_verdict(Shares(), torch.randn(4, 3))
    assert not verdict["possible"] and "aten::softmax in module 'norm'" in verdict["reason"]
