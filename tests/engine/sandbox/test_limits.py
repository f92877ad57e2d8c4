"""Uploads of each format at and past each limit, converted in this process."""

import contextvars
import io
import zipfile

import onnx
import pytest
import torch
from onnx import helper

from engine.errors import GraphferryError
from engine.options import parse_signature
from engine.sandbox.limits import current_settings
from engine.settings import EngineSettings
from engine.tensors.protobuf import field
from tests.support.models import from_source, mlp_file
from tests.support.onnx_models import converted, parsed, zipped

LIMITS = EngineSettings(max_expanded_mb=1, max_entries=40, max_nodes=30, max_nesting=2)
SIGNATURE = parse_signature([{"dtype": "float32", "shape": [2]}])


def limited(file, settings=LIMITS):
    context = contextvars.copy_context()
    context.run(current_settings.set, settings)
    return context.run(converted, file, signature=SIGNATURE)


def with_entries(file, entries):
    with zipfile.ZipFile(io.BytesIO(file)) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        own = {name: archive.read(name) for name in archive.namelist()}
    return zipped(own | {name.format(folder): content for name, content in entries.items()})


def program(function):
    file = io.BytesIO()
    module = type("Program", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()
    torch.export.save(torch.export.export(module, (torch.ones(2),)), file)
    return file.getvalue()


def onnx_chain(length):
    return parsed(
        f"(float[2] v0) => (float[2] v{length}) {{{' '.join(f'v{i + 1} = Neg(v{i})' for i in range(length))}}}"
    )


def onnx_nest(depth):
    body = "r0 = Neg(x)"
    for i in range(depth):
        body = f"r{i + 1} = If(c) <then_branch = t () => (float[2] r{i}) {{{body}}}, else_branch = e () => (float[2] e{i}) {{e{i} = Abs(x)}}>"
    return parsed(f"(float[2] x, bool c) => (float[2] r{depth}) {{{body}}}")


def onnx_beyond_protobuf():
    graph = b""
    for _ in range(200):
        graph = field(1, field(5, field(6, graph)))
    return field(1, 10) + field(7, graph)


def onnx_calls(depth, last="Neg"):
    """Each function calls the next twice."""
    model = onnx.load_from_string(parsed("(float[2] x) => (float[2] y) {y = own.f0(x)}", domains=', "own": 1'))
    for i in range(depth):
        op = f"f{i + 1}" if i + 1 < depth else last
        nodes = [helper.make_node(op, [a], [b], domain="" if op == "Neg" else "own") for a, b in ("xh", "hy")]
        model.functions.append(helper.make_function("own", f"f{i}", ["x"], ["y"], nodes, model.opset_import))
    return model.SerializeToString()


def script_nest(depth):
    lines = [f"{'    ' * i}if bool(x.sum() > {i}):" for i in range(depth)]
    return from_source("\n".join([*lines, f"{'    ' * depth}x = -x", "return x"]))


def script_calls(depth):
    """Edited as text, since saving a module of such methods would inline them."""
    methods = [
        f"  def f{i}(self: {{0}}, x: Tensor) -> Tensor:\n    return (self).f{i + 1}((self).f{i + 1}(x, ), )\n"
        for i in range(depth)
    ]
    last = f"  def f{depth}(self: {{0}}, x: Tensor) -> Tensor:\n    return torch.neg(x)\n"
    return edited(lambda code: code + "".join([*methods, last]).format(code.partition("self: ")[2].partition(",")[0]))


def edited(edit):
    file = from_source("return torch.neg(x)")
    with zipfile.ZipFile(io.BytesIO(file)) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".py"))
        return with_entries(file, {name: edit(archive.read(name).decode())})


def negated(x, times):
    for _ in range(times):
        x = -x
    return x


def program_nest(x, depth):
    return torch.cond(x.sum() > 0, lambda x: program_nest(x, depth - 1), lambda x: x + 1, (x,)) if depth else -x


