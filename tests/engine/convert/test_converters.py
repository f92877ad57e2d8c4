"""Runs small tasks that misbehave in real converter processes."""

import asyncio
import os
from contextlib import suppress

import numpy as np
import orjson
import psutil
import pytest

from engine.convert.service.converters import Converters
from engine.convert.service.validate_artifacts import check_build, check_folder
from engine.errors import GraphferryError
from engine.options import Options
from engine.sandbox.platform import unconfined_reason
from engine.settings import EngineSettings
from engine.store.checksums import file_sha256
from engine.store.folder import BuildSpec, ModelFolder
from tests.app.processes import eventually, is_gone
from tests.support.models import one_node
from tests.support.onnx_models import zipped

TASKS = """
import os, time

def echo(source, output, text):
    (output / "echo").write_text(text + os.environ.get("SOME_SECRET", ""))

def read(source, output, path):
    open(path).close()

def linger(source, output):
    os.fork()
    os.fork()
    (output / str(os.getpid())).touch()
    time.sleep(600)

def write(source, output, count, size, seconds):
    for number in range(count):
        (output / str(number)).write_bytes(bytes(size))
    time.sleep(seconds)

def convert_as_if_large(source, output):
    from engine.convert.build import build
    from engine.passes import finalise
    finalise.ONE_FILE_LIMIT = 1
    build(source, output)

def hide(source, output):
    os.chdir(output)
    for _ in range(30):  # past the longest path
        os.mkdir("a" * 200)
        os.chdir("a" * 200)
    time.sleep(600)

def allocate(source, output):
    bytearray(600 << 20)
"""


@pytest.fixture(scope="module")
def converting(tmp_path_factory):
    """An event loop runner, and converters that can import `tasks` as if it were an installed library."""
    library = tmp_path_factory.mktemp("library")
    (library / "tasks.py").write_text(TASKS)
    (library / "tasks-1.dist-info").mkdir()
    converters = Converters(
        EngineSettings(
            conversions=1, converter_idle=600, max_conversion_queue=1, process_memory_mb=512, max_build_mb=2
        ),
        library / "memo",
    )
    with asyncio.Runner() as runner:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(library))
            patch.setenv("SOME_SECRET", "secret")
            runner.run(converters.warm())
        yield runner, converters
        converters.stop()


@pytest.fixture
def task(converting, tmp_path):
    (tmp_path / "source").mkdir()

    def start(name, *arguments, output="output"):
        return converting[1].run_task(f"tasks:{name}", tmp_path / "source", tmp_path / output, *arguments)

    return start


async def lingering(task, output):
    running = asyncio.create_task(task("linger"))
    pids = await asyncio.to_thread(eventually, lambda: len(found := list(output.glob("*"))) == 4 and found)
    return running, [psutil.Process(int(path.name)) for path in pids]


def test_a_task_gets_its_arguments_and_no_secret(converting, task, tmp_path):
    converting[0].run(task("echo", "hello"))
    assert (tmp_path / "output/echo").read_text() == "hello"


@pytest.mark.skipif(bool(unconfined_reason(EngineSettings())), reason="this platform cannot confine")
def test_a_task_is_confined(converting, task, tmp_path):
    (tmp_path / "other").touch()
    with pytest.raises(GraphferryError, match="Permission denied"):
        converting[0].run(task("read", str(tmp_path / "other")))


def test_a_model_with_a_data_file_converts_while_confined(converting, task, tmp_path):
    folder = ModelFolder(tmp_path / "source")
    folder.source.write_bytes(zipped({"m.onnx": one_node("Add", "float32", [2000], np.ones(2000, np.float32))}))
    folder.write_request(BuildSpec(file_sha256(folder.source), [], Options()))
    converting[0].run(task("convert_as_if_large"))
    check_build(tmp_path / "output")
    assert {path.name for path in (tmp_path / "output").iterdir()} - {"probes", "cuda.onnx"} == {"model.json", "model.onnx", "model.onnx.data"}  # fmt: skip


