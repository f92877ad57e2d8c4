"""Which requests the shortcut may take, from their heads alone."""

from __future__ import annotations

import re
from functools import lru_cache

from app.auth import access
from app.auth.access import Access
from app.dataplane import types
from app.dataplane.types import MOST_BULK_BYTES, RequestMeta, envelope_of
from app.settings import HttpLimits
from app.telemetry.access_log import REQUEST_ID, RouteLabel
from engine.errors import GraphferryError

_UNUSUAL = frozenset((b"transfer-encoding", b"expect", b"upgrade"))
_READ = (*access.HEADERS, *types.HEADERS, *_UNUSUAL, b"connection")
_HEAD = re.compile(rb"POST (/[A-Za-z0-9._:/-]+) HTTP/1\.1(?:\r\n[A-Za-z0-9-]+:[\t\x20-\x7e]*)*")
_FIELD = re.compile(rb"\n(%b):([^\r]*)" % b"|".join(_READ), re.IGNORECASE)
_LENGTH = re.compile(rb"\ncontent-length:[ \t]*([^\r]*)", re.IGNORECASE)
_ID = re.compile(rb"\nx-request-id:[ \t]*(%b)[ \t]*(?:\r|$)" % REQUEST_ID.pattern, re.IGNORECASE)
_KEPT = 1024


class Heads:
    """A client mostly repeats its head, or all of it but the id, or at least the fields that decide. Each is kept."""

    def __init__(self, config: HttpLimits, rules: Access) -> None:
        self._most_bytes, self._access = min(MOST_BULK_BYTES, config.max_body_mb << 20), rules
        self.longest = min(4096, config.max_header_kb << 9)
        self.read = lru_cache(maxsize=_KEPT)(self._read)
        self._parsed, self._judged = lru_cache(maxsize=_KEPT)(self._parse), lru_cache(maxsize=_KEPT)(self._judge)

    def _read(self, head: bytes) -> tuple[RequestMeta, RouteLabel, bool, int, bytes | None] | None:
        """The last three are whether the connection then closes, the body's length and the request's id."""
        sent = _ID.search(head)
        found = self._parsed(head[: sent.start(1)] + head[sent.end(1) :] if sent else head)
        return (*found, sent[1] if sent else None) if found else None

    def _parse(self, head: bytes) -> tuple[RequestMeta, RouteLabel, bool, int] | None:
        if not (request := _HEAD.fullmatch(head)) or not (found := self._judged(request[1], *_FIELD.findall(head))):
            return None
        lengths = _LENGTH.findall(head)
        if len(lengths) != 1 or not lengths[0].isdigit() or int(lengths[0]) > self._most_bytes:
            return None
        return *found, int(lengths[0])

    def _judge(self, path: bytes, *fields: tuple[bytes, bytes]) -> tuple[RequestMeta, RouteLabel, bool] | None:
        headers = {name.lower(): value.strip() for name, value in fields}
        then = headers.get(b"connection", b"keep-alive").lower()
        is_ordinary = len(headers) == len(fields) and _UNUSUAL.isdisjoint(headers) and then in (b"keep-alive", b"close")
        if not is_ordinary or not (envelope := envelope_of(path, headers)):
            return None
        try:
            self._access.check("POST", path.decode(), headers)
        except GraphferryError:
            return None  # the gate words the refusal
        return envelope, RouteLabel("POST", envelope.route, path.decode()), then == b"close"
