"""Tells what a file is from its content, without running any of it."""

from __future__ import annotations

import zipfile
from pathlib import Path

from engine.errors import Code, GraphferryError

_EXPECTED = "Send a TorchScript file (from torch.jit.save) or an ONNX file."
_RESAVE = (
    "Build the model in Python, then save it with torch.jit.save(torch.jit.trace(model.eval(), example), 'model.pt')."
)
_OTHER_FILES = (
    (b"version https://git-lfs", "a Git LFS pointer, not the model itself. Run 'git lfs pull' to fetch it."),
    (b"<", "an HTML or XML page, which is what a failed download often leaves. Download the model again."),
    (b"GGUF", f"a GGUF file. {_EXPECTED}"),
    (b"\x89HDF", "a Keras (HDF5) file. Convert it to ONNX with tf2onnx."),
    (b"\x93NUMPY", f"a NumPy array, which belongs in the 'example' field. {_EXPECTED}"),
    (b"\x1f\x8b", "compressed with gzip. Unpack it first."),
    (b"\x80", f"a Python pickle, which is never loaded because that would run its code. {_RESAVE}"),
)
_FIRST_ONNX_FIELDS = b"\x08\x12\x1a\x22\x28\x32\x3a\x42"


def recognise(path: Path) -> str:
    """`torchscript` or `onnx`. Anything else is refused with what it seems to be."""
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise _not_a_model(f"empty (0 bytes). {_EXPECTED}")
    if head.startswith(b"PK"):
        return _recognise_zip(path)
    if head[8:10] == b'{"':
        raise _not_a_model(f"a safetensors file, which holds weights but no program. {_RESAVE}")
    for magic, what in _OTHER_FILES:
        if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(magic):
            raise _not_a_model(what)
    if head[0] not in _FIRST_ONNX_FIELDS or head.decode(errors="replace").strip().isprintable():
        raise _not_a_model(f"no model that is known here: it starts with {head[:12]!r}. {_EXPECTED}")
    return "onnx"


def _recognise_zip(path: Path) -> str:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError, OSError, ValueError):
        raise GraphferryError(
            Code.INVALID_MODEL,
            f"The file starts like a TorchScript archive, but its {path.stat().st_size} bytes end before the archive "
            "does: it is truncated or damaged. Copy or download it again.",
        ) from None
    inner = {name.partition("/")[2] for name in names}
    if {"constants.pkl", "data.pkl"} <= inner:
        return "torchscript"
    if "archive_format" in inner or any(name.endswith("serialized_exported_program.json") for name in names):
        raise _not_a_model(f"a .pt2 archive from torch.export, which this version does not read. {_EXPECTED}")
    if "data.pkl" in inner:
        raise _not_a_model(
            f"from torch.save (a state_dict, checkpoint or pickled model), so it holds no program. {_RESAVE}"
        )
    raise _not_a_model(f"a zip archive of {', '.join(map(repr, names[:3]))[:200] or 'nothing'}. Unpack it. {_EXPECTED}")


def _not_a_model(what: str) -> GraphferryError:
    return GraphferryError(Code.NOT_A_MODEL, f"The file is {what}")
