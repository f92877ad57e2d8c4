"""The corrections for CUDA, on an evaluator that has its kernels' faults. tests/gpu runs the same cases on a GPU."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from engine.errors import GraphferryError
from tests.gpu.differences import DIFFERENCES, OUT_OF_RANGE, corrected, session
from tests.support.onnx_models import with_weights


class ReduceMax(OpRun):
    def _run(self, x, axes=None, keepdims=1, noop_with_empty_axes=0):
        return (x.max(tuple(axes), keepdims=bool(keepdims), initial=np.finfo(x.dtype).min),)


class ReduceMin(OpRun):
    def _run(self, x, axes=None, keepdims=1, noop_with_empty_axes=0):
        return (x.min(tuple(axes), keepdims=bool(keepdims), initial=np.finfo(x.dtype).max),)


class ArgMax(OpRun):
    def _run(self, x, axis=0, keepdims=1, select_last_index=0):
        how = {"axis": axis, "keepdims": bool(keepdims)}
        return (np.where(x.max(**how) == -np.inf, 2**31 - 1, x.argmax(**how)),)


class ScatterElements(OpRun):
    def _run(self, x, indices, updates, axis=0, reduction="none"):
        x = x.copy()
        for source in reversed(list(np.ndindex(indices.shape))):
            target = list(source)
            target[axis] = indices[source]
            x[*target] = max(x[*target], updates[source]) if reduction == "max" else updates[source]
        return (x,)


def with_faults(model, inputs):
    evaluator = ReferenceEvaluator(
        onnx.load_from_string(model), new_ops=[ReduceMax, ReduceMin, ArgMax, ScatterElements]
    )
    return evaluator.run(None, inputs)[0].tolist()


@pytest.mark.parametrize("name", DIFFERENCES)
def test_the_corrected_graph_gives_the_cpu_s_answer_despite_the_fault(tmp_path, name):
    model, inputs, expected = DIFFERENCES[name]
    assert with_faults(model, inputs) != expected
    assert with_faults(corrected(model), inputs) == expected
    assert session(tmp_path, model, "cpu").run(inputs)["y"].tolist() == expected


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_upload_s_index_is_checked_before_its_kernel_reads_it(tmp_path, name):
    model, valid, expected, *invalid = OUT_OF_RANGE[name]
    on_cpu = session(tmp_path, model, "cpu")
    for _ in range(5):  # so that a CUDA graph's guard checks too
        assert on_cpu.run(valid)["y"].tolist() == expected
    for inputs in invalid:
        with pytest.raises(GraphferryError, match="refused this input: an index is out of range"):
            on_cpu.run(inputs)


@pytest.mark.parametrize("step", ["Identity(table)", "Transpose(table)", "Cast<to = 1>(table)"])
def test_an_index_into_a_computed_table_is_checked(tmp_path, step):
    model = with_weights(f"(int64[n] i) => (y) {{ t = {step} y = Gather(t, i) }}", table=np.float32([1, 2]))
    on_cpu = session(tmp_path, model, "cpu")
    assert on_cpu.run({"i": np.int64([-1])})["y"].tolist() == [2]
    with pytest.raises(GraphferryError, match="refused this input: an index is out of range"):
        on_cpu.run({"i": np.int64([2])})


def test_the_corrected_graph_holds_no_weights():
    model = OUT_OF_RANGE["embedding"][0]
    assert len(corrected(model)) < len(model) / 50
