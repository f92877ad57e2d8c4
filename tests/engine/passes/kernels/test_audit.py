"""ONNX Runtime's CPU kernels, as we correct them. tests/gpu runs the same table on CUDA."""

import platform
import re
from pathlib import Path

import onnx
import pytest

import engine
from engine.graph.builder import RANDOM_OPS
from engine.passes.corrections import CORRECTIONS, standard
from engine.passes.optimiser_guards import no_ops
from tests.engine.passes.kernels.audit import check
from tests.engine.passes.kernels.table import CASES, ROWS

FAULTY = {name: (row, dtype) for name, (row, dtype) in CASES.items() if dtype in row.faulty.split()}


@pytest.mark.parametrize("name", CASES)
def test_it_is_right(name):
    check(*CASES[name])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="The faults were found in the kernels for x86-64.")
@pytest.mark.parametrize("name", FAULTY)
def test_it_is_still_wrong_without_its_correction(name):
    with pytest.raises(AssertionError, match=r"Not equal to tolerance|Arrays are not equal"):
        check(*FAULTY[name], corrected=False)


def test_every_correction_has_a_fault_to_show():
    elsewhere = (standard.__name__, no_ops.__name__)  # test_corrections.py shows the faults for these
    corrected = {op for op, functions in CORRECTIONS.items() if any(f.__module__ not in elsewhere for f in functions)}
    lacks_only_a_kernel = {"TopK", "Unique"}
    assert corrected - {row.op for row in ROWS if row.faulty} == lacks_only_a_kernel


def test_every_operator_that_the_converter_names_is_audited():
    folders = [Path(engine.__file__).with_name(name) for name in ("lower", "graph", "passes")]
    source = "".join(path.read_text() for folder in folders for path in folder.rglob("*.py"))
    named = {name for name in re.findall(r"\b(?:op|b|build|builder)\.([A-Z]\w+)\(", source) if onnx.defs.has(name)}
    computes_nothing = {name for name in named if re.search("Sequence|Optional|^If$|^Loop$", name)}
    assert named - computes_nothing - RANDOM_OPS - {row.op for row in ROWS} == set()
