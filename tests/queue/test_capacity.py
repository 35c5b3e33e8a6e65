"""A full queue, and jobs that expire in it, on a real Redis with no worker."""

import json
from datetime import UTC, datetime

from forebay.errors import InvalidJob, QueueFull
from forebay.queue import producer
from forebay.queue.admin import demand
from forebay.queue.admin.tenants import read_tenants
from forebay.queue.records import JobCommit, Need
from tests.queue.support import CHAT, WAY, Worker, enqueue, job, sized, stored


def kinds(verdicts):
    return [verdict if isinstance(verdict, str) else type(verdict) for verdict in verdicts]


def evicted(client):
    return sorted(key.decode().removeprefix("celery-task-meta-") for key in client.keys("celery-task-meta-*"))


def of_bytes(job_id, size, *args):
    new = job(job_id, *args)
    new.message = b"x" * size
    return new


def test_a_full_flow_refuses_its_own_job_and_evicts_nothing(client):
    worker = Worker(client, "w", capacity={"flow_jobs": 2, "jobs": 4})
    enqueue(client, job("spare", "sheddable", "b"), job("a1", tenant="a"), job("a2", tenant="a"))

    verdicts = enqueue(client, job("other lane", "batch", "a"), job("a3", tenant="a"), job("a2", tenant="a"))

    assert (kinds(verdicts), evicted(client)) == (["accepted", QueueFull, "duplicate"], [])
    assert "2 jobs in the lane default" in str(verdicts[1])
    worker.work(1)
    assert enqueue(client, job("a3", tenant="a")) == ["accepted"]


def test_a_tenants_own_backlog_limit_wins_over_the_setting(client):
    Worker(client, "w", capacity={"flow_jobs": 1})
    read_tenants("a", {"max_backlog": 3}).run(client)

    verdicts = enqueue(client, *(job(f"{tenant}{n}", tenant=tenant) for tenant in "ab" for n in range(4)))

    assert [verdict == "accepted" for verdict in verdicts] == [True] * 3 + [False, True] + [False] * 3


def test_bytes_are_limited_too_and_a_job_that_could_never_fit_is_invalid(client):
    Worker(client, "w", capacity={"flow_bytes": 100})

    verdicts = enqueue(client, of_bytes("a", 60), of_bytes("b", 60), of_bytes("c", 40), of_bytes("d", 101))

    assert kinds(verdicts) == ["accepted", QueueFull, "accepted", InvalidJob]


def test_those_that_would_finish_last_are_evicted(client):
    Worker(client, "w", capacity={"jobs": 9}, tenants={"heavy": {"weight": 10}})
    for tenant, count, tokens in (("long", 2, 100), ("many", 4, 10), ("heavy", 3, 110)):
        enqueue(client, *(sized(f"{tenant}{n}", tokens, "sheddable", tenant) for n in range(count)))
    order = []
    for n in range(4):
        assert enqueue(client, job(f"new{n}", "batch")) == ["accepted"]
        order += set(evicted(client)) - set(order)

    assert order == ["long1", "long0", "many3", "heavy2"]
    assert stored(client, "long1")["exc_type"] == "Evicted"


def test_only_a_higher_lane_evicts_and_only_sheddable_jobs_that_have_not_started(client):
    worker = Worker(client, "w", capacity={"jobs": 3})
    enqueue(client, job("running", "sheddable"))
    worker.claim()
    enqueue(client, job("waiting", "sheddable"), job("batch", "batch"))

    verdicts = enqueue(client, job("same lane", "sheddable", "b"), job("first", "critical"), job("second", "critical"))

    assert (kinds(verdicts), evicted(client)) == ([QueueFull, "accepted", QueueFull], ["waiting"])
    assert worker.ids() == ["first", "batch"]


def test_a_large_arrival_evicts_a_bounded_number_and_none_if_that_would_not_do(client):
    Worker(client, "w", capacity={"bytes": 3000})
    enqueue(client, *(of_bytes(f"s{n:03}", 10, "sheddable") for n in range(300)))

    assert (kinds(enqueue(client, of_bytes("too large", 1010))), evicted(client)) == ([QueueFull], [])
    assert enqueue(client, of_bytes("large", 995)) == ["accepted"]
    assert evicted(client) == [f"s{n}" for n in range(200, 300)]


def test_an_evicted_job_goes_to_a_worker_only_to_tell_its_followers(client):
    worker = Worker(client, "w", capacity={"jobs": 1})
    enqueue(client, job("victim", "sheddable", followers=("killed",)), job("new"))

    leases = worker.claim(rules={CHAT: WAY, Need.of_end_reason("evicted"): True}).leases

    assert [(lease.id, lease.need.end_reason, bool(lease.server)) for lease in leases] == [
        ("new", None, True),
        ("victim", "evicted", False),
    ]


def test_what_a_running_job_sends_is_never_refused(client):
    worker = Worker(client, "w", capacity={"jobs": 1, "flow_jobs": 1})
    enqueue(client, job("parent"))
    (lease,) = worker.claim().leases

    assert producer.enqueue([job("child")], is_exempt=True).run(client) == ["accepted"]
    worker.finish(JobCommit(lease, jobs=[job("link")]))
    assert worker.ids() == ["child", "link"]


def test_an_expired_job_leaves_from_deep_in_a_backlog_with_no_slot_free(client):
    worker = Worker(client, "w")
    enqueue(client, *(job(f"j{n}") for n in range(500)), job("late", expires_in_seconds=0))
    enqueue(client, job("delayed", delay_seconds=60, expires_in_seconds=0), job("in time", expires_in_seconds=30))

    claim = worker.claim(0)

    assert (evicted(client), stored(client, "late")["exc_message"]) == (["delayed", "late"], ["expired"])
    assert 25 < claim.next_due_seconds <= 30
    done = datetime.fromisoformat(json.loads(client.get(producer.result_key("late")))["date_done"])
    assert abs((datetime.now(UTC) - done).total_seconds()) < 60


def test_expired_jobs_make_room_before_any_is_refused_even_with_no_worker(client):
    verdicts = producer.enqueue([job("stale", expires_in_seconds=0), job("fresh")], capacity={"jobs": 1}).run(client)

    assert (verdicts, evicted(client)) == (["accepted"] * 2, ["stale"])


def test_an_urgent_job_makes_room_for_itself_in_a_queue_that_children_have_overfilled(client):
    Worker(client, "w", capacity={"jobs": 50})
    producer.enqueue([job(f"s{n}", "sheddable") for n in range(200)], is_exempt=True).run(client)

    assert enqueue(client, job("urgent", "critical")) == ["accepted"]
    assert demand.count_jobs("forebay").run(client).backlog == 200
