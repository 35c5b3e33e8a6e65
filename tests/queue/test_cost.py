"""How many commands the scripts make, which is the same on every machine."""

from pathlib import Path

import pytest

import forebay
from benchmarks import redis_cost
from forebay.admission.sizes import Size
from forebay.queue import consumer, scripts
from forebay.queue.records import Need, ServerSet
from tests.queue.support import CHAT, WAY, Worker, enqueue, job, sized
from tests.support.stored import change_record

SCRIPTS = [path.stem for path in Path(forebay.__file__).parent.glob("*/lua/**/*.lua") if "lib" not in path.parts]


def test_redis_takes_every_script(client):
    assert len({client.script_load(scripts._load(name)[0]) for name in SCRIPTS}) == len(SCRIPTS) > 60


@pytest.mark.parametrize(("at_once", "most"), [(64, 8), (1, 50)])
def test_a_job_takes_few_commands(at_once, most):
    case = redis_cost.Case(at_once=at_once, jobs=max(10 * at_once, 100))

    assert 3 < sum(redis_cost.measure(case, redis_cost.commands).values()) <= most


def test_an_empty_claim_takes_five():
    assert redis_cost.commands_of_an_empty_claim() == 5


def test_a_worker_that_takes_again_the_room_that_it_made_wakes_no_other_but_now_and_then_leaves_it(client):
    busy, other = Worker(client, "busy"), Worker(client, "other")
    enqueue(client, *(job(f"j{n}") for n in range(20)))
    leases = busy.claim(cap=2).leases
    assert other.claim(cap=2).starved
    with client.pubsub() as wakes:
        wakes.subscribe(consumer.WAKE_CHANNEL)
        assert wakes.get_message(timeout=5)["type"] == "subscribe"
        client.set("forebay:v2:blocked_workers", 1)

        exchanged = busy.answer_and_claim(leases, cap=2)
        client.publish(consumer.WAKE_CHANNEL, "mark")
        busy.answer(*exchanged.claim.leases)

        assert [wakes.get_message(timeout=5)["data"] for _ in range(2)] == [b"mark", b"-busy"]
    assert (len(exchanged.claim.leases), exchanged.should_share) == (2, True)


def test_a_finish_that_comes_out_of_step_is_applied_and_claims_nothing(client):
    worker = Worker(client, "w")
    enqueue(client, job("a"), job("b"))
    leases = worker.claim(1).leases
    next(worker.steps)

    assert worker.answer_and_claim(leases) == (set(), None, False)
    assert client.exists("celery-task-meta-a")
    worker.join()
    assert worker.ids() == ["b"]


def test_the_heartbeat_removes_accounts_that_have_lapsed(client):
    worker = Worker(client, "w")
    enqueue(client, *(sized(f"j{n}", 10, tenant=f"t{n}") for n in range(600)))
    worker.work(600, at_once=100)

    def accounts():
        return {name.decode() for name in client.hkeys("forebay:v2:records") if name.startswith(b"account:")}

    kept, *lapsed = accounts()
    for name in lapsed:
        change_record(client, name, lapses_at=1)
    consumer.renew("w", 60).run(client)

    assert (len(lapsed), accounts()) == (599, {kept})


@pytest.mark.parametrize("sequences", [1, 8], ids=["at another server", "of fewer sequences"])
def test_a_worker_that_leaves_some_of_the_room_that_it_made_wakes_the_others(client, sequences):
    busy, other, elsewhere = Worker(client, "busy"), Worker(client, "other"), Need("chat", "elsewhere")
    options = {"cap": sequences, "rules": {CHAT: WAY, elsewhere: ServerSet(("http://other",), "other")}}
    enqueue(client, job("wide", size=Size(1, 1, 1, sequences=sequences)), job("a", "batch"), job("b", "batch"))
    leases = busy.claim(1, **options).leases
    assert other.claim(**options).starved
    enqueue(client, job("next", need=elsewhere if sequences == 1 else CHAT))
    with client.pubsub() as wakes:
        wakes.subscribe(consumer.WAKE_CHANNEL)
        assert wakes.get_message(timeout=5)["type"] == "subscribe"

        assert [lease.id for lease in busy.answer_and_claim(leases, 1, **options).claim.leases] == ["next"]
        assert wakes.get_message(timeout=5)["data"] == b"-busy"
