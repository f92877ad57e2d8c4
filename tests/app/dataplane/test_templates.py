"""A handler with templates must answer every body exactly as one without them."""

import json
import random
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx.parser
import pytest
import tritonclient.http as triton

from app.dataplane.codecs.oip_tensors import DATATYPES
from app.dataplane.handler import DataPlane, InferenceHandler
from app.dataplane.types import RequestMeta
from app.settings import HttpLimits
from engine.errors import GraphferryError
from engine.scheduler.types import InferResult, Servable
from engine.store.reader import StoredModel
from engine.tensors.json_in import STRUCT_FORMATS
from engine.tensors.ports import TensorSpec
from tests.support.fuzz.decoding import comparable
from tests.support.service import decode, succeeded

FORMS = ("nested", "typed", "v2", "binary", "mixed")
DTYPES = (*STRUCT_FORMATS, "bool")
SPACINGS = ({}, {"separators": (",", ":")}, {"indent": 1}, {"indent": 0, "separators": (" , ", " : ")})
TOKENS = [
    "0", "1", "2", "-1", "-0", "-0.0", "1.0", "1.5", "1e2", "1e-50", "128", "256", "65519.9", "65520", "3.4028235e38",
    "3.5e38", "1e400", "2147483648", "9007199254740993", "9007199254740993.0", str(2**63), str(-(2**63) - 1), str(2**64),
    "1" + "0" * 400, "true", "false", "null", '"NaN"', "NaN", "-Infinity", '"1"', "[1]", "[]", "{}", "", "1, 0", "01",
    "1],[0", '1], "shape": [2', '1], "data": [1', '1, "a": 1', '"]"',
]  # fmt: skip
IDS = ["", "7", "%b", "a b", "é", 'a"b', "a\\b", "[1]", "\0", "x" * 300]


def stored(model_id, specs):
    return StoredModel(model_id, Path(), "", specs, specs, Servable(model_id, "onnxruntime", {}, 0, batchable=True))


class Frontend:
    """A data plane whose model gives back its inputs, with one handler for each `RequestMeta`."""

    def __init__(self, specs):
        self.model, self.changes, self.handlers, self.codec_calls = stored("first", specs), [0], {}, 0
        self.alter = lambda result: result
        self.plane = DataPlane(self, self, HttpLimits(), SimpleNamespace(blocks=lambda _: False))
        for name, codec in self.plane.codecs.items():
            counted = {method: self._counted(getattr(codec, method)) for method in ("decode", "encode")}
            self.plane.codecs[name] = SimpleNamespace(guess_model=codec.guess_model, **counted)

    def _counted(self, method):
        def call(*arguments):
            self.codec_calls += 1
            return method(*arguments)

        return call

    def find(self, name):
        return self.find_version(name)[0]

    def find_version(self, name):
        return (self.model if name == "m:1" else stored(name, self.model.inputs)), 1

    def submit(self, request):
        has_timeout = request.deadline < np.inf and round(request.deadline - request.arrived, 3)
        self.seen += request.model, comparable(request.inputs), request.outputs, has_timeout
        self.seen += request.layout, request.size, request.rows, request.unbatched
        request.finish(self.alter(InferResult({name: request.inputs[name] for name in request.outputs or request.inputs}, "cpu")))  # fmt: skip

    def _respond(self, reply):
        is_error = isinstance(reply, GraphferryError)
        self.seen += (reply.code, reply.detail) if is_error else (b"".join(reply.parts), reply.json_length)

    def answer(self, meta, body):
        """What the scheduler and then the client get."""
        if meta not in self.handlers:
            self.handlers[meta] = InferenceHandler(self.plane, meta, SimpleNamespace(request_id=b""), self._respond)
        self.seen = []
        self.handlers[meta].start(body)
        return self.seen


class Pair:
    def __init__(self, specs):
        self.quick, self.general = Frontend(specs), Frontend(specs)
        self.general.model = self.quick.model
        self.general.plane.templates.kind_of = lambda *_: None

    def check(self, meta, body):
        """Returns whether templates alone answered."""
        self.quick.codec_calls = 0
        assert self.quick.answer(meta, body) == self.general.answer(meta, body), body
        return not self.quick.codec_calls

    def teach(self, meta, body):
        return [self.check(meta, body) for _ in range(10)][-1]


def values_of(generator, dtype, shape):
    if dtype == "bool" or "float" in dtype:
        normal = generator.standard_normal(shape)
        return np.asarray(normal > 0 if dtype == "bool" else normal, dtype)
    return np.asarray(generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))


