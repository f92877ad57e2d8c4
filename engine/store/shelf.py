"""The store as any process may read it."""

from __future__ import annotations

import mmap
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import orjson

from engine.errors import Code, GraphferryError, excerpt
from engine.pool.job import Servable
from engine.runtimes.prepared import PREPARED_GRAPH, TILED_WEIGHTS, prepared_folder
from engine.store.folder import DESCRIPTION_FILE, ONNX_FILE, SERVED_FILE, WEIGHTS_FILE, ModelFolder, Review
from engine.store.names import ID_PATTERN, NAME_PATTERN, Names
from engine.tensors.ports import Port
from engine.tensors.triton_config import TritonConfig

CHANGES_FILE = "changes"
_REFERENCE = re.compile(rf"({NAME_PATTERN.pattern})(?::([0-9]{{1,19}}))?")
_LOOPS = ("Loop", "If", "prim::Loop", "prim::If")
"""A branch may hold a loop."""
_REMEDY = "GET /models lists what is stored, and POST /convert adds to it."


@dataclass(frozen=True, eq=False)
class StoredModel:
    """What inference needs to know. The full description stays on disk."""

    id: str
    build: Path
    revision: str
    inputs: list[Port]
    outputs: list[Port]
    servable: Servable
    warnings: Sequence[dict[str, str]] = ()
    review: Review | None = None
    triton: TritonConfig | None = None
    """Of the version that it was found by, if that came from a Triton repository."""
    has_independent_rows: bool = False
    """So it can be batched, whether or not that is turned off."""

    @property
    def v2_inputs(self) -> list[Port]:
        return self.triton.client_ports(self.triton.inputs, self.inputs) if self.triton else self.inputs

    @property
    def v2_outputs(self) -> list[Port]:
        return self.triton.client_ports(self.triton.outputs, self.outputs) if self.triton else self.outputs

    @property
    def fault(self) -> str | None:
        return self.review.fault if self.review else None

    @property
    def withdrawal(self) -> GraphferryError | None:
        """The answer to every use of a graph that is known to be wrong."""
        if not self.fault or self.servable.runtime == "torch":
            return None
        return GraphferryError(
            Code.MODEL_WITHDRAWN,
            f"The model is withdrawn: its stored graph gives wrong answers, and it could not be rebuilt. {self.fault} "
            "Upload the file again, mended if need be. Under the same name, it takes this one's place.",
        )

    def awaits_review(self, revision: str) -> bool:
        """Whether another revision made its graph, and this one has not tried to rebuild it yet."""
        return (self.review or self).revision != revision and self.servable.runtime != "torch"

    def description(self) -> dict[str, Any]:
        try:
            return dict(orjson.loads((self.build / DESCRIPTION_FILE).read_bytes()))
        except FileNotFoundError:
            raise _deleted(self.id) from None


