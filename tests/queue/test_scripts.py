"""The Lua scripts on a real Redis, with no worker."""

from collections import Counter

from forebay.queue import consumer, producer
from forebay.queue.records import BadMessage, ChordPart, JobCommit, Need, PermitRequest, Release
from tests.queue.support import CHAT, GPU, STOCK, TASK, WAY, Worker, enqueue, job, outcome, stored
from tests.support.processes import eventually


def test_enqueue_is_safe_to_repeat_before_during_and_after_the_run(client):
    worker = Worker(client, "w")
    assert enqueue(client, job("a"), job("a")) == ["accepted", "duplicate"]
    (lease,) = worker.claim().leases
    assert enqueue(client, job("a")) == ["duplicate"]
    worker.finish(JobCommit(lease, {"a": outcome(1)}))

    assert enqueue(client, job("a")) == ["duplicate"]
    assert worker.ids() == []


def test_lanes_go_in_order_and_a_tenants_jobs_first_in_first_out(client):
    lanes = ["sheddable", "batch", "default", "critical"]
    enqueue(client, *(job(f"{lane}{n}", lane) for n in (2, 10) for lane in lanes))

    assert Worker(client, "w").ids() == [f"{lane}{n}" for lane in reversed(lanes) for n in (2, 10)]


def test_a_quiet_tenant_overtakes_a_flood(client):
    worker = Worker(client, "w")
    enqueue(client, *(job(f"bulk{n}", tenant="bulk") for n in range(1000)))
    worker.claim(100)
    enqueue(client, job("quiet", tenant="support"))

    assert "quiet" in worker.ids(3)


def test_tenants_take_turns_by_weight(client):
    enqueue(client, *(job(f"{tenant}{n}", tenant=tenant) for tenant in "ab" for n in range(200)))

    shares = Counter(lease.tenant for lease in Worker(client, "w", tenants={"a": {"weight": 3}}).claim(200).leases)

    assert 148 <= shares["a"] <= 152


def test_needs_take_turns_and_one_that_cannot_be_met_blocks_no_other(client):
    worker, absent = Worker(client, "w"), Need("chat", "absent")
    enqueue(client, job("stuck", need=absent), job("c1"), job("c2"), job("t1", need=TASK), job("t2", need=TASK))

    first = worker.claim()
    assert (first.leases, set(first.needs)) == ([], {absent, CHAT, TASK})
    rules = {absent: False, CHAT: WAY, TASK: True}
    assert [worker.ids(1, rules=rules) for _ in range(5)] == [["c1"], ["t1"], ["c2"], ["t2"], []]


def test_the_cap_counts_every_workers_permits_and_spares_jobs_that_need_none(client):
    one, two = Worker(client, "one"), Worker(client, "two")
    enqueue(client, *(job(f"c{n}") for n in range(9)))
    leases = one.claim(2, cap=3).leases
    enqueue(client, job("t", need=TASK))

    assert sorted(two.ids(cap=3)) == ["c2", "t"]
    one.finish(releases=[Release(leases[0].token)])
    assert two.ids(cap=3) == ["c3"]


def test_an_ask_waits_in_the_same_order_and_any_worker_grants_it(client):
    asker, other = Worker(client, "asker"), Worker(client, "other")
    enqueue(client, job("running", "batch"), job("next", "batch"))
    (lease,) = other.claim(cap=1).leases
    assert asker.claim(0, cap=1, asks=[PermitRequest("p", "default", "default", WAY)]).grants == {}

    other.finish(JobCommit(lease))

    assert other.ids(cap=1) == []
    assert asker.claim(0, cap=1).grants["p"].server == GPU


