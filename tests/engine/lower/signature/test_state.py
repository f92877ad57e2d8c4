"""State: attributes that one call changes for the next."""

import enum
import io

import pytest
import torch
from torch import Tensor, nn

from engine.errors import GraphferryError
from tests.support.models import saved, scripted, traced
from tests.support.parity import Local, as_json, assert_same, tensors_of
from tests.support.service import succeeded

X = torch.tensor([[1.0, -2.0], [3.0, 4.0], [0.5, 0.0]])


class Keeper(nn.Module):
    hidden: tuple[Tensor, Tensor] | None
    history: list[Tensor]
    log: list[str]
    grids: dict[int, Tensor]

    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(2, 2)
        self.register_buffer("total", torch.zeros(2))
        self.calls, self.started, self.hidden, self.history, self.log = 0, False, None, [], []
        self.context, self.cache = torch.zeros(0), {"sum": torch.ones(2)}
        self.grids, self.key, self.anchors = {}, "", [torch.ones(2)]


def keeper(body):
    module = torch.jit.script(type("Fresh", (Keeper,), {"__annotations__": Keeper.__annotations__})())
    module.define("def forward(self, x):\n" + "".join(f"    {line}\n" for line in body.splitlines()))
    return saved(module)


def state_names(local, side):
    return [port["name"] for port in local.model[side] if port.get("role") == "state"]


def streams(local, chunks):
    module, state = torch.jit.load(io.BytesIO(local.file)), {}
    for chunk in chunks:
        outputs = local.run({local.model["inputs"][0]["name"]: chunk, **state})
        state = {
            name: outputs.pop(out)
            for name, out in zip(*(state_names(local, side) for side in ("inputs", "outputs")), strict=True)
        }
        with torch.no_grad():
            assert_same(list(outputs.values()), tensors_of(module(chunk.clone())))
    return local.matches(chunks[0])  # no state has leaked into the model


CASES = {
    "a buffer": ("self.total.add_(x.sum(0))\nreturn x + self.total", ["total"]),
    "through data": ("self.total.data.mul_(0.5).add_(x[0])\nreturn x + self.total", ["total"]),
    "a counter that matters late": ("self.calls += 1\nreturn x * 2 if self.calls > 6 else x", ["calls"]),
    "a flag": ("if not self.started:\n    self.total = x[0]\n    self.started = True\nreturn x - self.total", ["started", "total"]),
    "one through another": ("y = x + self.total\nself.total = self.cache['sum'] * 1\nself.cache['sum'] = x[0]\nreturn y", ["total", "cache.sum"]),
    "a recurrent cell": ("h, c = self.cell(x, self.hidden)\nself.hidden = (h, c)\nreturn h", ["hidden.0", "hidden.1"]),
    "a growing cache": ("self.context = torch.cat([self.context, x])\nreturn x @ self.context.t()", ["context"]),
    "a list": ("self.history.append(x)\nif len(self.history) > 3:\n    self.history.pop(0)\nreturn torch.stack(self.history).mean(0)", ["history"]),
    "written on one side": ("if bool(x.sum() > 0):\n    self.total += 1\nreturn x * self.total", ["total"]),
    "a reset": ("self.calls += 1\nif self.calls % 3 == 0:\n    self.context = torch.zeros(0)\n    return x\nself.context = x if self.context.numel() == 0 else self.context + x\nreturn self.context", ["calls", "context"]),
    "statistics only": ("self.calls += 1\nself.history.append(x)\nself.log.append('called')\nif bool(x.sum() > 0):\n    self.total += 1\n    x = x * 2\nreturn x", []),
    "state beside statistics": ("self.calls += 1\nself.total += 1\nreturn x * self.total", ["total"]),
    "the first size": ("if self.calls == 0:\n    self.calls = len(x)\nreturn x * self.calls", ["calls"]),
    "the first sign": ("if self.calls == 0:\n    self.calls = 1 if bool(x.sum() > 0) else -1\nreturn x * self.calls", ["calls"]),
    "a constant that rare data changes": ("if self.calls == 0:\n    self.calls = 1\nelif bool(x[0, 0] == 1234):\n    self.calls = 2\nreturn x * self.calls", ["calls"]),
    "set before it is read": ("self.total = x.sum(0)\nreturn x + self.total", []),
}  # fmt: skip


@pytest.mark.parametrize(("body", "names"), CASES.values(), ids=CASES)
def test_a_client_can_stream(body, names):
    local = Local(keeper(body), [X])
    assert sorted(state_names(local, "inputs")) == sorted(names)
    assert all(port["optional"] for port in local.model["inputs"][1:])
    streams(local, torch.randn(9, 4, 2))


