"""Branches and loops. Each program is converted on one input, and compared on other sizes and signs."""

import pytest
import torch

from engine.errors import Code, GraphferryError
from tests.support.models import from_source, scripted
from tests.support.parity import Local, op_types, pytorch_results

X = torch.tensor([[1.0, -2.0, 0.5], [3.0, 4.0, -1.0], [0.5, 0.0, 2.5], [-1.5, 2.0, 1.0]])
OTHERS = [-X, X[:1], X[:2] * 3, X.abs().repeat(2, 1)[:7], -X.abs()[:3], X.flip(0) * 9, X[:0]]
FREE = [{"shape": ["n", 3]}]

BRANCHES = {
    "on data": "if bool(x.sum() > 0):\n    return x * 2\nreturn x.relu() - 1",
    "on a size": "if x.size(0) > 2:\n    return x / len(x)\nreturn x - 1",
    "on an empty input": "if x.numel() == 0:\n    return torch.ones(3)\nreturn x.amax(0)",
    "a chain": "n = x.size(0)\nif n == 1:\n    y = x + 1\nelif n % 2 == 0 and n > 2:\n    y = x[::2]\nelse:\n    y = x[1:]\nreturn y * 2",
    "other sizes on each side": "y = x[:, :1] if bool(x[:1].sum() > 0) else torch.cat([x, x], 1)\nreturn y.softmax(1) + y.size(1)",
    "other ranks on each side": "y = x.sum(1) if bool(x.sum() > 0) else x\nreturn y.exp() * y.dim()",
    "other dtypes on each side": "y = x.long() if bool(x.sum() > 0) else x\nreturn (y * 3).float()",
    "numbers": "k, f = 1, 0.5\nif float(x.sum()) > 0.0:\n    k, f = 2, 1.25\nreturn x[:, :k] * f, k",
    "NaN in a condition": "s = float((x.sum() - 1).log())\nif not (s > 0.0):\n    return x - 1\nreturn x + s",
    "text": "mode = 'sum' if bool(x.sum() > 0) else 'mean'\nif mode == 'sum':\n    return x.sum(1)\nreturn x.mean(1)",
    "an optional result": "extra: Optional[Tensor] = None\nif bool(x.sum() > 0):\n    extra = x * 2\nreturn x + 1, extra",
    "a write": "y = x.clone()\ncolumn = y[:, 0]\nif bool(x.sum() > 0):\n    y[:, :2] *= 3\nelse:\n    column.fill_(7)\nreturn y, column + 1",
    "a write to one side's result": "y = x * 2 if bool(x.sum() > 0) else x + 1\ny.relu_()\nreturn y",
    "an append": "items = [x]\nif bool(x.sum() > 0):\n    items.append(x * 2)\nreturn torch.cat(items), len(items)",
    "a dict's value": "d = {'a': x, 'b': -x}\nif bool(x.sum() > 0):\n    d['a'] = x.t()\nreturn d",
    "a shape": "shape = [-1] if bool(x.sum() > 0) else [3, -1]\nreturn x.reshape(shape).sum(0).sum()",
    "a side that cannot run": "if bool(x.sum() > 1000):\n    return x @ torch.ones(5, 5)\nreturn x + 1",
    "a size that is 1 on one side": "y = torch.ones(1, 3) if bool(x.sum() > 0) else x\nreturn x * y",
    "a convolution after it": "y = x if bool(x.sum() > 0) else x.repeat(2, 1)\nreturn torch.conv1d(y.t()[None], torch.ones(2, 3, 3), None, [2], [1])",
    "complex values": "z = torch.fft.fft(x)\nif bool(x.sum() > 0):\n    z = z * z\nreturn z.abs()",
    "an optional key": "out = {'y': x + 1}\nif bool(x.sum() > 0):\n    out['extra'] = x * 2\nout['count'] = torch.tensor(len(out) + int('extra' in out))\nreturn out",
    "a key from the data": "return x * {0: 1.5, 1: -2.0}.get(int(x.sum() > 0) + len(x) // 7, 9.0)",
    "a rank from the data": "rows = (x[:, 0] > 0.7).nonzero().squeeze()\nif rows.dim() == 0:\n    return x[rows] * 2\nreturn x[rows].sum(0)",
    "a slice that broadcasts": "y = torch.cat([x, torch.ones(1, 3)])\ny = y[y[:, 0] > 0]\nreturn y - y[-1:] * y[:1]",
    "equal truths": "a, b = bool(x.sum() > 0), len(x) > 2\nassert bool(x.sum() < 1e3) == True\nif a == b:\n    return x * int(a != False)\nreturn x - int(False == b) + 4 * int(a != bool(x[:1].sum() > 0))",
    "bits of a size": "return x + (len(x) & 1)",
    "a cleared list": "rows = [row for row in x]\nif len(rows) > 3:\n    rows.clear()\nreturn len(rows)",
    "an axis from the rank": "y = x[x[:, 0] > 0]\nif len(y) > 0:\n    y = y.reshape(len(y), 1, 3)\nlast = y.dim()\nreturn torch.stack([y[..., :1], y[..., 2:] * 2], last).flatten(last - 1).sum(0).flatten()",
    "a reshape behind its guard": "y = x[x[:, 0] > 2].flatten()\nk = int((x[:, 0] > 2).sum())\nif k > 0:\n    y = y.reshape(k, -1)\nreturn y.sum(0).sum()",
    "a number as a key": "d = {4: x}\nd[len(x)] = x * 2\nreturn d[4] + d[len(x)] * int(2 in d)",
    "text of a size": "return x * 2 if 'rows: {}'.format(len(x)) == 'rows: 2' else x",
    "a remainder behind its guard": "k = int(x.sum() > 0) * 2\nif k != 0 and x.size(0) % k == 0:\n    return x + 1\nreturn x",
}  # fmt: skip

