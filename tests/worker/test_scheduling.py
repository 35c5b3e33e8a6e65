"""Shares and a full queue, as callers see them."""

import json
from collections import Counter

import pytest
from celery import Celery, chain
from celery.exceptions import TaskRevokedError

from forebay import create_app, errors
from forebay.queue.admin import controls
from forebay.tasks import chat, complete, embed
from tests.support.processes import FOREBAY, run, variables


def pause(cell, is_paused):
    controls.pause("forebay", is_paused=is_paused).run(cell.redis.client)


@pytest.mark.slow
def test_two_workers_give_tenants_tokens_by_weight_whatever_max_tokens_says(cell):
    cell.simulator.set(slots=16, token_seconds=0.0005, output_tokens=1)
    pause(cell, True)
    for _ in range(2):
        cell.start_worker(tenants__a__weight=3)
    lengths, counts = {"a": 100, "b": 20}, {"a": 500, "b": 800}
    jobs = [
        chat.delay(tenant, tenant=tenant, max_tokens=4096, min_tokens=lengths[tenant])
        for tenant, count in counts.items()
        for _ in range(count)
    ]

    pause(cell, False)

    assert all(job.get(timeout=60) for job in jobs)
    # The first few are sent before any reply has shown how long the answers are.
    sent = Counter(request.prompt for request in cell.simulator.requests[:1100])
    assert sent["a"] * 101 / (sent["b"] * 21) == pytest.approx(3, rel=0.05)


@pytest.mark.slow
def test_a_tasks_requests_and_built_in_jobs_share_one_account(cell):
    cell.simulator.set(first_token_seconds=0.02)
    pause(cell, True)
    cell.start_worker(admission__max_requests=2, tenants__tasks__weight=2)
    jobs = [cell.task("ask_many", ["task"] * 4).apply_async(tenant="tasks") for _ in range(40)]
    jobs += [chat.delay("jobs", tenant="jobs") for _ in range(100)]

    pause(cell, False)

    assert all(job.get(timeout=60) for job in jobs)
    sent = Counter(request.prompt for request in cell.simulator.requests[20:200])
    assert sent["task"] / sent["jobs"] == pytest.approx(2, rel=0.1)


def test_an_alias_has_its_own_lane_also_for_a_producer_with_no_settings(cell):
    cell.start_worker(models__live__target="simulator", models__live__lane="critical", models__simulator__lane="batch")
    pause(cell, True)
    jobs = [
        chat.delay("x", model="live"),
        chat.delay("x", model="simulator"),
        chat.delay("x", model="live", lane="default"),
    ]

    assert [cell.report("why", job.id)["lane"] for job in jobs] == ["critical", "batch", "default"]
    pause(cell, False)


@pytest.mark.parametrize(("task", "empty"), [(chat, ""), (chat, {"max_tokens": 5}), (complete, [""]), (embed, [])])
def test_a_request_without_a_prompt_is_refused_at_submit(cell, task, empty):
    with pytest.raises(errors.InvalidParameters):
        task.delay(empty)


def test_a_full_queue_evicts_refuses_and_says_so_to_every_kind_of_caller(cell):
    cell.start_worker(capacity__jobs=3)
    pause(cell, True)
    kept, victim = (chat.delay(prompt, lane="sheddable") for prompt in ("kept", "victim"))
    last_step = chain(chat.s("victim").set(lane="sheddable"), cell.task("note", mark="never")).delay()

    with pytest.raises(errors.QueueFull, match="capacity of 3 jobs"):
        chat.delay("refused", lane="sheddable")
    arrivals = [chat.delay("new") for _ in range(2)]
    with pytest.raises(errors.Evicted, match="lane default"):
        victim.get(timeout=10)
    with Celery(broker=cell.url, set_as_current=False) as plain:
        refused = plain.send_task("forebay.chat", ["refused"], queue="forebay", headers={"lane": "sheddable"})
    with pytest.raises(errors.QueueFull):
        cell.app.AsyncResult(refused.id).get(timeout=10)

    pause(cell, False)
    with pytest.raises(errors.Evicted):
        last_step.get(timeout=10, follow_parents=False)
    assert all(job.get(timeout=10) for job in (kept, *arrivals))
    assert (sorted(request.prompt for request in cell.simulator.requests), cell.letters()) == (
        ["kept", "new", "new"],
        {},
    )


def test_a_producers_own_capacity_holds_before_any_worker_has_started(cell):
    with create_app(redis_url=cell.url, capacity={"flow_jobs": 1}):
        first = chat.delay("first")
        with pytest.raises(errors.QueueFull, match="lane default"):
            chat.delay("second")
        first.revoke()


def test_a_job_expires_deep_in_a_backlog_that_has_no_server(cell):
    worker = cell.start_worker(breaker__reset_seconds=0.3)
    cell.simulator.set(fault="closed")
    backlog = [chat.delay("bulk") for _ in range(100)]
    worker.wait_for("OPENED")

    with pytest.raises(TaskRevokedError, match="expired"):
        chat.apply_async(["late"], expires=0.2).get(timeout=10)

    cell.simulator.set(fault="none")
    assert all(job.get(timeout=30) for job in backlog)
    assert not cell.sent("late")


@pytest.mark.slow
def test_a_run_goes_through_a_queue_smaller_than_its_file(cell, tmp_path):
    cell.start_worker(capacity__flow_jobs=20, capacity__bytes=100_000)
    prompts = ["x" * 100_000, *map(str, range(300))]
    (tmp_path / "in").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))

    status, output = run([*FOREBAY, "run", "in", "-o", "out"], cwd=tmp_path, env=variables(redis_url=cell.url))

    errors_ = [json.loads(line)["error"] for line in (tmp_path / "out").read_text().splitlines()]
    assert (status, len(errors_), len(cell.simulator.requests)) == (1, 301, 300)
    assert ["capacity.bytes" in error["message"] for error in errors_ if error] == [True]
    assert "at its capacity" in output


def test_a_sizer_that_cannot_be_imported_stops_the_worker(cell):
    worker = cell.launch(scheduling__sizer="nowhere:size")

    assert worker.wait() == 2
    assert "scheduling.sizer: No module named 'nowhere'" in worker.output
