"""The parts that need no Ray."""

import asyncio
import hashlib
import os
import random
import socket
import subprocess
import sys
from argparse import ArgumentTypeError
from functools import partial

import pytest

from engine.cluster.autoscaling import Demand
from engine.cluster.discovery import NodeInfo, resource_requests
from engine.cluster.on_node.cache import FileCache
from engine.cluster.transport.files import PIECE, fetch, place_in
from engine.cluster.transport.rpc import LostError, Peer
from engine.cluster.transport.stream import MAX_CHUNK_BYTES, StreamEnd, socket_pair
from engine.errors import GraphferryError
from engine.process import ipc
from engine.settings import EngineSettings, parse_ray_address

CPU, GPU = {"CPU": 1}, {"GPU": 1, "CPU": 4}


def test_addresses_as_people_type_them():
    typed = {" head:6380 ": "head:6380", "10.0.0.7": "10.0.0.7:6379", "[::1]:7/": "[::1]:7", "Auto": "auto"}
    assert {text: parse_ray_address(text) for text in typed} == typed
    for text in ("ray://head:10001", "http://head:8265", "local", "head:70000", "head:", "--head", ""):
        with pytest.raises(ArgumentTypeError, match="HOST:PORT"):
            parse_ray_address(text)


@pytest.mark.parametrize(
    ("prelude", "flags", "words"),
    [("sys.modules['ray'] = None", [], "pip install '.[ray]'"), ("", ["--device", "cuda:0,1"], "Ray assigns the GPUs")],
)  # fmt: skip
def test_reasons_not_to_start(tmp_path, prelude, flags, words):
    program = f"import sys\n{prelude}\nfrom app.cli import main\nmain()"
    arguments = ["serve", "--port", "0", "--data-dir", tmp_path, "--ray", "auto", *flags]
    finished = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True, check=False)
    assert finished.returncode == 1
    assert words in finished.stderr
    assert "Traceback" not in finished.stderr


@pytest.mark.parametrize(
    ("cpus", "gpus", "settings", "expected"),
    [
        (2, 0, {}, [(CPU, 1, 1)] * 2),
        (64, 0, {}, [({"CPU": 4}, 4, 1)] * 16),
        (8, 0, {"workers": 2}, [({"CPU": 4}, 4, 1)] * 2),
        (2, 0, {"workers": 3}, [(CPU, 1, 2), (CPU, 1, 1)]),
        (8, 2, {}, [(GPU, 4, 1)] * 2),
        (8, 2, {"workers": 4}, [(GPU, 2, 2)] * 2),
        (0, 1, {}, [({"GPU": 1, "CPU": 0}, 1, 1)]),
        (1, 2, {"device": "cpu"}, [(CPU, 1, 1)]),
        (8, 0, {"device": "cuda"}, []),
        (0, 0, {}, []),
    ],
)
def test_a_node_is_shared_out_like_one_machine(cpus, gpus, settings, expected):
    assert resource_requests(NodeInfo("id", "address", cpus, gpus), EngineSettings(**settings)) == expected


def test_only_a_lasting_backlog_is_demand_and_it_at_most_doubles_the_cluster():
    demand, held = Demand("auto"), [CPU, GPU, GPU]
    asked = [demand.bundles(waiting, held) for waiting in (900, 0, 3, 900, 900, 900, 0)]
    assert asked == [[], [], [], [], [*held, GPU], [*held, GPU, GPU, GPU], []]
    assert (demand.bundles(0, []), Demand("cuda").bundles(0, [])) == ([GPU], [{"GPU": 1}])


def test_a_stream_is_cut_only_in_very_large_messages_and_survives_any_order_of_chunks():
    draw = random.Random(0)
    messages = [
        ipc.plain(1, 2, b"label", draw.randbytes(size))[0] for size in (0, 5, 600_000, 2 * MAX_CHUNK_BYTES + 9, 70)
    ]

    async def carry():
        (source, first), (second, sink) = socket_pair(), socket_pair()
        near, far = await StreamEnd.of(first), await StreamEnd.of(second)
        sending = asyncio.create_task(asyncio.to_thread(lambda: [*map(source.sendall, messages), source.close()]))
        chunks = []
        while chunk := await near.take():
            chunks.append(chunk)
        await sending
        for chunk in draw.sample(chunks, len(chunks)):
            far.deliver(chunk)
        far.writer.close()
        return [data for _, data in chunks], await asyncio.to_thread(sink.makefile("rb").read)

    chunks, received = asyncio.run(carry())
    assert received == b"".join(messages)
    assert max(map(len, chunks)) <= MAX_CHUNK_BYTES
    assert any(messages[2] in chunk for chunk in chunks)


