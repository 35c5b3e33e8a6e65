"""How much goes through to a server, on a real Redis with no worker."""

from collections import Counter

import pytest

from forebay.admission.sizes import RequestUsage, Size
from forebay.admission.state import LimitState
from forebay.queue import consumer, stock
from forebay.queue.records import Need, PermitRequest, Release, ServerSet, encode_name
from forebay.settings import AdmissionSettings
from tests.queue.support import CHAT, GPU, TASK, WAY, Worker, enqueue, job, sized
from tests.support.stored import change_record


def many(prefix, count, lane="batch", **more):
    return [job(f"{prefix}{n}", lane, **more) for n in range(count)]


def find(client, server, slots):
    _, sample = stock.take_probe_turns([server]).run(client)[0].turn
    stock.store_limits(server, LimitState(phase="holding", level=slots), sample, 0).run(client)


def test_claiming_stops_at_the_upper_mark_and_resumes_at_the_lower(client):
    worker = Worker(client, "w")
    enqueue(client, *many("j", 900))
    out = worker.claim(900, cap=800).leases
    refills = []
    for lease in out[:8]:
        worker.answer(lease)
        refills.append(len(worker.ids(cap=800)))

    assert (len(out), refills) == (800, [0, 0, 0, 4, 0, 0, 0, 4])


def test_a_job_that_finds_nothing_waiting_does_not_wait_for_the_lower_mark(client):
    worker = Worker(client, "w")
    enqueue(client, *many("j", 800))
    out = worker.claim(900, cap=800).leases
    worker.answer(out[0])

    enqueue(client, job("straight", "batch"), job("held", "batch"))
    assert [(lease.id, lease.is_bypass) for lease in worker.claim(cap=800).leases] == [("straight", True)]
    worker.answer(out[1])
    enqueue(client, job("behind", "batch"))
    assert worker.ids(cap=800) == []
    worker.answer(*out[2:5])
    assert [(lease.id, lease.is_bypass) for lease in worker.claim(cap=800).leases] == [
        ("held", False),
        ("behind", False),
    ]


def test_only_critical_jobs_use_the_headroom_and_none_passes_the_cap(client):
    worker = Worker(client, "w")
    enqueue(client, *many("batch", 20))
    assert len(worker.ids(cap=10, headroom=2)) == 8

    enqueue(client, *many("default", 5, "default"), *many("critical", 5, "critical"))

    assert worker.ids(cap=10, headroom=2) == ["critical0", "critical1"]


def test_a_job_larger_than_the_limit_runs_with_only_critical_ones_beside_it(client):
    worker = Worker(client, "w")
    enqueue(client, sized("first", 10), sized("huge", 5000), *(sized(f"small{n}", 10, tenant="b") for n in range(50)))
    out, beside_huge = worker.claim(max_size=100).leases, None
    for _ in range(30):
        worker.answer(out.pop(0))
        out += worker.claim(max_size=100).leases
        if any(lease.id == "huge" for lease in out):
            beside_huge = [lease.id for lease in out]
            break

    assert beside_huge == ["huge"]
    enqueue(client, sized("urgent", 10, "critical"))
    assert worker.ids(max_size=100) == ["urgent"]
    worker.answer(*out)
    assert len(worker.ids(max_size=100)) == 9


def test_a_models_limit_is_the_sum_over_its_ready_servers(client):
    worker, small, large = Worker(client, "w"), "http://small", "http://large"
    find(client, small, 3)
    find(client, large, 20)
    enqueue(client, *many("j", 100))

    def served(*ready):
        rule = ServerSet(ready) if ready else False
        return Counter(lease.server for lease in worker.claim(rules={CHAT: rule}, find_limit=True).leases)

    assert [served(), served(small), served(small, large)] == [{}, {small: 3}, {large: 20}]


