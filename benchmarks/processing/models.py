"""Pretrained models in folders as Hugging Face lays them out, and real JPEGs. The folders are made once, and cached."""

from __future__ import annotations

import io
import shutil
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download
from PIL import Image

from benchmarks.samples import photos
from benchmarks.serving.environments import CACHE
from tests.support.service import COMMAND

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RESNET, VIT = "microsoft/resnet-50", "google/vit-base-patch16-224"
TRACED, ONNX = "traced.pt", "onnx/model.onnx"
_FILES = {
    MINILM: (
        "model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
        "modules.json", "sentence_bert_config.json", "1_Pooling/config.json",
    ),
    SST2: ("config.json",),
    RESNET: ("config.json", "preprocessor_config.json"),
    VIT: ("config.json", "preprocessor_config.json"),
}  # fmt: skip


def model_folder(name: str) -> Path:
    """It has `TRACED`, and for MiniLM also `ONNX`, which the peers serve."""
    folder = CACHE / "processing" / name.partition("/")[2]
    if not (folder / "complete").exists():
        print(f"Making {name} in {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        subprocess.run([sys.executable, "-m", "benchmarks.processing.models", name, folder], check=True)
        (folder / "complete").touch()
    return folder


def store(url: str, file: Path, name: str) -> None:
    """With no flags, so that the command line finds the processing files by itself."""
    subprocess.run([COMMAND, "convert", file, "--url", url, "--name", name], stdout=sys.stderr, check=True)


def jpegs() -> list[bytes]:
    """The JPEG photographs as they are, and the others saved at quality 90."""
    files = []
    for path in photos():
        Image.open(path).convert("RGB").save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(path.read_bytes() if path.suffix == ".jpg" else file.getvalue())
    return files


def _make(name: str, folder: Path) -> None:
    """It runs in a process of its own, so that PyTorch is gone when the measuring starts."""
    import transformers  # noqa: PLC0415

    from benchmarks.pretrained import Pretrained, images, tokens  # noqa: PLC0415

    sources = dict.fromkeys(_FILES[name], name) | ({ONNX: "Xenova/all-MiniLM-L6-v2"} if name == MINILM else {})
    for file, repository in sources.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(hf_hub_download(repository, file), folder / file)
    if name == SST2:  # its repository has only the vocabulary
        transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    loader = {MINILM: "AutoModel", SST2: "AutoModelForSequenceClassification"}.get(name)
    entry = Pretrained(name, loader, tokens) if loader else Pretrained(name, "AutoModelForImageClassification", images)
    (folder / TRACED).write_bytes(entry.traced(entry.load()))


if __name__ == "__main__":
    _make(sys.argv[1], Path(sys.argv[2]))
