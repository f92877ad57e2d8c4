"""Error hints for files that are uploaded in place of a model. Each text completes the sentence "The file is ..."."""

from __future__ import annotations

import re
from collections.abc import Sequence

from engine.convert.formats.pickles import Pickled
from engine.errors import excerpt
from engine.tensors.json_in import decode_text

_EXPECTED = "Send a TorchScript file (from torch.jit.save), a .pt2 file (from torch.export.save) or an ONNX file."
_SAVE = (
    "torch.export.save(torch.export.export(model.eval(), (batch_of_two,), "
    "dynamic_shapes=[[torch.export.Dim.AUTO] * batch_of_two.ndim]), 'model.pt2')"
)
"""Exporting fixes an axis whose size is 1 in the example, or that `dynamic_shapes` leaves out."""
_CODE = "\0"
"""Goes before a hint's code, and after it unless the hint ends there. A quotation from a file has it escaped."""
_UPLOAD = re.compile(r"'(?:weights|checkpoint|model)\.(?:pth|h5|keras|gguf|safetensors)'|model\.(?:pb|tflite)")
_RUN = f"run this (before PyTorch 2.16, torch.jit.trace and torch.jit.save work too): {_CODE}"
_BUILD = f"Build the model in Python, then {_RUN}{{}}; {_SAVE}"
_FROM_SOURCE = f"Export the model that it was made from, as with {_CODE}{_SAVE}"
_TF2ONNX = f"Convert it to ONNX with: {_CODE}python -m tf2onnx.convert {{}} --output model.onnx"
_UNPACK = f"{{}}. Unpack it and send the model inside, as with: {_CODE}{{}}"
_EXAMPLE = f"which belongs in the 'example' field. {_EXPECTED}"

SAVED_MODEL = "a TensorFlow SavedModel. " + _TF2ONNX.format("--saved-model FOLDER")
FROZEN_GRAPH = "a frozen TensorFlow GraphDef. " + _TF2ONNX.format("--graphdef model.pb --inputs x:0 --outputs y:0")
CORE_ML = f"a Core ML model. {_FROM_SOURCE}"
_KERAS = (
    "a TensorFlow Keras file ({0}). Convert it to ONNX with tf2onnx installed: "
    f"{_CODE}keras.models.load_model('model{{1}}').export('model.onnx', format='onnx')"
)
_SAFETENSORS = "a safetensors file, which holds weights but no program. " + _BUILD.format(
    "model.load_state_dict(safetensors.torch.load_file('model.safetensors'))"
)
_TAR = "python -m tarfile -e FILE"

_BY_MAGIC = {
    rb"\Z": f"empty (0 bytes). {_EXPECTED}",
    rb".{4}\0\0\0\0\{[\s\"}]": _SAFETENSORS,
    rb"GGUF|lmgg|fmgg|tjgg": "a GGUF (or GGML) file for llama.cpp, which holds weights but no program. "
    + _BUILD.format("model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, gguf_file='model.gguf')"),
    rb"\x89HDF": _KERAS.format("HDF5", ".h5"),
    rb".{4}TFL3": "a TensorFlow Lite (.tflite) model. " + _TF2ONNX.format("--tflite model.tflite"),
    rb".{4}ORTM": "in ONNX Runtime's own .ort format. Send the .onnx file that it was made from.",
    rb".{4}ET\d\d": f"an ExecuTorch (.pte) program. {_FROM_SOURCE}",
    rb".{4}PTMF": f"a PyTorch Mobile flatbuffer. {_FROM_SOURCE}",
    rb"[fp]trt": "a TensorRT engine, built for one GPU. Send the ONNX file that it was built from.",
    rb"\x93NUMPY": f"a NumPy array, {_EXAMPLE}",
    rb"\x1f\x8b": _UNPACK.format("compressed with gzip", f"gunzip FILE{_CODE}, or {_TAR}"),
    rb"BZh\d1AY": _UNPACK.format("compressed with bzip2", f"bunzip2 FILE{_CODE}, or {_TAR}"),
    rb"\xfd7zXZ": _UNPACK.format("compressed with xz", f"unxz FILE{_CODE}, or {_TAR}"),
    rb"\x28\xb5\x2f\xfd": _UNPACK.format("compressed with Zstandard", "unzstd FILE"),
    rb"7z\xbc\xaf|Rar!\x1a": _UNPACK.format("a 7-Zip or RAR archive", "7z x FILE"),
    rb".{257}ustar[\0 ]": _UNPACK.format("a tar archive", _TAR),
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF|%PDF": f"an image, a sound or a document. {_EXPECTED}",
    rb"\0{64}": "zeros at its start, as an unfinished download may be. Download it again.",
}
_BY_TEXT = {
    r"version https://\S*(git-lfs|hawser)": "a Git LFS pointer, not the model itself. "
    f"Run '{_CODE}git lfs pull{_CODE}' to fetch it, or huggingface_hub.hf_hub_download(REPOSITORY, FILE).",
    r"(<\?xml.*?>\s*)?<net\b": f"an OpenVINO model. {_FROM_SOURCE}",
    r"<\s*ir_version|ir_version\s*:|\{\s*\"ir_?[vV]ersion\"": "ONNX written as text. Make the binary file with: "
    f"{_CODE}onnx.save(onnx.load(FILE, format='textproto'), 'model.onnx'){_CODE}, "
    "or with the format 'onnxtxt' or 'json'.",
    r"<": "an HTML or XML page, which is what a failed download often leaves. Download the model again from its "
    f"direct link (on Hugging Face, /resolve/ and not /blob/): {_CODE}urllib.request.urlretrieve(URL, 'model.onnx')",
    r"node\s*\{": FROZEN_GRAPH,
    r"[{\[]": f"JSON, such as a model's configuration or a failed download's error. {_EXPECTED}",
    r"(.*\n)?(import \w|from [\w.]+ import |class \w+\(.*\):)": f"Python source. Build its model, then {_RUN}{_SAVE}",
}
_BY_ENTRY = {
    r"saved_model\.pb(txt)?": f"a zip of {SAVED_MODEL}",
    r"model\.weights\.(h5|npz)": _KERAS.format("a .keras archive", ".keras"),
    r"extern_modules": "a torch.package archive, which holds Python code that is never run. "
    f"Run: {_CODE}model = torch.package.PackageImporter(FILE).load_pickle('model', 'model.pkl'); {_SAVE}",
    r"model\.json": f"TorchScript from before PyTorch 1.3, or a TensorFlow.js model. {_FROM_SOURCE}",
    r".*\.mlmodel": CORE_ML,
    r".*\.safetensors": f"a zip of {_SAFETENSORS}",
    r".*\.npy": f"a set of NumPy arrays (.npz), {_EXAMPLE}",
}
_BY_LIBRARY = {
    "sklearn": "skl2onnx.to_onnx(model, X[:1])",
    "xgboost": "onnxmltools.convert_xgboost(model, initial_types=TYPES)",
    "lightgbm": "onnxmltools.convert_lightgbm(model, initial_types=TYPES)",
}


