import asyncio
import itertools
import sys

import pytest
from celery import chord, group, xstarmap
from celery.exceptions import ChordError, Reject, TaskRevokedError, TimeLimitExceeded
from kombu.exceptions import EncodeError

from forebay import current_client, errors
from forebay.tasks import chat
from tests.support.cell import text_of
from tests.support.processes import CELERY, eventually, run, variables


def test_async_and_plain_tasks_call_the_model(cell):
    cell.start_worker()

    for name in ("ask", "ask_blocking", "ask_in_own_loop"):
        assert cell.task(name, f"from {name}").delay().get(timeout=10).startswith(f"[simulated] from {name}")
    assert "temperature must be non-negative" in cell.task("catch_refusal").delay().get(timeout=10)


@pytest.mark.slow
def test_the_worked_example_runs(cell):
    cell.start_worker([*CELERY, "-A", "workers.app", "worker"], concurrency=1)
    script = "from tasks.reviews import digest; print(digest.delay(['Loud.', 'Cheap.']).get(timeout=20))"

    status, output = run([sys.executable, "-c", script], env=variables(redis_url=cell.redis.url))

    assert status == 0
    assert "'headline': '[simulated] Write a short headline" in output
    assert "in one sentence: Cheap." in output


def test_every_way_to_define_a_task_works_with_async_def(cell):
    cell.start_worker()

    def result(name, *args):
        return cell.task(name, *args).delay().get(timeout=10)

    assert result("shared_total", [1, 2]) == 3
    assert result("doubled", {"x": 2}) == {"x": 4}
    assert result("class_based") == "forebay-jobs"
    assert result("calls_another") == 3
    assert result("autoretried", "auto") == "second run"
    assert result("requeued", "requeue") == "second run"
    assert result("flaky", "retry") == 2
    assert result("replaced") == 5
    assert group([cell.task("limited")] * 4).delay().get(timeout=10) == ["ran"] * 4


@pytest.mark.slow
def test_interleaved_jobs_each_see_their_own_request(cell):
    cell.start_worker(concurrency=100)
    jobs = [cell.task("whoami").delay() for _ in range(200)]

    assert all(job.get(timeout=20)["ids"] == [job.id] * 3 for job in jobs)


def test_a_plain_task_that_blocks_does_not_stall_the_others(cell):
    cell.start_worker()
    blocked = cell.task("hold_thread", "a").delay()
    cell.wait_for_start("a")

    assert text_of(chat.delay("meanwhile").get(timeout=10)) == "meanwhile"
    cell.let_go("a")
    assert blocked.get(timeout=10) == "forebay-task"


def test_a_child_inherits_tenant_and_lane_and_gets_its_parents_slot(cell):
    cell.start_worker(concurrency=1)
    job = cell.task("parent").apply_async(tenant="a:b/c é", lane="batch")

    child = job.get(timeout=10)

    assert (child["tenant"], child["lane"], child["parent"]) == ("a:b/c é", "batch", job.id)
    assert text_of(cell.task("parent_of_chat", "nested").delay().get(timeout=10)) == "nested"


@pytest.mark.parametrize(
    ("how", "error"),
    [
        ("value", ValueError),
        ("exit", RuntimeError),
        ("cancel", RuntimeError),
        ("reject", Reject),
        ("result", EncodeError),
    ],
)
def test_however_a_task_fails_it_fails_alone(cell, how, error):
    cell.start_worker(concurrency=1)
    job = cell.task("fails", how).apply_async(link_error=cell.app.signature("ask", ["errback"], immutable=True))

    with pytest.raises(error):
        job.get(timeout=10)
    assert cell.task("add", 1, 2).delay().get(timeout=10) == 3


def test_errbacks_and_maps_mix_async_and_plain_tasks(cell):
    cell.start_worker()

    for failing, errback in itertools.product(["fails", "fails_in_thread"], ["async_errback", "plain_errback"]):
        cell.task(failing, "value").apply_async(link_error=cell.task(errback))
        cell.wait_for_start(errback)
    cell.task("hold", "never").apply_async(time_limit=0.1, link_error=cell.task("async_errback"))
    cell.wait_for_start("async_errback")
    assert xstarmap(cell.task("add"), [(1, 2), (3, 4)], app=cell.app).delay().get(timeout=10) == [3, 7]


def test_a_job_with_many_waits_counts_as_one_resting_job(cell):
    cell.start_worker(concurrency=1)
    parent = cell.task("waits_on_many", 1100).delay()
    cell.wait_for_start("many")

    assert cell.task("waits_on_many", 0).apply_async(lane="critical").get(timeout=10) == 0
    cell.let_go("many")
    assert parent.get(timeout=10) == 1100


