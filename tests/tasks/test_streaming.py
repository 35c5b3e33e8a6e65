"""Jobs that stream, and the client's streams and routing inside a worker."""

import asyncio
import json
import signal
from datetime import date

import pytest

from forebay import errors, gather
from forebay.queue.admin.usage import read_usage
from forebay.queue.producer import segments_key
from forebay.tasks import chat, complete, embed
from tests.support.cell import text_of
from tests.support.telemetry import OtlpReceiver


def test_a_caller_reads_a_jobs_tokens_while_it_runs(cell):
    cell.simulator.set(output_tokens=50, token_seconds=0.02)
    cell.start_worker()
    job = chat.delay("one two", stream=True)
    stream = iter(job.stream(timeout=30))
    chunks = [next(stream)]
    cell.simulator.set(fault="hang")
    assert job.locate() == "running"
    cell.simulator.set(fault="none")
    chunks += stream

    async def read(job):
        return [chunk async for chunk in job.stream(timeout=30)]

    result = job.get(timeout=10)
    assert (len(chunks), result["usage"]["completion_tokens"], text_of(result)) == (51, 50, "one two")
    assert gather(chunks).text == result["choices"][0]["message"]["content"]
    assert asyncio.run(read(job)) == chunks
    assert {chunk.id for chunk in chunks} == {result["id"]}
    assert gather(asyncio.run(read(complete.delay("a", stream=True, max_tokens=2)))).text == "[simulated] a"

    assert 0 < cell.redis.client.ttl(segments_key(job.id)) <= 60
    cell.redis.client.delete(segments_key(job.id))
    assert [chunk.text for chunk in job.stream()] == [gather(chunks).text]


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["worker", "shutdown", "server"])
def test_a_caller_is_told_when_a_crash_restarts_the_answer(cell, victim):
    cell.simulator.set(output_tokens=30_000, token_seconds=0.02)
    settings = {"lease_seconds": 1, "breaker__reset_seconds": 0.1, "drain_seconds": 0}
    worker = cell.start_worker(**settings)
    job = chat.delay("again", stream=True)
    stream = iter(job.stream(timeout=60))
    chunks = [next(stream) for _ in range(4)]
    cell.simulator.set(output_tokens=5)
    if victim == "worker":
        worker.signal(signal.SIGKILL)
        cell.start_worker(**settings)
    elif victim == "shutdown":
        worker.signal(signal.SIGTERM)
        cell.start_worker(**settings)
    else:
        cell.simulator.set(fault="closed")
        cell.simulator.set(fault="none")
    chunks += stream

    assert [chunk.restarted for chunk in chunks].count(True) == 1
    assert gather(chunks).text == job.get()["choices"][0]["message"]["content"] == "[simulated] again . . ."
    cell.until_idle()
    (usage,) = read_usage(cell.redis.client, date.min, date.max)
    assert (usage.requests, usage.output_tokens) == (1, 5)


@pytest.mark.slow
def test_a_jobs_stream_outlasts_lost_connections_and_lost_pieces(cell):
    cell.simulator.set(output_tokens=100, token_seconds=0.02)
    cell.start_worker()
    for trouble in ("cut", "lose"):
        job = chat.delay("x", stream=True)
        chunks = []
        for chunk in job.stream(timeout=30):
            chunks.append(chunk)
            if len(chunks) == 5 and trouble == "cut":
                for kind in ("normal", "pubsub"):
                    cell.redis.client.client_kill_filter(_type=kind)
            elif len(chunks) == 5:
                cell.redis.client.delete(segments_key(job.id))

        assert gather(chunks).text == job.get()["choices"][0]["message"]["content"]
        assert any(chunk.restarted for chunk in chunks) == (trouble == "lose")


def test_a_stream_of_a_job_raises_as_get_does(cell):
    waiting = chat.delay("x", stream=True, temperature=-1)
    with pytest.raises(TimeoutError, match="no chunk"):
        list(waiting.stream(timeout=0.1))
    cell.simulator.set(output_tokens=30_000, token_seconds=0.02)
    cell.start_worker()
    with pytest.raises(errors.InvalidParameters):
        list(waiting.stream())
    with pytest.raises(errors.InvalidJob, match="Only a job that writes text"):
        list(embed.delay("x").stream())

    job = chat.delay("long", stream=True)
    stream = iter(job.stream())
    next(stream)
    job.revoke()
    with pytest.raises(Exception, match="revoked") as raised:
        list(stream)
    assert type(raised.value).__name__ == "TaskRevokedError"
    cell.simulator.wait_until(lambda: not cell.simulator.in_flight)
    assert cell.redis.client.ttl(segments_key(job.id)) > 0


