import gzip
import io
import json
import socket
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from app.http.protocol import MinDataRate, Wait
from app.settings import HttpLimits
from tests.app.clients import NATIVE, V2, V2_PATH, detail, head, reply_on
from tests.app.processes import FOREVER, eventually, is_gone
from tests.support.models import from_source
from tests.support.service import children, succeeded


def npy(shape, descr="<f4"):
    """The header alone."""
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    return file.getvalue()


def zipped(content, method=zipfile.ZIP_DEFLATED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        archive.writestr("x.npy", content)
    return file.getvalue()


def form(inputs):
    return {"url": "/infer", "files": {"model": (None, "neg"), "inputs": ("x", inputs)}}


DEEP = b"[" * 41 + b"]" * 41
ZEROS = b"[" + b"0," * 300_000 + b"0]"
PAST_A_LIMIT = [
    ("--max-body-mb", 413, {"url": "/infer", "content": bytes(3 << 20)}),
    ("--max-body-mb", 413, {"url": V2_PATH, "content": gzip.compress(bytes(3 << 20)), "headers": {"Content-Encoding": "gzip"}}),
    ("--max-body-mb", 413, form(zipped(npy((1 << 20,)) + bytes(4 << 20)))),
    ("--max-body-mb", 413, form(zipped(npy((10**12,))))),
    ("--max-body-mb", 413, form(npy((10**12,), "<U0"))),
    ("--max-upload-mb", 413, {"url": "/convert", "files": {"model": bytes(5 << 20)}}),
    ("--max-form-parts", 413, {"url": "/convert", "files": [("example", b"[1]")] * 5}),
    ("--max-tensor-mb", 413, {"url": "/infer", "json": {"model": "neg", "inputs": {"shape": [10**12], "data": [1]}}}),
    ("--max-tensor-mb", 413, {"url": "/infer", "content": NATIVE.replace(b"[1, 2]", ZEROS)}),
    ("--max-tensor-mb", 413, {"url": V2_PATH, "content": V2.replace(b"[2]", b"[1000000000000]")}),
    ("--max-tensor-mb", 413, form(npy((1 << 19,), "|i1") + bytes(1 << 19))),
    ("--max-json-depth", 400, {"url": "/infer", "content": NATIVE.replace(b"[1, 2]", DEEP)}),
    ("--max-json-depth", 400, {"url": "/infer", "content": b"[" * 1_000_000}),
    ("--max-json-depth", 400, {"url": V2_PATH, "content": V2.replace(b"[1, 2]", DEEP)}),
    ("--max-json-depth", 400, {"url": V2_PATH, "content": DEEP}),
    ("--max-json-depth", 400, {"url": "/v2/repository/index", "content": DEEP}),
    ("--max-json-depth", 400, {"url": "/convert", "files": {"model": b"m"}, "data": {"signature": DEEP.decode()}}),
    ("--max-json-depth", 400, form(DEEP)),
    ("--max-header-kb", 431, {"url": "/infer", "content": NATIVE, "headers": {"X-Long": "x" * 9000}}),
    ("--max-header-kb", 431, {"url": V2_PATH, "content": V2, "headers": {f"X-{n}": "x" for n in range(1000)}}),
    ("--max-header-kb", 431, {"url": "/infer?" + "x" * 9000}),
]  # fmt: skip


@pytest.mark.parametrize("case", range(len(PAST_A_LIMIT)))
def test_a_refusal_names_its_setting(guarded, case):
    setting, status, request = PAST_A_LIMIT[case]
    reply = guarded.client.post(**request)
    assert setting in detail(reply, status, "bad_request" if status == 400 else "too_large")
    assert ("error" in reply.json()) == request["url"].startswith("/v2")
    assert reply.headers["X-Request-ID"]


def test_what_only_looks_past_a_limit(guarded):
    assert guarded.client.post(V2_PATH, json=json.loads(V2) | {"id": '\\"[{' * 100}).status_code == 200
    assert "cut off" in detail(guarded.client.post(**form(npy((100,)))), 422, "invalid_input")
    assert "deflate" in detail(guarded.client.post(**form(zipped(npy((0,)), zipfile.ZIP_BZIP2))), 422, "invalid_input")


def test_an_oversized_or_malformed_request_is_refused_before_it_ends(guarded):
    for start, status in [(b"GET / HTTP/1.1\r\nX: " + b"x" * 9000, 431), (head("/infer", 1 << 40), 413), (b"\x16\x03\x01", 400)]:  # fmt: skip
        with guarded.connect() as connection:
            connection.sendall(start)
            assert reply_on(connection).json()["status"] == status


def test_slow_and_silent_clients_time_out_and_a_steady_one_does_not(guarded):
    def drip(start, rest, piece):
        with guarded.connect() as connection:
            connection.sendall(start)
            connection.settimeout(0.25)
            for position in range(0, len(rest), piece):
                connection.sendall(rest[position : position + piece])
                with suppress(TimeoutError):
                    connection.recv(1, socket.MSG_PEEK)
                    break
            connection.settimeout(120)
            with suppress(ConnectionError):
                return reply_on(connection)

    body, upload = NATIVE + b" " * 2400, "Content-Type: multipart/form-data; boundary=b"
    cases = [
        (b"", b"", 1, None),
        (b"", b"\r\n" * 1000, 2, None),
        (b"POST /infer HTTP/1.1\r\nX: ", b"x" * 8000, 10, "--header-timeout"),
        *[(head("/infer", len(body)), body, 1, "--body-timeout")] * 2,
        (head(V2_PATH, 100, "Connection: te"), b"", 1, "--body-timeout"),
        (head("/convert", 1000, upload), b"--b\r\n", 5, "--body-timeout"),
        (head("/infer", len(body)), body, 100, 200),
        (head("/infer", len(body), "Connection: te"), body, 100, 200),
    ]
    with ThreadPoolExecutor(len(cases)) as threads:
        for (*_, expected), reply in zip(cases, threads.map(lambda case: drip(*case[:3]), cases), strict=True):
            if isinstance(expected, str):
                assert expected in detail(reply, 408, "bad_request")
            else:
                assert (reply and reply.status_code) == expected


def test_a_client_that_reads_nothing_times_out(guarded):
    body = json.dumps({"model": "neg", "inputs": [1.2345678e-20] * 50_000}).encode()
    with guarded.connect() as connection, pytest.raises(ConnectionError):
        while True:
            connection.sendall(head("/infer", len(body)) + body)
    guarded.client.get("/healthz", headers={"X-Request-ID": "after"})
    eventually(lambda: any(line.get("request_id") == "after" for line in guarded.lines()))
    assert not [line for line in guarded.lines() if "exception" in line]


def test_a_burst_does_not_buy_a_long_silence_and_a_slow_reader_is_kept():
    for wait, positions, end in [(Wait.BODY, [0] + [10**9] * 99, 31), (Wait.RESPONSE, range(10**6, 0, -1000), None), (Wait.HEAD, range(0, 10**6, 1000), 10)]:  # fmt: skip
        data_rate = MinDataRate(HttpLimits(header_timeout=10, body_timeout=30, min_bytes_per_second=100))
        assert next((second for second, at in enumerate(positions) if data_rate.has_timed_out(wait, at)), None) == end


def test_past_the_connection_limit_only_probes_are_answered(guarded):
    def refused():
        with ExitStack() as stack:
            *_, probe, last = (stack.enter_context(guarded.connect()) for _ in range(42))
            probe.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
            last.sendall(head("/infer", len(NATIVE)) + NATIVE)
            return reply_on(probe), reply_on(last)

    probe, last = refused()
    assert probe.status_code == 200
    assert "--max-connections" in detail(last, 503, "overloaded")
    eventually(lambda: guarded.client.get("/models").is_success)


@pytest.mark.parametrize("lines", [[], ["Connection: te"]])
def test_bodies_that_are_being_read_share_a_budget(guarded, lines):
    body = NATIVE + b" " * (3 << 19)
    with ExitStack() as stack:
        connections = [stack.enter_context(guarded.connect()) for _ in range(4)]
        for connection in connections:
            connection.sendall(head("/infer", len(body), *lines) + body[:-1])
        eventually(lambda: guarded.metric("buffered_bytes") >= len(body) - 1)
        assert guarded.client.post("/infer", content=NATIVE).status_code == 200
        time.sleep(0.3)  # for the others to be read
        replies = []
        for connection in connections:
            connection.sendall(b" ")
            replies.append(reply_on(connection))
    assert {reply.status_code for reply in replies} == {200, 503}
    assert all("--max-buffered-mb" in reply.text for reply in replies if reply.status_code == 503)
    eventually(lambda: guarded.metric("buffered_bytes") == 0)


def test_a_client_that_leaves_cancels_its_conversion(guarded):
    files = {"model": from_source("while bool(x.sum() > 0):\n    x = x + 0\nreturn x"), "example": b"[1.0]"}
    request = guarded.client.build_request("POST", "/convert", files=files)
    with guarded.connect() as connection:
        connection.sendall(head("/convert", len(request.read()), f"Content-Type: {request.headers['content-type']}") + request.content)  # fmt: skip
        converters = eventually(lambda: [each for forkserver in children(guarded, "engine.convert.service.forkserver") for each in forkserver.children()])  # fmt: skip
    eventually(lambda: all(map(is_gone, converters)))
    eventually(lambda: guarded.metric("requests_total", route="/convert", status="499"))
    assert (guarded.metric("conversions_total", outcome="cancelled"), guarded.metric("conversions_under_way")) == (1, 0)


def test_a_full_queue_refuses_without_decoding_and_recovers(guarded):
    def ask(value):
        body = json.dumps({"model": "countdown", "inputs": value}).encode()
        return head("/infer", len(body)) + body

    restarts = guarded.metric("worker_restarts_total")
    with ExitStack() as stack:
        endless, *waiting, late = (stack.enter_context(guarded.connect()) for _ in range(4))
        endless.sendall(ask(FOREVER[0].item()))
        eventually(lambda: guarded.metric("workers_busy"))
        for connection in waiting:
            connection.sendall(ask(5))
        eventually(lambda: guarded.metric("queue_requests") == 2)

        def is_undecoded():
            late.sendall(ask(5))
            assert "--max-queue" in detail(reply_on(late), 503, "overloaded")
            late.sendall(ask("no number"))
            return reply_on(late).status_code == 503

        eventually(is_undecoded)
        endless.close()
        eventually(lambda: guarded.metric("requests_total", route="/infer", status="499"))
        assert [succeeded(reply_on(connection))["outputs"]["y"]["data"] for connection in waiting] == [10, 10]
    assert guarded.metric("worker_restarts_total", device="cpu") == restarts
