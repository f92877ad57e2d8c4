"""The fast path must answer exactly as ASGI does, however the bytes arrive."""

import http.client
import json
import socket

import pytest


def request(value, *headers, line="POST /infer HTTP/1.1"):
    body = json.dumps({"model": "mlp", "inputs": [[value, 2, 3, 4]]})
    return "\r\n".join([line, "Host: localhost", f"Content-Length: {len(body)}", *headers, "", body]).encode()


class KeptOpen:
    """Lets http.client read several responses from one stream."""

    def __init__(self, stream):
        self.read, self.readline, self.flush = stream.read, stream.readline, stream.flush

    def makefile(self, _mode):
        return self

    def close(self):
        pass


def exchange(service, pieces, replies):
    with socket.create_connection(("127.0.0.1", int(service.url.rpartition(":")[2])), timeout=60) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for piece in pieces:
            connection.sendall(piece)
        stream, answers = KeptOpen(connection.makefile("rb")), []
        for _ in range(replies):
            response = http.client.HTTPResponse(stream)
            response.begin()
            answers.append((response.status, response.getheader("Content-Type"), response.read()))
        return answers


@pytest.mark.parametrize("piece", [1, 30, 100_000])
def test_pipelined_requests_are_answered_in_order_and_as_uvicorn_answers_them(service, mlp, piece):
    values = [1, "bad", 2, 3, 4, *["bad"] * 20, 5]
    expected = [exchange(service, [request(value, "Connection: te")], 1)[0] for value in values]
    stream = b"".join(request(value, *["Expect: 100-continue"] * (value == 3)) for value in values)
    assert exchange(service, [stream[i : i + piece] for i in range(0, len(stream), piece)], len(values)) == expected
    assert [status for status, *_ in expected[:3]] == [200, 422, 200]


def test_a_body_that_looks_like_a_request_stays_a_body(service, mlp):
    inner = request(1)
    head = f"POST /nowhere HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(inner)}\r\n\r\n".encode()
    answers = exchange(service, [head, inner, request("bad")], 2)
    assert [status for status, *_ in answers] == [404, 422]


@pytest.mark.parametrize("header", ["Content-Length: 3", "Transfer-Encoding: chunked", "Bad Header: 1"])
def test_a_malformed_head_is_refused(service, mlp, header):
    assert exchange(service, [request(1, header)], 1)[0][0] == 400


@pytest.mark.parametrize("piece", [7, 100_000])
def test_an_offer_of_http_2_is_declined_and_its_body_is_read(service, mlp, piece):
    offer = "Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA"
    stream = request(1, *offer) + request(2, *offer) + request(3)
    expected = exchange(service, [request(1), request(2), request(3)], 3)
    assert exchange(service, [stream[i : i + piece] for i in range(0, len(stream), piece)], 3) == expected
    assert exchange(service, [b"CONNECT localhost:1 HTTP/1.1\r\n\r\n"], 1)[0][0] == 400


@pytest.mark.parametrize("last", [request(1, "Connection: Close"), request(1, line="POST /infer HTTP/1.0")])
def test_a_closing_connection_is_answered_and_closed(service, mlp, last):
    with socket.create_connection(("127.0.0.1", int(service.url.rpartition(":")[2])), timeout=60) as connection:
        connection.sendall(last + request(2))
        head, body = connection.makefile("rb").read().split(b"\r\n\r\n")
    assert b"\r\nconnection: close" in head
    assert body == exchange(service, [request(1)], 1)[0][2]


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/v2/health/ready", "/models/mlp", "/models/mlp/onnx"])
def test_head_is_get_without_the_body(service, mlp, path):
    head, get = service.client.head(path), service.client.get(path)
    assert (head.status_code, head.content, head.headers["content-length"]) == (200, b"", str(len(get.content)))
