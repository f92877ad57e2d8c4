"""Tokenises text. A tokenizer is an upload, so only sandboxed processes import this."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from engine.errors import summarise
from engine.processing.plan import TextPlan
from engine.tensors.dtypes import Array
from engine.tensors.ports import invalid_input

_SPARE_TOKENS = 64
"""Near a cut, text may split into other tokens."""


def load_tokenizer(content: bytes) -> Tokenizer:
    """Without the file's own padding and truncation, which would silently change what the model sees."""
    tokenizer = Tokenizer.from_buffer(content)
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def tokenise(tokenizer: Tokenizer, plan: TextPlan, text: Sequence[str], what: str, *, truncate: bool) -> Array:
    """`text` is one string or a pair. Gives two rows: the token ids and their type ids."""
    tokenizer.no_truncation()
    try:
        if truncate and plan.max_tokens:
            text = _shortened(tokenizer, text, plan.max_tokens, plan.truncates_left) if len(text) > 1 else text
            tokenizer.enable_truncation(plan.max_tokens, direction="left" if plan.truncates_left else "right")
        encoding = tokenizer.encode(text[0], text[1] if len(text) > 1 else None)
    except Exception as error:  # the library has no class of its own
        raise invalid_input(f"{what} cannot be tokenised: {summarise(error, 200)}.") from None
    if plan.max_tokens and len(encoding) > plan.max_tokens:
        raise invalid_input(
            f"{what} has {len(encoding)} tokens, and the model takes at most {plan.max_tokens}. "
            "Shorten it, or send 'truncate': true."
        )
    if not len(encoding):
        raise invalid_input(f"{what} has no tokens. Send text that is not empty.")
    if plan.lacks_types and len(text) > 1 and any(encoding.type_ids):
        raise invalid_input(
            f"{what} is a pair, but the model was exported without the input token_type_ids, which tells the two "
            "apart. Export it with that input."
        )
    return np.array([encoding.ids, encoding.type_ids], np.int64)


def _shortened(tokenizer: Tokenizer, pair: Sequence[str], max_tokens: int, from_left: bool) -> list[str]:
    """Drops most of what truncation would. The library pairs each dropped piece of one text with each of the other.

    The longer text stays the longer, since that decides which gets an odd token.
    """
    offsets = [tokenizer.encode(text, add_special_tokens=False).offsets for text in pair]
    shortened = []
    for text, own in zip(pair, offsets, strict=True):
        kept = max_tokens + _SPARE_TOKENS * (1 + (len(own) > min(map(len, offsets))))
        shortened.append(text if len(own) <= kept else text[own[-kept][0] :] if from_left else text[: own[kept][0]])
    return shortened
