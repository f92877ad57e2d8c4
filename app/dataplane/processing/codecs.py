"""The codecs of `POST /v1/embeddings`, which is OpenAI's, and of a form that has text, images or `top_k`."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import orjson

from app.dataplane import types
from app.dataplane.codecs.json_codec import FormCodec, JsonCodec, form_request, read_timeout
from app.dataplane.processing.fields import processing_options, read_items
from app.dataplane.processing.options import ProcessingOptions
from app.dataplane.types import EncodedResponse, InferRequest, NeedsOffloadError, RequestMeta, ResponseOptions
from app.errors import bad_request
from engine.errors import excerpt
from engine.processing.plan import EMBEDDING
from engine.scheduler.types import InferResult
from engine.store.reader import StoredModel, StoreReader
from engine.tensors.frames import to_buffers, unpack
from engine.tensors.json_out import write_data
from engine.tensors.ports import invalid_input

_EXAMPLE = '{"model": "minilm", "input": ["a sentence", "another"]}'
_KEYS = ("model", "input", "encoding_format", "dimensions", "user", "truncate", "timeout")
"""OpenAI's, and two of `/infer`'s. `user` is only a label for OpenAI's own monitoring."""


def embeds_text(model: StoredModel) -> bool:
    return bool(model.processing.text and model.processing.pooling)


class EmbeddingsCodec(JsonCodec):
    def decode(self, store: StoreReader, meta: RequestMeta, body: bytes, inline: bool) -> InferRequest:
        fields = self.parse(store, body, inline)
        if not isinstance(fields, dict) or not isinstance(fields.get("model"), str) or "input" not in fields:
            raise bad_request(f"Expected 'model' and 'input', as in {_EXAMPLE}.")
        if unknown := [key for key, value in fields.items() if key not in _KEYS and value is not None]:
            raise bad_request(f"The field {excerpt(unknown[0])} is not implemented. The fields are {', '.join(_KEYS)}.")
        model = store.find(fields["model"])
        if not embeds_text(model) or not model.processing.pooling:
            len(model.inputs)  # raises if the description is damaged
            raise invalid_input(
                f"{excerpt(fields['model'])} does not embed text. Convert it with 'tokenizer' and 'pooling'."
            )
        options = processing_options(model, {"text": None, "truncate": fields.get("truncate")})
        assert options
        options.labels = None
        _read_format(options, fields, model.processing.pooling.dimensions)
        _refuse_token_arrays(fields["input"])
        inputs, response = read_items(model, options, fields["input"], "input"), ResponseOptions(fields["model"])
        response.processing = options
        return InferRequest(model, inputs, [EMBEDDING], read_timeout(fields), response)

    def encode(self, options: ResponseOptions, result: InferResult, inline: bool) -> EncodedResponse:
        vectors, asked = result.outputs[EMBEDDING], options.processing
        assert asked and isinstance(vectors, np.ndarray)
        if inline and vectors.nbytes > types.MAX_INLINE_OUTPUT_BYTES:
            raise NeedsOffloadError
        written = (
            b64encode(vector.astype("<f4").tobytes()).decode()
            if asked.is_base64
            else orjson.Fragment(write_data(vector))
            for vector in vectors
        )
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(written)]
        usage = {"prompt_tokens": asked.tokens, "total_tokens": asked.tokens}
        return EncodedResponse(
            (orjson.dumps({"object": "list", "data": data, "model": options.model, "usage": usage}),)
        )


def _read_format(options: ProcessingOptions, fields: Mapping[str, Any], size: int) -> None:
    form, dimensions = fields.get("encoding_format"), fields.get("dimensions")
    if form not in (None, "float", "base64"):
        raise bad_request(f"'encoding_format' must be float or base64, not {excerpt(form)}.")
    if dimensions is not None and not (type(dimensions) is int and 0 < dimensions <= size):
        raise bad_request(f"'dimensions' must be from 1 to this model's {size}, not {excerpt(dimensions)}.")
    options.is_base64, options.dimensions = form == "base64", dimensions


def _refuse_token_arrays(value: Any) -> None:
    """Clients make them with OpenAI's tokenizer, whose ids mean other words to this model."""
    for _ in range(2):
        value = value[0] if isinstance(value, list) and value else None
        if type(value) is int:
            raise invalid_input(
                "'input' is an array of tokens, which may come from another model's tokenizer. Send text: "
                "in LangChain, set check_embedding_ctx_length=False. This model's own token ids can go to /infer."
            )


def pack_parts(fields: Mapping[str, Any], files: Sequence[bytes]) -> bytes:
    """A body for `PartsCodec`. The files are the images or, if `fields` has the key `inputs`, that one field."""
    return b"".join(to_buffers({"files": [np.frombuffer(file, np.uint8) for file in files]}, fields))


class PartsCodec(FormCodec):
    def decode(self, store: StoreReader, meta: RequestMeta, body: bytes, inline: bool) -> InferRequest:
        return self.request(store.find(meta.model), body, meta.outputs, inline)

    def request(self, model: StoredModel, body: bytes, outputs: str | None, inline: bool) -> InferRequest:
        values, fields = unpack(body)
        files: Any = values["files"]
        options = processing_options(model, fields)
        if options and options.field:
            inputs = read_items(model, options, fields.get("text", files), options.field)
        else:
            inputs = self.values(model.inputs, files[0].tobytes(), inline)
        return form_request(model, inputs, outputs, options)
