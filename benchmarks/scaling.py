"""Checks that the rules with an algorithm of their own cost no more than they should at real sizes.

    python -m benchmarks.scaling [WORD...]

Each is converted once with a free axis, then run at 10,000 and 100,000 elements. A quadratic rule grows a hundredfold.
Scripted loops run over rows of 64 elements, 2,000 and 20,000 of them. Give words to run only the names that have one.
"""

from __future__ import annotations

import io
import sys
import tempfile
import textwrap
import time
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.opinfo import agree
from engine.backends.onnxruntime.session import Session
from engine.convert.pipeline import convert
from engine.options import Declared, Options

MAX_GROWTH = 40


def _ids(x: Tensor) -> Tensor:
    return (x.abs() * 1e6).long() % x.size(0)


def _image(x: Tensor) -> Tensor:
    return x.reshape(1, 1, -1, 100)


def _matrices(x: Tensor) -> Tensor:
    return x.reshape(-1, 5, 5) + 9 * torch.eye(5)


def _stft(x: Tensor) -> Tensor:
    return torch.stft(x, 64, window=torch.hann_window(64), return_complex=True)


FUNCTIONS: dict[str, Callable[[Tensor], Any]] = {
    "sort": lambda x: x.sort()[0],
    "sort, float64": lambda x: x.double().sort()[0],
    "median": lambda x: x.median(),
    "kthvalue": lambda x: x.kthvalue(7)[0],
    "mode": lambda x: x.round().mode()[0],
    "quantile": lambda x: x.quantile(0.3),
    "searchsorted": lambda x: torch.searchsorted(x.sort()[0], x),
    "unique": lambda x: _ids(x).unique(return_counts=True)[1],
    "unique along an axis": lambda x: _ids(x).reshape(-1, 2).unique(dim=0),
    "unique_consecutive": lambda x: x.round().unique_consecutive(),
    "isin": lambda x: torch.isin(_ids(x), _ids(x * 3)),
    "bincount": lambda x: _ids(x).bincount(),
    "histc": lambda x: x.round().histc(1001),
    "cummax": lambda x: x.cummax(0)[1],
    "cumprod": lambda x: (1 + x / 1000).cumprod(0),
    "logcumsumexp": lambda x: x.logcumsumexp(0),
    "integer sum and product": lambda x: _ids(x).sum() + (_ids(x) | 1).prod(),
    "scatter_reduce": lambda x: x.scatter_reduce(0, _ids(x), x, "mean"),
    "index_put": lambda x: x.index_put((_ids(x),), x, True),
    "index_add": lambda x: x.index_add(0, _ids(x), x),
    "masked_scatter": lambda x: x.masked_scatter(x > 0, x),
    "repeat_interleave": lambda x: x.repeat_interleave(_ids(x) % 3),
    "embedding_bag": lambda x: F.embedding_bag(_ids(x), x[:, None], torch.arange(0, x.size(0), 4)),
    "diagonal write": lambda x: x.reshape(-1, 100).diagonal_scatter(x[:1].expand(x.reshape(-1, 100).diagonal().shape)),
    "rfft": lambda x: torch.fft.rfft(x).abs(),
    "stft and istft": lambda x: torch.istft(_stft(x), 64, window=torch.hann_window(64)),
    "adaptive_avg_pool": lambda x: F.adaptive_avg_pool2d(_image(x), (7, 9)),
    "adaptive_max_pool": lambda x: F.adaptive_max_pool2d(_image(x), (7, 9)),
    "max_unpool": lambda x: torch.ops.aten.max_unpool2d(
        *F.max_pool2d(x.reshape(-1, 1, 10, 10), 2, return_indices=True), [10, 10]
    ),
    "fold and unfold": lambda x: F.fold(F.unfold(_image(x), 2), _image(x).shape[2:], 2),
    "antialiased resize": lambda x: F.interpolate(_image(x), (9, 9), mode="bicubic", antialias=True),
    "bicubic resize": lambda x: F.interpolate(_image(x), scale_factor=1.25, mode="bicubic"),
    "float64 convolution": lambda x: F.conv2d(_image(x).double(), torch.ones(2, 1, 3, 3, dtype=torch.float64)),
    "inverse": lambda x: _matrices(x).inverse(),
    "cholesky": lambda x: torch.linalg.cholesky(_matrices(x) @ _matrices(x).mT),
    "qr": lambda x: torch.linalg.qr(x.reshape(-1, 5))[1].abs(),
    "singular values": lambda x: torch.linalg.svdvals(x.reshape(-1, 5)),
    "cdist": lambda x: torch.cdist(x.reshape(20, -1), x.reshape(20, -1) + 1),
    "lgamma and erfinv": lambda x: x.lgamma() + x.tanh().erfinv(),
    "igamma": lambda x: (x.abs() + 1).igamma(x * x),
}

