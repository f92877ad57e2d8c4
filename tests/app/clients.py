"""Raw HTTP requests, and a client for the `guarded` server."""

import http.client
import json
import socket
from dataclasses import dataclass
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.service import Service

FULL, INFER = ["full-key-1", "full-key-2", "full-key-3"], ["infer-key-1", "infer-key-2"]
NATIVE = json.dumps({"model": "neg", "inputs": [1, 2]}).encode()
V2_PATH = "/v2/models/neg/infer"
V2 = json.dumps({"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2]}]}).encode()


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def head(path, length, *lines, method="POST"):
    return "\r\n".join(
        [f"{method} {path} HTTP/1.1", "Host: localhost", f"Authorization: Bearer {FULL[0]}", f"Content-Length: {length}", *lines, "", ""]
    ).encode()  # fmt: skip


def reply_on(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return httpx.Response(response.status, headers=response.getheaders(), content=response.read())


def detail(reply, status, code):
    """The message in either protocol's error body, whose status and code must be these."""
    body = reply.json()
    assert (reply.status_code, body["code"]) == (status, code), body
    return body.get("detail") or body["error"]


@dataclass
class Guarded(Service):
    log: Path

    def connect(self):
        return socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), timeout=120)

    def by_every_path(self, headers):
        """Infers by the fast path, by ASGI and as a form. Two successive connections reach both frontends."""
        requests = [
            {"url": path, "content": body} for path, body in (("/infer", NATIVE), (V2_PATH, V2)) for _ in range(2)
        ]
        requests += [{"url": "/infer", "content": iter([NATIVE])}, {"url": V2_PATH, "content": iter([V2])}]
        requests += [{"url": "/infer", "files": {"model": (None, "neg"), "inputs": (None, "[1, 2]")}}]
        with httpx.Client(base_url=self.url, limits=httpx.Limits(max_keepalive_connections=0), trust_env=False, verify=False, timeout=120) as client:  # fmt: skip
            return [client.post(headers=headers, **request) for request in requests]

    def lines(self):
        return [json.loads(line) for line in self.log.read_text().split("\n")[:-1]]

    def samples(self):
        return [each for family in text_string_to_metric_families(self.client.get("/metrics").text) for each in family.samples]  # fmt: skip

    def metric(self, name, **labels):
        found = [each for each in self.samples() if each.name == f"graphferry_{name}" and labels.items() <= each.labels.items()]  # fmt: skip
        return sum(each.value for each in found)