def request_of(form, arrays, spacing, request_id=None):
    if form in ("nested", "typed"):
        typed = {name: {"dtype": a.dtype.name, "shape": a.shape, "data": a.ravel().tolist()} for name, a in arrays.items()}  # fmt: skip
        inputs = typed if form == "typed" else {name: array.tolist() for name, array in arrays.items()}
        return RequestMeta("json"), json.dumps({"model": "m:1", "inputs": inputs}, **spacing).encode()
    entries, binary = [], b""
    for position, (name, array) in enumerate(arrays.items()):
        entries.append({"name": name, "shape": array.shape, "datatype": DATATYPES[array.dtype.name]})
        if form == "binary" or (form == "mixed" and position % 2 == 0):
            entries[-1]["parameters"], binary = {"binary_data_size": array.nbytes}, binary + array.tobytes()
        else:
            entries[-1]["data"] = array.ravel().tolist()
    outputs = [{"name": name, "parameters": {"binary_data": "data" not in entry}} for name, entry in zip(sorted(arrays), entries, strict=True)]  # fmt: skip
    request = ({} if request_id is None else {"id": request_id}) | {"inputs": entries, "outputs": outputs}
    text = json.dumps(request, **spacing).encode()
    return RequestMeta("oip", "m:1", None, str(len(text)) if binary else None), text + binary


def edits(choose, meta, body):
    """Bodies in which one value, or one byte, is another."""
    end = int(meta.json_length or len(body))
    text, binary = body[:end], body[end:]
    values = list(re.finditer(rb"-?\d[-+.\de]*|true|false", text))
    for token in TOKENS:
        start, stop = choose.choice(values).span()
        other = text[:start] + token.encode() + text[stop:]
        yield meta, other + binary
        if binary:
            yield meta._replace(json_length=str(len(other))), other + binary
    for _ in range(40):
        at = choose.randrange(len(body) + 1)
        yield meta, body[:at] + choose.choice([b"", *(bytes([byte]) for byte in b'\0\1\2\xff 1,[]{}":\\')]) + body[at + choose.randrange(2) :]  # fmt: skip


@pytest.mark.parametrize("seed", range(60))
def test_any_model_and_form(seed):
    choose, generator = random.Random(seed), np.random.default_rng(seed)
    form, spacing, has_id = FORMS[seed % len(FORMS)], choose.choice(SPACINGS), choose.random() < 0.5
    dtypes = [DTYPES[seed % len(DTYPES)], *choose.choices(DTYPES, k=choose.randrange(3))]
    shapes = choose.choices([(), ("n",), ("n", 2), ("n", "m"), ("n", "m", 2)], k=len(dtypes))
    specs = [TensorSpec(*each) for each in zip(("a", "b.0", "c%"), dtypes, shapes, strict=False)]
    pair, order = Pair(specs), choose.sample(specs, len(specs))

    def request(sizes, request_id):
        shapes = {spec.name: [sizes.get(axis, axis) for axis in spec.shape] for spec in order}
        arrays = {spec.name: values_of(generator, spec.dtype, shapes[spec.name]) for spec in order}
        return request_of(form, arrays, spacing, request_id if has_id else None)

    all_sizes = [{"n": 1, "m": 1}, {"n": 1, "m": 4}, {"n": 3, "m": 2}]
    for sizes in all_sizes:
        pair.teach(*request(sizes, "id-00"))
    for number in range(10, 22):
        # A mixed body's header has the JSON's length, which changes with the values. Each length has its own template.
        is_quick = (pair.teach if form == "mixed" else pair.check)(*request(all_sizes[number % 3], f"id-{number}"))
        assert is_quick or ("float16" in dtypes and pair.quick.codec_calls == 1)  # the codec writes float16
    for request_id in IDS:
        pair.check(*request(all_sizes[0], request_id))
    for sizes in all_sizes:
        for other in edits(choose, *request(sizes, "id-00")):
            pair.check(*other)


SPECS = [TensorSpec("a", "int64", ("n", "m")), TensorSpec("b", "float32", ("n", 2))]
ARRAYS = {"a": np.array([[1, 2], [3, 4]]), "b": np.array([[1, 2], [3, 4]], np.float32)}
A, B = '{"name":"a","datatype":"INT64","shape":[1,1],"data":[@]}', '{"name":"b","datatype":"FP32","shape":[1,2],"data":[1,@]}'  # fmt: skip


