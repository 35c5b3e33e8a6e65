"""What `delay_many` returns: its jobs, and their batch."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from celery.exceptions import TaskRevokedError

from forebay.tasks import chat
from tests.support.cell import text_of
from tests.support.processes import eventually


def test_results_come_as_they_end_and_failed_jobs_run_again_in_the_same_batch(cell, capsys):
    cell.simulator.set(poison="poison")
    jobs = chat.delay_many(["a", "poison", "b"], batch_name="last night's", tenant="ann")
    assert "no worker" in jobs.batch.show().forecast
    cell.start_worker(retry__waits=0)

    assert sorted(jobs.as_completed(30, progress=True), key=jobs.index) == jobs
    assert "3/3" in capsys.readouterr().err
    shown = jobs.batch.show()
    assert (shown.name, shown.tenant, shown.state, shown.completed, shown.failed) == (
        "last night's",
        "ann",
        "completed",
        2,
        1,
    )
    assert [(each.cause, [row.id for row in each.rows]) for each in shown.failures] == [
        ("internal_error", [jobs[1].id])
    ]
    assert shown.output_tokens == 32

    cell.simulator.set(poison=None)
    assert jobs.batch.retry() == 1

    assert text_of(jobs[1].latest().get(timeout=30)) == "poison"
    shown = jobs.batch.show()
    assert (shown.state, shown.total, shown.completed, shown.failures) == ("completed", 3, 3, [])
    lines = map(json.loads, cell.command("batch", "download", "last night's")[1].splitlines())
    assert [(line["id"], text_of(line["result"])) for line in lines] == list(
        zip((job.id for job in jobs), ["a", "poison", "b"], strict=True)
    )


def test_a_wait_for_all_times_out_and_a_cancel_gives_each_job_its_outcome(cell):
    jobs = chat.delay_many(map(str, range(1200)))
    with pytest.raises(TimeoutError, match="1,200 of 1,200 jobs"):
        list(jobs.as_completed(0.01))

    jobs.batch.cancel()

    assert len(list(jobs.as_completed(30))) == 1200
    with pytest.raises(TaskRevokedError):
        jobs[-1].get()
    assert [(each.cause, each.count) for each in jobs.batch.show().failures] == [("cancelled", 1200)]


def test_a_repeated_call_with_keys_is_the_same_batch_and_an_empty_one_is_none(cell):
    first, again = (chat.delay_many(list(keys), keys=list(keys)) for keys in ("ab", "abc"))

    assert (again.batch.id, again.batch.show().total) == (first.batch.id, 3)
    assert chat.delay_many([]).batch is None
    for deadline in (timedelta(hours=1), 3600, datetime.now(UTC) + timedelta(hours=1)):
        shown = chat.delay_many(["c"], keys=["a0"], deadline=deadline).batch.show()
        assert abs(shown.deadline - shown.created_at - timedelta(hours=1)) < timedelta(seconds=30)
    cell.app.control.purge()


def test_a_cancel_holds_for_the_items_that_are_still_to_be_sent(cell):
    def items():
        yield from map(str, range(300))
        assert cell.command("batch", "cancel", "forebay.chat")[0] == 0
        yield from map(str, range(300))

    jobs = chat.delay_many(items())
    cell.start_worker()

    eventually(lambda: jobs.batch.show().state == "cancelled")
    assert (jobs.batch.show().failed, cell.simulator.requests) == (600, [])
