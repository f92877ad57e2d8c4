import stat
import unicodedata
import zipfile

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from engine.errors import Code, GraphferryError
from engine.passes import finalise
from tests.support.onnx_models import converted, parsed, run, zipped

SIZE = 1100
W, K, INNER, X = np.random.default_rng(0).random((4, SIZE), np.float32)
SMALL = np.array([2], np.float32)
DATA = b"".join(array.tobytes() for array in (W, K, INNER, SMALL))


def graph(*locations, **entries):
    """Its tensors are an initializer, an attribute, a subgraph's initializer and a small one, in one file or in four."""
    model = onnx.load_from_string(
        parsed(f"""(float[{SIZE}] x, bool c) => (float[{SIZE}] y) {{
            k = Constant <value = float[1] {{0}}> ()
            h = Sum(x, k, w, small)
            y = If (c) <then_branch = a () => (float[{SIZE}] t) {{ t = Mul(h, inner) }},
                        else_branch = b () => (float[{SIZE}] e) {{ e = Neg(h) }}>
        }}""")
    )
    nodes, add = model.graph.node, model.graph.initializer.add
    tensors = add(), nodes[0].attribute[0].t, nodes[2].attribute[0].g.initializer.add(), add()
    for i, (tensor, array, name) in enumerate(
        zip(tensors, (W, K, INNER, SMALL), ("w", "k", "inner", "small"), strict=True)
    ):
        tensor.CopyFrom(numpy_helper.from_array(array, name))
        tensor.ClearField("raw_data")
        tensor.data_location = onnx.TensorProto.EXTERNAL
        place = (
            {"location": locations[i]}
            if locations[1:]
            else {"location": locations[0], "offset": i * W.nbytes, "length": array.nbytes}
        )
        for key, value in (place | entries).items():
            tensor.external_data.add(key=key, value=str(value))
    return model.SerializeToString()


def in_code_page(name, code_page):
    """A zip whose data file's name is not flagged as UTF-8."""
    raw = name.encode(code_page)
    return zipped({"m.onnx": graph(name), "?" * len(raw): DATA}).replace(b"?" * len(raw), raw)


ZIPS = {
    "plain": zipped({"model.onnx": graph("model.onnx.data"), "model.onnx.data": DATA}, zipfile.ZIP_STORED),
    "a file for each tensor": zipped({"m.onnx": graph(*"abcd"), **dict(zip("abcd", map(bytes, (W, K, INNER, SMALL)), strict=True))}),
    "no extension": zipped({"weights": DATA, "net": graph("./weights")}),
    "macOS": zipped({
        "net/": b"", "net/.DS_Store": b"\0", "__MACOSX/net/._m.onnx": b"\0\5\26\7", "net/._m.onnx": b"\0\5\26\7",
        "net/m.onnx": graph("pés.bin"), unicodedata.normalize("NFD", "net/pés.bin"): DATA,
    }),
    "Windows": zipped({"Net\\M.ONNX": graph("data\\Weights.bin"), "Net\\DATA\\weights.BIN": DATA}),
    "exact case wins": zipped({"m.onnx": graph("W"), "w": bytes(len(DATA)), "W": DATA}),
    "unflagged UTF-8": in_code_page("größe.bin", "utf-8"),
    "unflagged folder": zipped({"??/m.onnx": graph("w"), "??/w": DATA}).replace(b"??/", "重/".encode("cp932")),
}  # fmt: skip


def assert_right(model):
    np.testing.assert_allclose(run(model, x=X, c=np.array(True))["y"], (X + K + W + SMALL) * INNER, rtol=1e-6)


@pytest.mark.parametrize("kind", ZIPS)
def test_a_zip_becomes_one_file(kind):
    model = converted(ZIPS[kind])
    assert model.onnx.weights is None
    assert_right(model)


def test_a_large_zip_keeps_a_data_file_through_a_change_of_opset(monkeypatch):
    monkeypatch.setattr(finalise, "ONE_FILE_LIMIT", W.nbytes)
    model = converted(ZIPS["plain"], opset=19)
    assert len(model.onnx.graph) < W.nbytes
    assert_right(model)


def link(name):
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (stat.S_IFLNK | 0o777) << 16
    return entry


REFUSED = {
    "no data file": (graph("net.onnx.data"), "'net.onnx.data', which was not sent.*python -m zipfile -c"),
    "not in the zip": (zipped({"m.onnx": graph(*"abcd"), "a": DATA}), r"\(and 2 more\), which is not in the zip"),
    "short": (zipped({"m.onnx": graph("w"), "w": DATA[:-1]}), "'w' has .* cut off"),
    "length": (zipped({"m.onnx": graph("w", length=8), "w": DATA}), "said to be 8 bytes"),
    "offset": (zipped({"m.onnx": graph("w", offset=-4), "w": DATA}), "offset -4"),
    "parent": (zipped({"m.onnx": graph("a/../../w"), "w": DATA}), "outside its own folder"),
    "drive": (zipped({"m.onnx": graph("C:\\w"), "w": DATA}), "outside its own folder"),
    "link": (zipped({"m.onnx": graph("w"), link("w"): DATA}), "symbolic link"),
    "two models": (zipped({"a.onnx": graph("w"), "b.onnx": graph("w"), "w": DATA}), "2 ONNX files.*'b.onnx'"),
    "checksum": (ZIPS["plain"].replace(W.tobytes()[:8], bytes(8)), "'model.onnx.data' is damaged"),
    "cp932": (in_code_page("重み.bin", "cp932"), "'重み.bin'.*not UTF-8.*python -m zipfile -c"),
    "cp437": (in_code_page("größe.bin", "cp437"), "not UTF-8"),
    "ambiguous case": (
        zipped({"m.onnx": graph("Ab"), "ab": DATA, "AB": bytes(len(DATA))}),
        "several of the zip's entries",
    ),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_an_incomplete_or_ambiguous_zip_is_refused(kind):
    file, words = REFUSED[kind]
    with pytest.raises(GraphferryError, match=words) as raised:
        converted(file)
    assert raised.value.code == Code.INVALID_MODEL


def test_a_file_on_this_machine_is_never_read(tmp_path, monkeypatch):
    (tmp_path / "w").write_bytes(DATA)
    monkeypatch.chdir(tmp_path)
    for location in ("w", str(tmp_path / "w"), "#0"):
        for file in (graph(location), zipped({"m.onnx": graph(location)})):
            with pytest.raises(GraphferryError, match=r"separate data file|outside its own folder"):
                converted(file)