LOOPS = {
    "over rows": "h = torch.zeros(3)\nfor i in range(x.size(0)):\n    h = (h + x[i]).tanh()\nreturn h",
    "until small": "while bool(x.abs().max() > 1):\n    x = x / 2\nreturn x",
    "counting": "n = 0\nwhile bool(x.abs().sum() > 0.5):\n    x = x * 0.7\n    n += 1\nreturn n",
    "break and continue": "t = torch.zeros(3)\nfor i in range(x.size(0)):\n    if bool(x[i, 0] < 0):\n        continue\n    t = t + x[i]\n    if bool(t.sum() > 5):\n        break\nreturn t",
    "an early return": "for i in range(x.size(0)):\n    if bool(x[i, 1] > 1):\n        return x[i] * i\nreturn torch.zeros(3)",
    "a known count with a break": "for i in range(50):\n    x = x * 0.5\n    if bool(x.abs().sum() < 0.1):\n        break\nreturn x",
    "a long known count": "for i in range(520):\n    x = (x + 0.001).sin()\nreturn x",
    "nested": "t = torch.zeros(())\nfor i in range(x.size(0)):\n    for j in range(i, x.size(0), 2):\n        t = t + (x[i] * x[j]).sum()\nreturn t",
    "backwards": "h = torch.ones(3)\nfor i in range(x.size(0) - 1, -1, -1):\n    h = h * 0.5 + x[i]\nreturn h",
    "stacking": "rows: List[Tensor] = []\nfor row in x:\n    rows.append(row.cumsum(0))\nreturn torch.stack(rows, 1)",
    "a filter": "kept = [torch.zeros(1, 3)]\nfor i in range(len(x)):\n    if bool(x[i].sum() > 0):\n        kept += [x[i : i + 1]]\nreturn torch.cat(kept)",
    "a list as the result": "return [row[row > 0] for row in x]",
    "a list that is read": "sums = [torch.zeros(3)]\nfor i in range(len(x)):\n    sums.append(sums[-1] + x[i] + sums[i // 2])\nreturn torch.stack(sums[1:][::-1])",
    "a list that shrinks": "rows = x.unbind(0)\nrows.reverse()\nt = torch.zeros(3)\nwhile len(rows) > 1:\n    t = t * 2 + rows.pop()\n    del rows[0]\nreturn t, len(rows)",
    "a window": "window: List[Tensor] = []\nt = torch.zeros(3)\nfor row in x:\n    window.insert(0, row)\n    if len(window) > 2:\n        window.pop()\n    t = t + torch.stack(window).mean(0) * window[0]\nreturn t",
    "a list of numbers": "found: List[int] = []\nfor i in range(len(x)):\n    if float(x[i, 0]) > 0:\n        found.append(i)\nreturn x[torch.tensor(found, dtype=torch.long)], sum(found), 1 in found",
    "a list of pairs": "pairs: List[Tuple[int, Tensor]] = []\nfor i, row in enumerate(x):\n    pairs.append((i, row * 2))\nt = torch.zeros(3)\nfor k, row in pairs:\n    t = t + k * row\nreturn t",
    "tolist": "t = 0.0\nvalues: List[float] = x[:, 0].tolist()\nfor v in values:\n    t = max(t, v) + v // 2 + torch.exp(-abs(v))\nreturn t",
    "split": "return torch.cat([part.sum(0, keepdim=True) for part in x.split(2)])",
    "split by sizes": "return [part * len(part) for part in x.flatten().split([i % 2 * 4 + 1 for i in range(len(x) // 2 * 2)] + [len(x) % 2 * 3])]",
    "padding": "return torch._C._nn.pad_sequence([row[row > 0] for row in x], True, -1.0)",
    "chunks": "t = torch.zeros(3)\nfor part in torch.cat([x, torch.ones(1, 3)]).chunk(3):\n    t = t * 2 + part.sum(0)\nreturn t",
    "a fixed list by index": "weights = [torch.ones(3), torch.full((3,), 2.0), torch.tensor(3.0)]\nt = torch.zeros(3)\nfor i in range(len(x)):\n    t = t + x[i] * weights[i % 3]\nreturn t",
    "a fixed list that is set": "sums = [torch.zeros(3), torch.zeros(3)]\nfor i in range(len(x)):\n    sums[i % 2] += x[i]\nreturn sums",
    "a fixed list that is replaced": "sums = [torch.zeros(3), torch.zeros(3)]\nfor i in range(len(x)):\n    sums[i % 2] = sums[i % 2 - 1] * 0.5 + x[i]\nreturn sums",
    "a repeated list": "rows = [torch.ones(3)] * len(x)\nfor i in range(1, len(x)):\n    rows[i] = rows[i - 1] * x[i]\nreturn rows",
    "a growing tensor": "y = torch.zeros(0, 3)\nfor i in range(len(x)):\n    y = torch.cat([y * 0.5, x[i : i + 1]])\nreturn y",
    "growing from an empty vector": "y = torch.empty(0)\nfor i in range(len(x)):\n    y = torch.cat([y, x[i : i + 1]])\nreturn y + 1",
    "a shrinking tensor": "while x.size(0) > 1:\n    x = x[1:] - x[:-1]\nreturn x",
    "a carry that starts as a scalar": "t = torch.tensor(0.0)\nfor row in x:\n    t = t + row\nreturn t * 2",
    "a carry that starts at size 1": "t = torch.zeros(1)\nfor j in range(len(x)):\n    t = t * 0.5 + x[:, 0]\nreturn t",
    "an optional carry": "c: Optional[Tuple[Tensor, int]] = None\nfor row in x:\n    c = (row, 1) if c is None else (c[0] * 0.5 + row, c[1] + 1)\nassert c is not None\nreturn c",
    "a first round of its own": "h = torch.empty(0)\nfor i in range(len(x)):\n    h = x[i] if i == 0 else h @ torch.eye(3) + x[i]\nreturn h",
    "writes to rows": "y = torch.zeros(len(x), 3)\nfirst = y[:, 0]\nfor i in range(len(x)):\n    y[i] = x[i] + first.sum()\n    y[i, 1:] *= 2\nreturn y",
    "a sum in place": "t = torch.zeros(3)\nalias = t\nfor row in x:\n    if bool(row[0] > 0):\n        t += row\nreturn alias",
    "a swap": "a, b = torch.zeros(3), torch.ones(2)\nfor row in x:\n    a, b = b + row[0], a\nreturn a, b",
    "a key added to each item": "out = [{'a': row} for row in x]\nfor i, d in enumerate(out):\n    out[i]['b'] = d['a'] * i\n    d['a'] = d['b'] + 1\nreturn [d['a'] - d['b'] * 3 for d in out]",
    "the largest of each column": "sizes = [[int(row[0]), int(row[1])] for row in x] + [[0, 0]]\nsizes = [list(pair) for pair in sizes]\ntop = sizes[0]\nfor pair in sizes[1:]:\n    for i, n in enumerate(pair):\n        top[i] = max(top[i], n)\nreturn top[0], sizes[0][1]",
    "items of two ranks": "items = [row for row in x]\nitems.append(x)\nt = torch.zeros(3)\nfor item in items:\n    t = t + (item if item.dim() == 1 else item.sum(0))\nreturn t",
    "ties inside": "t = torch.zeros(3)\nfor row in x:\n    t = t + row[row.argsort()] + row.argsort() + torch.max_pool1d(row[None], [3])[0]\nreturn t",
}  # fmt: skip


