import numpy as np
import pytest

from engine.pool import wire
from engine.tensors.dtypes import DTYPES


@pytest.mark.parametrize("piece", [1, 7, 40, 70_000, 10**7])
def test_messages_arrive_whole_however_the_stream_is_cut(piece):
    values = {
        "odd": np.arange(wire.LARGE + 1).astype(np.uint8),
        "small": np.array(["é"], object),
        "strided": np.arange(wire.LARGE // 8, dtype=np.float64).reshape(2, -1).T,
        "bfloat16": np.ones(wire.LARGE // 2, DTYPES["bfloat16"]),
    }
    buffers = [
        *wire.plain(wire.LOAD, 1, b"label", b"x" * 50),
        *wire.tensors(wire.RUN, 2, b"", values, "note"),
        *wire.plain(wire.READY),
    ]
    stream, splitter = b"".join(buffers), wire.Splitter()
    first, second, third = (
        m for start in range(0, len(stream), piece) for m in splitter.feed(stream[start : start + piece])
    )
    assert (first, third) == (wire.Message(wire.LOAD, 1, b"label", b"x" * 50), wire.Message(wire.READY, 0, b"", b""))
    received, note = second.values()
    assert (list(received), note) == (list(values), "note")
    for name, array in values.items():
        np.testing.assert_array_equal(received[name], array, strict=True)
        assert received[name].flags.aligned
