"""Files from other releases, builds and devices, made by rewriting what this PyTorch saves."""

import io
import zipfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.mkldnn import to_mkldnn

from engine.errors import GraphferryError
from engine.importer.torchscript.loading import load
from tests.support.models import Apply, from_source, saved, scripted, traced
from tests.support.parity import Local, assert_same


def rewritten(file, *changes, version=None):
    """Each change is old and new bytes, for the code and the pickles. With a version, the file is an old one."""
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(file)) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            for before, after in changes if name.endswith((".py", ".pkl")) else ():
                data = data.replace(before, after)
            if not (version and name.endswith("/byteorder")):
                new.writestr(name, f"{version}\n" if version and name.endswith("/version") else data)
    return result.getvalue()


def with_code(code, version=None):
    """A module whose saved forward has these lines, which this PyTorch need not be able to write."""
    body = "\n    ".join(code.splitlines()).encode()
    return rewritten(from_source("return x.neg(), x"), (b"-> Tuple[Tensor, Tensor]", b"-> List[Tensor]"),
                     (b"return (torch.neg(x), x)", body), version=version)  # fmt: skip


def gives(file, function, *shape):
    local = Local(file, [torch.randn(2, *shape)])
    x = torch.randn(3, *shape)
    with torch.no_grad():
        assert_same(local(x), function(x))


def refused(file, code):
    with pytest.raises(GraphferryError) as caught:
        Local(file, [torch.ones(2, 3)])
    assert caught.value.code == code
    return caught.value


def loaded(file, tmp_path, device):
    (tmp_path / "model.pt").write_bytes(file)
    return load(tmp_path / "model.pt", device)[:2]


def stays_on_another_device(file, tmp_path):
    """The meta device stands in for a GPU: it too refuses to mix with the CPU."""
    module, _ = loaded(file, tmp_path, "meta")
    with torch.jit.optimized_execution(False):  # the optimiser would compare constants, which have no data there
        return module.forward(torch.ones(2, 4, device="meta")).is_meta


def test_old_meanings_of_operators_are_kept():
    code = """i = torch.to(torch.mul(x, 9), 4)
mask = torch.to(torch.gt(x, 0), 0)
y = torch.clone(x)
_0 = torch.copy_(torch.select(y, 1, 0), torch.expand(torch.ones([1]), [2], implicit=True))
return [torch.div(i, 2), torch.full([2], 3), torch.linspace(0, 1), torch.gelu(x), torch.masked_fill(x, mask, 5), y]"""

    def expected(x):
        halves, y = (x * 9).long().div(2, rounding_mode="trunc"), F.pad(x[:, 1:], (1, 0), value=1)
        return halves, torch.full([2], 3.0), torch.linspace(0, 1, 100), F.gelu(x), x.masked_fill(x > 0, 5), y

    gives(with_code(code, version=3), expected, 4)


def test_old_signatures():
    code = """y = torch._convolution(x, torch.ones([1, 2, 3]), None, [1], [0], [1], False, [0], 1, False, False, True)
return [y, torch.__interpolate(x, None, 1.5, "linear", False)]"""
    gives(
        with_code(code, version=2),
        lambda x: [F.conv1d(x, torch.ones(1, 2, 3)), F.interpolate(x, 10, mode="linear")],
        2, 7,
    )  # fmt: skip


def test_spectra_from_before_complex_tensors():
    code = """pairs = torch.rfft(x, 1, False, True)
frames = torch.stft(x, 8, 2, None, torch.hann_window(8), False, True)
back = torch.istft(frames, 8, 2, None, torch.hann_window(8))
both = torch.fft(pairs, 1, True)
return [pairs, torch.irfft(pairs, 1, False, True, [16]), both, torch.ifft(both, 1, True), frames, back]"""

    def expected(x):
        spectrum, window = torch.fft.rfft(x), torch.hann_window(8)
        frames = torch.stft(x, 8, 2, window=window, center=False, return_complex=True)
        results = (
            spectrum,
            x,
            torch.fft.fft(spectrum, norm="ortho"),
            spectrum,
            frames,
            torch.istft(frames, 8, 2, window=window),
        )
        return [torch.view_as_real(result) if result.is_complex() else result for result in results]

    gives(with_code(code, version=3), expected, 16)