def test_the_fence_turns_away_all_that_a_lapsed_worker_sends(client):
    frozen, successor = Worker(client, "frozen", hold_seconds=0.001), Worker(client, "successor")
    enqueue(client, job("a"))
    (old,) = frozen.claim().leases
    eventually(lambda: consumer.renew("successor", 60).run(client).next_lapse_seconds > 1)
    (new,) = successor.claim().leases

    late = JobCommit(old, {"a": outcome("late")}, [job("link")])
    assert frozen.finish(late, notes=[(old, outcome(None, "STARTED"))]) == {old.token}

    assert client.get(producer.result_key("a")) is None
    assert client.hget(*STOCK) == b"1"
    assert frozen.claim() is None
    assert successor.finish(JobCommit(new, {"a": outcome("first")})) == set()
    assert (stored(client, "a"), successor.ids()) == ("first", [])


def test_a_finish_sent_twice_counts_once(client):
    worker = Worker(client, "w")
    enqueue(client, job("a"), job("b"))
    a, _ = worker.claim().leases
    commit = JobCommit(a, {"a": outcome(1)}, [job("link", need=TASK)])
    worker.finish(commit)
    worker.finish(JobCommit(worker.claim().leases[0]))

    worker.finish(commit)

    assert worker.ids() == []
    assert client.hget(*STOCK) == b"1"


def test_an_outcome_never_changes(client):
    for status in ("STARTED", "FAILURE", "SUCCESS", "RETRY"):
        producer.store_result("a", outcome(status, status), 0).run(client)

    assert stored(client, "a") == "FAILURE"


def test_joining_returns_the_jobs_of_a_claim_whose_reply_was_lost(client):
    worker = Worker(client, "w")
    enqueue(client, job("known"), job("lost"))
    (known,) = worker.claim(1).leases
    worker.claim(1)

    assert worker.join(leases=[known.token, "lapsed"], permits=[known.token]) == {known.token}
    assert worker.ids(cap=2) == ["lost"]


def test_a_worker_notices_that_redis_has_lost_a_write(client):
    worker = Worker(client, "w")
    next(worker.steps)

    assert worker.claim() is None


def test_a_job_that_is_put_back_keeps_its_place_and_its_attempts(client):
    worker = Worker(client, "w")
    enqueue(client, job("a"), job("b"))
    worker.finish(JobCommit(worker.claim(1).leases[0], again_in_seconds=0, attempt_spent=True))
    worker.finish(JobCommit(worker.claim(1).leases[0], again_in_seconds=0))

    (lease,) = worker.claim(1).leases
    assert (lease.id, lease.attempts) == ("a", 1)
    worker.finish(JobCommit(lease, again_in_seconds=60))
    claim = worker.claim()
    assert [lease.id for lease in claim.leases] == ["b"]
    assert 50 < claim.next_due_seconds <= 60


def test_two_workers_that_read_the_same_inbox_entries_adopt_each_once(client):
    client.lpush("inbox", b"message a", b"junk", b"message b")
    entries = list(
        zip(consumer.peek_inbox("inbox", 100).run(client), [job("a"), BadMessage("why", "j"), job("b")], strict=True)
    )

    taken = [consumer.adopt("inbox", "forebay", part, 60).run(client) for part in (entries[:1], entries, entries)]

    assert taken == [[0], [1, 2], []]
    assert (Worker(client, "w").ids(), stored(client, "j")["exc_message"]) == (["a", "b"], ["why"])


def test_the_last_part_of_a_chord_admits_its_join(client):
    worker = Worker(client, "w")
    client.set("celery-taskset-meta-chord.s", 2)
    enqueue(client, job("a"), job("b"))
    joins = []
    for index, lease in enumerate(worker.claim().leases):
        part = ChordPart("chord", lease.id, str(index), lease.id.encode(), job("join"))
        worker.finish(JobCommit(lease, chord_parts=[part, part]))
        joins.append(worker.ids())

    assert joins == [[], ["join"]]


def test_workers_are_woken_only_while_one_is_waiting(client):
    worker = Worker(client, "w")
    with client.pubsub() as wakes:
        wakes.subscribe(consumer.WAKE_CHANNEL)
        wakes.get_message(timeout=5)
        worker.claim()
        for name in "abc":
            enqueue(client, job(name))
        client.publish(consumer.WAKE_CHANNEL, "end")

        assert [wakes.get_message(timeout=5)["data"] for _ in range(2)] == [b"*", b"end"]
