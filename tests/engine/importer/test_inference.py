"""Inputs that are inferred from the layers of a file that does not record them."""

import pytest
import torch
from torch import Tensor, nn
from torch.nn import Conv1d, Conv2d, Embedding, Flatten, Linear, MaxPool2d, Sequential

from engine.errors import Code, GraphferryError
from engine.importer.interface.discovery import discover
from engine.importer.interface.inference import search
from engine.importer.opening import open_script
from engine.options import parse_signature
from engine.torch_private import tree_leaves
from tests.support.models import saved
from tests.support.parity import Local, assert_same, pytorch_results, warning_codes
from tests.support.service import succeeded


def model(body, arguments="x", **members):
    """A scripted module with these layers and buffers, whose forward has this body."""
    module = type("Source", (nn.Module,), {})().eval()
    for name, member in members.items():
        (module.register_buffer if isinstance(member, Tensor) else module.add_module)(name, member)
    script = torch.jit.script(module.eval())
    script.define(f"def forward(self, {arguments}):\n" + "".join(f"    {line}\n" for line in body.splitlines()))
    return script


def layers(*modules):
    return torch.jit.script(Sequential(*modules).eval())


def quantised():
    quantization = torch.ao.quantization
    net = Sequential(quantization.QuantStub(), Conv2d(3, 1, 3, 2, 1), Flatten(), Linear(256, 2)).eval()
    net.qconfig = quantization.get_default_qconfig("x86")
    net = quantization.prepare(net)
    net(torch.randn(2, 3, 32, 32))
    return torch.jit.script(quantization.convert(net))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = Embedding(9, 5), nn.LSTM(5, 4, 3, batch_first=True)

    def forward(self, ids: Tensor, state: tuple[Tensor, Tensor]):
        return self.lstm(self.embed(ids), state)


def inferred(tmp_path, script, signature=()):
    script.save(tmp_path / "model.pt")
    interface = discover(open_script(tmp_path / "model.pt", "torchscript", None), parse_signature(list(signature)), [])
    assert [warning["code"] for warning in interface.warnings] == ["inputs_inferred"]
    tensors = (tree_leaves(datum)[0] for datum in interface.examples[0])
    return " ".join(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors).replace("float32", "")


CASES = {
    "float64": (lambda: layers(Linear(7, 2).double()), "float64[2, 7]"),
    "norm": (lambda: layers(nn.LayerNorm(9)), "[2, 9]"),
    "policy": (lambda: model("return ((x - self.mean).clamp(-5, 5) @ self.w) * k", "x, k: int", mean=torch.rand(11), w=torch.rand(11, 2)), "[2, 11] int64[]"),
    "strides": (lambda: layers(Conv2d(4, 1, 8, 4), Conv2d(1, 1, 4, 2), Flatten(), Linear(81, 2)), "[2, 4, 84, 84]"),
    "a view that any multiple fits": (lambda: model("return self.a(self.c(x).view(-1, 64))", c=Conv2d(3, 1, 4, 4), a=Linear(64, 2)), "[2, 3, 32, 32]"),
    "one image at a time": (lambda: model("return self.a(self.c(x).view(1, -1))", c=Conv2d(3, 2, 4, 4), a=Linear(128, 2)), "[1, 3, 32, 32]"),
    "one number": (lambda: model("return float(self.a(x))", a=Linear(5, 1)), "[1, 5]"),
    "positions": (lambda: model("return self.c(x).flatten(2) + self.p", c=Conv2d(3, 1, 16, 16), p=torch.rand(196)), "[2, 3, 224, 224]"),
    "an assertion": (lambda: model("assert x.size(2) == 40\nreturn self.c(x)", c=Conv2d(1, 1, 3)), "[2, 1, 40, 64]"),
    "channels last": (lambda: model("return self.c((x / 255).permute(0, 3, 1, 2))", c=Conv2d(3, 1, 5)), "[2, 64, 64, 3]"),
    "decoder": (lambda: layers(nn.ConvTranspose2d(100, 1, 4)), "[2, 100, 8, 8]"),
    "audio": (lambda: layers(Conv1d(1, 1, 80, 16), nn.MaxPool1d(128)), "[2, 1, 16000]"),
    "pooled sequence": (lambda: model("return self.b(self.a(x).mean(1))", a=Linear(6, 5), b=Linear(5, 2)), "[2, 16, 6]"),
    "transformer": (lambda: layers(nn.TransformerEncoderLayer(12, 2, 4)), "[2, 16, 12]"),
    "ids and state": (lambda: torch.jit.script(Recurrent().eval()), "int64[2, 16] [3, 2, 4] [3, 2, 4]"),
    "ids and a mask": (lambda: model("return self.e(ids.long()) * mask[:, :, None]", "ids, mask", e=Embedding(3, 2)), "int64[2, 16] int64[2, 16]"),
    "several ranks": (lambda: model("return self.c(x) + self.a(t[:, None])[:, :, None, None]", "x, t", c=Conv2d(4, 2, 3), a=Linear(1, 2)), "[2, 4, 64, 64] [2]"),
    "one layer twice": (lambda: model("return self.c(a) - self.c(b)", "a, b", c=Conv2d(1, 1, 3)), "[2, 1, 64, 64] [2, 1, 64, 64]"),
    "images": (lambda: model("return [self.c((x - self.mean)[None]) for x in xs]", "xs: List[Tensor]", c=Conv2d(3, 1, 3), mean=torch.rand(3, 1, 1)), "[3, 16, 16]"),
    "dict": (lambda: model("return self.a(batch['x'])", "batch: Dict[str, Tensor]", a=Linear(5, 2)), "[2, 5]"),
    "quantised": (quantised, "[2, 3, 32, 32]"),
}  # fmt: skip