@pytest.mark.parametrize(
    ("arguments", "setting"),
    [
        (("write", 1, 3 << 20, 0), "--max-build-mb"),
        (("write", 3, 1 << 20, 0), "--max-build-mb"),
        (("write", 3, 1 << 20, 600), "--max-build-mb"),
        (("allocate",), "--process-memory-mb"),
    ],
)
def test_a_limit_names_its_setting(converting, task, arguments, setting):
    with pytest.raises(GraphferryError, match=setting) as raised:
        converting[0].run(task(*arguments))
    assert raised.value.code == "limit_exceeded"


def test_files_that_cannot_be_counted_end_a_converter(converting, task):
    with pytest.raises(GraphferryError, match="a folder that cannot be read"):
        converting[0].run(task("hide"))


def test_the_queue_is_bounded_and_cancelling_kills_a_converter_with_its_forks(converting, task, tmp_path):
    async def scenario():
        running, processes = await lingering(task, tmp_path / "output")
        waiting = asyncio.create_task(task("echo", "later", output="second"))
        await asyncio.sleep(0)
        with pytest.raises(GraphferryError, match="--max-conversion-queue") as raised:
            await task("echo", "never", output="third")
        assert raised.value.code == "overloaded"
        running.cancel()
        with suppress(asyncio.CancelledError):
            await running
        assert not any(process.is_running() for process in processes)
        await waiting

    converting[0].run(scenario())


def test_forks_end_even_if_the_forkserver_is_killed(converting, task, tmp_path):
    async def scenario():
        running, processes = await lingering(task, tmp_path / "output")
        psutil.Process(os.getpgid(processes[0].pid)).parent().kill()
        with pytest.raises(GraphferryError, match="was stopped"):
            await running
        eventually(lambda: all(map(is_gone, processes)))

    converting[0].run(scenario())


LEFT = {
    "symbolic link": lambda build, other: (build / "model.json").symlink_to(other),
    "link to a folder": lambda build, other: (build / "cpu-0").symlink_to(other.parent),
    "hard link": lambda build, other: os.link(other, build / "model.onnx"),
    "FIFO": lambda build, other: os.mkfifo(build / "error.json"),
    "unreadable file": lambda build, other: (build / "model.onnx").touch(0),
    "many files": lambda build, other: [(build / str(number)).touch() for number in range(300)],
    "cut-off error": lambda build, other: (build / "error.json").write_text('{"code": '),
    "error as a list": lambda build, other: (build / "error.json").write_text("[]"),
    "error with a status": lambda build, other: (build / "error.json").write_text('{"code": "bad_request", "detail": "", "status": 200}'),
    "huge error": lambda build, other: (build / "error.json").write_bytes(bytes(5 << 20)),
}  # fmt: skip


@pytest.mark.parametrize("kind", LEFT)
def test_what_a_converter_leaves_is_checked(tmp_path, kind):
    (build := tmp_path / "build").mkdir()
    (other := tmp_path / "other").touch()
    check_folder(build, EngineSettings())
    LEFT[kind](build, other)
    with pytest.raises(GraphferryError, match="The conversion left") as raised:
        check_folder(build, EngineSettings())
    assert raised.value.code == "invalid_model"


def test_a_description_must_be_valid(tmp_path):
    port = {"name": "x", "dtype": "float32", "shape": [1]}
    sound = {"runtime": "torch", "revision": "", "source": {"format": "pt2"}, "inputs": [port], "outputs": [], "graph": {"nodes": []}, "batching": {"possible": False}}  # fmt: skip
    (tmp_path / "model.json").write_bytes(orjson.dumps(sound))
    check_build(tmp_path)
    changes = [{"runtime": "onnxruntime"}, {"id": "0" * 16}, {"inputs": [port | {"shape": [[]]}]}, {"graph": {"nodes": [1]}}, {"warnings": [{"code": 1}]}]  # fmt: skip
    texts = [orjson.dumps(sound | change) for change in (*changes, *({key: None} for key in sound))]
    for text in (*texts, b"", b"[]", orjson.dumps(sound)[:-1] + b',"a":' + b"[" * 300 + b"]" * 300 + b"}"):
        (tmp_path / "model.json").write_bytes(text)
        with pytest.raises(GraphferryError, match="no sound description"):
            check_build(tmp_path)