def test_chains_groups_and_chords(cell):
    cell.start_worker()
    add, total = (lambda *numbers: cell.task("add", *numbers)), cell.task("shared_total")

    assert (add(1, 2) | add(3) | add(4)).delay().get(timeout=10) == 10
    assert group(add(n, n) for n in range(5)).delay().get(timeout=10) == [0, 2, 4, 6, 8]
    assert (group([add(n, n) for n in range(50)]) | total | add(1)).delay().get(timeout=10) == 2451
    assert chord([add(1, 1) | group(add(1), add(2)), add(0, 0)], add([])).delay().get(timeout=10) == [[3, 4], 0]
    with pytest.raises(ChordError, match="bad value"):
        chord([add(1, 1), cell.task("fails", "value")], total.clone()).delay().get(timeout=10, follow_parents=False)
    with pytest.raises(ValueError, match="bad value"):
        (cell.task("fails", "value") | add(1)).delay().get(timeout=10)


def test_a_bad_request_in_a_chain_fails_its_own_step(cell):
    cell.start_worker()
    last = (cell.task("add", 1, 2) | chat.s()).delay()

    with pytest.raises(errors.InvalidParameters):
        last.get(timeout=10)
    assert last.parent.get(timeout=10) == 3


def test_a_caller_hears_of_progress(cell):
    cell.start_worker()
    states = []

    def hear(meta):
        states.append(meta["status"])
        if meta["status"] == "PROGRESS":
            cell.let_go("p")

    assert cell.task("reports_progress", "p").delay().get(timeout=10, on_message=hear) == "done"
    assert states == ["PROGRESS", "SUCCESS"]


def test_time_limits_hold_and_free_the_server(cell):
    cell.start_worker()
    cell.simulator.set(fault="hang")

    assert cell.task("tidies_up").apply_async(soft_time_limit=0.1).get(timeout=10) == "tidied"
    for name in ("ask", "ask_blocking"):
        with pytest.raises(TimeLimitExceeded):
            cell.task(name, "too slow").apply_async(time_limit=0.5).get(timeout=10)
        cell.simulator.wait_until(lambda: cell.simulator.in_flight == 0)


def test_a_delayed_job_waits_in_redis(cell):
    cell.start_worker(concurrency=1)
    later = chat.apply_async(["later"], countdown=1)

    assert cell.redis.client.zrange("forebay:v2:delayed", 0, -1) == [later.id.encode()]
    chat.delay("now").get(timeout=10)
    later.get(timeout=10)
    assert [request.prompt for request in cell.simulator.requests] == ["now", "later"]


def test_expired_revoked_and_purged_jobs_never_reach_the_server(cell):
    purged = [chat.delay("purged"), chat.apply_async(["purged"], countdown=60)]
    assert cell.app.control.purge() == 2
    expired = chat.apply_async(["expired"], expires=0.01)
    cell.start_worker(concurrency=1)
    blocker = cell.task("hold", "a").delay()
    cell.wait_for_start("a")
    revoked = chat.delay("revoked")

    revoked.revoke()

    for job in (*purged, expired, revoked):
        with pytest.raises(TaskRevokedError):
            job.get(timeout=10)
    cell.let_go("a")
    blocker.get(timeout=10)
    eventually(lambda: not cell.leftovers())
    assert cell.simulator.requests == []


def test_terminating_a_running_job_closes_its_request(cell):
    cell.start_worker()
    cell.simulator.set(fault="hang")
    job = chat.delay("doomed")
    cell.simulator.wait_until(lambda: cell.simulator.in_flight == 1)

    job.revoke(terminate=True)

    cell.simulator.wait_until(lambda: cell.simulator.in_flight == 0)
    with pytest.raises(TaskRevokedError):
        job.get(timeout=10)


def test_a_worker_serves_only_its_queues(cell):
    cell.start_worker(flags=["--queues", "scans"])
    elsewhere = cell.task("add", 1, 1).delay()

    assert cell.task("add", 2, 2).apply_async(queue="scans").get(timeout=10) == 4
    assert elsewhere.state == "PENDING"
    cell.app.control.add_consumer("forebay")
    assert elsewhere.get(timeout=10) == 2


def test_outside_a_worker_a_task_is_an_ordinary_function(cell):
    @cell.app.task(shared=False)
    async def double(number):
        return 2 * number

    assert asyncio.run(double(2)) == 4
    assert double.apply([3]).get() == 6
    with pytest.raises(TypeError, match="missing 1 required"):
        double.delay()
    with pytest.raises(errors.ConfigurationError, match=r"use forebay\.Client"):
        current_client()


def test_a_job_that_has_succeeded_is_freed_without_the_collector(cell):
    cell.start_worker()
    cell.task("count_held_jobs").delay().get(timeout=10)

    assert all(job.get(timeout=30) for job in [cell.task("ask", "x").delay() for _ in range(100)])

    assert cell.task("count_held_jobs").delay().get(timeout=10) < 50


def test_runs_that_fail_or_go_back_in_line_leave_no_copies_of_their_tracebacks(cell):
    cell.simulator.set(poison="poison")
    cell.start_worker(retry__waits="0")
    cell.task("count_copied_tracebacks").delay().get(timeout=10)

    jobs = [job for _ in range(10) for job in (chat.delay("poison"), cell.task("add", 1, "a").delay())]

    assert all(isinstance(job.get(timeout=30, propagate=False), Exception) for job in jobs)
    assert cell.task("count_copied_tracebacks").delay().get(timeout=10) == 0