@pytest.mark.parametrize("case", CASES)
def test_the_layers_tell_the_inputs_of_a_scripted_file(tmp_path, case):
    make, expected = CASES[case]
    assert inferred(tmp_path, make()) == expected


@pytest.mark.parametrize("case", ["policy", "strides", "images", "quantised"])
def test_a_frozen_file_s_constants_tell_them_too(tmp_path, case):
    make, expected = CASES[case]
    assert inferred(tmp_path, torch.jit.freeze(make())) == expected


def test_a_signature_s_parts_are_kept(tmp_path):
    script = model("return self.a(torch.cat([x, y], 1).float())", "x, y", a=Linear(11, 2))
    assert inferred(tmp_path, script, [{"shape": ["n", 8]}, {"dtype": "int32"}]) == "[2, 8] int32[2, 3]"


UNDETERMINED = {
    "no layer": lambda: model("return x.relu()"),
    "only a total width": lambda: model("return self.a(torch.cat([x, y], 1))", "x, y", a=Linear(11, 2)),
    "an input that meets no layer": lambda: model("return self.a(x), y * 2", "x, y", a=Linear(5, 2)),
    "not square": lambda: layers(Conv2d(3, 1, 5, 2), Flatten(), Linear(18, 2)),
    "endless": lambda: model("while bool(x.sum() > -1):\n    x = x + 1\nreturn self.a(x)", a=Linear(5, 2)),
}


@pytest.mark.parametrize("case", UNDETERMINED)
def test_inputs_that_the_layers_leave_open_are_asked_for(tmp_path, monkeypatch, case):
    if case == "endless":
        monkeypatch.setattr(search, "_MAX_SECONDS", 0.2)
    with pytest.raises(GraphferryError, match=r"could not be inferred.*'signature'") as raised:
        inferred(tmp_path, UNDETERMINED[case]())
    assert raised.value.code == Code.INPUTS_REQUIRED


def test_an_argument_of_any_type_is_a_tensor_or_what_the_example_gives():
    body = "assert isinstance(x, Tensor)\nreturn self.a(x) * k if isinstance(k, int) else self.a(x)"
    file, x = saved(model(body, "x: Any, k: Any = None", a=Linear(3, 2))), torch.randn(4, 3)
    Local(file).matches(x)
    Local(file, {"x": x, "k": 2}).matches(x, 5)


def test_a_linear_layer_fixes_the_image_s_size_and_not_the_batch():
    local = Local(saved(layers(Conv2d(1, 2, 5), MaxPool2d(4), Flatten(), Linear(72, 3))))
    assert local.matches(torch.randn(5, 1, 28, 28)).model["inputs"][0]["shape"] == ["batch", 1, 28, 28]


def test_the_file_alone_is_verified_and_served_at_other_sizes(service):
    file = saved(torch.jit.freeze(layers(Conv2d(3, 2, 3), nn.BatchNorm2d(2))))
    converted = succeeded(service.convert(file))
    assert converted["inputs"] == [{"name": "input", "dtype": "float32", "shape": ["batch", 3, "height", "width"]}]
    assert (warning_codes(converted), converted["verification"]["status"]) == (["inputs_inferred"], "passed")
    assert "'input' as float32 [2, 3, 64, 64]" in converted["warnings"][0]["detail"]
    x = torch.randn(1, 3, 9, 21)
    assert_same(service.outputs(converted, [x.numpy()]), pytorch_results(file, [x]))
