"""Which server gets a request, and what a shared prefix costs, on a real Redis with no worker."""

from collections import Counter

import pytest

from forebay.admission.sizes import RequestUsage, Sizer
from forebay.protocol import routes
from forebay.queue import stock
from forebay.queue.records import PermitRequest, Release, ServerSet
from forebay.queue.scripts import ScriptCall
from forebay.settings import AdmissionSettings
from tests.queue.support import CHAT, GPU, Worker, enqueue, job
from tests.support.stored import change_record

SERVERS = ServerSet(tuple(f"http://gpu-{n}" for n in range(4)))
FOUR = {"rules": {CHAT: SERVERS}}


def size_of(prompt):
    route, field = (routes.COMPLETE, "prompt") if isinstance(prompt, str) else (routes.CHAT, "messages")
    return Sizer("tokens", 1000).measure(route, {field: prompt, "max_tokens": 1})


def about(document, question="", lane="batch", **more):
    return job(f"{document}:{question}", lane, size=size_of(f"{document:<1600}{question}"), **more)


def fed_batch(client):
    facts = {"name": "b", "tenant": "default", "source": "run", "run": "r", "output": "o"}
    counts = {"total": 999, "completed": 0, "failed": 0, "saved": 0, "jobs_a_row": 1, "failures": {}}
    fields = {"step": "open", "id": "b", "new_id": "b", "facts": facts, "flags": {}, "hold_ms": 60_000}
    return ScriptCall("feed_batch", fields | counts, bytes.decode).run(client)


def test_all_workers_and_gateways_send_a_conversation_to_one_server(client):
    workers, gateway = [Worker(client, "a"), Worker(client, "b")], Worker(client, "gateway-1")
    talks = {name: [{"role": "system", "content": "Rules. " * 300}] for name in range(12)}
    homes = {name: set() for name in talks}
    for turn in range(6):
        for name, messages in talks.items():
            messages += [{"role": "assistant", "content": "Well. " * 400}] if turn else []
            messages += [{"role": "user", "content": f"{name} said {turn}. " * 40}]
        if turn % 3 == 2:
            asks = [
                PermitRequest(f"{name}:{turn}", "critical", "a", SERVERS, size=size_of(talks[name])) for name in talks
            ]
            placed = {name: grant.server for name, grant in gateway.claim(0, asks=asks, queues=[]).grants.items()}
            gateway.finish(releases=list(map(Release, placed)))
        else:
            enqueue(client, *(job(f"{name}:{turn}", size=size_of(talks[name])) for name in reversed(talks)))
            leases = workers[turn % 2].claim(**FOUR).leases
            placed = {lease.id: lease.server for lease in leases}
            workers[turn % 2].answer(*leases)
        for name, server in placed.items():
            homes[int(name.partition(":")[0])].add(server)

    assert [len(each) for each in homes.values()] == [1] * 12
    assert len(set.union(*homes.values())) > 1


def test_a_request_leaves_its_server_only_when_that_is_full(client):
    enqueue(client, *(about("a", n) for n in range(7)))

    assert list(Counter(lease.server for lease in Worker(client, "w").claim(cap=5, **FOUR).leases).values()) == [5, 2]


@pytest.mark.parametrize("at_once", [8, 200])
def test_a_prefix_that_everything_shares_is_spread_evenly(client, at_once):
    enqueue(client, *(about("system prompt", n) for n in range(400)))

    last = Counter(lease.server for lease in Worker(client, "w").work(400, at_once, **FOUR)[200:])

    assert sorted(last.values()) == [50] * 4


def test_least_loaded_takes_no_notice_of_prefixes(client):
    enqueue(client, *(about("a", n) for n in range(4)))
    worker = Worker(client, "w", routing={"strategy": "least_loaded"})

    assert len({lease.server for lease in worker.claim(**FOUR).leases}) == 4


@pytest.mark.parametrize("is_batch", [True, False])
def test_a_batchs_rows_wait_for_their_full_server_and_loose_jobs_keep_their_order(client, is_batch):
    batch = fed_batch(client) if is_batch else None
    enqueue(client, *(jobs := [about(f"{document}", n, batch=batch) for document in range(20) for n in range(5)]))
    worker = Worker(client, "w")
    started = worker.claim(cap=2, **FOUR).leases
    assert len(started) == 8
    for lease in started:
        worker.answer(lease)
        started += (new := worker.claim(cap=2, **FOUR).leases)
        assert len(new) == (len(started) - len(new) < 100)

    homes = {(lease.id.partition(":")[0], lease.server) for lease in started}
    assert (len(homes) <= 23) == is_batch
    assert ([lease.id for lease in started] == [each.id for each in jobs]) != is_batch


def test_a_row_is_not_passed_for_ever(client):
    batch = fed_batch(client)
    enqueue(client, about("a", 0, batch=batch), about("a", 1, batch=batch))
    enqueue(client, *(about(f"other {n}", batch=batch) for n in range(9)))
    worker = Worker(client, "w")
    worker.answer(worker.claim(cap=1, **FOUR).leases[1])
    (passing,) = worker.claim(cap=1, **FOUR).leases
    worker.answer(passing)

    change_record(client, "batch:b", passed_at=1000 * client.time()[0] - 10_001)

    assert (passing.id, worker.ids(cap=1, **FOUR)) == ("other 3:", ["a:1"])


def test_a_shared_prefix_counts_once_in_the_stock_for_as_long_as_anyone_holds_it(client):
    def size():
        return stock.read_levels([GPU], AdmissionSettings()).run(client).servers[GPU].size

    enqueue(client, *(about("a", n) for n in range(5)), about("b"))
    worker = Worker(client, "w")

    leases = worker.claim(max_size=500).leases
    assert (len(leases), size()) == (5, 384 + 5 * 17)
    worker.answer(*leases[:4])
    assert size() == 384 + 17
    worker.answer(leases[4])
    assert (size(), client.exists("forebay:v2:prefixes:held")) == (0, 0)


def test_cached_tokens_cost_a_tenant_a_tenth(client):
    worker = Worker(client, "w", scheduling={})
    enqueue(client, *(about(f"{tenant}{n}", tenant=tenant) for n in range(500) for tenant in ("warm", "cold")))
    turns = Counter()
    for _ in range(440):
        (lease,) = worker.claim(1).leases
        turns[lease.tenant] += 1
        use = RequestUsage((400, 0), 1, cached_tokens=400 * (lease.tenant == "warm"))
        worker.finish(releases=[Release(lease.token, use)])

    assert turns["warm"] / turns["cold"] == pytest.approx(10, rel=0.1)
    (month,) = client.keys("forebay:v1:usage:????-??")
    assert int(client.hget(month, "warm")) == 40 * turns["warm"]


def test_the_index_of_prefixes_keeps_to_a_small_share_of_the_memory(client):
    client.config_set("maxmemory", 8 * 2**20)
    enqueue(client, *(about(str(n)) for n in range(1000)))

    Worker(client, "w").work(1000, 20, **FOUR)

    assert 1000 < client.hlen("forebay:v2:prefixes") + client.hlen("forebay:v2:prefixes:old") < 2400
    assert 0 < client.ttl("forebay:v2:prefixes:old") <= 3600