def test_calls_carry_errors_and_cancellation_and_end_with_their_stream():
    async def talk():
        began, ended = asyncio.Queue(), asyncio.Queue()

        async def wait():
            began.put_nowait(None)
            try:
                await asyncio.Event().wait()
            finally:
                ended.put_nowait(None)

        async def fail():
            raise OSError(28, "No space left on device", "/a/path")

        ours, theirs = socket.socketpair()
        server, node = Peer(ours, {}), Peer(theirs, {"wait": wait, "fail": fail})
        with pytest.raises(GraphferryError, match="--ray-cache-mb"):
            await server.call("fail")
        for stop, error in ((lambda call: call.cancel(), asyncio.CancelledError), (lambda _: node.close(), LostError)):
            call = asyncio.create_task(server.call("wait"))
            await began.get()
            stop(call)
            await ended.get()
            with pytest.raises(error):
                await call

    asyncio.run(talk())


class FileSource:
    """Stands in for the server's end, and notes what it is asked for."""

    def __init__(self):
        self.contents, self.asked = {}, []

    def manifest(self, **files):
        digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
        self.contents |= {digests[name]: content for name, content in files.items()}
        return {name: (digests[name], len(content)) for name, content in files.items()}

    async def call(self, _, digest, offset):
        self.asked.append((self.contents[digest][:1], offset))
        await asyncio.sleep(0)
        return self.contents[digest][offset : offset + PIECE]


def test_a_file_travels_once_in_pieces_whatever_its_name_and_however_many_want_it(tmp_path):
    source, content = FileSource(), b"a" + os.urandom(6 * PIECE)

    async def borrow():
        cache = FileCache(tmp_path, 1 << 30, partial(fetch, source))
        manifests = [source.manifest(**{name: content, "empty": b""}) for name in ("graph", "prepared/weights")]
        return await asyncio.gather(*(cache.assemble(lease, each) for lease, each in enumerate(manifests)))

    first, second = asyncio.run(borrow())
    assert (first / "graph").read_bytes() == (second / "prepared/weights").read_bytes() == content
    assert (second / "empty").read_bytes() == b""
    assert source.asked == [(b"a", number * PIECE) for number in range(7)]


def test_the_cache_drops_the_least_recently_used_file_that_is_not_in_use(tmp_path):
    source = FileSource()

    async def borrow():
        cache = FileCache(tmp_path, 300, partial(fetch, source))
        for lease, letter in enumerate("abcbde"):
            await cache.assemble(lease, source.manifest(graph=letter.encode() * 100))
            await asyncio.sleep(0.02)  # a file's time is coarse
            if letter != "a":
                await cache.release(lease)
            yield "".join(sorted(path.read_text()[0] for path in tmp_path.glob("0/files/*")))

    async def history():
        return [kept async for kept in borrow()]

    assert asyncio.run(history()) == ["a", "ab", "abc", "abc", "abd", "ade"]
    assert FileCache(tmp_path, 300, None).root == tmp_path / "1"  # another node on the same machine


def test_a_file_that_arrives_changed_is_never_kept(tmp_path):
    source = FileSource()
    manifest = source.manifest(graph=b"right")
    source.contents = dict.fromkeys(source.contents, b"wrong")
    with pytest.raises(GraphferryError, match="changed on its way"):
        asyncio.run(FileCache(tmp_path, 300, partial(fetch, source)).assemble(1, manifest))
    assert not list(tmp_path.glob("0/files/*"))


@pytest.mark.parametrize("name", ["../up", "/absolute", "a/../../up", "", "a//b"])
def test_a_file_from_a_node_stays_in_its_folder(tmp_path, name):
    with pytest.raises(GraphferryError, match="outside its folder"):
        place_in(tmp_path, name)
