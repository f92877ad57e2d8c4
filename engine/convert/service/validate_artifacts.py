"""Validates the files that a converter wrote. They are untrusted, because the converter has run an upload's code."""

from __future__ import annotations

import errno
import os
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import orjson

from engine.backends.base import BACKENDS
from engine.backends.state import StatePlan
from engine.errors import Code, GraphferryError
from engine.processing.plan import TOKENIZER_FILE, Processing
from engine.settings import EngineSettings
from engine.store.folder import CHECKSUMS_FILE, DESCRIPTION_FILE, ONNX_FILE, REVIEW_FILE
from engine.tensors.ports import TensorSpec

ERROR_FILE = "error.json"
DISK_FULL_EXIT = errno.ENOSPC
"""The exit code of a converter that had no disk space even for `ERROR_FILE`."""
_MAX_FILES = 256
_DESCRIPTION_BYTES, _ERROR_BYTES = 256 << 20, 4 << 20
_MAX_DETAIL_CHARS = 1 << 14
_SERVER_ONLY_CODES = (Code.UNAUTHORIZED, Code.FORBIDDEN, Code.OVERLOADED)
_MALFORMED = (OSError, ValueError, TypeError, LookupError, AttributeError, RecursionError)


def too_much_written(settings: EngineSettings) -> GraphferryError:
    return GraphferryError(
        Code.LIMIT_EXCEEDED,
        f"The conversion wrote more than {settings.max_build_mb} MiB. Send a smaller model, or raise --max-build-mb.",
    )


def check_growth(folder: Path, settings: EngineSettings) -> None:
    """Checks the size of a running converter's folder, which may also hold every entry of an unpacked zip."""
    _check_size(_list(folder, settings.max_entries + _MAX_FILES), settings)


def check_folder(folder: Path, settings: EngineSettings) -> None:
    """Checks a finished converter's folder. Raises the error that it reported, or one for forbidden files."""
    found = _list(folder, _MAX_FILES)
    names = Counter(status.st_ino for status in found)
    for status in found:
        is_plain = stat.S_ISREG(status.st_mode) and status.st_nlink == names[status.st_ino]
        if not (is_plain or stat.S_ISDIR(status.st_mode)) or status.st_mode & (stat.S_ISUID | stat.S_IRUSR) != 0o400:
            raise _tampered("a link or a special file")
    if (folder / ERROR_FILE).exists():
        raise _reported(folder / ERROR_FILE)
    _check_size(found, settings)


def check_build(build: Path) -> None:
    """Checks every field of the description that the server reads, so that one upload cannot break the model list."""
    try:
        description = _json(build / DESCRIPTION_FILE, _DESCRIPTION_BYTES)
        orjson.dumps([description])  # orjson reads deeper nesting than it can write
        ports = [TensorSpec.from_json(entry) for side in ("inputs", "outputs") for entry in description[side]]
        texts = [description["revision"], description["source"]["format"]]
        texts += [text for port in ports for text in (port.name, port.dtype)]
        texts += [node["op_type"] for node in description["graph"]["nodes"]]
        texts += [warning[key] for warning in description.get("warnings", ()) for key in ("code", "detail")]
        texts += description.get("metadata", {}).values()
        is_valid = (
            all(isinstance(text, str) for text in texts)
            and all(isinstance(axis, int | str | None) for port in ports for axis in port.shape or ())
            and BACKENDS[description["runtime"]].runs_onnx == (build / ONNX_FILE).is_file()
            and isinstance(description["batching"]["possible"], bool)
            and _is_sound_state(description)
            and not description.keys() & {"id", "names"}
            and isinstance(description.get("verification", {}), dict)
            and ("processing" not in description or _is_sound_processing(description["processing"], build))
            and not any(build.glob(f"{REVIEW_FILE}*"))
            and not any(build.glob(f"{CHECKSUMS_FILE}*"))
        )
    except _MALFORMED:
        is_valid = False
    if not is_valid:
        raise _tampered("no sound description")


def _is_sound_state(description: Any) -> bool:
    plan = StatePlan.of(description)
    return not plan or all(isinstance(name, str) for name in plan.outputs.values())


def _is_sound_processing(fields: Any, build: Path) -> bool:
    from pydantic import TypeAdapter  # noqa: PLC0415 - it is slow to import

    TypeAdapter(Processing).validate_json(orjson.dumps(fields), strict=True)
    return not Processing.from_json(fields).text or (build / TOKENIZER_FILE).stat().st_size <= _DESCRIPTION_BYTES


def _list(folder: Path, max_files: int) -> list[os.stat_result]:
    try:
        found = list(islice(_walk(folder), max_files + 1))
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):
            raise GraphferryError(Code.OVERLOADED, "The server has too many files open. Retry.") from None
        raise _tampered("a folder that cannot be read") from None
    if len(found) > max_files:
        raise _tampered("too many files")
    return found


def _walk(folder: Path) -> Iterator[os.stat_result]:
    """Skips files that are deleted during the walk."""
    folders = [folder]
    while folders:
        with suppress(FileNotFoundError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    yield entry.stat(follow_symlinks=False)
                    if entry.is_dir(follow_symlinks=False):
                        folders.append(Path(entry.path))


def _check_size(found: list[os.stat_result], settings: EngineSettings) -> None:
    if sum({status.st_ino: status.st_size for status in found}.values()) > settings.max_build_mb << 20:
        raise too_much_written(settings)


def _json(path: Path, max_bytes: int) -> Any:
    if path.stat().st_size > max_bytes:
        raise _tampered(f"a report of more than {max_bytes >> 20} MiB")
    return orjson.loads(path.read_bytes())


def _reported(path: Path) -> GraphferryError:
    with suppress(*_MALFORMED):
        fields = _json(path, _ERROR_BYTES)
        orjson.dumps([fields])
        code, detail = Code(fields.pop("code")), fields.pop("detail")
        if isinstance(detail, str) and code not in _SERVER_ONLY_CODES and not fields.keys() & {"status", "title"}:
            return GraphferryError(code, detail[:_MAX_DETAIL_CHARS], **fields)
    return _tampered("an error that cannot be read")


def _tampered(what: str) -> GraphferryError:
    return GraphferryError(
        Code.INVALID_MODEL,
        f"The conversion left {what}, so the model is damaged or writes files of its own. Save it again without that.",
    )
