import json
import logging
import re

import pytest

from app.telemetry.access_log import AccessLog, RouteLabel
from engine.logs import LineFormatter
from tests.app.clients import FULL, INFER, bearer, head, reply_on
from tests.app.processes import eventually
from tests.support.models import one_node
from tests.support.service import children, succeeded


def test_every_path_returns_logs_times_and_counts_a_request(guarded):
    before = guarded.metric("requests_total", method="POST", status="200")
    replies = guarded.by_every_path(bearer(INFER[0]) | {"X-Request-ID": "Mine-1"})
    assert guarded.metric("requests_total", method="POST", status="200") == before + len(replies)
    for reply in replies:
        assert (reply.headers["X-Request-ID"], reply.headers["X-Content-Type-Options"]) == ("Mine-1", "nosniff")
        timing = re.fullmatch(r"queue;dur=(.+), run;dur=(.+), total;dur=(.+)", reply.headers["Server-Timing"])
        queue, run, total = map(float, timing.groups())
        assert 0 <= queue <= total and 0 < run <= total

    def logged():
        lines = [line for line in guarded.lines() if line.get("request_id") == "Mine-1"]
        return len(lines) == len(replies) and lines

    assert sorted((line["path"], line["status"]) for line in eventually(logged)) == sorted((r.url.path, 200) for r in replies)  # fmt: skip


@pytest.mark.parametrize("sent", [None, 'a" "level":"error', "x" * 200, b"\x85\xe9"])
def test_an_id_is_generated_unless_a_valid_one_is_sent(guarded, sent):
    made = [reply.headers["X-Request-ID"] for reply in guarded.by_every_path(bearer(FULL[0]) | ({"X-Request-ID": sent} if sent else {}))]  # fmt: skip
    assert len(set(made)) == len(made)
    assert all(re.fullmatch(r"[0-9a-f]{20}", each) for each in made)


def test_the_log_has_no_key_and_no_forged_line(guarded):
    guarded.by_every_path(bearer("wrong-key-1"))
    reply = guarded.client.get(f'/models/%0A{{"forged":1}}%0A%1B?key={FULL[1]}', headers={"X-Request-ID": "last"})
    (line,) = eventually(lambda: [line for line in guarded.lines() if line.get("request_id") == "last"])
    assert (line["path"], line["code"]) == ('/models/\n{"forged":1}\n\x1b', reply.json()["code"])
    assert all({"time", "level", "message"} <= line.keys() for line in guarded.lines())
    assert "-key-" not in guarded.log.read_text() + " ".join(children(guarded, "app.frontends.process")[0].cmdline())


@pytest.mark.parametrize("as_json", [True, False])
def test_no_text_can_break_a_log_line(as_json):
    text = "a\nb\rc\u2028d\x1b[2J\ud800"
    line = LineFormatter(as_json=as_json).format(logging.makeLogRecord({"msg": text, "fields": {"path": text}}))
    assert line.isprintable()
    assert json.loads(line)["message"] == text if as_json else "a\\nb" in line


def test_a_flood_of_successes_is_summed_up_and_hides_no_failure(caplog):
    access_log = AccessLog(2)
    with caplog.at_level(logging.INFO):
        for status in [200] * 5 + [404]:
            access_log.record(access_log.begin(RouteLabel("POST", "/infer", "/infer"), b"id", None), status, b"")
        access_log.next_second()
    assert [record.fields.get("status") or record.fields for record in caplog.records] == [200, 200, 404, {"succeeded": 3, "failed": 0}]  # fmt: skip


def test_metric_labels_hold_no_user_text(guarded):
    for number in range(3):
        for method, path in (("GET", "/models/odd{}"), ("GET", "/odd{}"), ("POST", "/v2/models/odd{}/infer"), ("GET", "/v2/models/odd{}/ready"), ("PURGE", "/odd{}")):  # fmt: skip
            guarded.client.request(method, path.format(number))
    assert not re.search("odd|neg|PURGE", guarded.client.get("/metrics").text)
    for route in ("/models/{ref}", "/v2/models/{name}/infer", "/v2/models/{name}/ready"):
        assert guarded.metric("request_duration_seconds_bucket", route=route, status="404", le="+Inf") >= 3


def test_the_metrics_cover_the_server_and_survive_a_frontend_restart(guarded):
    guarded.by_every_path(bearer(FULL[0]))
    assert all(guarded.metric("memory_bytes", role=role) > 10 << 20 for role in ("main", "front", "worker"))
    assert guarded.metric("workers", device="cpu") == 1
    converted = guarded.metric("conversions_total", outcome="succeeded")
    succeeded(guarded.convert(one_node("Abs", "float32", ["counted"])))
    assert guarded.metric("conversions_total", outcome="succeeded") == converted + 1
    assert guarded.metric("batch_size_sum") >= guarded.metric("batch_size_count") > 0
    before = guarded.metric("requests_total", method="POST")
    children(guarded, "app.frontends.process")[0].kill()
    eventually(lambda: guarded.metric("front_restarts_total") == 1)
    eventually(lambda: guarded.client.get("/readyz").is_success)
    assert guarded.metric("requests_total", method="POST") == before
    assert {reply.status_code for reply in guarded.by_every_path({})} == {401}


def test_a_connection_that_repeats_itself_has_each_request_read_as_sent(guarded):
    """These heads are all equally long, and so are the bodies."""
    turns = (
        [("X-Other: same-length-1", 200)] * 3
        + [("X-Request-ID: repeated", 200)] * 2
        + [("X-Other: same-length-1", 200)] * 2
    )
    turns += [("Origin: http://a.test/", 403), ("X-Other: same-length-1", 200)]
    ids = []
    with guarded.connect() as connection:
        for number, (line, status) in enumerate(turns, 1):
            body = b'{"model": "neg", "inputs": [%d]}' % number
            connection.sendall(head("/infer", len(body), line) + body)
            reply = reply_on(connection)
            assert reply.status_code == status
            assert status != 200 or [each["data"] for each in reply.json()["outputs"].values()] == [[-number]]
            ids.append(reply.headers["X-Request-ID"])
    assert ids[3:5] == ["repeated"] * 2 and len(set(ids)) == len(ids) - 1
