"""Loads a TorchScript archive as a module that this PyTorch can run on the requested device."""

from __future__ import annotations

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch

import engine.importer.vision.kernels  # noqa: F401 - defines torchvision's operators
from engine.errors import Code, GraphferryError, summarise
from engine.importer.torchscript.archive import TorchScriptArchive
from engine.importer.torchscript.compat import (
    devices,
    guards,
    kernels,  # noqa: F401 - kernels registers itself
    missing,
    mobile,
    upgrades,
)
from engine.importer.torchscript.limits import check_code, check_graphs
from engine.torch_private import load_from_memory, load_script

_RELEASE = torch.__version__.partition("+")[0]
_FAILURES = (RuntimeError, ValueError, IndexError, SyntaxError, zipfile.BadZipFile)
_MAX_NAMED = 20


class Loaded(NamedTuple):
    module: Any
    unit: Any
    """The compilation unit, which holds the functions that the module's graphs call."""
    missing: list[dict[str, Any]]
    """The operators that this PyTorch lacks. Each call of one raises an exception."""


def load(path: Path, device: str = "cpu") -> Loaded:
    archive = TorchScriptArchive(path)
    check_code(archive)
    lacking: list[dict[str, Any]] = []
    try:
        archive.declare_classes()
        try:
            module, unit = _load(archive, device, [])
        except _FAILURES:
            if not (lacking := _lacking(archive)):
                raise
            module, unit = _load(archive, device, [entry["op"] for entry in lacking])
    except _FAILURES as error:
        raise _unreadable(archive, error) from None
    check_graphs(unit)
    if lacking:
        missing.write_messages(unit, [entry["op"] for entry in lacking])
    if archive.mentions("torch.to_mkldnn("):
        upgrades.make_dense(module, unit)
    if any(archive.mentions(f"torch.{name}(") for name in guards.GUARDS):
        guards.add_guards(unit)
    if archive.is_old:
        upgrades.upgrade(unit)
    devices.move(unit, torch.device(device))
    return Loaded(module, unit, lacking)


def _load(archive: TorchScriptArchive, device: str, lacking: Sequence[str]) -> tuple[Any, Any]:
    is_mobile = archive.mentions("ops.prepacked.")

    def change(name: str, data: bytes) -> bytes:
        data = mobile.unpacked(name, data) if is_mobile else data
        return missing.with_exceptions(data.decode(), lacking).encode() if lacking and name.endswith(".py") else data

    with fbgemm_packing() if archive.mentions("ops.quantized.conv_transpose") else nullcontext():
        if is_mobile or lacking:
            return load_from_memory(archive.rewritten(change, mobile.ADDED_RECORDS if is_mobile else {}), device)
        return load_script(str(archive.path), device)


def _lacking(archive: TorchScriptArchive) -> list[dict[str, Any]]:
    return [entry for entry in archive.missing() if not mobile.is_replaced(entry["op"])]


@contextmanager
def fbgemm_packing() -> Iterator[None]:
    """Avoids the default int8 engine. With VNNI it packs for oneDNN, whose transposed convolutions are far off."""
    backend: Any = torch.backends.quantized
    usual = backend.engine
    backend.engine = "fbgemm" if usual == "x86" else usual
    try:
        yield
    finally:
        backend.engine = usual


def _unreadable(archive: TorchScriptArchive, error: Exception) -> GraphferryError:
    if archive.mentions("ops.prim.ConstantMKLDNNTensor("):
        return GraphferryError(
            Code.INVALID_MODEL,
            "The model was saved after torch.jit.optimize_for_inference on a CPU, which leaves its convolutions' "
            "weights out of the file, so PyTorch cannot load it either. Save the model from before that step: "
            "torch.jit.save(torch.jit.freeze(model), path).",
        )
    if "model.json" in archive.records:
        return GraphferryError(
            Code.INVALID_MODEL,
            f"The file is from PyTorch 1.2 or earlier, whose format PyTorch {_RELEASE} does not read. "
            "Save it again in PyTorch 1.9, which reads both: torch.jit.load(old).save(new).",
        )
    if lacking := _lacking(archive):
        return missing_operators(lacking)
    if archive.mentions("_prepack(") and archive.is_old:
        return GraphferryError(
            Code.INVALID_MODEL,
            f"The model was quantised by an early PyTorch, whose packed weights PyTorch {_RELEASE} cannot load: "
            f"{summarise(error, 200)}. Quantise the float model again in PyTorch 1.6 or later, and save that.",
        )
    return GraphferryError(
        Code.INVALID_MODEL,
        f"The file is a TorchScript archive, but PyTorch cannot load it: {summarise(error)}. "
        "Copy it again, or save it again with torch.jit.save(model, path).",
    )


def missing_operators(lacking: list[dict[str, Any]]) -> GraphferryError:
    names = [entry["op"] for entry in lacking]
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    remedies = []
    if any(name.startswith("aten::") for name in names):
        remedies.append(
            f"An aten operator is from another release: run the model's code in PyTorch {_RELEASE}, and save it there."
        )
    if not all(name.startswith("aten::") for name in names):
        remedies.append(
            "No extension is loaded here, under either runtime: write those parts in built-in operators, "
            "or move them out of the model, and save it again."
        )
    return GraphferryError(
        Code.UNSUPPORTED_OP,
        f"The model needs {', '.join(names[:_MAX_NAMED])}{more}, which "
        f"{'is' if len(names) == 1 else 'are'} not part of PyTorch {_RELEASE}. {' '.join(remedies)}",
        unsupported=lacking,
    )
