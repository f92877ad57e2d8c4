"""In-place writes reach exactly the tensors that share memory in PyTorch."""

import pytest
import torch

from tests.support.models import from_source
from tests.support.parity import Local

BODIES = {
    "through a reshape": "y.view(-1, 2).masked_fill_(torch.tensor([False, True]), -9.0)",
    "through a row": "y[1][:2] = x[0, 2:4] * 3",
    "an empty slice": "y[1:-1] = 0",
    "a strided slice": "y[:, ::2].mul_(10)",
    "a transpose": "y.t()[0].zero_()",
    "a diagonal": "y.diagonal().fill_(7)",
    "a chunk": "y.chunk(2, 1)[1].neg_()",
    "a narrowed range": "y.narrow(1, 1, 2).add_(x[:, :2])",
    "by index": "y[torch.tensor([0, 0]), torch.tensor([1, 3])] += 5",
    "by mask": "y[x > 0] = 1.5",
    "an earlier view sees a later write": "z = y[:, 1]\ny.add_(1)\ny = y + z[:, None]",
    "two views of one base": "a, b = y[:, :3], y[:, 1:]\na.mul_(2)\nb.sub_(1)\ny = a + b",
    "a clone is separate": "y.clone().zero_()",
    "contiguous copies a strided view": "y[:, :2].contiguous().zero_()",
    "contiguous keeps a dense one": "y[1:].contiguous().zero_()",
    "reshape copies a transpose": "y.t().reshape(-1).zero_()",
    "an element-wise result keeps its layout": "y = y.t() * 2\ny.reshape(-1).zero_()",
    "to the same dtype is no copy": "y.float().zero_()",
    "to on a constant": "z = torch.ones(4)\nz.to('cpu', torch.float32).to(torch.float32).add_(x[0])\nz.to('cpu', torch.float64).mul_(x[1])\ny = y + z",
    "the shape in place": "z = y[0]\ny.unsqueeze_(0).transpose_(1, 2)\nz.zero_()",
    "an out argument": "torch.mul(x, x, out=y)",
    "the input itself": "x.relu_()\ny = y + x",
    "a constant that becomes data": "z = torch.zeros(3, 4)\nz[1] = x[0]\ny = z",
    "the real part": "z = torch.complex(x, y)\nz.real.mul_(2)\ny = z.abs()",
    "keeps the target's dtype": "y = y.half()\ny.add_(x)",
}


@pytest.mark.parametrize("body", BODIES.values(), ids=BODIES)
def test_write(body):
    local = Local(from_source(f"y = x + 1\n{body}\nreturn y"), [torch.randn(3, 4)], signature=[{"shape": ["n", 4]}])
    for rows in (2, 3, 6):
        local.matches(torch.randn(rows, 4))
