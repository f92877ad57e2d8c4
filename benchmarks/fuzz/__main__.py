"""Fuzzes a parser with atheris, guided by coverage. An input that breaks a property is saved as crash-*, and ends it.

python -m benchmarks.fuzz tensor_json --write docs/deploying.md
"""

from __future__ import annotations

import importlib
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

import atheris

from benchmarks.pages import command_line, hardware, publish

_PARSERS = ("tensor_json", "binary_frames", "recognition")
_LIMITS = ("-max_len=2048", "-timeout=30", "-rss_limit_mb=1024")


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("parser", choices=_PARSERS)
    parser.add_argument("--seconds", type=int, default=600, help="of CPU time; default: 600")
    options = parser.parse_args()
    with atheris.instrument_imports(include=["app", "engine"], enable_loader_override=False):
        target = importlib.import_module(f"tests.support.fuzz.{options.parser}")
    warnings.simplefilter("ignore")
    corpus, end, runs = tempfile.TemporaryDirectory(), time.process_time() + options.seconds, 0
    for number, seed in enumerate(target.SEEDS):
        Path(corpus.name, str(number)).write_bytes(seed)

    def run(data: bytes) -> None:
        nonlocal runs
        target.check(data)
        runs += 1
        if time.process_time() >= end:  # libFuzzer counts only wall time, and never returns
            text = f"- `{options.parser}`: no fault in {runs:,} inputs and {options.seconds} s of CPU, on {hardware()}."
            publish(text, options.write, options.parser)
            sys.stdout.flush()
            corpus.cleanup()
            os._exit(0)

    atheris.Setup([sys.argv[0], corpus.name, *_LIMITS], run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