class Placed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.device, self.name = nn.Linear(4, 4), torch.device("cpu"), "cpu"

    def forward(self, x):
        y = self.linear(x.to(self.device)) + torch.ones(4, device=self.name) + torch.arange(4, device="cpu")
        assert y.device == self.device
        return y.cpu() + torch.ones(4, pin_memory=False).contiguous().to("cpu")


def from_a_gpu(file):
    return rewritten(
        file,
        (b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:1"), (b'"cpu"', b'"cuda:1"'), (b"torch.cpu(", b"torch.cuda("),
        (b"pin_memory=False", b"pin_memory=True"), (b"torch.contiguous(", b"torch.pin_memory("),
    )  # fmt: skip


@pytest.mark.parametrize("save", [scripted, lambda model: traced(model, torch.ones(2, 4))], ids=["script", "trace"])
def test_a_file_from_a_gpu(save, tmp_path):
    model = Placed()
    file = from_a_gpu(save(model))
    assert b"cuda:1" in file
    gives(file, lambda x: [model(x)], 4)
    assert stays_on_another_device(file, tmp_path)


def test_a_file_from_a_cpu_follows_to_another_device(tmp_path):
    for file in (traced(Placed(), torch.ones(2, 4)), from_source("return x.cpu() + torch.ones(4)")):
        assert stays_on_another_device(file, tmp_path)


def test_the_cpu_stays_where_it_is_needed_or_was_chosen(tmp_path):
    code = 'return [torch.ones([1], device=torch.device("cuda")), torch.ones([1], device=torch.device("cpu"))]'
    module, _ = loaded(with_code(code), tmp_path, "meta")
    assert [tensor.device.type for tensor in module.forward(torch.ones(1))] == ["meta", "cpu"]

    file = traced(lambda x, lengths: pack_padded_sequence(x, lengths.cpu()).data, torch.ones(2, 1), torch.tensor([2]))
    module, _ = loaded(file, tmp_path, "meta")
    pack = module.forward.graph.findNode("aten::_pack_padded_sequence")
    assert pack.inputsAt(1).node().kind() == "aten::cpu"


def test_convolutions_fused_on_a_gpu():
    code = """w = torch.reshape(torch.linspace(-1, 1, 36), [2, 2, 3, 3])
y = torch.cudnn_convolution_relu(x, w, torch.ones([2]), [1, 1], [1, 1], [1, 1], 1)
return [y, torch.cudnn_convolution_add_relu(x, w, y, 2, None, [1, 1], [1, 1], [1, 1], 1)]"""

    def expected(x):
        plain = F.conv2d(x, torch.linspace(-1, 1, 36).reshape(2, 2, 3, 3), padding=1)
        return (plain + 1).relu(), (plain + 2 * (plain + 1).relu()).relu()

    gives(with_code(code), expected, 2, 4, 4)


def small_network():
    return nn.Sequential(nn.Conv2d(2, 3, 3, 2, 1), nn.BatchNorm2d(3), nn.ReLU(), nn.Linear(3, 2)).eval()


def test_a_model_in_onednns_layout():
    torch.manual_seed(1)
    model = small_network()
    torch.manual_seed(1)
    opaque = Apply(lambda layers, x: layers(x.to_mkldnn()).to_dense(), to_mkldnn(small_network()))
    gives(traced(opaque, torch.ones(2, 2, 6, 6)), lambda x: [model(x)], 2, 6, 6)


def test_optimised_for_inference():
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.LayerNorm(4)).eval()
    gives(saved(torch.jit.optimize_for_inference(torch.jit.script(model))), lambda x: [model(x)], 3)
    without_weights = saved(torch.jit.optimize_for_inference(torch.jit.script(small_network())))
    assert "torch.jit.freeze(model)" in refused(without_weights, "invalid_model").detail


class Context(nn.Module):
    """Pickles like an XNNPACK context: a class, and a tuple for its state."""

    def __init__(self, *state):
        super().__init__()
        self.state = state

    @torch.jit.export
    def __getstate__(self):
        return self.state

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, torch.Tensor, float, None]):
        self.state = state
        self.training = False


