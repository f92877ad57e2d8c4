"""Reads an uploaded zip, and matches its entries to an ONNX model's data files.

No entry is ever extracted under its own name.
"""

from __future__ import annotations

import errno
import lzma
import posixpath
import re
import stat
import unicodedata
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Self

from engine.errors import Code, GraphferryError, excerpt, summarise
from engine.sandbox.limits import leaves_its_folder, read_directory

_REZIP = "Zip the model's files again with: python -m zipfile -c model.zip FILES"
_UTF8_FLAG, _ENCRYPTED_FLAG = 0x800, 0x1
_ONNX_START = re.compile(rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
"""Matches an IR version followed by the tag of the next field."""
_MAX_SNIFFED = 4096
_CHUNK = 1 << 22


def is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


class UploadZip:
    def __init__(self, path: Path) -> None:
        try:
            self.expanded = sum(entry.file_size for entry in read_directory(path))
            self._zip = zipfile.ZipFile(path)
        except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError, OSError, ValueError):
            raise GraphferryError(
                Code.INVALID_MODEL,
                f"The file starts like a zip archive, as TorchScript and .pt2 files do, but its {path.stat().st_size} "
                "bytes end before the archive does: it is truncated or damaged. Copy or download it again.",
            ) from None
        self.entries = {name: entry for entry in self._zip.infolist() if not _is_os_metadata(name := _name_of(entry))}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._zip.close()

    @contextmanager
    def open(self, entry: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
        if entry.flag_bits & _ENCRYPTED_FLAG:
            raise _unreadable(entry, f"is protected by a password. {_REZIP}")
        if stat.S_ISLNK(entry.external_attr >> 16):
            raise _unreadable(entry, f"is a symbolic link, not the file itself. {_REZIP}")
        try:
            with self._zip.open(entry) as file:
                yield file
        except NotImplementedError:
            how = "is compressed by a method that is not read here, such as Windows' Deflate64 for large files."
            raise _unreadable(entry, f"{how} {_REZIP}") from None
        except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, UnicodeDecodeError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # the disk failed, not the zip
                raise
            raise _unreadable(entry, f"is damaged ({summarise(error)}). Copy or download the zip again.") from None

    def head(self, entry: zipfile.ZipInfo, size: int) -> bytes:
        with self.open(entry) as file:
            return file.read(size)

    def extract(self, entry: zipfile.ZipInfo, size: int, target: Path) -> None:
        """Extracts the first `size` bytes. The rest is read to verify the checksum, unless that is most of the work."""
        with self.open(entry) as source, target.open("wb") as file:
            while chunk := source.read(min(_CHUNK, size - file.tell())):
                file.write(chunk)
            while entry.file_size <= 2 * size + _CHUNK and source.read(_CHUNK):
                pass

    def starting_with(self, magic: bytes) -> list[zipfile.ZipInfo]:
        """Entries that cannot be read are skipped."""
        found = []
        for entry in list(self.entries.values())[:_MAX_SNIFFED]:
            with suppress(GraphferryError):
                found += [entry] if self.head(entry, len(magic)) == magic else []
        return found

    @cached_property
    def onnx_files(self) -> list[zipfile.ZipInfo]:
        """The entries named *.onnx or, if there are none, those whose content starts like ONNX."""
        named = [entry for name, entry in self.entries.items() if name.lower().endswith(".onnx")]
        others = list(self.entries.values())[:_MAX_SNIFFED]
        return named or [entry for entry in others if _ONNX_START.match(self.head(entry, 3))]

    def onnx_file(self) -> zipfile.ZipInfo:
        if len(self.onnx_files) != 1:
            names = ", ".join(excerpt(entry.filename) for entry in self.onnx_files[:5])
            detail = f"The zip holds {len(self.onnx_files)} ONNX files ({names}). Send one, with its data files."
            raise GraphferryError(Code.INVALID_MODEL, detail)
        return self.onnx_files[0]

    def data_file(self, location: str) -> zipfile.ZipInfo | None:
        """The entry that the ONNX file refers to as `location`, or None if there is none."""
        if leaves_its_folder(location):
            raise GraphferryError(
                Code.INVALID_MODEL,
                f"The model looks for its weights at {excerpt(location, 200)}, outside its own folder. Save it again "
                "with onnx.save(model, 'model.onnx', save_as_external_data=True, location='model.onnx.data').",
            )
        path = posixpath.join(posixpath.dirname(_normalise(_name_of(self.onnx_file()))), _normalise(location))
        similar = self._by_casefolded_name.get(path.casefold(), [])  # Windows and macOS ignore case
        found = [entry for entry in similar if _normalise(_name_of(entry)) == path] or similar
        if len(found) > 1:
            cause = "several of the zip's entries have that name, apart from case or spelling"
        elif not found and not location.isascii() and not all(map(str.isprintable, self.entries)):
            cause = "the zip has file names that are not UTF-8, so they cannot be matched"
        else:
            return found[0] if found else None
        raise GraphferryError(
            Code.INVALID_MODEL, f"The model keeps weights in {excerpt(location, 200)}, but {cause}. {_REZIP}"
        )

    @cached_property
    def _by_casefolded_name(self) -> dict[str, list[zipfile.ZipInfo]]:
        index = defaultdict(list)
        for entry in self.entries.values():
            index[_normalise(_name_of(entry)).casefold()].append(entry)
        return index


def _normalise(name: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/"))


def _name_of(entry: zipfile.ZipInfo) -> str:
    """Reads the name as UTF-8, which macOS and Unix tools write without the flag that zipfile needs for that."""
    raw = entry.filename.encode("utf-8" if entry.flag_bits & _UTF8_FLAG else "cp437")
    return raw.decode(errors="surrogateescape").replace("\\", "/")


def _is_os_metadata(name: str) -> bool:
    *folders, last = name.split("/")
    return "__MACOSX" in folders or last in ("", ".DS_Store", "Thumbs.db", "desktop.ini") or last.startswith("._")


def _unreadable(entry: zipfile.ZipInfo, fault: str) -> GraphferryError:
    return GraphferryError(Code.INVALID_MODEL, f"In the zip, {excerpt(entry.filename, 200)} {fault}")
