"""Copies a data folder that a server may be using. It takes no lock, and writes nothing there."""

from __future__ import annotations

import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from engine.errors import Code, GraphferryError
from engine.store.checksums import damaged_build_file, damaged_upload_file
from engine.store.folder import ModelFolder, flush, flush_tree
from engine.store.names import ID_PATTERN, NAMES_FILE, is_intact
from engine.store.quota import remove_tree

_MAX_PASSES = 100


def back_up(root: Path, target: Path) -> dict[str, str | None]:
    """Returns each model's id, with the name of a damaged file or None. `target` is created atomically."""
    if not (root / "format").is_file():
        raise GraphferryError(Code.BAD_REQUEST, f"{root} is not a data folder. Name one with --data-dir.")
    if target.exists() or target.resolve().is_relative_to(root.resolve()):
        raise GraphferryError(Code.BAD_REQUEST, f"{target} exists or is in the data folder. Name a new folder.")
    if not is_intact(root / NAMES_FILE):
        raise GraphferryError(Code.MODEL_DAMAGED, f"{root / NAMES_FILE} is damaged. Restart the server to restore it.")
    target.parent.mkdir(parents=True, exist_ok=True)
    copy = Path(tempfile.mkdtemp(prefix=f".{target.name}.", dir=target.parent))
    try:
        (copy / "models").mkdir()
        if not any(_copy_pass(root, copy) for _ in range(_MAX_PASSES)):
            raise GraphferryError(Code.MODEL_DAMAGED, "A name refers to a model that is missing. Delete that name.")
        for path in (root / "format", *root.glob("api-key.sha256")):
            shutil.copy2(path, copy)
        damage = {path.name: _damage(ModelFolder(path)) for path in sorted((copy / "models").iterdir())}
        flush_tree(copy)
        copy.rename(target)
        flush(target.parent)
    finally:
        remove_tree(copy)
    return damage


def _copy_pass(root: Path, copy: Path) -> bool:
    """Copies a snapshot of the names, and then the models. Returns whether every name in the copy has its model."""
    with closing(sqlite3.connect(root / NAMES_FILE)) as names, closing(sqlite3.connect(copy / NAMES_FILE)) as ours:
        names.backup(ours)
        named = {model_id for (model_id,) in ours.execute("SELECT id FROM versions WHERE id NOT NULL")}
    stored = {path.name for path in (root / "models").iterdir() if ID_PATTERN.fullmatch(path.name)}
    copied = {path.name for path in (copy / "models").iterdir()}
    for model_id in copied - stored - named:
        remove_tree(copy / "models" / model_id)
    for model_id in stored - copied:
        _copy_model(ModelFolder(root / "models" / model_id), copy / "models" / model_id)
    return all((copy / "models" / model_id).exists() for model_id in named)


def _copy_model(folder: ModelFolder, target: Path) -> None:
    """Copies the upload and the latest build, or nothing if the model is deleted meanwhile."""
    target.mkdir()
    try:
        serving = folder.latest_build()
        for path in folder.path.iterdir():
            if path == serving:
                _copy_folder(path, target / path.name)
            elif path.is_file():
                shutil.copy(path, target)
        if serving.exists() != (target / serving.name).exists():
            remove_tree(target)
    except FileNotFoundError:
        remove_tree(target)


def _copy_folder(folder: Path, target: Path) -> None:
    """`shutil.copytree` would wrap the FileNotFoundError that the caller has to see."""
    target.mkdir()
    for path in folder.iterdir():
        (_copy_folder if path.is_dir() else shutil.copy)(path, target / path.name)


def _damage(folder: ModelFolder) -> str | None:
    return damaged_upload_file(folder) or damaged_build_file(folder, folder.latest_build())
