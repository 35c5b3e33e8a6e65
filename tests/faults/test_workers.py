"""Workers that are killed, frozen, stopped or blocked."""

import signal

import pytest
from celery import chord

from forebay.tasks import chat
from tests.support.cell import text_of
from tests.support.processes import eventually
from tests.support.stored import job_record


@pytest.mark.parametrize(
    ("script", "part", "requests"), [("claim", "reply", 1), ("finish", "call", 2), ("finish", "reply", 1)]
)
def test_a_kill_at_the_moment_of_a_claim_or_a_finish_loses_and_doubles_nothing(cell, relay, script, part, requests):
    doomed = cell.start_worker(redis_url=relay.url, lease_seconds=1)
    is_killed = relay.lose(script, part=part, holding=b"the-job", then=doomed.kill)

    job = chat.apply_async(["once"], task_id="the-job", link=cell.task("note", "link"))

    assert is_killed.wait(20)
    cell.start_worker(lease_seconds=1)
    assert text_of(job.get(timeout=20)) == "once"
    cell.until_idle()
    assert (len(cell.sent("once")), cell.runs("link")) == (requests, 1)


def test_a_woken_worker_calls_no_errback_and_releases_nothing_of_its_successors(cell, relay):
    frozen = cell.start_worker(redis_url=relay.url, lease_seconds=1)
    job = cell.task("hold_then_fail", "a").apply_async(link_error=cell.task("note_error", mark="errback"))
    cell.wait_for_start("a")
    # The job has failed there, errbacks and all, and only Redis does not know.
    is_frozen = relay.lose("finish", part="call", holding=b"FAILURE", then=lambda: frozen.signal(signal.SIGSTOP))
    cell.let_go("a")
    assert is_frozen.wait(20)
    cell.start_worker(lease_seconds=1)
    cell.wait_for_start("a")

    frozen.signal(signal.SIGCONT)
    frozen.wait_for("no longer this worker's")

    assert (job.locate(), cell.runs("errback"), cell.letters()) == ("running", 0, {})
    cell.let_go("a")
    cell.until_idle()
    assert cell.redis.client.lrange("errors:errback", 0, -1) == [f"{job.id} ValueError".encode()]
    assert cell.runs("a") == 2


def test_a_chord_whose_join_is_killed_or_that_a_killed_part_added_to_runs_its_body_once(cell, relay):
    first = cell.start_worker(lease_seconds=1)
    job = chord([cell.task("add", 1, 1), cell.task("grows_its_chord", "a")], cell.task("shared_total")).delay()
    cell.wait_for_start("a")
    first.kill()
    second = cell.start_worker(redis_url=relay.url, lease_seconds=1)
    is_killed = relay.lose("finish", part="call", holding=b'"joined_chord"', then=second.kill)
    cell.let_go("a")

    assert is_killed.wait(20)
    third = cell.start_worker(lease_seconds=1)

    assert job.get(timeout=20) == 2 + 1 + 20
    cell.until_idle()
    # The result can reach this thread before the worker's log does.
    third.wait_for(rf"\[{job.id}\] succeeded")
    assert third.output.count(f"[{job.id}] received") == 1


def test_sigterm_claims_no_more_and_spends_no_attempt_and_no_death(cell):
    cell.simulator.set(fault="hang")
    worker = cell.start_worker(drain_seconds=1, retry__waits=",")
    running = [chat.delay(f"job {n}") for n in range(5)]
    stuck = cell.task("stuck_in_a_helper_thread", "t").delay()
    cell.simulator.wait_until(lambda: cell.simulator.in_flight == 5)
    cell.wait_for_start("t")

    worker.signal(signal.SIGTERM)
    worker.wait_for("Warm shutdown")
    late = chat.delay("late")

    assert worker.wait(15) == 0
    assert not cell.sent("late")
    for job in (*running, stuck, late):
        assert job.locate() == "waiting"
        attempts, deaths = map(job_record(cell.redis.client, job.id).get, ["attempts", "deaths"])
        assert (attempts, deaths) == (None, None)
    cell.simulator.set(fault="none")
    cell.start_worker(retry__waits=",")
    assert all(job.get(timeout=10) for job in (*running, late))


def test_sigterm_hands_jobs_back_though_a_task_blocks_the_loop_or_a_rate_limit_holds_them(cell):
    worker = cell.start_worker(drain_seconds=0)
    limited = [cell.task("slowly_limited", "r").delay() for _ in range(3)]
    worker.wait_for("slowly_limited.* received", times=3)
    limited[0].get(timeout=10)
    blocker = cell.task("blocks_the_loop", "b").delay()
    cell.wait_for_start("b")

    worker.signal(signal.SIGTERM)

    assert worker.wait(15) == 0
    assert [job.locate() for job in (*limited, blocker)] == ["ended", "waiting", "waiting", "waiting"]
    assert cell.app.control.purge() == 3


@pytest.mark.slow
@pytest.mark.parametrize(("task", "function"), [("blocks_the_loop",) * 2, ("spins_in_a_child_task", "spin")])
def test_a_task_that_blocks_the_loop_is_named_and_costs_no_lease(cell, task, function):
    worker = cell.start_worker(lease_seconds=1)
    bystander = cell.task("hold", "other").delay()
    cell.wait_for_start("other")
    blocker = cell.task(task, "b").delay()
    cell.wait_for_start("b")
    # It would take the jobs over as soon as their leases lapsed.
    cell.start_worker(lease_seconds=1)

    worker.wait_for(rf"Task {task}\[{blocker.id}\] has blocked the event loop for 1 s in {function} .*sample_tasks.py:")
    blocked_at = cell.redis.client.time()[0]
    eventually(lambda: cell.redis.client.time()[0] > blocked_at + 2)
    cell.let_go("b")
    cell.let_go("other")

    assert bystander.get(timeout=10) == worker.pid
    blocker.get(timeout=10)
    assert (cell.runs("other"), cell.runs("b")) == (1, 1)
