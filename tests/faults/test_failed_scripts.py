"""An error inside a script is loud, and leaves nothing miscounted or lost."""

import asyncio
import queue
import threading
from types import SimpleNamespace

import pytest

from forebay import create_app, errors
from forebay.batch.feeder import FedBatch, Feeder, Pacing
from forebay.batch.items import Work
from forebay.batch.link import QueueLink
from forebay.celery_app import waiting
from forebay.messages.build import make_job
from forebay.queue import consumer, producer
from forebay.queue.watcher import ResultWatcher
from forebay.session.heartbeat import Heartbeat
from forebay.settings import Settings
from forebay.tasks import chat
from tests.queue.support import STOCK, Worker, enqueue, job, send_batch
from tests.support.cell import Cell, leftovers


def spoil(client, key):
    """Any command for a hash or a sorted set then fails."""
    client.delete(key)
    client.rpush(key, "spoilt")


def test_the_stock_heals_after_a_finish_that_failed_midway(redis_server):
    client = redis_server.client
    worker = Worker(client, "w")
    enqueue(client, job("a"), job("b"), job("c"))
    leases = worker.claim(cap=3).leases
    spoil(client, "forebay:v1:tenants")

    with pytest.raises(errors.ScriptFailed, match=r"'finish' failed in Redis.*WRONGTYPE"):
        worker.answer(*leases)
    client.delete("forebay:v1:tenants")
    assert client.hexists(*STOCK)

    assert consumer.renew("w", 60).run(client).was_miscounted
    assert not client.hexists(*STOCK)
    worker.answer(*leases)
    assert leftovers(redis_server) == []


def test_a_stock_that_is_wrong_for_any_reason_is_counted_again(redis_server):
    client = redis_server.client
    worker = Worker(client, "w")
    enqueue(client, job("a"), job("b"))
    worker.claim(1)
    client.hincrby(*STOCK, 5)
    assert not worker.ids(cap=3)

    assert consumer.renew("w", 60).run(client).was_miscounted
    assert worker.ids(cap=3) == ["b"]
    assert not consumer.renew("w", 60).run(client).was_miscounted


def test_a_claim_that_fails_midway_loses_no_job(redis_server):
    client = redis_server.client
    worker = Worker(client, "w")
    enqueue(client, job("a"), job("b", lane="sheddable"))
    spoil(client, "forebay:v2:evictable:default")

    with pytest.raises(errors.ScriptFailed):
        worker.claim()
    client.delete("forebay:v2:evictable:default")

    worker.join()
    assert [lease.id for lease in worker.work(2)] == ["a", "b"]


def test_a_claim_that_fails_as_a_line_ends_loses_no_job(redis_server):
    client = redis_server.client
    worker = Worker(client, "w")
    send_batch(client, "b", [job("row")])
    spoil(client, "forebay:v2:batch:b:lines")

    with pytest.raises(errors.ScriptFailed):
        worker.claim()
    client.delete("forebay:v2:batch:b:lines")

    worker.join()
    assert worker.ids() == ["row"]


@pytest.mark.slow
def test_a_worker_whose_script_keeps_failing_says_so_and_exits_and_its_jobs_are_kept(redis_server, forebay_simulator):
    with Cell(redis_server, forebay_simulator) as cell:
        forebay_simulator.set(fault="hang")
        worker = cell.start_worker(drain_seconds=0)
        held = chat.delay("a")
        forebay_simulator.wait_until(lambda: forebay_simulator.in_flight)
        spoil(redis_server.client, "forebay:v2:delayed")

        assert worker.wait() == 1
        assert "The queue's script 'claim' failed in Redis" in worker.output
        assert "Trying again until it answers" not in worker.output
        redis_server.client.delete("forebay:v2:delayed")
        forebay_simulator.set(fault="none")
        cell.start_worker()
        assert held.get(timeout=10)
        cell.until_idle()


async def test_a_feeder_whose_watcher_dies_raises_the_cause(redis_server):
    def end(_):
        raise ZeroDivisionError

    made = make_job("any", [], job_id="row", queue="forebay", lane="batch", tenant="default")
    producer.store_result("row", b'{"status": "SUCCESS", "result": 1}', 60).run(redis_server.client)
    work = Work(iter([SimpleNamespace(rows=1, job=lambda: made, end=end)]))
    journal = SimpleNamespace(noun="row", append=lambda _: None)
    link = QueueLink(redis_server.url, {})

    with pytest.raises(ZeroDivisionError):
        await asyncio.wait_for(
            link.while_listening(Feeder(link, FedBatch("none", "a"), work, journal, Pacing()).run()), 10
        )


def test_a_heartbeat_whose_script_keeps_failing_reports_its_crash(redis_server):
    spoil(redis_server.client, "forebay:v2:workers")
    crashes = queue.SimpleQueue()
    heartbeat = Heartbeat(Settings(redis_url=redis_server.url), "w", bytes, threading.Event(), crashes.put)

    heartbeat.start()
    try:
        assert isinstance(crashes.get(timeout=10), errors.ScriptFailed)
    finally:
        heartbeat.stop()


@pytest.mark.slow
def test_a_caller_gets_its_result_though_the_watcher_of_results_crashes(redis_server, monkeypatch, caplog):
    run = ResultWatcher.run

    async def crash_once(_):
        monkeypatch.setattr(ResultWatcher, "run", run)
        raise ZeroDivisionError

    monkeypatch.setattr(ResultWatcher, "run", crash_once)
    monkeypatch.setattr(waiting, "_subscriptions", {})
    producer.store_result("job", b'{"status": "SUCCESS", "result": 1, "task_id": "job"}', 60).run(redis_server.client)

    with create_app(redis_url=redis_server.url) as app:
        assert app.AsyncResult("job").get(timeout=10) == 1
    assert "The watcher of results crashed" in caplog.text
