"""An HTTP connection: uvicorn's, with a shortcut for small, ordinary `POST /infer` requests.

For a small model, ASGI's task, scope and messages cost more than decoding and running it. Anything that is at all
unusual (chunks, `Expect`, multipart, a closing connection) is left to uvicorn, and gets the same answer there.
"""

from __future__ import annotations

import asyncio
import re
from functools import lru_cache, partial
from http import HTTPStatus
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from app.inference import encode_reply, start_json
from app.problems import problem
from engine.catalogue import Catalogue
from engine.pool.gathering import GatheringTransport
from engine.pool.wire import Message

_REQUEST_LINE = b"POST /infer HTTP/1.1\r\n"
_HEADER = re.compile(rb"([A-Za-z0-9-]+):[ \t]*([\x20-\x7e]*)")
_LONGEST_HEAD, _LONGEST_BODY = 2048, 1 << 16
_OK = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"


@lru_cache(maxsize=256)
def _body_length(head: bytes) -> int | None:
    """None unless the shortcut may take a request with this head."""
    matches = [_HEADER.fullmatch(line) for line in head.split(b"\r\n")[1:]]
    headers = {match[1].lower(): match[2].lower() for match in matches if match}
    length = headers.get(b"content-length", b"")
    is_ordinary = (
        len(headers) == len(matches)
        and not headers.keys() & {b"transfer-encoding", b"expect", b"upgrade"}
        and headers.get(b"connection", b"keep-alive") == b"keep-alive"
        and not headers.get(b"content-type", b"").startswith(b"multipart/")
    )
    return int(length) if is_ordinary and length.isdigit() and int(length) <= _LONGEST_BODY else None


class Connection(HttpToolsProtocol):
    def __init__(self, catalogue: Catalogue, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._catalogue = catalogue
        self._held = b""
        """What has arrived of the next request, and has not been given to uvicorn."""
        self._parsing = self._answering = self._draining = False

    def connection_made(self, transport: Any) -> None:
        super().connection_made(cast("asyncio.Transport", GatheringTransport(transport)))

    def on_message_begin(self) -> None:
        self._parsing = True
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._parsing = False
        super().on_message_complete()

    def shutdown(self) -> None:
        self._draining = True
        if not self._answering:
            super().shutdown()

    def data_received(self, data: bytes) -> None:
        data, self._held = self._held + data, b""
        if self._answering:  # a pipelined request waits its turn
            self._held = data
            self.flow.pause_reading()
            return
        uvicorn_is_busy = self._parsing or (self.cycle and not self.cycle.response_complete) or self.flow.write_paused
        start = (
            -1 if uvicorn_is_busy or not data.startswith(_REQUEST_LINE) else data.find(b"\r\n\r\n", 0, _LONGEST_HEAD)
        )
        if start < 0 or (length := _body_length(data[:start])) is None:
            super().data_received(data)
            return
        self._unset_keepalive_if_required()
        start += 4
        if len(data) < start + length:
            self._held = data
            return
        self._answering, self._held = True, data[start + length :]
        try:
            model_id, answer = start_json(self._catalogue, data[start : start + length])
        except Exception as error:
            self.loop.call_soon(self._send, _as_http(error))
        else:
            answer.add_done_callback(partial(self._answered, model_id))

    def _answered(self, model_id: str, answer: asyncio.Future[Message]) -> None:
        try:
            body = encode_reply(model_id, answer.result())
        except Exception as error:
            self._send(_as_http(error))
        else:
            self._send(_OK % (len(body), body))

    def _send(self, response: bytes) -> None:
        self._answering = False
        self.transport.write(response)
        if self._draining:
            self.transport.close()
        self.on_response_complete()
        if self._held and not self.transport.is_closing():
            self.data_received(b"")


def _as_http(error: Exception) -> bytes:
    response = problem(error)
    status = b"HTTP/1.1 %d %b" % (response.status_code, HTTPStatus(response.status_code).phrase.encode())
    return b"\r\n".join([status, *(b"%b: %b" % header for header in response.raw_headers), b"", response.body])
