"""Tiny tokenizers, text models and images."""

import io

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from tests.support.onnx_models import with_weights

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "fine", "dull", "film", "the", "dog"]
MAX_TOKENS = 20
_RANDOM = np.random.default_rng(0)
TABLES = {
    name: _RANDOM.standard_normal((rows, 4)).astype(np.float32)
    for name, rows in (("words", len(WORDS)), ("places", MAX_TOKENS), ("kinds", 2))
}


def tokenizer_file(words=WORDS, padding=6):
    """Like many real ones, it asks for padding and truncation that are shorter than its model's limit."""
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", "[CLS] $A [SEP] $B:1 [SEP]:1", [("[CLS]", 2), ("[SEP]", 3)]
    )
    tokenizer.enable_truncation(6)
    tokenizer.enable_padding(length=padding)
    return tokenizer.to_str().encode()


def encoder_file():
    """Gives each token's `states`, and `logits` for four classes from their mean."""
    return with_weights(
        """(int64[b, t] input_ids, int64[b, t] token_type_ids) => (float[b, t, 4] states, float[b, 4] logits) {
            length = Shape<start=1>(input_ids)
            zero = Constant<value_ints=[0]>()
            one = Constant<value_ints=[1]>()
            first = Constant<value_int=0>()
            step = Constant<value_int=1>()
            last = Squeeze(length, zero)
            positions = Range(first, last, step)
            w = Gather(words, input_ids)
            p = Gather(places, positions)
            k = Gather(kinds, token_type_ids)
            wp = Add(w, p)
            states = Add(wp, k)
            logits = ReduceMean<keepdims=0>(states, one)
        }""",
        **TABLES,
    )


def states(text, pair=None):
    """What the encoder gives for each token."""
    parts = [[2, *map(WORDS.index, text.split()), 3], [*map(WORDS.index, pair.split()), 3] if pair else []]
    ids, kinds = parts[0] + parts[1], [0] * len(parts[0]) + [1] * len(parts[1])
    return TABLES["words"][ids] + TABLES["places"][: len(ids)] + TABLES["kinds"][kinds]


def photo(width=40, height=30):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8))


def saved(image, form="PNG", **options):
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()
