"""Reads API keys from flags and files, or generates one. Only their digests leave this module."""

from __future__ import annotations

import hashlib
import re
import secrets
from collections.abc import Iterable, Mapping
from pathlib import Path

from app.errors import bad_request
from engine.store.folder import flush
from engine.tensors.json_in import decode_text

GENERATED_KEY_FILE = "api-key.sha256"
_KEY = re.compile(r"[\x21-\x7e]+")
_DIGEST = re.compile(r"[0-9a-f]{64}")


def digest(key: bytes) -> str:
    return hashlib.sha256(key).hexdigest()


def sent_key(headers: Mapping[bytes, bytes], server_keys: Iterable[str]) -> str:
    """The digest of an allowed request's key, which tells clients apart. Empty if the server has no keys."""
    return digest(headers.get(b"authorization", b"").strip().partition(b" ")[2].strip()) if any(server_keys) else ""


def configured_keys(keys: Iterable[str], file: Path | None, flag: str) -> list[str]:
    """The digests of the keys given with `flag`, and of those in `file`."""
    keys = [*keys, *(_read_key_file(file, f"{flag}-file") if file else ())]
    if not all(map(_KEY.fullmatch, keys)):
        raise bad_request(f"A key of {flag} has a space or a character outside ASCII, which no header can carry.")
    return [digest(key.encode()) for key in keys]


def _read_key_file(file: Path, flag: str) -> list[str]:
    # The messages leave out the file's name, which may be a key that was given to the wrong flag.
    try:
        content = file.expanduser().read_bytes()
    except OSError as error:
        raise bad_request(f"The file of {flag} cannot be read: {error.strerror}.") from None
    lines = map(str.strip, decode_text(content, "replace").splitlines())
    if not (keys := [line for line in lines if line and not line.startswith("#")]):
        raise bad_request(f"The file of {flag} has no key. Put one on each line.")
    return keys


def generated_key(data_dir: Path) -> str:
    """The digest of the store's own key, which is generated and printed if there is none yet."""
    path = data_dir / GENERATED_KEY_FILE
    try:
        if path.exists() and _DIGEST.fullmatch(stored := path.read_text(errors="replace").strip()):
            return stored
        key = f"gf_{secrets.token_urlsafe(32)}"
        path.write_text(f"{digest(key.encode())}\n")
        flush(path)
    except OSError as error:
        raise bad_request(f"The key cannot be kept in {path}: {error.strerror}. Give one with --api-key.") from None
    print(  # noqa: T201 - the key must not go through the log
        f"API key: {key}\n"
        f"Send it as 'Authorization: Bearer KEY'. It is not shown again: for another, delete {path} and restart.",
        flush=True,
    )
    return digest(key.encode())