def matches_everywhere(body):
    local = Local(from_source(body), [X], signature=FREE).matches(X)
    compared = 0
    for other in OTHERS:
        try:
            pytorch_results(local.file, [other])
        except (RuntimeError, IndexError, torch.jit.Error):
            continue
        local.matches(other)
        compared += 1
    assert compared >= len(OTHERS) - 1
    assert local.model["constraints"] == []
    assert all(
        str(local.model["graph"]["nodes"]).count(repr(entry["name"])) for entry in local.model["graph"]["initializers"]
    )
    return local


@pytest.mark.parametrize("body", BRANCHES.values(), ids=BRANCHES)
def test_a_branch(body):
    matches_everywhere(body)


@pytest.mark.parametrize("body", LOOPS.values(), ids=LOOPS)
def test_a_loop(body):
    assert "Loop" in op_types(matches_everywhere(body).model)


def test_a_short_loop_of_known_length_is_unrolled():
    local = Local(from_source("for i in range(3):\n    x = x.sin() + i\nreturn x"), [X]).matches(-X)
    assert op_types(local.model).count("Sin") == 3


def test_a_list_that_grows_at_a_constant_rate_has_the_length_of_its_loop():
    model = Local(from_source(LOOPS["stacking"]), [X], signature=FREE).model
    assert model["outputs"][0]["shape"] == [3, "n"]
    assert "SequenceInsert" not in str(model["graph"])


