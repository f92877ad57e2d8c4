"""Read-only access to the store, for any process."""

from __future__ import annotations

import mmap
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson

from engine.backends.base import BACKENDS, DEFAULT_RUNTIME
from engine.backends.onnxruntime.optimised_cache import CACHED_GRAPH, RAGGED_STAGES, WINOGRAD_WEIGHTS, cache_folder_name
from engine.backends.openvino.machine import this_machine
from engine.backends.openvino.parts import PARTS_FILE
from engine.backends.state import StatePlan
from engine.errors import Code, GraphferryError, excerpt
from engine.processing.plan import NO_PROCESSING, Processing
from engine.scheduler.types import Servable
from engine.store.folder import (
    CUDA_FILE,
    DESCRIPTION_FILE,
    ONNX_FILE,
    PROBES_FILE,
    SERVED_FILE,
    UNPACKED_FILE,
    WEIGHTS_FILE,
    ModelFolder,
    Review,
)
from engine.store.names import ID_PATTERN, NAMES_FILE, Names
from engine.store.publication import NAME_PATTERN
from engine.store.summary import LOST_SUMMARY, UNREADABLE, Summary, read_summary, summary_from_checksums
from engine.tensors.ports import TensorSpec
from engine.tensors.triton_config import TritonConfig

CHANGES_FILE, CHECKS_FOLDER = "changes", "checks"
_REFERENCE = re.compile(rf"({NAME_PATTERN.pattern})(?::([0-9]{{1,19}}))?")
_NO_DESCRIPTION = f"Its {DESCRIPTION_FILE} cannot be read."
_REMEDY = "GET /models lists what is stored, and POST /convert adds to it."


@dataclass(frozen=True, eq=False)
class StoredModel:
    """What inference needs to know. The full description stays on disk."""

    id: str
    build: Path
    revision: str
    inputs: list[TensorSpec]
    outputs: list[TensorSpec]
    servable: Servable
    warnings: Sequence[dict[str, str]] = ()
    review: Review | None = None
    triton: TritonConfig | None = None
    """Set if the model was looked up by a version that came from a Triton repository."""
    has_independent_rows: bool = False
    """It could be batched. This stays true when batching is turned off."""
    is_restricted: bool = False
    """Its graph fixes text or sizes that PyTorch leaves free."""
    summary: Summary = LOST_SUMMARY
    is_unchecked: bool = False
    """Its files have yet to be compared with their checksums, or they differ and it has yet to be rebuilt."""
    damage: str | None = None
    """Which file is damaged, and why that could not be repaired."""
    processing: Processing = NO_PROCESSING
    state: dict[str, str] = field(default_factory=dict)
    """For each input that a sequence carries, the output that has its next value."""

    @cached_property
    def sequence_inputs(self) -> list[TensorSpec]:
        """Its inputs in a sequence, where those that the server supplies are optional."""
        supplied = {*self.state, *(each.port for each in (self.triton.supplied if self.triton else ()))}
        return [replace(port, optional=True) if port.name in supplied else port for port in self.inputs]

    @cached_property
    def sequence_outputs(self) -> list[str]:
        """What a request of a sequence gets by default."""
        return [port.name for port in self.outputs if port.name not in self.state.values()]

    @property
    def v2_inputs(self) -> list[TensorSpec]:
        return self.triton.client_ports(self.triton.inputs, self.inputs) if self.triton else self.inputs

    @property
    def v2_outputs(self) -> list[TensorSpec]:
        outputs = [port.as_tensor() for port in self.outputs]
        return self.triton.client_ports(self.triton.outputs, outputs) if self.triton else outputs

    @property
    def verification(self) -> dict[str, Any]:
        return dict(self.summary.fields().get("verification", {}))

    @property
    def is_for_other_machine(self) -> bool:
        """Whether it is in bfloat16, and was built with other instructions or another OpenVINO than are here."""
        report = self.summary.fields().get("precision_error")
        return isinstance(report, dict) and report.get("machine") not in (None, str(this_machine()))

    @property
    def fault(self) -> str | None:
        return self.review.fault if self.review else None

    @property
    def withdrawal(self) -> GraphferryError | None:
        """The error for every use of the model, if its graph is known to be wrong or its files are damaged."""
        if self.damage:
            return damaged(self.damage)
        if not self.fault or "graph" not in self.servable.files:
            return None
        return GraphferryError(
            Code.MODEL_WITHDRAWN,
            f"The model is withdrawn: its stored graph gives wrong answers, and it could not be rebuilt. {self.fault} "
            "Upload the file again, mended if need be. Under the same name, it takes this one's place.",
        )

    def awaits_review(self, revision: str) -> bool:
        """Whether its files are unchecked, or another revision built it and this one has yet to try a rebuild."""
        is_outdated = (self.review or self).revision != revision and "graph" in self.servable.files
        return self.is_unchecked or (is_outdated and not self.damage)

    def description(self, *, graph: bool = True) -> dict[str, Any]:
        if not graph:
            return self.summary.fields()
        try:
            return dict(orjson.loads((self.build / DESCRIPTION_FILE).read_bytes()))
        except UNREADABLE:
            if not self.build.parent.exists():
                raise _deleted(self.id) from None
            raise damaged(self.damage or _NO_DESCRIPTION) from None


