import pytest

from engine.processing.plan import TextPlan
from engine.processing.text import load_tokenizer, tokenise
from tests.support.processing import tokenizer_file


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("repeats", [(1, 90), (90, 91), (91, 90), (90, 90)])
def test_a_long_pair_is_truncated_as_the_library_would(side, repeats):
    pair = ["a fine film " * repeats[0], "the dull dog " * repeats[1]]
    tokenizer = load_tokenizer(tokenizer_file())
    ids, types = tokenise(tokenizer, TextPlan({}, 20, side == "left"), pair, "It", truncate=True)
    tokenizer.enable_truncation(20, direction=side)
    expected = tokenizer.encode(*pair)
    assert (ids.tolist(), types.tolist()) == (expected.ids, expected.type_ids)