def test_results_that_vary_are_described():
    sequence = Local(from_source(LOOPS["a list as the result"]), [X]).model["outputs"]
    assert [(port["name"], port["kind"]) for port in sequence] == [("output", "sequence")]
    optional = Local(from_source(BRANCHES["an optional result"]), [X]).model["outputs"]
    assert [port.get("optional") for port in optional] == [None, True]


@pytest.mark.parametrize(
    ("body", "bad", "words"),
    [
        ("assert x.size(0) < 5, 'too many rows'\nreturn x + torch.ones(4, 3)[torch.arange(len(x))]", torch.zeros(6, 3), "too many rows"),
        ("if bool(x.sum() > 50):\n    raise ValueError('too much')\nreturn x * 2", X + 50, "too much"),
        ("k = int(x[0, 0])\nassert k < 3, 'no such column'\nreturn x[:, k]", X + 50, "no such column"),
        ("for row in x:\n    assert bool(row.sum() < 40), 'a large row'\nreturn x", X * 10, "a large row"),
        ("if len(x) > 4:\n    assert bool(x.min() >= 0), 'negative'\n    x = x.sqrt()\nreturn x", X.repeat(2, 1), "negative"),
        ("rows = [row for row in x]\nreturn rows[3]", X[:2], "list index out of range"),
        (BRANCHES["a side that cannot run"], X + 1000, "aten::matmul"),
    ],
)  # fmt: skip
def test_the_model_s_own_errors_fire_with_their_message(body, bad, words):
    local = Local(from_source(body), [X], signature=FREE).matches(X)
    with pytest.raises(GraphferryError, match=words) as raised:
        local(bad)
    assert raised.value.code == Code.MODEL_FAILED


