"""A job that keeps killing its worker or its server is set aside, and those beside it succeed."""

import itertools

import pytest
from celery import chord
from celery.exceptions import ChordError

from forebay import errors
from forebay.queue import consumer
from tests.queue.support import TASK, Worker, enqueue, job
from tests.support.processes import eventually
from tests.support.stored import job_record


def supervise(cell, until):
    """Start a worker whenever there is none, and say how many died."""
    for deaths in range(8):
        worker = cell.launch(lease_seconds=1)
        eventually(lambda worker=worker: worker.popen.poll() is not None or until(), timeout=40)
        if worker.popen.poll() is None:
            return deaths
    raise AssertionError("the workers never stopped dying")


def test_a_job_that_kills_its_worker_fails_alone(cell):
    bystanders = [cell.task("outlives", "killer", 2).delay() for _ in range(8)]
    killer = cell.task("kills_its_worker", "killer").set(link_error=[cell.task("note_error", mark="errback")])
    killer_id = killer.freeze().id
    body = chord([killer, cell.task("add", 1, 1)], cell.task("shared_total")).delay()
    # A suspect that waits for the killer must neither keep it from the suspect slot nor be blamed for it.
    parent = cell.task("waits_for", killer_id).delay()

    deaths = supervise(cell, until=lambda: not cell.leftovers())

    assert deaths == cell.runs("killer") == 4
    with pytest.raises(errors.KilledWorker):
        cell.app.AsyncResult(killer_id).get(timeout=0)
    assert all(job.successful() for job in bystanders)
    assert parent.get(timeout=0) == "KilledWorker"
    with pytest.raises(ChordError, match="KilledWorker"):
        body.get(timeout=0, follow_parents=False)
    assert cell.redis.client.lrange("errors:errback", 0, -1) == [f"{killer_id} KilledWorker".encode()]
    assert [(letter.id, letter.task, letter.deaths) for letter in cell.letters().values()] == [
        (killer_id, "kills_its_worker", 4)
    ]


@pytest.mark.slow
def test_a_suspect_that_kills_after_a_rest_is_still_found_out(cell):
    killer = cell.task("kills_its_worker", "killer", after_a_child=True).delay()

    assert supervise(cell, until=killer.ready) == 4
    assert isinstance(killer.result, errors.KilledWorker)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["forebay.chat", "ask"])
def test_a_request_that_kills_its_server_fails_alone(cell, task):
    simulator = cell.simulator
    # With no retries, one wrongly spent attempt would fail a bystander.
    worker = cell.start_worker(retry__waits=",", breaker__reset_seconds=0.1)
    simulator.set(token_seconds=0.05, output_tokens=20)
    bystanders = [cell.task(task, f"job {n}").delay() for n in range(6)]
    killer = cell.task(task, "killer").delay()

    def die(times):
        simulator.set(fault="closed")
        worker.wait_for("breaker OPENED", times=times)

    for death in (1, 2):
        simulator.wait_until(lambda death=death: len(simulator.requests) - len(cell.sent("ping")) == 7 * death)
        die(death)
        simulator.set(fault="none")
    for death in (3, 4):
        simulator.wait_until(lambda death=death: len(cell.sent("killer")) == death)
        simulator.set(fault="closed")
        if death == 3:
            worker.wait_for("breaker OPENED", times=3)
        else:
            with pytest.raises(errors.KilledServer):
                killer.get(timeout=20)
        simulator.set(fault="none")

    assert all(job.get(timeout=30) for job in bystanders)
    assert list(cell.letters()) == [killer.id]
    suspects = [request for request in simulator.requests if request.prompt != "ping"][14:]
    assert all(later.at - one.at > 0.5 for one, later in itertools.pairwise(suspects) if one.prompt != "killer")


def test_one_outage_that_many_workers_run_into_is_one_death(cell):
    for _ in range(3):
        cell.launch(retry__waits=",", breaker__reset_seconds=0.2)
    for worker in cell.workers:
        worker.wait_for(r" ready\.")
    cell.simulator.set(fault="error")
    unlucky = cell.task("forebay.chat", "unlucky").delay()
    for worker in cell.workers:
        worker.wait_for("breaker OPENED")

    assert job_record(cell.redis.client, unlucky.id)["deaths"] == 1
    cell.simulator.set(fault="none")
    assert unlucky.get(timeout=20)


def test_a_suspect_whose_every_run_ends_in_a_death_at_rest_does_not_return_for_ever(redis_server):
    client = redis_server.client
    enqueue(client, job("parent", need=TASK))
    for deaths in itertools.count(1):
        assert deaths < 30
        worker = Worker(client, "w")
        assert worker.ids() == ["parent"]
        worker.claim(suspect_slot=None)
        client.zadd("forebay:v2:workers", {"w": 1})
        if consumer.renew("other", 60).run(client).killers:
            break

    assert deaths > 20
