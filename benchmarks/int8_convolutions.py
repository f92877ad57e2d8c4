"""Serves pretrained ResNet-50 in float32 and in calibrated int8, and compares them on held-out crops of photographs.

    python -m benchmarks.int8_convolutions [--write docs/precision.md]

The model is downloaded from Hugging Face. It fails if under 97% of the confident crops keep their top class.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from benchmarks.pages import command_line, hardware, publish, table
from benchmarks.photo_crops import calibration_crops, held_out_crops
from benchmarks.pretrained import RESNET50
from engine.backends.onnxruntime.optimised_cache import has_vnni
from engine.tensors.dtypes import Array
from tests.support.protocols import V2_BINARY, request
from tests.support.service import Service, npz, serving, succeeded

_CONFIDENT, _TARGET = 0.5, 0.97


def _logits(service: Service, model: Mapping[str, Any], crops: Array) -> Array:
    requests = (request(V2_BINARY, service.url, model["id"], {"pixel_values": crop[None]}) for crop in crops)
    return np.concatenate([each.send(service.client) for each in requests])


def main() -> None:
    arguments = command_line(__doc__).parse_args()
    warnings.simplefilter("ignore")
    file, crops = RESNET50.traced(RESNET50.load()), held_out_crops()
    with serving("--device", "cpu") as service:
        plain = succeeded(service.convert(file))
        reduced = succeeded(service.convert(file, npz([calibration_crops()]), precision="int8"))
        expected, got = (_logits(service, model, crops) for model in (plain, reduced))
    is_same = got.argmax(1) == expected.argmax(1)
    is_confident = 1 / np.exp(expected - expected.max(1, keepdims=True)).sum(1) > _CONFIDENT
    agreement = is_same[is_confident].mean()
    rows = [
        [f"same top class, on {is_confident.sum()} crops where float32 gives it over {_CONFIDENT:.0%}",
         f"{agreement:.1%}"],
        [f"same top class, on all {len(crops)} crops", f"{is_same.mean():.1%}"],
        ["error of the logits: in the reply", f"{reduced['precision_error']['relative_error']:.1%}"],
        ["on these crops", f"{np.linalg.norm(got - expected) / np.linalg.norm(expected):.1%}"],
        ["requests can be batched", "yes" if reduced["batching"]["possible"] else "no"],
    ]  # fmt: skip
    machine = f"{hardware()}, {'with' if has_vnni() else 'without'} VNNI"
    heading = f"Each request has one crop. On {machine}."
    print(reduced["precision_error"]["detail"])
    publish(f"{heading}\n\n{table(['measure', 'result'], rows)}", arguments.write, "convolutions")
    sys.exit(0 if agreement >= _TARGET else f"The agreement is under {_TARGET:.0%}.")


if __name__ == "__main__":
    main()