def text_and_code(hint: str) -> tuple[str, str]:
    """The hint as it reads, and its code, in which the first `FILE` stands for the file's name."""
    parts = hint.split(_CODE)
    code = "".join(parts[1:2]).replace(f"; {_SAVE}", f"\n{_SAVE}")
    return "".join(parts), code if hint.startswith("a zip of") else _UPLOAD.sub("FILE", code, count=1)


def unknown(head: bytes) -> str:
    return f"no model that is known here: it starts with {head[:40].splitlines()[0] or head[:12]!r}. {_EXPECTED}"


def by_magic(head: bytes) -> str | None:
    return next((what for magic, what in _BY_MAGIC.items() if re.match(magic, head, re.DOTALL)), None)


def by_text(head: bytes) -> str | None:
    """Returns None if the file is not text."""
    text = decode_text(head, "ignore").strip()
    if re.search(r"[\x00-\x08\x0e-\x1f]", text):
        return None
    return next((what for start, what in _BY_TEXT.items() if re.match(start, text, re.DOTALL)), unknown(head))


def by_entries(names: Sequence[str]) -> str:
    for pattern, what in _BY_ENTRY.items():
        if any(re.fullmatch(pattern, name.rpartition("/")[2]) for name in names):
            return what
    if archives := [name for name in names if name.lower().endswith((".zip", ".mar"))]:
        return f"a zip archive around another, {excerpt(archives[0])}. Unpack it, and send that one."
    return f"a zip archive of {', '.join(map(excerpt, names[:3])) or 'nothing'}, with no model among them. {_EXPECTED}"


def by_pickle(top: Pickled) -> str:
    never = "It is never unpickled here, because that would run its code."
    if top.is_module:
        return (
            f"a pickled whole model ({excerpt(top.constructor)}), from torch.save(model). {never} "
            f"Where its class is defined, {_RUN}model = torch.load('model.pth', weights_only=False); {_SAVE}"
        )
    if top.is_tensor:
        return (
            "a lone tensor, from torch.save. If it is an input, send it in the 'example' field after "
            f"{_CODE}numpy.save('x.npy', torch.load(FILE).numpy()){_CODE}. {_EXPECTED}"
        )
    if models := top.models():
        path = min(models, key=lambda keys: ("optim" in keys[0], not re.search("model|net|state_dict", keys[0])))
        held = "torch.load('checkpoint.pth', weights_only=False)" + "".join(f"[{excerpt(key)}]" for key in path)
        load = f"model = {held}" if models[path].is_module else f"model.load_state_dict({held})"
        names = ", ".join(map(excerpt, list(top.items)[:6]))
        return f"a training checkpoint (with {names}), from torch.save: it holds no program. {_BUILD.format(load)}"
    if top.has_tensors:
        load = "model.load_state_dict(torch.load('weights.pth'))"
        return f"a state_dict, from torch.save: it holds weights but no program. {_BUILD.format(load)}"
    if call := _BY_LIBRARY.get(top.constructor.partition(".")[0]):
        return (
            f"a pickled {excerpt(top.constructor)}. {never} Load it yourself, then make an ONNX file with: "
            f"{_CODE}onnx.save({call}, 'model.onnx')"
        )
    content = excerpt(top.constructor or "data")
    return f"a Python pickle of {content}. {never} If it holds a model, load that and {_RUN}{_SAVE}"