LOOPS = {
    "writes rows": "y[i] = x[i] * 2",
    "writes columns": "z[:, i] = x[i] * 2",
    "writes slices": "y[i : i + 2] = x[i]",
    "adds at repeated indices": "y[i // 3] += x[i]",
    "writes under a condition": "if bool(x[i, 0] > 0):\n    y[count] = x[i]\n    count += 1",
    "reads the row before": "y[i] = y[i - 1] / 2 + x[i]",
    "fills a table": "for j in range(i % 3):\n    y[i, j] = y[i - 1, j] / 2 + x[i, j]",
    "appends under a condition": "if bool(x[i, 0] > 0):\n    items.append(x[i])",
    "appends from the last item": "items.append(items[-1] / 2 + x[i])",
    "appends numbers": "if bool(x[i, 0] > 0):\n    numbers.append(i)",
}
"""The bodies of `_LOOP`."""
_LOOP = """
def forward(self, x):
    x = x.reshape(-1, 64)
    y, z, count, items, numbers = x + 1, x.t() + 1, 0, [x[0]], [0]
    for i in range(len(x)):
{}
    return torch.cat([y.flatten(), z.flatten(), torch.stack(items).flatten(), torch.tensor(numbers).float()])
"""


class _Module(torch.nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Any:
        return self.function(x)


def _milliseconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, timer=time.process_time, number=1, repeat=3)) * 1000


def _scripted(body: str) -> Any:
    module: Any = torch.jit.script(type("Loop", (torch.nn.Module,), {})())
    module.define(_LOOP.format(textwrap.indent(body, " " * 8)))
    return module


def measure(name: str, function: Callable[[Tensor], Any], size: int) -> bool:
    file = io.BytesIO()
    is_scripted = isinstance(function, torch.jit.ScriptModule)
    module = function if is_scripted else torch.jit.trace(_Module(function), torch.randn(400), check_trace=False)
    torch.jit.save(module, file)
    with tempfile.NamedTemporaryFile() as scratch:
        Path(scratch.name).write_bytes(file.getvalue())
        example = str(torch.randn(384 if is_scripted else 400).tolist()).encode()
        model = convert(Path(scratch.name), Options((Declared(shape=("n",)),)), [example]).onnx
    assert model is not None
    session = Session(model, threads=1)
    small, large = torch.randn(size // 10), torch.randn(size)
    before, after = (
        _milliseconds(lambda: session.run({"x": small.numpy()})),
        _milliseconds(lambda: session.run({"x": large.numpy()})),
    )
    right = agree([np.asarray(session.run({"x": large.numpy()})["output"])], [function(large).numpy()])
    print(
        f"| {name} | {after:.1f} | {_milliseconds(lambda: function(large)):.1f} | "
        f"{after / before:.0f} | {'' if right else 'WRONG'}",
        flush=True,
    )
    return right and after / before < MAX_GROWTH


def main() -> None:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    print("| rule | ours at the larger size, CPU ms | PyTorch, CPU ms | our growth |\n" + "|---" * 4 + "|")
    cases = [(name, function, 100_000) for name, function in FUNCTIONS.items()]
    cases += [(f"a loop that {name}", _scripted(body), 20_000 * 64) for name, body in LOOPS.items()]
    failed = [case[0] for case in cases if any(word in case[0] for word in sys.argv[1:] or [""]) and not measure(*case)]
    sys.exit(f"Wrong, or growing too fast: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