CACHES = {
    "keyed by text": "key = str(x.size())\nif key not in self.cache:\n    self.cache[key] = torch.arange(len(x))[:, None]\nreturn x + self.cache[key]",
    "keyed by a number": "if len(x) not in self.grids:\n    self.grids[len(x)] = torch.arange(len(x))[:, None]\nreturn x + self.grids[len(x)]",
    "for the last size": "key = '{}x{}'.format(x.size(0), x.size(1))\nif key != self.key:\n    self.key = key\n    self.context = torch.arange(len(x))[:, None]\nreturn x + self.context",
    "a table that grows": "if len(self.context) < len(x):\n    self.context = torch.arange(len(x)).sin()\nreturn x + self.context[: len(x), None]",
    "moved to the input's device": "self.anchors = [a.to(x.device) for a in self.anchors]\nreturn x + self.anchors[0]",
}  # fmt: skip


@pytest.mark.parametrize("body", CACHES.values(), ids=CACHES)
def test_a_cache_is_not_state(body):
    local = Local(keeper(body), [X], signature=[{"shape": ["n", 2]}])
    assert state_names(local, "inputs") == state_names(local, "outputs") == []
    streams(local, [torch.randn(rows, 2) for rows in (5, 2, 5, 9)])


def test_a_cache_that_was_saved_with_entries_still_uses_them():
    module = torch.jit.load(io.BytesIO(keeper(CACHES["keyed by text"])))
    module.cache = {"[5, 2]": torch.full((5, 1), 7)}
    streams(Local(saved(module), [X], signature=[{"shape": ["n", 2]}]), [torch.randn(rows, 2) for rows in (5, 2)])


def test_state_and_operators_that_do_not_convert_are_reported_together():
    with pytest.raises(GraphferryError, match=r"detach_copy.*'log'"):
        Local(keeper("self.log.append('called')\nreturn torch.detach_copy(x), x * len(self.log)"), [X])


class Clip:
    def __init__(self, limit: float):
        self.limit = limit

    def __call__(self, x: Tensor) -> Tensor:
        return x.clamp(max=self.limit)


class MakesItsHelper(nn.Module):
    clip: Clip | None

    def __init__(self, from_data):
        super().__init__()
        self.clip, self.from_data = None, from_data

    def forward(self, x):
        if self.clip is None:
            self.clip = Clip(float(x.mean()) if self.from_data else 0.5)
        clip = self.clip
        assert clip is not None
        return clip(x)


@pytest.mark.parametrize(("from_data", "names"), [(False, []), (True, ["clip.limit"])])
def test_an_object_made_on_the_first_call_is_state_only_if_it_depends_on_that_call(from_data, names):
    local = streams(Local(scripted(MakesItsHelper(from_data)), [X]), torch.randn(3, 4, 2))
    assert state_names(local, "inputs") == names


def test_a_traced_buffer():
    class Smooth(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(2))

        def forward(self, x):
            self.mean.mul_(0.9).add_(x.mean(0) * 0.1)
            return x - self.mean

    local = streams(Local(traced(Smooth(), X)), torch.randn(4, 5, 2))
    assert [local.model[side][-1]["name"] for side in ("inputs", "outputs")] == ["mean", "mean_out"]


def test_state_that_no_input_can_carry_is_never_frozen():
    with pytest.raises(GraphferryError, match="'log'"):
        Local(keeper("self.log.append('a' if bool(x.sum() > 0) else 'b')\nreturn x * len(self.log)"), [X])


def test_a_traced_constant_that_changes_is_never_frozen():
    total = torch.zeros(2)
    with pytest.raises(GraphferryError, match="Make that a buffer"):
        Local(traced(lambda x: x + total.add_(x[0]), X))


class Mode(enum.Enum):
    SUM = "sum"
    LAST = "last"


class Meter:
    def __init__(self):
        self.total = torch.zeros(2)

    def add(self, x: Tensor) -> Tensor:
        self.total = self.total + x
        return self.total


def doubled(x: Tensor) -> Tensor:
    return x * 2


class WithObjects(nn.Module):
    def __init__(self):
        super().__init__()
        self.meter, self.mode = Meter(), Mode.SUM

    def forward(self, x):
        rows = [torch.jit.wait(future) for future in [torch.jit.fork(doubled, x + i) for i in range(2)]]
        return self.meter.add(rows[1].sum(0) if self.mode == Mode.SUM else rows[0][-1])


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
def test_objects_enums_and_forks_in_a_process_that_never_saw_their_classes(service, runtime):
    model = succeeded(
        service.convert(scripted(WithObjects()), as_json({"x": X}), runtime=runtime, signature=[{"shape": [3, 2]}])
    )
    request = {"model": model["id"], "inputs": {"x": X, "meter.total": [100, 200]}}
    for _ in range(2):
        outputs = succeeded(service.client.post("/infer", content=as_json(request)))["outputs"]
        assert outputs["output"]["data"] == outputs["meter.total_out"]["data"] == [115, 210]
