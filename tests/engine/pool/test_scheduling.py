import pytest

from engine.errors import Code, GraphferryError
from engine.pool import wire
from engine.pool.devices import Share, cpu_shares, gpu_shares, usable_cores
from engine.pool.scheduler import Job, Scheduler
from engine.pool.wire import Channel, Message


class Recorder:
    def __init__(self, *models):
        self.models, self.tickets = set(models), []

    def holds(self, model):
        return model in self.models

    def run(self, request):
        self.models.add(request.label)
        self.tickets.append(request.ticket)


@pytest.fixture
def pool():
    scheduler, replies = Scheduler(max_requests=3, max_bytes=100), {}
    workers = Recorder(), Recorder(b"model")
    for worker in workers:
        scheduler.joined(worker)

    def submit(*tickets, payload=b""):
        for ticket in tickets:
            scheduler.submit(
                Job(Message(wire.RUN, ticket, b"model", payload), lambda reply: replies.update({reply.ticket: reply}))
            )

    return scheduler, workers, submit, replies


def took(seconds):
    return Message(wire.RESULT, 0, b"%f" % seconds)


def test_an_idle_worker_is_chosen_and_first_one_that_holds_the_model(pool):
    scheduler, (cold, warm), submit, replies = pool
    submit(1, 2, 3)
    assert (warm.tickets, cold.tickets) == ([1], [2])
    scheduler.finished(cold, took(0.5))
    assert (cold.tickets, list(replies)) == ([2, 3], [2])


def test_only_requests_known_to_be_quick_wait_at_a_worker(pool):
    scheduler, (cold, warm), submit, _ = pool
    submit(1, 2)
    scheduler.finished(warm, took(0.0001))
    scheduler.finished(cold, took(0.0001))
    submit(3, 4, 5, 6)
    submit(7, payload=b"larger than any before")
    assert (cold.tickets, warm.tickets) == ([2, 3, 5], [1, 4, 6])


def test_the_queue_is_bounded_in_requests_and_bytes(pool):
    _, _, submit, replies = pool
    submit(1, 2, 3)
    submit(4, payload=bytes(101))
    submit(5, 6, 7)
    assert {ticket: reply.error().code for ticket, reply in replies.items()} == {4: Code.OVERLOADED, 7: Code.OVERLOADED}


def test_a_request_on_a_killed_worker_gets_one_more_try(pool):
    scheduler, (cold, warm), submit, replies = pool
    killed = GraphferryError(Code.WORKER_CRASHED, "killed")
    submit(1)
    scheduler.left(warm, killed)
    assert (cold.tickets, replies) == ([1], {})
    scheduler.left(cold, killed)
    assert replies[1].error().code == Code.WORKER_CRASHED


def test_shares():
    assert cpu_shares(None, 4) == [Share("cpu", 1)] * 4
    assert cpu_shares(None, 64) == [Share("cpu", 4)] * 16
    assert cpu_shares(2, 8) == [Share("cpu", 4)] * 2
    assert [share.device for share in gpu_shares("auto", None, 8, 2)] == ["cuda:0", "cuda:1"]
    assert [share.device for share in gpu_shares("cuda:3,1", 3, 8, 4)] == ["cuda:3", "cuda:1", "cuda:3"]
    with pytest.raises(GraphferryError, match="cuda:2 was asked for, but the driver finds 2"):
        gpu_shares("cuda:2", None, 8, 2)


def test_a_container_s_quota_limits_the_cores(tmp_path):
    unlimited = usable_cores(tmp_path)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert usable_cores(tmp_path) == unlimited
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    assert usable_cores(tmp_path) == 1


@pytest.mark.parametrize("piece", [1, 7, 40, 1000])
def test_messages_arrive_whole_however_the_stream_is_cut(piece):
    sent = [Message(wire.RUN, 1, b"label", b"x" * 50), Message(wire.STATUS), Message(wire.RESULT, 2, b"", b"y")]
    stream, received = b"".join(part for message in sent for part in message.parts()), []
    channel = Channel(received.append, lambda: None)
    for start in range(0, len(stream), piece):
        channel.data_received(stream[start : start + piece])
    assert received == sent


def test_a_crash_among_quick_requests_blames_none_until_each_has_run_alone(pool):
    scheduler, (cold, warm), submit, replies = pool
    submit(1, 2)
    scheduler.finished(warm, took(0.0001))
    scheduler.finished(cold, took(0.0001))
    submit(3, 4, 5)
    scheduler.finished(warm, took(0.0001))
    scheduler.left(cold, GraphferryError(Code.MODEL_FAILED, "crashed"))
    assert (warm.tickets, list(replies)) == ([1, 4, 3], [1, 2, 4])
