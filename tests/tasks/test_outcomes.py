"""No outcome vanishes, and nothing is half done."""

import asyncio
from datetime import timedelta

import pytest
from celery import chord, group

from forebay import create_app, errors
from forebay.queue.records import JobCommit, Need
from forebay.tasks import chat
from tests.queue.support import Worker, outcome
from tests.queue.support import job as queued_job
from tests.support.processes import eventually
from tests.support.stored import job_record

DAY = 86_400


def seconds_left(cell, job):
    return cell.redis.client.ttl(f"celery-task-meta-{job.id}")


def stands_for_task(mark):
    """The worker has the task itself."""


def expire(cell, job):
    assert cell.redis.client.pexpire(f"celery-task-meta-{job.id}", 1)
    eventually(lambda: seconds_left(cell, job) == -2)


def test_an_outcome_is_kept_for_seven_days(cell):
    cell.start_worker()
    job = chat.delay("a")
    job.get(timeout=10)

    assert seconds_left(cell, job) == pytest.approx(7 * DAY, abs=60)


@pytest.mark.parametrize("way", ["delay_many", "group", "group of chains"])
def test_the_outcomes_of_many_jobs_are_kept_from_the_end_of_the_last(cell, way):
    marks = ["first", "second", "last"]
    if way == "delay_many":
        jobs = cell.app.task(name="hold", shared=False)(stands_for_task).delay_many(marks)
    elif way == "group":
        jobs = group(cell.task("hold", mark) for mark in marks)().results
    else:
        jobs = group(cell.task("hold", mark) | cell.task("note", "noted") for mark in marks)().results
    cell.start_worker()
    for mark, job in zip(marks[:2], jobs, strict=False):
        cell.let_go(mark)
        job.get(timeout=10)

    assert [seconds_left(cell, job) for job in jobs[:2]] == [-1, -1]
    cell.let_go("last")
    jobs[2].get(timeout=10)
    assert [seconds_left(cell, job) for job in jobs] == [pytest.approx(7 * DAY, abs=60)] * 3


@pytest.mark.slow
def test_all_the_outcomes_of_a_large_delay_many_get_their_expiry(cell):
    jobs = chat.delay_many(["a"] * 4500)
    assert cell.report("cancel", "--tenant", "default")["cancelled"] == len(jobs)
    cell.start_worker()

    cell.until_idle()
    assert all(seconds_left(cell, job) > 6 * DAY for job in jobs)


def test_an_expiry_that_the_user_sets_holds_for_each_result(cell):
    cell.start_worker(env={"SAMPLE_RESULT_EXPIRES": "600"})
    first, last = group(cell.task("hold", mark) for mark in "ab")().results
    cell.let_go("a")
    first.get(timeout=10)

    assert seconds_left(cell, first) == pytest.approx(600, abs=60)
    cell.let_go("b")
    last.get(timeout=10)


@pytest.mark.parametrize(
    "configure",
    [
        lambda app: app.conf.update(result_expires=timedelta(days=1)),
        lambda app: app.add_defaults({"result_expires": DAY}),
        lambda app: app.config_from_object({"CELERY_RESULT_EXPIRES": DAY}, namespace="CELERY"),
    ],
)
def test_an_expiry_is_the_users_however_it_is_set(configure):
    with create_app() as app:
        configure(app)
        assert (app.backend.ttl, app.backend.keeps_by_group) == (DAY, False)


def test_every_way_of_reading_an_expired_outcome_says_so(cell):
    cell.start_worker()
    sent = chat.apply_async(["a"], key="k")
    sent.get(timeout=10)
    expire(cell, sent)

    def job():
        return cell.app.AsyncResult(sent.id)

    for read in (job().get, lambda: job().get(timeout=0.1), lambda: asyncio.run(job().wait(timeout=10))):
        with pytest.raises(errors.ResultExpired, match="result_expires"):
            read()
    assert (job().ready(), job().state, job().locate()) == (True, "FAILURE", "ended")

    cell.redis.client.delete(f"forebay:v1:digest:{sent.id}")
    assert chat.apply_async(["a"], key="k", countdown=0.5).get(timeout=10)


