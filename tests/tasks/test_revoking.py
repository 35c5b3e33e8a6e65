"""A revoke is stored in Redis."""

import pytest
from celery import Celery, chord, group
from celery.exceptions import ChordError, TaskRevokedError

from forebay.queue.admin import controls
from forebay.queue.admin.status import read_status
from forebay.tasks import chat
from tests.support.cell import text_of
from tests.support.processes import eventually


def test_a_revoke_needs_no_worker_and_outlives_them_all(cell):
    jobs = [chat.delay("waiting"), chat.apply_async(["delayed"], countdown=0.1), cell.task("silent", "a").delay()]
    members = group(chat.s("member"), chat.s("member")).delay()
    with Celery(broker=cell.url, set_as_current=False) as plain, plain.connection() as connection:
        jobs.append(
            cell.app.AsyncResult(plain.send_task("forebay.chat", ["inbox"], queue="forebay", connection=connection).id)
        )

    for job in (*jobs, members):
        job.revoke()

    assert {job.state for job in (*jobs, *members)} == {"REVOKED"}
    assert not any(key.startswith("job:") for key in cell.leftovers())
    cell.start_worker()
    chat.delay("after").get(timeout=10)
    cell.until_idle()
    assert ([request.prompt for request in cell.simulator.requests], cell.runs("a")) == (["after"], 0)


@pytest.mark.parametrize("by", ["forebay", "plain celery"])
def test_revoking_a_running_job_closes_its_request(cell, by):
    worker = cell.start_worker()
    cell.simulator.set(fault="hang")
    jobs = [cell.task(task, "doomed").delay() for task in ("forebay.chat", "ask", "ask_blocking")]
    spared = chat.delay("spared")
    cell.simulator.wait_until(lambda: cell.simulator.in_flight == 4)

    with Celery(broker=cell.url, set_as_current=False) as plain, plain.connection() as connection:
        options = {"connection": connection} if by == "plain celery" else {}
        (plain if options else cell.app).control.revoke([job.id for job in jobs], **options)

    cell.simulator.wait_until(lambda: cell.simulator.in_flight == 1)
    for job in jobs:
        with pytest.raises(TaskRevokedError):
            job.get(timeout=10)
    cell.simulator.set(fault="none")
    assert text_of(spared.get(timeout=10)) == "spared"
    inspect = cell.app.control.inspect(limit=1, timeout=10)
    assert list(inspect.active().values()) == [[]]
    assert set(*inspect.revoked().values()) == {job.id for job in jobs}
    assert (cell.letters(), "lapsed" in worker.output) == ({}, False)


def test_a_revoked_job_ends_its_chain_and_its_chord_and_calls_no_link(cell):
    add = cell.task("add", 1, 1)
    last = (add.clone() | cell.task("add", 1) | cell.task("add", 1).set(link=[cell.task("note", "link")])).delay()
    body = chord([add.clone(), add.clone()], cell.task("shared_total")).delay()
    first_step = add.clone()
    first_step_id = first_step.freeze().id
    body_of_chains = chord([first_step | cell.task("add", 1), add.clone()], cell.task("shared_total")).delay()

    cell.app.control.revoke([last.parent.id, body.parent[0].id, first_step_id])
    cell.start_worker()

    with pytest.raises(TaskRevokedError):
        last.get(timeout=10, follow_parents=False)
    assert last.parent.parent.get(timeout=10) == 2
    for job in (body, body_of_chains):
        with pytest.raises(ChordError, match="TaskRevokedError"):
            job.get(timeout=10, follow_parents=False)
    assert cell.runs("link") == 0


def test_a_chord_ends_when_a_step_fails_whose_successor_was_revoked(cell):
    second = cell.task("add", 1)
    second.freeze().revoke()
    body = chord([cell.task("fails", "value") | second, cell.task("add", 1, 1)], cell.task("shared_total")).delay()
    cell.start_worker()

    with pytest.raises(ChordError):
        body.get(timeout=10, follow_parents=False)


def test_cancelling_a_backlog_spares_the_joins_and_errbacks_of_jobs_that_have_ended(cell):
    cell.start_worker()
    body = chord([cell.task("hold", "part")], cell.task("note", "body")).delay()
    cell.task("hold_then_fail", "failing").apply_async(link_error=cell.task("note_error", mark="errback"))
    for mark in ("part", "failing"):
        cell.wait_for_start(mark)
    controls.pause("forebay", is_paused=True).run(cell.redis.client)
    for mark in ("part", "failing"):
        cell.let_go(mark)
    eventually(lambda: read_status(cell.redis.client).queues[0].waiting == 2)

    assert controls.purge(cell.redis.client, "forebay", tenant="default") == 0

    controls.pause("forebay", is_paused=False).run(cell.redis.client)
    assert body.get(timeout=10) == 1
    cell.wait_for_start("errback")


def test_a_revoke_changes_no_outcome_and_does_not_haunt_a_key_that_is_used_again(cell):
    cell.start_worker()
    done = chat.delay("done")
    done.get(timeout=10)
    first = chat.apply_async(["first"], key="k", countdown=60)

    assert cell.app.control.revoke([done.id, first.id], reply=True, limit=1, timeout=10)
    first.forget()

    assert cell.app.AsyncResult(done.id).state == "SUCCESS"
    assert text_of(chat.apply_async(["second"], key="k").get(timeout=10)) == "second"