def test_tasks_stream_with_the_workers_client_and_from_their_children_with_spans(cell):
    with OtlpReceiver() as receiver:
        cell.start_worker(concurrency=1, env=receiver.variables())
        for name in ("stream_awaited", "stream_blocking"):
            assert cell.task(name, "a").delay().get(timeout=30) == ["[simulated] a"] * 4

        stream, batch = receiver.wait_for("vllm.stream")[0], receiver.wait_for("vllm.batch")[0]
        requests = receiver.wait_for("forebay.inference.chat_completion", 8)
    assert stream.attributes == {"chunks_received": 4, "total_tokens": 3}
    assert (batch.attributes["batch_size"], bool(batch.attributes["batch_id"])) == (2, True)
    assert [span.attributes["stream"] for span in requests if span.parent == stream.id] == [True]
    assert [span.attributes["stream"] for span in requests if span.parent == batch.id] == [False, False]


def test_workers_follow_each_servers_weight_and_key(cell, simulators):
    light, heavy = simulators(2, fault="hang")
    heavy.set(api_key="own")
    cell.start_worker(servers=json.dumps([light.url, {"url": heavy.url, "weight": 3, "api_key": "own"}]))
    jobs = [chat.delay("x") for _ in range(16)]
    heavy.wait_until(lambda: heavy.in_flight == 12)
    light.wait_until(lambda: light.in_flight == 4)
    for server in (light, heavy):
        server.set(fault="none")
    assert all(job.get(timeout=20) for job in jobs)


def test_workers_keep_an_opening_on_one_server_until_that_is_full(cell, simulators):
    servers = simulators(3)
    urls = ",".join(server.url for server in servers)
    cell.start_worker(servers=urls, routing__strategy="prefix_affinity", admission__max_requests=1)
    for topic in [*range(6)] * 3:
        chat.delay(f"{topic} " * 300).get(timeout=20)
    assert sum(len({request.prompt for request in server.requests}) for server in servers) == 6

    for server in servers:
        server.set(fault="hang")
    jobs = [chat.delay("0 " * 300) for _ in servers]
    for server in servers:
        server.wait_until(lambda server=server: server.in_flight == 1)
    for server in servers:
        server.set(fault="none")
    assert all(job.get(timeout=20) for job in jobs)


def test_a_job_that_fails_on_one_server_moves_with_no_wait_and_its_attempts_count(cell, simulators):
    picky, other = simulators(2, poison="bad")
    picky.set(poison="a")
    cell.start_worker(servers=json.dumps([{"url": picky.url, "weight": 9}, other.url]), retry__waits="999")

    assert text_of(chat.delay("a").get(timeout=20)) == "a"
    assert "a" in [request.prompt for request in picky.requests]
    # Until it answers again, its failures cost no job an attempt.
    assert chat.delay("fine").get(timeout=20)
    assert "fine" in [request.prompt for request in picky.requests]
    failed = chat.delay("bad")
    failed.get(timeout=20, propagate=False)
    assert cell.letters()[failed.id].attempts == 2


def test_revoking_a_task_that_is_busy_with_a_chunk_closes_its_stream(cell):
    cell.simulator.set(output_tokens=30_000, token_seconds=0.02)
    cell.start_worker()
    job = cell.task("dawdle_over_a_stream", "a").delay()
    cell.wait_for_start("a")
    job.revoke()
    cell.simulator.wait_until(lambda: not cell.simulator.in_flight)
    assert cell.sent("a")[0].status is None


def test_a_stream_that_a_task_abandons_is_charged_for_what_came(cell):
    cell.simulator.set(output_tokens=2000, token_seconds=0.02)
    cell.start_worker()

    cell.task("abandon_a_stream", "four" * 100, 5).apply_async(tenant="acme").get(timeout=30)

    cell.until_idle()
    (usage,) = read_usage(cell.redis.client, date.min, date.max)
    assert (usage.tenant, usage.requests, usage.input_tokens) == ("acme", 1, 104)
    assert 5 <= usage.output_tokens < 2000
