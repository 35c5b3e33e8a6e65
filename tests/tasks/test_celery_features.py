"""Celery's features with their usual meaning, beyond those in test_user_tasks.py."""

import re
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from celery import chord, group
from celery.exceptions import ChordError, TaskRevokedError, TimeLimitExceeded

from forebay import errors
from forebay.queue.admin import controls
from forebay.tasks import chat
from tests.support.own_error import OverBudget
from tests.support.processes import CELERY, Process, eventually, variables

SAMPLES = [*CELERY, "-A", "tests.support.sample_tasks"]


def test_time_limits_reach_a_plain_task(cell):
    cell.start_worker()
    cell.simulator.set(fault="hang")

    for how in ("spin", "call"):
        assert cell.task("tidies_up_in_a_thread", how).apply_async(soft_time_limit=0.3).get(timeout=10) == "tidied"
    cell.simulator.wait_until(lambda: cell.simulator.in_flight == 0)
    with pytest.raises(TimeLimitExceeded):
        cell.task("spins_in_a_thread", "stopped").apply_async(time_limit=0.3).get(timeout=10)
    cell.wait_for_start("stopped")


def test_a_hard_time_limit_is_the_only_ending_whatever_the_task_does_next(cell):
    cell.start_worker()
    followers = {"link": cell.task("note", "link"), "link_error": cell.task("note_error", mark="errback")}

    for fails in (False, True):
        with pytest.raises(TimeLimitExceeded):
            cell.task("resists_its_time_limit", fails).apply_async(time_limit=0.1, **followers).get(timeout=10)

    cell.until_idle()
    assert (cell.runs("link"), cell.runs("errback")) == (0, 2)


def test_a_plain_task_that_ended_in_time_is_not_timed_out_by_a_blocked_loop(cell):
    worker = cell.start_worker()
    job = cell.task("hold_thread", "a").apply_async(time_limit=1)
    cell.wait_for_start("a")
    cell.task("blocks_the_loop", "b").delay()
    cell.wait_for_start("b")

    cell.let_go("a")
    worker.wait_for("has blocked the event loop")
    cell.let_go("b")

    assert job.get(timeout=10) == "forebay-task"


def test_a_delayed_job_outlasts_its_lease_and_its_worker_and_runs_once(cell):
    doomed = cell.start_worker(lease_seconds=0.5)
    eta = datetime.now(UTC) + timedelta(seconds=3)
    jobs = [cell.task("silent", "eta").apply_async(eta=eta), cell.task("silent", "countdown").apply_async(countdown=3)]
    assert [job.locate() for job in jobs] == ["delayed"] * 2

    doomed.kill()
    cell.start_worker(lease_seconds=0.5)
    cell.wait_for_start("eta")

    assert datetime.now(UTC) >= eta
    cell.until_idle()
    assert (cell.runs("eta"), cell.runs("countdown")) == (1, 1)


def test_an_expired_step_ends_its_chain(cell):
    last = (cell.task("add", 1, 1).set(expires=0.01) | cell.task("add", 1)).delay()
    cell.start_worker()

    with pytest.raises(TaskRevokedError, match="expired"):
        last.get(timeout=10, follow_parents=False)
    assert not cell.letters()


def test_a_failed_step_fails_the_members_of_a_later_group_and_the_chord_that_they_are_in(cell):
    cell.start_worker()

    def doomed():
        return cell.task("fails", "value") | group(cell.task("add", 1), cell.task("add", 2) | cell.task("add", 3))

    for member in doomed().delay():
        with pytest.raises(ValueError, match="bad value"):
            member.get(timeout=10, follow_parents=False)
    with pytest.raises(ChordError):
        chord([doomed(), cell.task("add", 1, 1)], cell.task("shared_total")).delay().get(
            timeout=10, follow_parents=False
        )


def test_an_unknown_id_is_told_from_a_job(cell):
    job, quiet = cell.task("hold", "a").delay(), cell.task("silent", "b").delay()
    stages = [job.locate()]
    cell.start_worker()
    cell.wait_for_start("a")
    stages.append(job.locate())
    cell.let_go("a")
    cell.until_idle()

    assert [*stages, job.locate(), cell.app.AsyncResult("typo").locate()] == ["waiting", "running", "ended", "unknown"]
    quiet.revoke()
    assert (quiet.state, quiet.locate()) == ("PENDING", "ended")
    assert cell.command("status", "--job", "typo") == (1, "typo: unknown\n")
    assert cell.command("status", "--job", job.id) == (0, f"{job.id}: ended as SUCCESS\n")


def test_an_exception_with_its_own_constructor_arrives_whole(cell):
    cell.start_worker()

    with pytest.raises(OverBudget, match="support has spent 12") as caught:
        cell.task("raises_its_own").delay().get(timeout=10)

    assert (caught.value.tenant, caught.value.spent) == ("support", 12)
    assert [letter.cause.type for letter in cell.letters().values()] == ["OverBudget"]


