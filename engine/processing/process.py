"""The program of a processor: a sandboxed process that tokenises text or decodes images, one job at a time.

It can open no model's files. A tokenizer arrives with the first job that needs it.
"""

from __future__ import annotations

import binascii
import os
import re
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from engine.errors import Code, GraphferryError
from engine.process import ipc, malloc
from engine.process.spawn import inherited_socket, init_child, wake_promptly
from engine.processing.plan import ImagePlan, TextPlan
from engine.sandbox.limits import current_settings
from engine.tensors.ports import invalid_input

_DATA_URL = re.compile(rb"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_URL = re.compile(rb"\s*[a-z][a-z0-9+.-]{1,20}:", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_Work = Callable[[Any, Any], dict[str, Any]]
"""Takes a job's values and metadata, and gives the values of its reply."""


def _tokenising() -> _Work:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from engine.processing.text import load_tokenizer, tokenise  # noqa: PLC0415

    tokenizers: dict[str, Any] = {}

    def work(values: Any, metadata: Any) -> dict[str, Any]:
        (plan, texts, truncate), path, evicted = metadata
        tokenizers.pop(evicted, None)
        if "file" in values:
            tokenizers[path] = load_tokenizer(values["file"].tobytes())
        plan = TextPlan(**plan)
        return {"rows": [tokenise(tokenizers[path], plan, text, what, truncate=truncate) for what, text in texts]}

    return work


def _decoding() -> _Work:
    from engine.processing.images import decode, prepare  # noqa: PLC0415

    def work(values: Any, metadata: Any) -> dict[str, Any]:
        (plan, what, is_base64), content = metadata[0], values["image"].tobytes()
        limit = current_settings.get().max_megapixels
        image = decode(_from_base64(content, what) if is_base64 else content, what, limit)
        return {"pixels": prepare(image, ImagePlan(**plan), what, limit)}

    return work


def _from_base64(text: bytes, what: str) -> bytes:
    if prefix := _DATA_URL.match(text):
        text = text[prefix.end() :]
    elif _URL.match(text):
        raise invalid_input(f"{what} is a URL, and the server fetches none. Send the file's bytes as base64.")
    text = text.translate(_URL_SAFE, b" \t\r\n=")
    try:
        return binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True)
    except binascii.Error:
        raise invalid_input(f"{what} is not base64. Send the file's bytes, encoded, and not its name.") from None


def _serve(connection: socket.socket, work: _Work) -> None:
    ipc.send_all(connection, ipc.plain(ipc.READY))
    decoder = ipc.FrameDecoder()
    while data := connection.recv(1 << 18):
        for message in decoder.feed(data):
            try:
                reply = ipc.tensors(ipc.RESULT, 0, b"", work(*message.values()))
            except GraphferryError as error:
                reply = ipc.failed(0, error)
            except MemoryError:
                detail = "Reading the input took too much memory. Send less, or raise --process-memory-mb."
                reply = ipc.failed(0, GraphferryError(Code.LIMIT_EXCEEDED, detail))
            ipc.send_all(connection, reply)


if __name__ == "__main__":
    chosen = _tokenising() if sys.argv[2] == "text" else _decoding()
    init_child()
    wake_promptly()  # a worker may be idle until this job is done
    malloc.keep_freed_memory()
    with suppress(ConnectionError):
        _serve(inherited_socket(1), chosen)