ARCHIVES = {"TorchScript": lambda: from_source("return -x"), "pt2": lambda: program(torch.neg), "ONNX": lambda: zipped({"m/m.onnx": onnx_chain(1)})}  # fmt: skip
ADDITIONS = [
    ({f"{{}}/extra/{i}": b"" for i in range(40)}, "limit_exceeded", "--max-entries"),
    ({"{}/extra/zeros": bytes(2 << 20)}, "too_large", "--max-expanded-mb"),
    *(({name: b""}, "invalid_model", "outside its own folder") for name in ("{}/../../x", "/x", "..\\x", "C:/x")),
]


@pytest.mark.parametrize("kind", ARCHIVES)
def test_archives(kind):
    file = ARCHIVES[kind]()
    assert limited(with_entries(file, {"{}/extra/small": bytes(1000)})).onnx
    for entries, code, words in ADDITIONS:
        with pytest.raises(GraphferryError, match=words) as raised:
            limited(with_entries(file, entries))
        assert raised.value.code == code


PAST = {
    "ONNX nodes": (lambda: onnx_chain(31), "--max-nodes"),
    "ONNX functions": (lambda: onnx_calls(60), "--max-nodes"),
    "ONNX nesting": (lambda: onnx_nest(3), "--max-nesting"),
    "ONNX past protobuf's depth": (onnx_beyond_protobuf, "nest deeper"),
    "TorchScript nodes": (lambda: from_source("x = -x\n" * 31 + "return x"), "--max-nodes"),
    "TorchScript calls": (lambda: script_calls(60), "--max-nodes"),
    "TorchScript nesting": (lambda: script_nest(3), "--max-nesting"),
    "pt2 nodes": (lambda: program(lambda x: negated(x, 31)), "--max-nodes"),
}


@pytest.mark.parametrize("kind", PAST)
def test_a_graph_past_a_limit_is_refused(kind):
    make, words = PAST[kind]
    with pytest.raises(GraphferryError, match=words) as raised:
        limited(make())
    assert raised.value.code == "limit_exceeded"


def test_a_programs_nesting_is_limited():
    with pytest.raises(GraphferryError, match="--max-nesting"):
        limited(program(lambda x: program_nest(x, 1)), EngineSettings(max_nesting=0))


def test_a_graph_at_a_limit_converts():
    for file in (onnx_chain(30), onnx_calls(3), onnx_nest(2), script_nest(2)):
        assert limited(file).onnx
    assert converted(mlp_file()).onnx


def test_a_function_that_calls_itself_is_invalid():
    with pytest.raises(GraphferryError, match="calls itself"):
        limited(onnx_calls(2, last="f0"))


def test_operators_that_reach_outside_are_refused(tmp_path):
    target = tmp_path / "written"
    files = {
        "aten::save": edited(lambda code: code.replace("return", f'torch.save (x, "{target}")\n    return')),
        "aten::from_file": from_source(f'return x + torch.from_file("{target}", True, 2)'),
        "com.microsoft::EPContext": parsed("(float[2] x) => (float[2] y) {y = com.microsoft.EPContext(x)}", domains=', "com.microsoft": 1'),
        "my.ops::InAFunction": parsed(
            """(float[2] x, bool c) => (float[2] y) {y = own.F(x, c)}
            <domain: "own", opset_import: ["" : 21, "my.ops" : 1]> F (x, c) => (y) {
                y = If(c) <then_branch = a () => (float[2] p) {p = my.ops.InAFunction(x)}, else_branch = b () => (float[2] q) {q = Neg(x)}>
            }""", domains=', "own": 1, "my.ops": 1'),
        "com.microsoft::Snpe": parsed(
            """(float[2] x) => (float[2] y) {y = com.microsoft.Snpe(x)}
            <domain: "com.microsoft", opset_import: ["" : 21]> Snpe (x) => (y) {y = Neg(x)}""", domains=', "com.microsoft": 1'),
    }  # fmt: skip
    for operator, file in files.items():
        with pytest.raises(GraphferryError) as raised:
            limited(file)
        assert [entry["op"] for entry in raised.value.extra["unsupported"]] == [operator]
    assert not target.exists()