def test_a_chain_whose_first_result_has_expired_still_has_its_last(cell):
    cell.start_worker()
    last = (cell.task("add", 1, 2) | cell.task("add", 3))()
    eventually(lambda: seconds_left(cell, last) > 0)
    expire(cell, last.parent)

    assert last.get(timeout=10) == 6


@pytest.mark.parametrize(
    "send",
    [
        lambda: group(chat.s("a"), chat.s("b"), chat.s(""))(),
        lambda: group(chat.s("a"), chat.s("b"), chat.s("c").set(lane="express"))(),
        lambda: group(chat.si("a") | chat.si("b"), chord([chat.s("c"), chat.s("")], chat.si("d")))(),
        lambda: chord([chat.s("a"), chat.s("b"), chat.s("")])(chat.si("body")),
        lambda: chord([chat.s("a"), chat.s("b")])(chat.si("body").set(lane="express")),
    ],
)
def test_a_group_or_chord_with_an_invalid_member_is_not_accepted_at_all(cell, send):
    with pytest.raises((errors.InvalidJob, errors.InvalidParameters)):
        send()

    assert not cell.leftovers()


def test_a_group_that_has_no_room_is_not_accepted_at_all(cell):
    with create_app(redis_url=cell.url, capacity={"jobs": 5}) as app:

        def send(count):
            return group(app.signature("add", (n, 1), tenant=f"t{n % 2}") for n in range(count))()

        with pytest.raises(errors.InvalidJob, match="The group has 6 jobs"):
            send(6)
        accepted = send(3)
        with pytest.raises(errors.QueueFull, match="no room for the group"):
            send(3)

        assert cell.report("status")["totals"]["accepted"] == 3
        cell.start_worker()
        assert accepted.get(timeout=10) == [1, 2, 3]
        app.backend.client.close()


@pytest.mark.parametrize("have_ended", [True, False])
def test_a_parent_that_runs_again_after_its_workers_death_finds_its_first_children(cell, have_ended):
    ways = ["one by one", "many", "group", "chain", "chord"]
    cell.simulator.set(fault="none" if have_ended else "overloaded")
    first = cell.start_worker(lease_seconds=1)
    parents = [cell.task("sends_then_holds", way, way).delay() for way in ways]
    for way in ways:
        cell.wait_for_start(way)
    if have_ended:
        eventually(lambda: cell.report("status")["totals"]["succeeded"] == 12)

    first.kill()
    cell.start_worker(lease_seconds=1)
    for way in ways:
        cell.wait_for_start(way)
        cell.let_go(way)
    cell.simulator.set(fault="none")

    assert [len(parent.get(timeout=40)) for parent in parents] == [2, 2, 2, 1, 1]
    assert [sum(request.status == 200 for request in cell.sent(f"{way} child")) for way in ways] == [2] * 5
    assert cell.runs("body") == 1


def test_a_parent_that_runs_again_and_sends_other_steps_gets_the_results_of_those(cell):
    first = cell.start_worker(lease_seconds=1)
    parent = cell.task("sends_by_its_run", "p").delay()
    cell.wait_for_start("p")

    first.kill()
    cell.start_worker(lease_seconds=1)
    cell.let_go("p")

    assert parent.get(timeout=30) == [202, 6]


def test_a_job_of_a_delay_many_that_retries_keeps_the_others_outcomes(cell):
    task = cell.app.task(name="flaky", shared=False)(stands_for_task)
    quick, retrying = task.delay_many(["quick", "retrying"])
    groups = job_record(cell.redis.client, retrying.id)["groups"]
    worker = Worker(cell.redis.client, "w")
    leases = {lease.id: lease for lease in worker.claim(rules={Need.of_task("flaky"): True}).leases}

    again = queued_job(retrying.id, need=Need.of_task("flaky"))
    worker.finish(JobCommit(leases[quick.id], {quick.id: outcome(1)}), JobCommit(leases[retrying.id], jobs=[again]))

    assert job_record(cell.redis.client, retrying.id)["groups"] == groups
    assert seconds_left(cell, quick) == -1
    retrying.revoke()


@pytest.mark.parametrize("task", ["sends_then_retries", "sends_then_requeues"])
def test_a_parent_that_asks_to_run_again_sends_new_children(cell, task):
    cell.start_worker()

    cell.task(task, "child").delay().get(timeout=20)

    assert len(cell.sent("child")) == 2
