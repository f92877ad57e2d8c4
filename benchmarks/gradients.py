"""Scores gradient models on samples from PyTorch's operator database.

    python -m benchmarks.gradients [--every 4] [--only REGEX] [--write docs/gradients.md]

A sample counts if autograd gives it a gradient. It passes if the gradient model gives that one in stock ONNX Runtime,
also on inputs that the converter never saw. It is refused if there is an error instead, and wrong if there is neither.
"""

from __future__ import annotations

import io
import re
import sys
import textwrap
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from benchmarks.operators import BROKEN, PASS, REFUSED, VERDICTS, WRONG, run_stock
from benchmarks.opinfo import Case, Run, cases
from benchmarks.pages import command_line, publish, table
from engine.tensors.dtypes import Array
from tests.support.service import Service, npz, serving


def _backward(file: bytes, arrays: Sequence[Array]) -> Run:
    """The inputs with upstream gradients added, and the gradients that autograd gives."""
    inputs = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays]
    results = [y for y in torch.jit.load(io.BytesIO(file))(*(x.clone() for x in inputs)) if y.is_floating_point()]
    upstream = [torch.randn(y.shape, dtype=y.dtype) for y in results]
    total = torch.stack([(y * dy).sum() for y, dy in zip(results, upstream, strict=True)]).sum()
    gradients = torch.autograd.grad(total, [x for x in inputs if x.requires_grad], materialize_grads=True)
    return Run([*arrays, *(dy.numpy() for dy in upstream)], [gradient.numpy() for gradient in gradients])


def differentiated(case: Case) -> Case | None:
    try:
        return replace(case, runs=[_backward(case.file, run.inputs) for run in case.runs])
    except (RuntimeError, ValueError):
        return None


def judge(service: Service, original: Case, gradient: Case) -> str:
    example = original.runs[0].inputs
    signature = [{"shape": array.shape} for array in example]
    reply = service.convert(original.file, npz(example), signature=signature, runtime="torch")
    if reply.is_success:
        reply = service.client.post(f"/models/{reply.json()['id']}/gradient")
    if reply.is_error:
        return BROKEN if reply.is_server_error else REFUSED
    download = service.client.get(f"/models/{reply.json()['id']}/onnx").content
    return PASS if all(run.accepts(run_stock(download, run.inputs)) for run in gradient.runs) else WRONG


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--every", type=int, default=1, help="take only one operator in this many")
    parser.add_argument("--only", default="", help="a pattern for the operators' names")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    corpus = [case for case in cases(torch.float32, 1) if re.search(options.only, case.name)][:: options.every]
    pairs = [(case, gradient) for case in corpus if (gradient := differentiated(case))]
    with serving() as service, ThreadPoolExecutor(2) as threads:
        verdicts = list(threads.map(partial(judge, service), *zip(*pairs, strict=True)))
    names: dict[str, list[str]] = {verdict: [] for verdict in VERDICTS}
    for (case, _), verdict in zip(pairs, verdicts, strict=True):
        names[verdict].append(f"`{case.name.partition('@')[0]}`")
    counts = Counter(verdicts)
    row = [str(len(pairs)), *(str(counts[verdict]) for verdict in VERDICTS), f"{counts[PASS] / len(pairs):.1%}"]
    sample = f"One operator in {options.every} was taken, in the database's order. " if options.every > 1 else ""
    notes = f"{sample}Refused: {', '.join(names[REFUSED]) or 'none'}."
    publish(f"{table(['operators', *VERDICTS, 'share'], [row])}\n\n{textwrap.fill(notes, 120)}", options.write)
    faults = names[WRONG] + names[BROKEN]
    sys.exit(f"Wrong or broken: {', '.join(faults)}" if faults else 0)


if __name__ == "__main__":
    main()
