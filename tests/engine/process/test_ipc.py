import numpy as np
import pytest

from engine.process import ipc
from engine.tensors.dtypes import DTYPES


@pytest.mark.parametrize("piece", [1, 7, 40, 70_000, 10**7])
def test_messages_arrive_whole_however_the_stream_is_cut(piece):
    values = {
        "odd": np.arange(ipc.LARGE + 1).astype(np.uint8),
        "small": np.array(["é"], object),
        "strided": np.arange(ipc.LARGE // 8, dtype=np.float64).reshape(2, -1).T,
        "bfloat16": np.ones(ipc.LARGE // 2, DTYPES["bfloat16"]),
    }
    buffers = [
        *ipc.plain(ipc.LOAD, 1, b"label", b"x" * 50),
        *ipc.tensors(ipc.RUN, 2, b"", values, "note"),
        *ipc.plain(ipc.READY),
    ]
    stream, decoder = b"".join(buffers), ipc.FrameDecoder()
    first, second, third = (
        m for start in range(0, len(stream), piece) for m in decoder.feed(stream[start : start + piece])
    )
    assert (first, third) == (ipc.Message(ipc.LOAD, 1, b"label", b"x" * 50), ipc.Message(ipc.READY, 0, b"", b""))
    received, metadata = second.values()
    assert (list(received), metadata) == (list(values), "note")
    for name, array in values.items():
        np.testing.assert_array_equal(received[name], array, strict=True)
        assert received[name].flags.aligned
