"""Keeps a frontend's request templates, and learns one for each kind of request that recurs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from app.dataplane.templates.requests import ROWS, Prober, RequestTemplate, json_part
from app.dataplane.types import Codec, InferRequest, RequestMeta
from engine.errors import GraphferryError
from engine.store.reader import StoreReader

_NOT_STRUCTURE = bytes(set(range(256)) - set(b",["))
_MAX_BODY_BYTES = 1 << 15
_MAX_TEMPLATES, _MAX_COUNTED = 2048, 1 << 14
_DECODES_BEFORE_TEMPLATE = 8
"""Learning a template costs a few decodes, which a rare kind of request would not repay."""


class TemplateCache:
    """A request's kind only selects the templates to try. Each checks the whole body itself."""

    def __init__(self, store: StoreReader, codecs: Mapping[str, Codec]) -> None:
        self._store, self._codecs = store, codecs
        self._clear()

    def kind_of(self, meta: RequestMeta, body: bytes) -> int | None:
        """A hash of the model and of the body's lists and their lengths. None if the body can have no template."""
        if len(body) > _MAX_BODY_BYTES or meta.codec not in ROWS:
            return None
        try:
            text, model = json_part(meta, body), self._codecs[meta.codec].guess_model(self._store, meta, body)
        except (ValueError, GraphferryError):
            return None
        return hash((meta, model, len(body) - len(text), text.translate(None, _NOT_STRUCTURE)))

    def find(self, kind: int) -> Sequence[RequestTemplate]:
        if self._store_changes != self._store.changes[0]:  # a name may now mean another model
            self._clear()
        return self._templates.get(kind, ())

    def learn(self, kind: int, meta: RequestMeta, body: bytes, request: InferRequest) -> None:
        """Notes that the codec has decoded `body` as `request`, since no template from `find` fitted."""
        if len(self._decodes) >= _MAX_COUNTED:
            self._decodes.clear()
        self._decodes[kind] = count = self._decodes.get(kind, 0) + 1
        # It is tried at each power of two, so requests that never fit a template cost little.
        if count < _DECODES_BEFORE_TEMPLATE or count.bit_count() > 1:
            return
        if self._size >= _MAX_TEMPLATES:
            self._clear()
            return
        with suppress(GraphferryError, ValueError):
            template = Prober(self._store, self._codecs[meta.codec], meta, body).template(request, self._store_changes)
            self._templates.setdefault(kind, []).append(template)
            self._size += 1

    def _clear(self) -> None:
        self._templates: dict[int, list[RequestTemplate]] = {}
        self._decodes: dict[int, int] = {}
        """How often the codec has decoded each kind of request."""
        self._size, self._store_changes = 0, self._store.changes[0]
