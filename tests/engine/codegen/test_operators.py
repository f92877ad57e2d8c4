"""Every rule, compiled with sanitizers and compared with ONNX Runtime."""

import re
import shutil

import numpy as np
import pytest

from engine.backends.onnxruntime.session import Session
from engine.codegen.rules import RULES
from tests.engine.codegen import cases
from tests.engine.codegen.graphs import INPUTS, graph_of, header
from tests.support.compiled import SANITIZERS, Compiled

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="g++ is not installed")
GROUPS = {
    "elementwise": (cases.ELEMENTWISE, 21),
    "layout": (cases.LAYOUT, 21),
    "reductions": (cases.REDUCTIONS, 21),
    "products": (cases.PRODUCTS, 21),
    "finite_only": (cases.FINITE_ONLY, 21),
    "across": (cases.ACROSS_THE_BATCH, 21),
    "oldest": (cases.OLDEST, 9),
    "newest": (cases.NEWEST, 24),
}
FILES = {name: graph_of(*group) for name, group in GROUPS.items()}


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    headers = {name: header(file, name) for name, file in FILES.items()}
    return Compiled(tmp_path_factory.mktemp("operators"), headers, *SANITIZERS)


def draw(batch, specials=()):
    random = np.random.default_rng(batch)
    feed = {name: random.normal(size=[batch, *shape[1:]]).astype(dtype) for name, (dtype, shape) in INPUTS.items()}
    for array in feed.values():
        if array.dtype == np.float32 and specials:
            places = random.random(array.shape) < 1.5 / array[0].size
            array[places] = random.choice(specials, places.sum())
    return feed | {"i": random.integers(-4, 4, (batch, 3))}


def compare(program, group, feed):
    expected = list(Session(FILES[group], threads=1, optimise=False).run(feed).values())
    run = program.run(group, len(feed["x"]), list(feed.values()), expected)
    assert (run.ok, run.allocations) == (True, 0)
    tolerance = 2e-6 if group == "elementwise" else 2e-5
    wrong = [
        expression
        for expression, got, wanted in zip(GROUPS[group][0], run.outputs, expected, strict=True)
        if not (
            np.allclose(got, wanted, 10 * tolerance, tolerance, equal_nan=True)
            if got.dtype.kind == "f"
            else np.array_equal(got, wanted)
        )
    ]
    assert wrong == []


@pytest.mark.parametrize("batch", [1, 7])
@pytest.mark.parametrize("group", GROUPS)
def test_operators_match_onnx_runtime(program, group, batch):
    compare(program, group, draw(batch))


@pytest.mark.parametrize("group", ["elementwise", "layout", "reductions", "products"])
def test_nan_and_infinities_go_where_they_do_in_onnx_runtime(program, group):
    compare(program, group, draw(300, (np.nan, np.inf, -np.inf, 0.0)))


def test_an_empty_batch_touches_no_memory(program):
    like = [array[:0] for array in Session(FILES["elementwise"]).run(draw(1)).values()]
    assert program.run("elementwise", 0, list(draw(0).values()), like).ok


@pytest.mark.parametrize("index", [4, -5, 2**63 - 1, -(2**63)])
def test_an_index_out_of_range_fails_the_call_and_spoils_its_outputs(program, index):
    feed = draw(2)
    like = list(Session(FILES["layout"], optimise=False).run(feed).values())
    feed["i"][1, 0] = index
    run = program.run("layout", 2, list(feed.values()), like)
    assert not run.ok
    assert all(np.isnan(output).all() for output in run.outputs if output.dtype == np.float32)


def test_every_rule_has_a_case():
    assert (
        RULES.keys() - {op for group, _ in GROUPS.values() for op in re.findall(r"(\w+)\(", " ".join(group))} == set()
    )