class StoreReader:
    """Caches lookups until the writing process increments `changes`, a counter in a file that every process maps."""

    def __init__(self, root: Path) -> None:
        self.root, self._models = root, root / "models"
        self._names = Names(root / NAMES_FILE)
        with (root / CHANGES_FILE).open("r+b") as file:
            self.changes = memoryview(mmap.mmap(file.fileno(), 8)).cast("Q")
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
        model = self.read_folder(model_id, self.folder(model_id))
        try:
            damage = (self.root / CHECKS_FOLDER / model_id).read_text()
        except FileNotFoundError:
            return model
        return replace(model, is_unchecked=not damage, damage=damage or None)

    def read_folder(self, model_id: str, folder: ModelFolder) -> StoredModel:
        """`folder` may still be in staging."""
        build = folder.latest_build()
        try:
            model = _model(model_id, folder, build, read_summary(build), Review.read(build))
        except UNREADABLE:
            try:
                model = _model(model_id, folder, build, summary_from_checksums(build), None)
            except UNREADABLE:
                model = _model(model_id, folder, build, LOST_SUMMARY, None)
            model = replace(model, is_unchecked=True)
        if not folder.path.exists():
            raise _deleted(model_id)
        return model


class _LostSignature(list[TensorSpec]):
    """Stands for the inputs or outputs of a lost description. Any use reports the damage, and not a wrong input."""

    def __iter__(self) -> Iterator[TensorSpec]:
        raise damaged(_NO_DESCRIPTION)

    def __len__(self) -> int:
        raise damaged(_NO_DESCRIPTION)


def _model(model_id: str, folder: ModelFolder, build: Path, summary: Summary, review: Review | None) -> StoredModel:
    fields = summary.fields()
    inputs, outputs = (
        _LostSignature() if summary is LOST_SUMMARY else [TensorSpec.from_json(entry) for entry in fields[side]]
        for side in ("inputs", "outputs")
    )
    servable, warnings = _servable(folder, build, fields, summary.has_loops), fields.get("warnings", ())
    if plan := StatePlan.of(fields):
        merges = bool(plan.input_axes) and not servable.repeatable
        servable = servable._replace(ragged=False, has_stages=False, state=plan.to_json(), merges_sequences=merges)
    model = StoredModel(model_id, build, fields["revision"], inputs, outputs, servable, warnings, review)
    model = replace(
        model, processing=Processing.from_json(fields.get("processing", {})), state=plan.outputs if plan else {}
    )
    is_batchable = fields.get("batching", {}).get("possible", False)
    return replace(model, summary=summary, has_independent_rows=is_batchable, is_restricted="restriction" in fields)


def damaged(cause: str) -> GraphferryError:
    return GraphferryError(
        Code.MODEL_DAMAGED,
        f"The model is damaged on disk. {cause} Uploading the same file again repairs it, under the same id and names.",
    )


def _deleted(model_id: str) -> GraphferryError:
    return GraphferryError(Code.MODEL_NOT_FOUND, f"The model {model_id} has been deleted. {_REMEDY}")


def _servable(folder: ModelFolder, build: Path, description: dict[str, Any], unbounded: bool) -> Servable:
    backend = BACKENDS[description["runtime"]]
    source = build / UNPACKED_FILE if (build / UNPACKED_FILE).exists() else folder.source
    by_role = {"source": source, "description": build / DESCRIPTION_FILE}
    by_role |= {"graph": build / ONNX_FILE, "weights": build / WEIGHTS_FILE, "served": build / SERVED_FILE}
    by_role |= {"openvino": build / PARTS_FILE, "cuda": build / CUDA_FILE, "probes": build / PROBES_FILE}
    if name := cache_folder_name():
        by_role |= {"prepared": build / name / CACHED_GRAPH, "prepared_folder": build / name}
    present = [role for role in backend.optional_files if role in by_role and by_role[role].exists()]
    files = {role: by_role[role] for role in (*backend.files, *present)}
    weight_files = [files[role] for role in files.keys() & {"source", "graph", "weights"}]
    size = sum(path.stat().st_size for path in weight_files if path.exists())
    repeatable = folder.no_batching.exists()
    batchable = description.get("batching", {}).get("possible", False) and not repeatable
    paths = {role: str(path) for role, path in files.items()}
    tf32 = description.get("precision") == "tf32"
    winograd = files["prepared_folder"] / WINOGRAD_WEIGHTS if "prepared_folder" in files else None
    winograd_size = winograd.stat().st_size if winograd and winograd.exists() else 0
    has_stages = "prepared_folder" in files and (files["prepared_folder"] / RAGGED_STAGES).exists()
    ragged = description["runtime"] == DEFAULT_RUNTIME and all(
        port.kind == "tensor" and not port.optional for port in map(TensorSpec.from_json, description["inputs"])
    )
    return Servable(
        str(build), description["runtime"], paths, size, batchable, unbounded, tf32, winograd_size, repeatable, ragged,
        has_stages=has_stages and ragged and not repeatable,
    )  # fmt: skip