def test_a_server_that_several_models_share_is_counted_once(client):
    needs = [Need("chat", "base"), Need("chat", "adapter"), Need("complete", "base")]
    enqueue(client, *(each for n, need in enumerate(needs) for each in many(f"{n}-", 10, need=need)))

    leases = Worker(client, "w").claim(rules=dict.fromkeys(needs, WAY), cap=9).leases

    assert Counter(lease.need for lease in leases) == dict.fromkeys(needs, 3)


def test_the_cap_holds_over_a_limit_that_was_found(client):
    find(client, GPU, 50)
    enqueue(client, *many("j", 100, "critical"))

    assert len(Worker(client, "w").ids(cap=7, find_limit=True)) == 7


def test_a_task_takes_stock_only_for_its_requests_and_a_dead_worker_gives_it_all_back(client):
    worker = Worker(client, "w")
    enqueue(client, job("task", need=TASK), sized("chat", 100))

    def levels():
        return stock.read_levels([GPU], AdmissionSettings()).run(client).servers[GPU][:2]

    assert (len(worker.ids()), levels()) == (2, (1, 100))
    worker.claim(asks=[PermitRequest("p", "default", "default", WAY, size=Size(30, 0, 0))])
    assert levels() == (2, 130)
    client.zadd("forebay:v2:workers", {"w": 1})
    consumer.renew("bystander", 60).run(client)
    assert levels() == (0, 0)


def test_a_worker_leaves_room_for_a_higher_lane_in_a_queue_that_it_does_not_serve(client):
    bulk, web = Worker(client, "bulk"), Worker(client, "web")
    enqueue(client, *many("batch", 10))
    out = bulk.claim(cap=2).leases
    urgent = job("urgent")
    urgent.queue = "web"
    enqueue(client, urgent)
    assert web.ids(cap=2, queues=["web"]) == []

    bulk.answer(out[0])

    assert (bulk.ids(cap=2), web.ids(cap=2, queues=["web"])) == ([], ["urgent"])


def test_one_worker_at_a_time_looks_at_a_server(client):
    assert [stock.take_probe_turns([GPU]).run(client)[0].turn is None for _ in range(2)] == [False, True]


def test_a_job_that_is_too_large_drains_one_server_and_the_others_go_on(client):
    worker, options = Worker(client, "w"), {"cap": 4, "max_size": 1000, "rules": {CHAT: ServerSet(("one", "two"))}}
    enqueue(client, *(sized(f"first{n}", 10, tenant="a") for n in range(2)))
    first = worker.claim(**options).leases
    enqueue(client, sized("large", 5000, tenant="b"), *(sized(f"small{n}", 10, tenant="a") for n in range(20)))

    (busy,) = {lease.server for lease in worker.claim(**options).leases}
    worker.answer(*(lease for lease in first if lease.server != busy))

    assert worker.ids(**options) == ["large"]


@pytest.mark.parametrize(("later", "accepted"), [(None, 6), (RequestUsage((1, 1), 0.1), 7)])
def test_a_permit_that_was_never_used_does_not_count_as_accepted_by_a_server_that_refused(client, later, accepted):
    worker = Worker(client, "one")
    enqueue(client, *many("j", 8))
    refused, other, *_ = worker.claim().leases

    worker.finish(releases=[Release(refused.token, RequestUsage(is_refused=True)), Release(other.token, later)])

    _, sample = stock.take_probe_turns([refused.server]).run(client)[0].turn
    assert sample.accepted == accepted


def test_a_probe_learns_how_much_of_the_headroom_critical_jobs_have_wanted(client):
    worker = Worker(client, "w")
    enqueue(client, *many("j", 20))
    worker.claim(cap=10, headroom=3)

    def wanted_after(prefix):
        enqueue(client, *many(prefix, 2, "critical"))
        worker.claim(cap=10, headroom=3)
        change_record(client, f"server:{encode_name(GPU)}", look_at=0)
        return stock.take_probe_turns([GPU]).run(client)[0].turn[1].urgent

    assert (wanted_after("a"), wanted_after("b")) == (2, 10)