@pytest.mark.parametrize(
    ("codec", "text"),
    [
        ("json", '{"model":"m:1","inputs":{"a":[[@]],"a":[[1]],"b":[[1,2]]}}'),
        ("json", '{"model":"m:1","inputs":{"a":[[1]],"b":[[1,2]],"a":[[@]]}}'),
        ("json", '{"model":"m:1","inputs":{"a":[[1]],"b":[[1,2]]},"timeout":@,"outputs":["b"]}'),
        ("json", '{"model":"m:1","inputs":{"a":[[1]],"b":[[1,2]]},"timeout" : @}'),
        ("json", '{"model":"m:1","inputs":{"a":{"data":[1],"shape"  :[1,@]},"b":[[1,"NaN"]]}}'),
        ("json", '{"model":"m:1","inputs":{"a":{"data":[1,@],"shape":[-1,2]},"b":[["NaN",@]]}}'),
        ("json", '{"model":"m:@,[@]","inputs":{"a":[[1]],"b":[[1,2]]}}'),
        ("json", '\ufeff{"model":"m:1","inputs":{"a":[[@]],"b":[[1,@]]}}\r\n'),
        ("oip", f'{{"id":"x@","inputs":[{A},{B}],"id":"x1"}}'),
        ("oip", f'{{"id":"x@","inputs":[{A},{B}],"id":"x10"}}'),
        ("oip", f'{{"parameters":{{"id":"x@"}},"inputs":[{A},{B}],"id":"x1"}}'),
        ("oip", f'{{"id":"[@]","inputs":[{A},{B}],"parameters":{{"timeout":@,"other":[@]}}}}'),
        ("oip", f'{{"inputs":[{A},{B}],"outputs":[{{"name":"b","parameters":{{"classification":@}}}}]}}'),
    ],
)
def test_numbers_and_ids_that_are_not_what_they_seem(codec, text):
    pair, meta = Pair(SPECS), RequestMeta(codec, "m:1")
    for value in ("1", "2", "0", "3", "1"):
        pair.teach(meta, text.replace("@", value).encode())


@pytest.mark.parametrize("form", FORMS)
def test_tied_axes_and_ranks_are_still_checked(form):
    pair = Pair(SPECS)
    assert pair.teach(*request_of(form, ARRAYS, {}))
    for shape in ((1, 4), (4, 1), (4,), (2, 2, 1)):
        assert not pair.teach(*request_of(form, ARRAYS | {"a": ARRAYS["a"].reshape(shape)}, {}))


@pytest.mark.parametrize("form", FORMS)
def test_a_model_that_is_replaced(form):
    pair, request = Pair(SPECS), request_of(form, ARRAYS, {})
    for specs in (SPECS, SPECS, [replace(SPECS[0], dtype="int8"), SPECS[1]], SPECS[:1]):
        pair.quick.model = pair.general.model = stored(f"build {pair.quick.changes}", specs)
        pair.quick.changes[0] += 1
        assert not pair.check(*request)
        assert pair.teach(*request) or specs is not SPECS


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("b", "device"),
    [
        (np.array([[np.nan, np.inf], [-np.inf, 0]], np.float32), "cpu"),
        (ARRAYS["b"].T, "cpu"),
        (ARRAYS["b"].reshape(1, 4), "cpu"),
        (ARRAYS["b"].astype(np.int32), "cpu"),
        (ARRAYS["b"], "cuda:0"),
        (None, "cpu"),
    ],
)
def test_results_that_differ_from_the_first(form, b, device):
    pair, request = Pair(SPECS), request_of(form, ARRAYS, {})
    assert pair.teach(*request)
    pair.quick.alter = pair.general.alter = lambda result: InferResult(result.outputs | {"b": b}, device)
    pair.check(*request)


def test_real_clients_with_changing_sizes_and_a_new_version(service):
    graph = """<ir_version: 10, opset_import: ["": 21]>
        g (int64[n, m] ids, float[n, 2] x) => (int64[n, m] moved, bool[n, 2] positive) {
            step = Constant <value = int64 {%d}> ()
            zero = Constant <value = float {0}> ()
            moved = Add(ids, step)
            positive = Greater(x, zero)
        }"""
    generator = np.random.default_rng(0)
    with triton.InferenceServerClient(service.url.removeprefix("http://")) as client:
        for step in (1, 2):
            succeeded(service.convert(onnx.parser.parse_model(graph % step).SerializeToString(), name="templated"))
            for number in range(100, 124):
                ids, x = generator.integers(2**62, size=(2, 1 + number % 2)), values_of(generator, "float32", (2, 2))
                expected = [(ids + step).tolist(), (x > 0).tolist()]
                body = {"model": "templated", "inputs": {"ids": ids.tolist(), "x": x.tolist()}}
                outputs = succeeded(service.client.post("/infer", json=body))["outputs"]
                assert [decode(tensor).tolist() for tensor in outputs.values()] == expected
                for is_binary in (False, True):
                    inputs = [
                        triton.InferInput(name, array.shape, DATATYPES[array.dtype.name]).set_data_from_numpy(array, is_binary)
                        for name, array in (("ids", ids), ("x", x))
                    ]  # fmt: skip
                    wanted = [triton.InferRequestedOutput(name, is_binary) for name in outputs]
                    result = client.infer("templated", inputs, outputs=wanted, request_id=str(number))
                    assert [result.as_numpy(name).tolist() for name in outputs] == expected
                    assert result.get_response()["id"] == str(number)