@pytest.mark.parametrize(
    "body",
    [
        "a = x + 1\nb = a if bool(x.sum() > 50) else x * 2\nb.add_(1)\nreturn a",
        "a = x + 1\nb = a if bool(x.sum() > 50) else x * 2\na.add_(1)\nreturn b",
        "h = torch.zeros(3)\nkept: List[Tensor] = []\nfor row in x:\n    h += row\n    kept.append(h)\nreturn torch.stack(kept).sum() + int(x.sum() > 0)",
        "a = x.t() + 0 if bool(x.sum() > 50) else x.t().contiguous()\nb = a.reshape(-1)\nb.add_(1)\nreturn a.sum() + x[x > 0].sum()",
        "a = [x]\nb = a if bool(x.sum() > 50) else [-x]\nb.append(x)\nreturn torch.cat(a)",
        "d = {'a': x}\nout = [d for _ in range(int(x.abs().sum()))]\nout[0]['a'] = -x\nreturn out[1]['a']",
        "out = [{'a': x} for _ in range(int(x.abs().sum()))]\nrest = out[1:]\nout[1]['a'] = -x\nreturn rest[0]['a']",
        "out = [{'a': x} for _ in range(int(x.abs().sum()))]\ncopy = list(out)\nout[1]['a'] = -x\nreturn copy[1]['a']",
    ],
)  # fmt: skip
def test_a_write_whose_reach_depends_on_the_execution_path_is_refused(body):
    with pytest.raises(GraphferryError, match="in place") as raised:
        Local(from_source(body), [X], signature=FREE)
    assert raised.value.code in (Code.UNSUPPORTED_OP, Code.SHAPE_NOT_DYNAMIC)


def test_a_branch_on_a_size_that_is_half_unsupported_serves_only_the_supported_sizes():
    local = Local(from_source("if x.size(0) > 2:\n    return x / 2\nreturn torch.detach_copy(x)"), [X])
    assert local.matches(torch.randn(7, 2)).model["constraints"] == ["batch > 2"]
    with pytest.raises(GraphferryError, match="only one side of prim::If"):
        local(X[:2])


def test_unsupported_operators_are_found_in_every_body():
    body = "y = x\nwhile bool(y.max() > 1):\n    y = torch.detach_copy(y) / 2\nif bool(x.sum() < 0):\n    y = torch.linalg.eigvals(y[:3]).abs()\nreturn y"
    with pytest.raises(GraphferryError) as raised:
        Local(from_source(body), [X])
    assert [entry["op"] for entry in raised.value.extra["unsupported"]] == [
        "aten::detach_copy",
        "aten::linalg_eigvals",
    ]


def test_an_operator_and_a_result_that_do_not_convert_are_reported_together():
    with pytest.raises(GraphferryError) as raised:
        Local(from_source("return torch.detach_copy(x), torch.fft.fft(x)"), [X])
    assert [entry["op"] for entry in raised.value.extra["unsupported"]] == ["aten::detach_copy", "a result"]


def test_returned_dicts_must_all_have_a_key_that_was_added():
    body = "out = [{'a': row} for row in x]\nfor d in out:\n    if bool(d['a'][0] < 50):\n        d['b'] = -d['a']\nreturn out"
    local = Local(from_source(body), [X], signature=FREE)
    assert [item.tolist() for item in local.run({"x": X[:2]})["b"]] == (-X[:2]).tolist()
    with pytest.raises(GraphferryError, match="only some of the returned dicts have the key 'b'"):
        local(X * 20)


def widened(x: torch.Tensor, margin: int | list[int]) -> torch.Tensor:
    if isinstance(margin, list):
        return torch.nn.functional.pad(x, margin)
    return x * margin


def test_the_type_of_a_union_s_member_is_tested():
    class Margins(torch.nn.Module):
        def forward(self, x):
            return widened(x, [1, 2]), widened(x, 3)

    Local(scripted(Margins()), [X]).matches(-X[:3])


def test_a_branch_that_no_probe_reaches_is_reported():
    file = from_source("if bool(x[0, 0] == 1234):\n    return x.cos()\nreturn x")
    verification = Local(file, [X]).matches(X + 1233).model["verification"]
    assert (verification["status"], "prim::If" in verification["detail"]) == ("partial", True)
    assert Local(file, [X], [X + 1233]).model["verification"]["status"] == "passed"


def test_floats_made_of_a_size_round_as_in_python():
    Local(from_source("return x[: int(len(x) * 0.7 * 0.1)]"), [torch.randn(30)]).matches(torch.randn(100))


def test_strings_built_from_request_values_are_never_guessed():
    with pytest.raises(GraphferryError, match="text"):
        Local(from_source("return x * len(str(int(x.sum())))"), [X])