@pytest.mark.slow
def test_a_key_gives_one_run_under_a_race(cell):
    cell.start_worker()
    start = threading.Barrier(8)

    def submit(number):
        start.wait()
        try:
            return chat.apply_async([f"{number // 8} {number % 2}"], key=str(number // 8)).id
        except errors.KeyConflict:
            return None

    with ThreadPoolExecutor(8) as threads:
        job_ids = list(threads.map(submit, range(8 * 20)))

    cell.until_idle()
    assert job_ids.count(None) == 4 * 20
    assert len(set(job_ids) - {None}) == len(cell.simulator.requests) == 20


def test_routes_beat_inspect_and_control(cell, tmp_path):
    cell.app.conf.task_routes = {"hold": {"queue": "scans"}}
    elsewhere = cell.start_worker()
    scanner = cell.start_worker(flags=["--queues", "scans"])
    job = cell.task("hold", "a").delay()
    cell.wait_for_start("a")

    inspect = cell.app.control.inspect(limit=2, timeout=10)
    assert sorted(len(active) for active in inspect.active().values()) == [0, 1]
    assert {queue["name"] for queues in inspect.active_queues().values() for queue in queues} == {"forebay", "scans"}
    assert any(job.id in found for found in inspect.query_task(job.id).values())
    assert all("hold" in names for names in inspect.registered().values())
    cell.let_go("a")
    assert job.get(timeout=10) == scanner.pid
    with Process([*SAMPLES, "beat", "-s", tmp_path / "schedule"], env=variables(redis_url=cell.url)):
        for _ in range(3):
            cell.wait_for_start("tick")
    cell.until_idle()
    cell.app.control.shutdown()
    assert (elsewhere.wait(), scanner.wait()) == (0, 0)


def test_a_chord_outlasts_result_expires(cell):
    cell.app.conf.result_expires = 1
    worker = cell.start_worker(env={"SAMPLE_RESULT_EXPIRES": "1"})
    slow = cell.task("hold", "first") | cell.task("hold", "a").set(immutable=True)
    job = chord([cell.task("add", 1, 1), slow], cell.task("shared_total")).delay()
    quick = job.parent[0]
    quick.get(timeout=10)
    eventually(lambda: isinstance(cell.app.AsyncResult(quick.id).result, errors.ResultExpired))

    cell.let_go("first")
    cell.wait_for_start("a")
    # Then the join waits too, for longer than results are kept.
    controls.pause("forebay", is_paused=True).run(cell.redis.client)
    cell.let_go("a")
    eventually(lambda: cell.redis.client.keys("forebay:v2:line:*") and not cell.redis.client.keys("celery-task-meta-*"))
    controls.pause("forebay", is_paused=False).run(cell.redis.client)

    assert job.get(timeout=10, follow_parents=False) == 2 + worker.pid
    assert not cell.redis.client.keys("celery-taskset-meta-*")


@pytest.mark.slow
def test_an_idle_queue_keeps_the_same_keys_however_much_it_has_done(cell):
    cell.app.conf.result_expires = 1
    client = cell.redis.client

    def work(round_, width):
        worker = cell.start_worker(env={"SAMPLE_RESULT_EXPIRES": "1"}, lease_seconds=1, dead_letters__max_jobs=3)
        for name in (f"{round_}-{n}" for n in range(width)):
            chat.apply_async([name], tenant=name, key=name)
            chat.apply_async([name], model=name)
            chat.apply_async([name], countdown=60).revoke()
            cell.app.control.revoke(name)
            cell.task("silent", "s").delay()
            cell.task("fails", "value").apply_async(link_error=cell.task("note_error", mark="e"))
            chord([cell.task("add", 1, 1), cell.task("fails", "value")], cell.task("shared_total")).delay()
            chord([cell.task("tree", 1, 1)], cell.task("shared_total")).delay()
            client.lpush("forebay", name)
        cell.until_idle()
        assert cell.app.control.ping(limit=1, timeout=10)
        worker.signal(signal.SIGKILL)

    def keys():
        # The flags come and go, accounts, usage and traces expire, and the rest of these are the sample tasks' own.
        flags = {f"forebay:v1:{flag}" for flag in ("hungry", "starved", "unlimited")}
        names = {key.decode() for key in client.scan_iter()} - flags
        passing = {
            name for name in names if re.match(r"forebay:v1:(account|usage|trace):", name) and client.ttl(name) > 0
        }
        # The last worker's count of calls has its name in it.
        own = ("runs:", "started:", "errors:", "forebay:v2:step:")
        return {name for name in names - passing if not name.startswith(own)}

    work(0, 1)
    eventually(lambda: not any(0 <= client.ttl(key) <= 1 for key in keys()))
    few = keys()
    work(1, 15)

    eventually(lambda: keys() <= few, timeout=15)
    assert not any(key.startswith(("celery-task", "forebay:v1:digest", "forebay:v1:ended")) for key in few)
    assert (len(cell.letters()), client.zcard("forebay:v2:workers"), client.hlen("forebay:v2:reports")) == (3, 1, 1)
    assert len(client.keys("forebay:v2:step:*")) == 1


@pytest.mark.parametrize("pool", ["threads", "solo"])
def test_celerys_own_pools_are_refused(cell, pool):
    worker = cell.launch([*SAMPLES, "worker", "--pool", pool])

    assert worker.wait() == 2
    assert "Forebay brings its own pool" in worker.output


FAILS_TO_START = """
import sys
from celery import bootsteps, signals
from forebay import create_app

app = create_app()

class Check(bootsteps.Step):
    def __init__(self, worker, **options):
        raise RuntimeError("no licence")

if sys.argv[1] == "step":
    app.steps["worker"].add(Check)
else:
    signals.worker_init.connect(lambda **_: sys.exit("no licence"), weak=False)
app.worker_main(["worker"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["step", "exit"])
def test_a_users_failed_check_stops_the_worker_before_it_takes_a_job(cell, how):
    job = chat.delay("untouched")
    worker = cell.launch([sys.executable, "-c", FAILS_TO_START, how])

    assert worker.wait() == 1
    assert "no licence" in worker.output
    assert job.locate() == "waiting"
    job.revoke()


@pytest.mark.slow
def test_a_worker_needs_no_time_zones_from_the_system(cell):
    cell.start_worker(env={"PYTHONTZPATH": ""})

    assert chat.apply_async(["when"], countdown=0.01).get(timeout=10)
