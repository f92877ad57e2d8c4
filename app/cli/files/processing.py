"""Finds a model's tokenizer, preprocessor, labels and pooling in its folder, as Hugging Face lays them out."""

from __future__ import annotations

import json
import re
from argparse import Namespace
from contextlib import suppress
from pathlib import Path
from typing import Any

from app.cli.errors import usage
from engine.options import PROCESSING_FIELDS

_NAMES = {"tokenizer": "tokenizer.json", "preprocessor": "preprocessor_config.json", "labels": "labels.txt"}
_CLASSIFIERS = ("ForSequenceClassification", "ForImageClassification", "ForImageClassificationWithTeacher")
_OTHER_SCORES = ("multi_label_classification", "regression")
"""The problem types whose scores a labels.txt cannot ask for."""
_NO_LIMIT = 1 << 20
"""In tokens. transformers gives a tokenizer without a limit a `model_max_length` of 1e30."""
_MODULES = ("Transformer", "Pooling", "Normalize")
"""The modules of sentence-transformers that `pooling` stands for."""
_NOT_IMPLEMENTED = ("do_lower_case", "default_prompt_name", "truncate_dim")
"""Its settings that change an embedding."""
_POOLING = {"cls_token": "cls", "mean_tokens": "mean", "lasttoken": "last"}


def files_beside(model: Path) -> dict[str, Path]:
    """By field. A config.json counts as labels only if it is a classifier's, since others have `id2label` too."""
    folder = _home(model)
    files = {field: folder / name for field, name in _NAMES.items() if (folder / name).is_file()}
    config = _read(folder / "config.json", dict)
    kinds = config.get("architectures") or _CLASSIFIERS
    is_classifier = config.get("id2label") and any(str(kind).endswith(_CLASSIFIERS) for kind in kinds)
    if is_classifier and ("labels" not in files or config.get("problem_type") in _OTHER_SCORES):
        files["labels"] = folder / "config.json"
    if {"tokenizer", "preprocessor"} <= files.keys():  # as for CLIP, whose two halves are separate models
        del files["tokenizer" if re.search("vis|image", model.name.lower()) else "preprocessor"]
    return files


def processing_of(model: Path | None, arguments: Namespace) -> tuple[dict[str, Path], dict[str, str]]:
    """The files and the text fields to send. The flags win over what lies beside `model`."""
    flags = {field: value for field in PROCESSING_FIELDS if (value := getattr(arguments, field))}
    files = files_beside(model) if model and not arguments.no_processing else {}
    if flags.keys() & {"tokenizer", "preprocessor"}:
        files = {field: path for field, path in files.items() if field == "labels"}
    fields = {}
    if model and "tokenizer" in files:
        fields = _truncation(_home(model)) | _sentence_transformer(_home(model), arguments)
    if flags.get("preprocessor", "").lower() == "imagenet":
        fields["preprocessor"] = flags.pop("preprocessor").lower()
    return files | {field: Path(value) for field, value in flags.items()}, fields


def _home(model: Path) -> Path:
    """A model's repository keeps its ONNX files in a folder of their own."""
    folder = model.parent
    is_apart = folder.absolute().name == "onnx" and not any((folder / name).is_file() for name in _NAMES.values())
    return folder.absolute().parent if is_apart else folder


def _truncation(folder: Path) -> dict[str, str]:
    """transformers takes the limit and the side from tokenizer_config.json, whatever tokenizer.json says."""
    settings = _read(folder / "tokenizer_config.json", dict)
    if settings.get("truncation_side") == "left":
        own = _read(folder / _NAMES["tokenizer"], dict).get("truncation")
        if not isinstance(own, dict) or own.get("direction") != "Left":
            raise usage(
                f"The tokenizer_config.json in {folder} has the truncation_side left, but tokenizer.json does not. "
                "Save that after enable_truncation(N, direction='left'), or pass --tokenizer to cut text at its end."
            )
    limit = settings.get("model_max_length")
    if type(limit) is not int or not 0 < limit < _NO_LIMIT:
        return {}
    positions = _read(folder / "config.json", dict).get("max_position_embeddings")
    return {"max_tokens": str(min(limit, positions) if type(positions) is int and positions > 0 else limit)}


def _sentence_transformer(folder: Path, arguments: Namespace) -> dict[str, str]:
    folder = folder.absolute().parent if folder.absolute().name == "onnx" else folder
    settings = _read(folder / "sentence_bert_config.json", dict)
    fields = {"max_tokens": str(settings["max_seq_length"])} if settings.get("max_seq_length") else {}
    modules = [
        str(each.get("type")).rpartition(".")[2]
        for each in _read(folder / "modules.json", list)
        if isinstance(each, dict)
    ]
    settings |= _read(folder / "config_sentence_transformers.json", dict)
    missing = [name for name in _NOT_IMPLEMENTED if settings.get(name)]
    missing += [] if arguments.pooling else [f"the module {name}" for name in modules if name not in _MODULES]
    if missing:
        raise usage(
            f"The sentence-transformers files in {folder} ask for {missing[0]}, which is not implemented. If the model "
            "or its tokenizer does that itself, pass --tokenizer and --pooling. Otherwise pass --no-processing."
        )
    config = _read(folder / "1_Pooling" / "config.json", dict)
    modes = config.get("pooling_mode") or [
        key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on
    ]
    names = [_POOLING.get(str(mode), str(mode)) for mode in (modes if isinstance(modes, list) else [modes])]
    return fields | ({"pooling": "+".join(names)} if names else {})  # the server refuses what it does not implement


def _read(path: Path, kind: type[Any]) -> Any:
    """Empty if the file is missing, or is some other program's."""
    with suppress(OSError, ValueError, RecursionError):
        if path.is_file() and isinstance(content := json.loads(path.read_bytes()), kind):
            return content
    return kind()
