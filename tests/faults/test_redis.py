"""Redis restarts, loses replies and fills up."""

import json
import time

import pytest
from celery import Celery, chord

from forebay import errors
from forebay.tasks import chat
from tests.support.cell import Cell, text_of
from tests.support.processes import FOREBAY, Process, eventually, variables


@pytest.mark.parametrize("script", ["claim", "finish", "adopt"])
def test_a_worker_that_loses_a_reply_goes_on_and_repeats_nothing(cell, relay, script):
    cell.start_worker(redis_url=relay.url)
    is_lost = relay.lose(script, holding=b"the-job")

    with Celery(broker=cell.url, set_as_current=False) as plain, plain.connection() as connection:
        link = plain.signature("note", ["link"], queue="forebay")
        plain.send_task("forebay.chat", ["once"], task_id="the-job", queue="forebay", link=link, connection=connection)

    assert is_lost.wait(20)
    assert text_of(cell.app.AsyncResult("the-job").get(timeout=20)) == "once"
    cell.until_idle()
    assert (len(cell.simulator.requests), cell.runs("link")) == (1, 1)


def test_a_submit_whose_reply_is_lost_makes_one_job_though_that_has_ended_without_a_result(cell, relay):
    cell.start_worker()
    is_lost = relay.lose("enqueue", then=lambda: (cell.wait_for_start("a"), cell.until_idle()))

    with Cell(cell.redis, cell.simulator, relay.url) as behind:
        behind.task("silent", "a").delay()

    assert is_lost.is_set()
    cell.until_idle()
    assert cell.runs("a") == 1


def test_jobs_that_end_or_send_while_redis_is_away_do_not_fail_and_no_lease_is_lost(durable_cell):
    cell = durable_cell
    for _ in range(2):
        cell.launch(lease_seconds=1, concurrency=3)
    cell.simulator.set(fault="hang")
    jobs = [
        chat.delay("plain"),
        (chat.s("chained") | cell.task("add", 1, 2).set(immutable=True)).delay(),
        cell.task("ask_then_retry", "retry").delay(),
        cell.task("ask_then_send", "send").delay(),
        (chat.s("before a chord") | chord([chat.si("part")], cell.task("note", "body"))).delay(),
    ]
    cell.simulator.wait_until(lambda: cell.simulator.in_flight == 5)
    lapsed_at = max(score for _, score in cell.redis.client.zrange("forebay:v2:workers", 0, -1, withscores=True))

    cell.redis.kill()
    cell.simulator.set(fault="none")
    with pytest.raises(errors.RedisUnreachable):
        chat.delay("refused")
    eventually(lambda: time.time() * 1000 > lapsed_at + 1000)
    cell.redis.start()

    assert [job.get(timeout=40) for job in jobs][1:] == [3, "retried", 2, 1]
    assert (len(cell.sent("plain")), len(cell.sent("send"))) == (1, 1)
    assert not cell.letters()
    assert not [line for worker in cell.workers for line in worker.output.splitlines() if '"level": "ERROR"' in line]
    assert not cell.sent("ping"), "a job that counts a death is sent only after a canary"


def fill(cell):
    """Returns the jobs that were accepted before Redis was full."""
    client = cell.redis.client
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 2**22)
    jobs = []
    with pytest.raises(errors.QueueFull, match="its maxmemory"):  # noqa: PT012
        while True:
            jobs.append(chat.delay("x" * 20_000))
    # So that it stays full however much the jobs free.
    client.config_set("maxmemory", 1)
    return jobs


def test_a_full_redis_refuses_new_jobs_while_a_new_worker_drains_the_accepted_ones(cell):
    add = cell.task("add", 1, 1)
    growing = [
        (add.clone() | chord([cell.task("add", 1), cell.task("add", 2)], cell.task("shared_total"))).delay(),
        cell.task("ask_then_send", "child").delay(),
        cell.task("ask_then_retry", "retry").delay(),
        add.apply_async(countdown=1),
    ]
    with Celery(broker=cell.url, set_as_current=False) as plain, plain.connection() as connection:
        growing.append(cell.app.AsyncResult(plain.send_task("add", [2, 2], queue="forebay", connection=connection).id))
    failing, cancelled = cell.task("fails", "value").delay(), chat.apply_async(["later"], countdown=600)
    jobs = fill(cell)

    worker = cell.start_worker()

    assert len(jobs) > 20
    assert all(job.get(timeout=30) for job in jobs)
    assert [job.get(timeout=30) for job in growing] == [7, 2, "retried", 2, 4]
    assert isinstance(failing.get(timeout=10, propagate=False), ValueError)
    for submit in (add.delay, chord([add], add).delay):
        with pytest.raises(errors.QueueFull):
            submit()
    assert cell.command("cancel", cancelled.id)[0] == 0
    status, output = cell.command("dead", "retry", "--all")
    assert (status, list(cell.letters())) == (1, [failing.id])
    assert "at its maxmemory" in output
    assert "refuses new jobs" in cell.command("doctor")[1]
    assert "maxmemory" not in worker.output.replace("at its maxmemory", "")
    cell.redis.client.config_set("maxmemory", 0)
    assert add.delay().get(timeout=10) == 2


@pytest.mark.slow
def test_a_run_goes_on_through_a_redis_that_cannot_hold_its_window(cell, tmp_path):
    cell.start_worker()
    rows = "".join(json.dumps({"prompt": f"{n} " + "x" * 10_000}) + "\n" for n in range(900))
    (tmp_path / "in.jsonl").write_text(rows)
    client = cell.redis.client
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 2**21)
    cell.simulator.set(fault="hang")

    with Process(
        [*FOREBAY, "run", "in.jsonl", "-o", "out.jsonl"], cwd=tmp_path, env=variables(redis_url=cell.url)
    ) as run:
        run.wait_for("its maxmemory")
        cell.simulator.set(fault="none")
        assert run.wait() == 0, run.output

    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == len(cell.simulator.requests) == 900
