"""Detection of an upload's format. A first byte of 1 zips the rest, since a fuzzer would never hit a zip's checksums."""

from __future__ import annotations

import io
import pickle
import tempfile
import zipfile
from collections import OrderedDict
from pathlib import Path

from app.http.errors import status_of
from engine.convert.formats.unpack import unpacked
from engine.errors import GraphferryError

_ZIPPED, _BETWEEN = b"\1", b"\xff\xff"


def check(data: bytes) -> None:
    """A file is one of the three formats, or is refused as the client's fault, without a path of the server's."""
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        file.write(_zipped(data[1:]) if data.startswith(_ZIPPED) else data[1:])
        file.flush()
        try:
            with unpacked(Path(file.name)) as model:
                assert model.format in ("torchscript", "pt2", "onnx")
        except GraphferryError as error:
            assert 400 <= status_of(error.code) < 500, error.detail
            assert file.name not in error.detail


def _zipped(listing: bytes) -> bytes:
    """A zip of the entries in `listing`, which are each a name, a line break and the content."""
    entries = {
        name.decode("latin-1"): content
        for each in listing.split(_BETWEEN)
        for name, _, content in [each.partition(b"\n")]
    }
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in entries.items():
            archive.writestr(zipfile.ZipInfo(name[:200]), content, zipfile.ZIP_DEFLATED)
    return file.getvalue()


def _seeds() -> list[bytes]:
    onnx = b"\x08\x0a\x12\x04test\x3a\x0e\x0a\x0c\x0a\x01x\x12\x01y\x22\x04Relu\x42\x02\x10\x15"
    checkpoint = {"model": OrderedDict(weight=(1.5, b"x")), "epoch": 3, "kind": Path}
    pickles = [pickle.dumps(checkpoint, protocol) for protocol in (0, 2, 5)]
    tensor = b"\x80\x02}X\x01\0\0\0m}X\x01\0\0\0wctorch._utils\n_rebuild_tensor_v2\n(K\x01tRss."
    listings = [
        b"m/data.pkl\n%b%bm/constants.pkl\n" % (tensor, _BETWEEN),
        b"m/archive_format\npt2",
        b"a/model.onnx\n%b%ba/weights.bin\n1234" % (onnx, _BETWEEN),
        *(b"m/data.pkl\n" + each for each in (tensor, *pickles)),
    ]
    legacy = pickle.dumps(0x1950A86A20F9469CFC6C, 2) * 3 + tensor
    plain = [onnx, tensor, legacy, *pickles, b"\xef\xbb\xbf<html>", b"\xff\xfe{\0", b"\x0a\x06\x0a\x01a\x12\x01b"]
    return [*(b"\0" + each for each in (*plain, *map(_zipped, listings))), *(_ZIPPED + each for each in listings)]


SEEDS = _seeds()
