"""A seeded sample of what `python -m benchmarks.fuzz` searches."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from app.dataplane.codecs.json_depth import check_depth
from engine.errors import GraphferryError
from engine.process import ipc
from tests.support.fuzz import binary_frames, recognition, tensor_json
from tests.support.fuzz.decoding import comparable

seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)
TOKENS = [b"", b"-1", b"0", b"-0", b"1e400", b"1.0", b"null", b"true", b"[]", b"{}", b"[[1]]", b'"string"', b'"\\ud800"', b"4294967296", b"18446744073709551616", b"\xff"]  # fmt: skip
TARGETS = [tensor_json, binary_frames, recognition]


@st.composite
def damaged(draw, seeds):
    """A good input in which a few words or bytes are replaced."""
    pieces = re.split(rb'("\w+"|[\w.-]+|.)', draw(st.sampled_from(seeds)), flags=re.DOTALL)[1::2]
    for _ in range(draw(st.integers(1, 3))):
        pieces[draw(st.integers(0, len(pieces) - 1))] = draw(
            st.sampled_from(TOKENS) | st.binary(min_size=1, max_size=2)
        )
    return b"".join(pieces)


@pytest.mark.parametrize("target", TARGETS)
def test_good_inputs_and_their_beginnings(target):
    for seed in target.SEEDS:
        for end in range(len(seed), -1, -23):
            target.check(seed[:end])


@pytest.mark.parametrize("target", TARGETS)
@seeded
@given(data=st.data())
def test_damaged_inputs(target, data):
    target.check(data.draw(damaged(target.SEEDS)))


tensors = arrays(st.sampled_from(["bool", "int8", "int64", "float16", "float64"]), array_shapes(min_dims=0, min_side=0, max_side=3))  # fmt: skip
texts = st.lists(st.text(max_size=3), max_size=3).map(lambda items: np.array(items, object))
values = st.none() | tensors | texts | st.lists(tensors, max_size=2) | st.dictionaries(st.integers(-9, 9), tensors, max_size=2)  # fmt: skip


@settings(seeded, max_examples=100)
@given(st.dictionaries(st.text(max_size=3), values, max_size=3), st.integers(1, 99))
def test_any_values_cross_between_processes_unchanged(sent, piece):
    stream, decoder = b"".join(ipc.tensors(ipc.RUN, 1, b"", sent)), ipc.FrameDecoder()
    (message,) = (
        each for start in range(0, len(stream), piece) for each in decoder.feed(stream[start : start + piece])
    )
    assert comparable(message.values()[0]) == comparable(sent)


def test_a_message_cannot_pass_its_bytes_off_as_objects():
    (message,) = ipc.FrameDecoder().feed(b"".join(ipc.tensors(ipc.RESULT, 1, b"", {"x": np.zeros(1, np.uint64)})))
    with pytest.raises(ValueError, match="malformed"):
        replace(message, payload=message.payload.replace(b"uint64", b"string")).values()


awkward = st.text('[]{}"\\a\u5b22', max_size=4)  # in UTF-16, the last has the bytes of a quote and a bracket


@seeded
@given(st.recursive(awkward, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(awkward, inner, max_size=2), max_leaves=8), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32-be"]))  # fmt: skip
def test_depth_is_counted_as_a_parser_would(value, encoding):
    def depth(item):
        return 0 if isinstance(item, str) else 1 + max(map(depth, item.values() if isinstance(item, dict) else item), default=0)  # fmt: skip

    text = json.dumps([value], ensure_ascii=False).encode(encoding)
    check_depth(text, "It", depth([value]))
    with pytest.raises(GraphferryError, match="--max-json-depth"):
        check_depth(text, "It", depth(value))
