"""No accepted job is lost, and each has one outcome."""

import signal
import time

import pytest
import redis
from celery import chord

from forebay.tasks import chat
from tests.support.cell import Cell, text_of
from tests.support.processes import RedisServer, eventually


def test_a_killed_workers_jobs_finish_on_another(cell):
    settings = {"lease_seconds": 2, "admission__max_requests": 20}
    settings |= {"admission__find_limit": False, "admission__headroom": 0}
    cell.simulator.set(fault="hang")
    doomed = cell.start_worker(**settings)
    jobs = [chat.delay(f"job {n}") for n in range(50)]
    cell.simulator.wait_until(lambda: cell.simulator.in_flight == 20)
    ((doomed_id, _),) = cell.redis.client.zrange("forebay:v2:workers", 0, -1, withscores=True)
    cell.start_worker(**settings)

    doomed.kill()
    lapses_at = cell.redis.client.zscore("forebay:v2:workers", doomed_id) / 1000
    assert lapses_at < time.time() + 2
    cell.simulator.set(fault="none")

    assert [text_of(job.get(timeout=20)) for job in jobs] == [f"job {n}" for n in range(50)]
    assert len(cell.simulator.requests) - len(cell.sent("ping")) == 70


def test_a_job_that_outlasts_its_lease_runs_once(cell):
    cell.start_worker(lease_seconds=1)
    cell.start_worker(lease_seconds=1)
    cell.simulator.set(first_token_seconds=3.5)

    jobs = [chat.delay("long"), cell.task("ask_blocking", "long too").delay()]

    assert all(job.get(timeout=20) for job in jobs)
    assert len(cell.simulator.requests) == 2


def test_a_frozen_worker_cannot_change_an_outcome_or_fire_a_link_again(cell):
    frozen = cell.start_worker(lease_seconds=1)
    job = cell.task("hold", "a").apply_async(link=cell.task("note", "link"))
    cell.wait_for_start("a")
    frozen.signal(signal.SIGSTOP)
    successor = cell.start_worker(lease_seconds=1)
    cell.wait_for_start("a")
    cell.let_go("a")
    assert job.get(timeout=10) == successor.pid
    cell.wait_for_start("link")

    cell.let_go("a")
    frozen.signal(signal.SIGCONT)
    frozen.wait_for("no longer this worker's|lapsed")

    successor.popen.terminate()
    successor.wait()
    assert cell.task("add", 1, 1).delay().get(timeout=10) == 2
    assert cell.app.AsyncResult(job.id).get(timeout=10) == successor.pid
    assert cell.runs("link") == 1


def test_a_chord_whose_worker_is_killed_runs_its_body_once(cell):
    doomed = cell.start_worker(lease_seconds=1)
    job = chord([cell.task("add", 1, 1), cell.task("hold", "a")], cell.task("note", "body")).delay()
    cell.wait_for_start("a")

    doomed.kill()
    cell.start_worker(lease_seconds=1)
    cell.let_go("a")

    assert job.get(timeout=20) == 1
    eventually(lambda: not cell.leftovers())
    assert cell.runs("body") == 1


def test_sigterm_finishes_what_it_can_and_hands_back_the_rest(cell):
    worker = cell.start_worker(drain_seconds=2)
    quick, slow, stuck = (
        cell.task(name, mark).delay() for name, mark in [("hold", "q"), ("hold", "s"), ("hold_thread", "t")]
    )
    for mark in "qst":
        cell.wait_for_start(mark)

    worker.signal(signal.SIGTERM)
    worker.wait_for("Warm shutdown")
    cell.let_go("q")

    assert worker.wait() == 0
    assert quick.get(timeout=0) == worker.pid
    assert not any(key.startswith("worker") for key in cell.redis.queue_keys())
    successor = cell.start_worker()
    cell.let_go("s")
    cell.let_go("t")
    assert slow.get(timeout=10) == successor.pid
    assert stuck.get(timeout=10)


def test_a_cold_shutdown_loses_nothing(cell):
    worker = cell.start_worker()
    job = cell.task("hold", "a").delay()
    cell.wait_for_start("a")

    worker.signal(signal.SIGQUIT)
    worker.wait(timeout=15)

    successor = cell.start_worker()
    cell.let_go("a")
    assert job.get(timeout=10) == successor.pid


def test_a_frozen_redis_does_not_hold_a_caller_past_its_timeout(cell):
    job = cell.app.AsyncResult("unknown")
    cell.redis.client.client_pause(3000)

    with pytest.raises(TimeoutError):
        job.get(timeout=0.5)

    with redis.Redis.from_url(cell.redis.url, socket_timeout=0.2) as other, pytest.raises(redis.TimeoutError):
        other.get("still paused")


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["restart", "cut", "flush"])
def test_workers_and_callers_go_on_after_trouble_with_redis(tmp_path, forebay_simulator, trouble):
    with (
        RedisServer(tmp_path, "--appendonly", "yes", "--appendfsync", "always") as server,
        Cell(server, forebay_simulator) as cell,
    ):
        cell.start_worker(concurrency=10)
        cell.simulator.set(first_token_seconds=0.1)
        jobs = [chat.delay(f"job {n}") for n in range(100)]
        jobs[15].get(timeout=10)

        if trouble == "restart":
            server.kill()
            server.start()
        elif trouble == "cut":
            for kind in ("normal", "pubsub"):
                server.client.client_kill_filter(_type=kind)
        else:
            server.client.script_flush()

        assert [text_of(job.get(timeout=40)) for job in jobs] == [f"job {n}" for n in range(100)]
        assert len(cell.simulator.requests) == 100
        eventually(lambda: not cell.leftovers())
