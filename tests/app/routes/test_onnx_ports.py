"""Each kind of input and output that an ONNX upload may have, over HTTP."""

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import DictionaryType, FloatTensorType, StringTensorType
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tests.support.onnx_models import parsed, zipped
from tests.support.parity import refusal
from tests.support.service import succeeded

LABELS = ["cat", "dög", "cat", "dög"]


def infer(service, model, inputs, **more):
    return succeeded(service.client.post("/infer", json={"model": model["id"], "inputs": inputs, **more}))["outputs"]


@pytest.mark.parametrize(
    ("steps", "samples", "kind"),
    [
        ([StandardScaler(), RandomForestClassifier(3, random_state=0)], [[0, 1], [2, 3], [0.5, 1], [4, 2]], FloatTensorType([None, 2])),
        ([TfidfVectorizer(), LogisticRegression()], ["The Cat purrs", "a dog barks", "cat naps", "DOG runs"], StringTensorType([None])),
        ([DictVectorizer(), LogisticRegression()], [{"a": 1.0}, {"b": 2.0}, {"a": 3.0}, {"b": 1.0}], DictionaryType(StringTensorType([1]), FloatTensorType([1]))),
    ],
    ids=["forest", "text", "dicts"],
)  # fmt: skip
def test_a_scikit_learn_classifier(service, steps, samples, kind):
    pipeline = make_pipeline(*steps).fit(samples, LABELS)
    file = to_onnx(pipeline, initial_types=[("X", kind)]).SerializeToString()
    model = succeeded(service.convert(file, signature=[{"name": "rows"}]))
    assert model["outputs"][1] == {"name": "output_probability", "dtype": "float32", "shape": None, "kind": "sequence", "key": "string"}  # fmt: skip
    samples = samples[:1] if isinstance(kind, DictionaryType) else samples
    outputs = infer(service, model, {"rows": samples[0] if isinstance(kind, DictionaryType) else samples})
    assert outputs["output_label"]["data"] == pipeline.predict(samples).tolist()
    scores = [[row[label] for label in pipeline.classes_] for row in outputs["output_probability"]]
    np.testing.assert_allclose(scores, pipeline.predict_proba(samples), atol=1e-6)
    onnx.checker.check_model(service.client.get(f"/models/{model['id']}/onnx").content, full_check=True)


def test_narrow_dtypes_mix_with_strings_and_sequences(service):
    file = parsed(
        """(int4[n] a, uint2[3] b, float8e5m2 c, bfloat16[m] d, string[1] s, seq(float[?]) q)
        => (int4[n] a2, uint4[3] b2, float8e4m3fn c2, bfloat16[m] d2, string[1] s2, seq(float[?]) q2) {
            f = Cast <to = 1> (a)  g = Neg(f)  a2 = Cast <to = 22> (g)  b2 = Cast <to = 21> (b)  c2 = Cast <to = 17> (c)
            d2 = Mul(d, d)  s2 = StringConcat(s, s)  q2 = SequenceInsert(q, f)
        }""",
        25,
    )
    model = succeeded(service.convert(zipped({"mixed.onnx": file})))
    inputs = {"a": [-7, 0, 5], "b": [3, 0, 2], "c": -1.5, "d": [1.5, "Infinity"], "s": ["é"], "q": []}
    outputs = infer(service, model, inputs)
    assert [item["data"] for item in outputs.pop("q2")] == [[-7, 0, 5]]
    assert [(tensor["dtype"], tensor["data"]) for tensor in outputs.values()] == [
        ("int4", [7, 0, -5]), ("uint4", [3, 0, 2]), ("float8e4m3fn", -1.5), ("bfloat16", [2.25, "Infinity"]), ("string", ["éé"]),
    ]  # fmt: skip
    assert infer(service, model, inputs | {"a": []}, outputs=["a2"]) == {
        "a2": {"dtype": "int4", "shape": [0], "data": []}
    }
    reply = service.client.post("/infer", json={"model": model["id"], "inputs": inputs | {"a": [8]}})
    assert "from -8 to 7" in refusal(reply, 422, "invalid_input")


@pytest.mark.parametrize("rows", [1, 3000], ids=["small body", "large body"])
def test_an_optional_input_takes_what_a_reply_gave(service, rows):
    file = parsed("""(float[n] x, optional(float[a,b,2]) t, optional(seq(int64[?,2])) q)
        => (float[n] y, optional(float[a,b,2]) t2, optional(seq(int64[?,2])) q2) { y = Neg(x)  t2 = Identity(t)  q2 = Identity(q) }""")  # fmt: skip
    model, x = succeeded(service.convert(file)), [0.5] * rows
    assert model["inputs"][1:] == [
        {"name": "t", "dtype": "float32", "shape": ["a", "b", 2], "optional": True},
        {"name": "q", "dtype": "int64", "shape": [None, 2], "kind": "sequence", "optional": True},
    ]
    assert list(infer(service, model, x).values())[1:] == [None, None]
    for t, q, shapes in [(None, [], []), ([[], []], [[], [[2**62, 1]]], [[0, 2], [1, 2]]), ([[["NaN", 1]]], None, [])]:
        first = infer(service, model, {"x": x, "t": t, "q": q})
        assert (first["t2"] and first["t2"]["data"], first["q2"] is None) == (t, q is None)
        assert [item["shape"] for item in first["q2"] or ()] == shapes
        assert infer(service, model, {"x": x, "t": first["t2"], "q": first["q2"]}) == first