def test_optimised_for_mobile():
    weights, bias = [torch.randn(3, 3) for _ in range(2)], torch.randn(3)
    model = nn.Module()
    model.a, model.b = (Context(weight, bias, 0.1, None) for weight in weights)
    module = torch.jit.script(model)
    module.define("def forward(self, x):\n    return x.neg()\n")
    name = module.a._c._type().qualified_name()
    file = rewritten(
        saved(module),
        ("\n".join(name.rsplit(".", 1)).encode(), b"__torch__.torch.classes.xnnpack\nLinearOpContext"),
        (name.encode(), b"__torch__.torch.classes.xnnpack.LinearOpContext"),
        (b"torch.neg(x)", b"ops.prepacked.linear_clamp_run(ops.prepacked.linear_clamp_run(x, self.a), self.b)"),
    )
    gives(file, lambda x: [F.linear(F.linear(x, weights[0], bias).clamp(min=0.1), weights[1], bias).clamp(min=0.1)], 3)


def test_every_operator_of_an_extension_is_named_at_once():
    code = """a = ops.torchvision.box_iou_rotated(x, x)
b = ops.torch_scatter.scatter_max(ops.torchvision.box_iou_rotated(x, x), a)
c = __torch__.torch.classes.text.Vocab.__new__(__torch__.torch.classes.text.Vocab)
print("ops.only.quoted(")
return [torch.relu(b), torch.symeig(x)]"""
    error = refused(with_code(code), "unsupported_op")
    counts = {entry["op"]: entry["count"] for entry in error.extra["unsupported"]}
    assert counts == {
        "torchvision::box_iou_rotated": 2,
        "torch_scatter::scatter_max": 1,
        "torch.classes.text.Vocab": 2,
        "aten::symeig": 1,
    }
    assert all(name in error.detail for name in counts)
    assert "built-in operators" in error.detail
    assert "another release" in error.detail


_RARELY_MISSING = """if torch.eq(torch.dim(x), 7):
  if bool(torch.sum(x)):
    count = ops.custom.count(x)
    y = torch.select(x, 0, count)
  else:
    y, rest = ops.custom.pair(x, "ops.only.quoted(")
  z = torch.relu(y)
else:
  z = torch.neg(x)
for _0 in range(int(torch.gt(torch.max(x), 1000))):
  z = (ops.torch_scatter.pieces(z))[0]
return [z]"""


def test_a_missing_operator_matters_only_where_it_runs(tmp_path):
    file, x = with_code(_RARELY_MISSING), torch.randn(4, 3)
    local = Local(file, [torch.ones(2, 3)])
    assert_same(local(x), [-x])
    with pytest.raises(GraphferryError, match="needs torch_scatter::pieces"):
        local(x + 2000)
    module, _ = loaded(file, tmp_path, "cpu")
    assert module.forward(x)[0].equal(-x)
    with pytest.raises(torch.jit.Error, match="needs custom::pair"):
        module.forward(torch.zeros([1] * 7))
    with pytest.raises(GraphferryError, match="custom::count, custom::pair, torch_scatter::pieces") as caught:
        Local(file, [x + 2000])
    assert caught.value.code == "unsupported_op"


def test_formats_that_pytorch_dropped_are_refused_with_a_remedy(tmp_path):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("net/version", "1\n")
        archive.writestr("net/model.json", "{}")
    with pytest.raises(GraphferryError, match=r"again in PyTorch 1\.9"):
        loaded(file.getvalue(), tmp_path, "cpu")
    early = with_code("return [torch.neg(ops.quantized.linear_prepack(x, None))]", version=1)
    assert "Quantise the float model again" in refused(early, "invalid_model").detail