class Shelf:
    """It remembers what it has found until the store's owner counts a change, in a file that all have mapped."""

    def __init__(self, root: Path) -> None:
        self.root, self._models = root, root / "models"
        self._names = Names(root / "names.sqlite")
        with (root / CHANGES_FILE).open("r+b") as file:
            self.changes = memoryview(mmap.mmap(file.fileno(), 8)).cast("Q")
        """Its one item grows with each change."""
        self._seen = self.changes[0]
        self._found: dict[str, tuple[StoredModel, int]] = {}

    def ids(self) -> list[str]:
        return sorted(path.name for path in self._models.iterdir() if ID_PATTERN.fullmatch(path.name))

    def has(self, model_id: str) -> bool:
        return self.folder(model_id).path.is_dir()

    def folder(self, model_id: str) -> ModelFolder:
        return ModelFolder(self._models / model_id)

    def names(self, model_id: str) -> list[str]:
        return self._names.of(model_id)

    def versions(self, name: str) -> list[int]:
        return list(self._names.versions(name))

    def default_version(self, name: str) -> int | None:
        return self._names.default(name)

    def find(self, reference: str) -> StoredModel:
        """By id, by name (its default version, or else its newest), or by `name:version`."""
        return self.find_version(reference)[0]

    def find_version(self, reference: str) -> tuple[StoredModel, int]:
        """The model and its version, which is 1 for an id."""
        if self._seen != self.changes[0]:
            self._seen = self.changes[0]
            self._found.clear()
        if (found := self._found.get(reference)) is None:
            name, asked, ids = self._resolve(reference)
            version, model_id = (name and asked is None and self._names.current(name)) or max(ids.items())
            if model_id not in self._found:
                self._found[model_id] = self._read(model_id), 1
            model = self._found[model_id][0]
            if name and (config := self._names.config(name, version)):
                model = replace(model, triton=config)
            found = self._found[reference] = model, version
        return found

    def _resolve(self, reference: str) -> tuple[str | None, int | None, dict[int, str]]:
        """The name and version in a reference, and the id of each version that it covers."""
        if ID_PATTERN.fullmatch(reference) and self.has(reference):
            return None, None, {1: reference}
        remedy = _REMEDY
        if (match := _REFERENCE.fullmatch(reference)) and (versions := self._names.versions(match[1])):
            if match[2] is None:
                return match[1], None, versions
            if (version := int(match[2])) in versions:
                return match[1], version, {version: versions[version]}
            remedy = f"The versions of {match[1]!r} are {', '.join(map(str, versions))}."
        raise GraphferryError(Code.MODEL_NOT_FOUND, f"There is no model {excerpt(reference)}. {remedy}")

    def _read(self, model_id: str) -> StoredModel:
        return self.read_folder(model_id, self.folder(model_id))

    def read_folder(self, model_id: str, folder: ModelFolder) -> StoredModel:
        """`folder` may still be in staging."""
        try:
            build = folder.build(folder.builds()[-1])
            description = orjson.loads((build / DESCRIPTION_FILE).read_bytes())
            servable, review = _servable(folder, build, description), Review.read(build)
        except (FileNotFoundError, IndexError):
            raise _deleted(model_id) from None
        inputs, outputs = ([Port.from_json(entry) for entry in description[side]] for side in ("inputs", "outputs"))
        warnings = description.get("warnings", ())
        model = StoredModel(model_id, build, description["revision"], inputs, outputs, servable, warnings, review)
        return replace(model, has_independent_rows=description.get("batching", {}).get("possible", False))


def _deleted(model_id: str) -> GraphferryError:
    return GraphferryError(Code.MODEL_NOT_FOUND, f"The model {model_id} has been deleted. {_REMEDY}")


def _servable(folder: ModelFolder, build: Path, description: dict[str, Any]) -> Servable:
    if description["runtime"] == "torch":
        files = {"source": folder.source, "description": build / DESCRIPTION_FILE}
    else:
        optional = {"weights": build / WEIGHTS_FILE, "served": build / SERVED_FILE}
        if name := prepared_folder():
            optional |= {"prepared": build / name / PREPARED_GRAPH, "prepared_folder": build / name}
        files = {"graph": build / ONNX_FILE} | {role: path for role, path in optional.items() if path.exists()}
    size = sum(files[role].stat().st_size for role in files.keys() & {"source", "graph", "weights"})
    repeatable = folder.no_batching.exists()
    mergeable = description.get("batching", {}).get("possible", False) and not repeatable
    paths = {role: str(path) for role, path in files.items()}
    unbounded = any(node["op_type"] in _LOOPS for node in description["graph"]["nodes"])
    tf32 = description.get("precision") == "tf32"
    tiles = files["prepared_folder"] / TILED_WEIGHTS if "prepared_folder" in files else None
    tiles_size = tiles.stat().st_size if tiles and tiles.exists() else 0
    return Servable(str(build), description["runtime"], paths, size, mergeable, unbounded, tf32, tiles_size, repeatable)
