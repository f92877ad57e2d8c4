"""Validates the fields of `/infer` that use a model's processing: `text`, `images`, `truncate` and `top_k`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from app.dataplane.processing.options import ProcessingOptions
from app.errors import bad_request
from engine.errors import Code, GraphferryError, excerpt
from engine.processing.plan import EMBEDDING
from engine.store.reader import StoredModel
from engine.tensors.dtypes import Array
from engine.tensors.file_kinds import SEND_AN_IMAGE, SEND_TEXT
from engine.tensors.ports import Datum, invalid_input

INPUT_KEYS = frozenset(("inputs", "text", "images"))
"""A request has exactly one of these."""
OPTION_KEYS = frozenset(("truncate", "top_k"))
MAX_ITEMS = 2048
"""The texts or images of one request. It is the limit of OpenAI's API."""
MAX_TEXT_CHARS = 1 << 20


def processing_options(model: StoredModel, fields: Mapping[str, Any]) -> ProcessingOptions | None:
    """None for a request of tensors whose reply has only tensors."""
    labels, top_k, truncate = model.processing.labels, fields.get("top_k"), fields.get("truncate")
    options = ProcessingOptions("text" if "text" in fields else "images" if "images" in fields else None, labels=labels)
    if truncate is not None:
        if not isinstance(truncate, bool):
            raise bad_request(f"'truncate' must be true or false, not {excerpt(truncate)}.")
        if truncate and options.field != "text":
            raise bad_request("'truncate' applies to 'text', which this request does not have. Leave it out.")
        options.truncate = truncate
    if top_k is not None:
        if type(top_k) is not int or top_k < 1:
            raise bad_request(f"'top_k' must be a whole number from 1 up, not {excerpt(top_k)}.")
        if not labels:
            raise invalid_input("'top_k' needs labels, and this model has none. Convert it again with 'labels'.")
        options.top_k = min(top_k, len(labels.names))
    return options if options.field or labels else None


def output_names(model: StoredModel, options: ProcessingOptions | None) -> list[str]:
    """The outputs that a request may ask for."""
    names = [spec.name for spec in model.outputs]
    return [*names, EMBEDDING] if options and options.field and model.processing.pooling else names


def read_items(model: StoredModel, options: ProcessingOptions, value: Any, what: str) -> dict[str, Datum]:
    """The texts or images as arrays, which can be passed between processes. `what` is the field's name."""
    if not (model.processing.text if options.field == "text" else model.processing.image):
        part, remedy = ("tokenizer", SEND_TEXT) if options.field == "text" else ("preprocessor", SEND_AN_IMAGE)
        takes = "text, or " if model.processing.text else "images, or " if model.processing.image else ""
        raise invalid_input(f"This model has no {part}. It takes {takes}{', '.join(map(str, model.inputs))}. {remedy}")
    items = value if isinstance(value, list) else [value]
    if not items:
        raise invalid_input(f"{what!r} is an empty list. Send at least one.")
    if len(items) > MAX_ITEMS:
        detail = f"{what!r} has {len(items)} items, and the limit is {MAX_ITEMS}. Send them in several requests."
        raise GraphferryError(Code.TOO_LARGE, detail)
    if options.field == "text":
        return {"text": [_text(item, what) for item in items]}
    options.is_base64 = isinstance(items[0], str)
    return {"images": [_image(item) for item in items]}


def _text(item: Any, what: str) -> Array:
    parts = item if isinstance(item, list) and len(item) == 2 else [item]
    for part in parts:
        if not isinstance(part, str):
            raise invalid_input(
                f'{what!r} must be a string, a list of strings, or a list of pairs as in [["question", "passage"]], '
                f"but has {excerpt(part)}."
            )
        if len(part) > MAX_TEXT_CHARS:
            detail = f"A text has {len(part)} characters, and the limit is {MAX_TEXT_CHARS}. Split it."
            raise GraphferryError(Code.TOO_LARGE, detail)
        try:
            part.encode()
        except UnicodeEncodeError:
            raise invalid_input(f"{what!r} has half of a surrogate pair, which is no character. Remove it.") from None
    return np.array(parts, object)


def _image(item: Any) -> Array:
    if isinstance(item, np.ndarray):  # a file of a form
        return item
    if not isinstance(item, str):
        raise invalid_input(
            f"'images' must be an image file as base64, or a list of those, but has {excerpt(item)}. "
            "Pixels go in 'inputs'."
        )
    return np.frombuffer(item.encode(errors="replace"), np.uint8)


def explain_text_input(error: GraphferryError, inputs: Any) -> GraphferryError:
    """Adds the way forward to the error for `inputs` that are text, which may be an image in base64."""
    value = inputs
    while isinstance(value, list | dict) and value:
        value = next(iter(value.values() if isinstance(value, dict) else value))
    if error.code != Code.INVALID_INPUT or not isinstance(value, str) or "expects" not in error.detail:
        return error
    if value.startswith(("data:image/", "/9j/", "iVBORw0K", "UklGR", "R0lGOD")):
        return invalid_input(f"{error.detail} That is an image in base64. {SEND_AN_IMAGE}")
    return invalid_input(f"{error.detail} {SEND_TEXT}") if value is inputs or " " in value else error
