"""Whose turn it is, on a real Redis with no worker."""

from collections import Counter

import pytest

from forebay.admission.sizes import Size
from forebay.queue import producer
from forebay.queue.admin import controls, demand
from forebay.queue.admin.tenants import read_tenants
from forebay.queue.records import JobCommit, Need, PermitRequest, ServerSet
from tests.queue.support import CHAT, GPU, TASK, WAY, Worker, commands_of, enqueue, job, sized

LONG_LIMIT = Size(10, 40, 4096)


def backlog(client, tenant, count, tokens=10, lane="default", **more):
    enqueue(client, *(sized(f"{tenant}-{lane}-{n}", tokens, lane, tenant, **more) for n in range(count)))


def turns(leases):
    return Counter(lease.tenant for lease in leases)


@pytest.mark.parametrize("long_one", ["a", "b"])
def test_shares_are_in_the_tokens_that_replies_report(client, long_one):
    enqueue(client, *(job(f"{tenant}{n}", tenant=tenant, size=LONG_LIMIT) for tenant in "ab" for n in range(1000)))

    def usage(lease):
        return 10, 500 if lease.tenant == long_one else 100

    leases = Worker(client, "w", tenants={"a": {"weight": 3}}).work(800, at_once=16, tokens=usage)

    tokens = {tenant: sum(sum(usage(lease)) for lease in leases if lease.tenant == tenant) for tenant in "ab"}
    assert tokens["a"] / tokens["b"] == pytest.approx(3, rel=0.03)


@pytest.mark.slow
def test_a_hundred_tenants_get_tokens_by_their_weights(client):
    weights = {f"t{n}": 1 + n % 4 for n in range(100)}
    output = {tenant: 20 if n // 4 % 2 else 100 for n, tenant in enumerate(weights)}
    for tenant, weight in weights.items():
        count = weight * 4000 // output[tenant]
        enqueue(client, *(job(f"{tenant}-{n}", tenant=tenant, size=LONG_LIMIT) for n in range(count)))
    worker = Worker(client, "w", tenants={tenant: {"weight": weight} for tenant, weight in weights.items()})

    served = turns(worker.work(20_000, at_once=64, tokens=lambda lease: (10, output[lease.tenant])))

    for_a_weight = [served[tenant] * (10 + output[tenant]) / weight for tenant, weight in weights.items()]
    assert for_a_weight == pytest.approx([sum(for_a_weight) / 100] * 100, rel=0.05)


def test_prompt_and_output_tokens_have_their_own_costs(client):
    enqueue(client, *(job(f"{tenant}{n}", tenant=tenant, size=LONG_LIMIT) for tenant in "rw" for n in range(500)))
    worker = Worker(client, "w", scheduling={"prompt_token_cost": 0.5, "output_token_cost": 2})

    served = turns(worker.work(500, tokens=lambda lease: (100, 0) if lease.tenant == "r" else (0, 100)))

    assert served["r"] / served["w"] == pytest.approx(4, rel=0.1)


@pytest.mark.parametrize(("sizer", "ratio"), [("requests", 1), ("tokens", 2), ("bytes", 3), ("my.own:sizer", 4)])
def test_the_sizer_says_what_is_shared(client, sizer, ratio):
    sizes = {"small": Size(10, 10, 0, 10), "large": Size(20, 30, 0, 40)}
    enqueue(client, *(job(f"{name}{n}", tenant=name, size=size) for name, size in sizes.items() for n in range(300)))

    served = turns(Worker(client, "w", scheduling={"sizer": sizer}).work(300))

    assert served["small"] / served["large"] == pytest.approx(ratio, rel=0.05)


def test_a_tenant_that_was_idle_has_banked_nothing(client):
    worker = Worker(client, "w")
    backlog(client, "idle", 1, lane="default")
    backlog(client, "busy", 600)
    worker.work(400)
    enqueue(client, *(sized(f"late{n}", 10, tenant="idle") for n in range(100)))

    assert turns(worker.work(40))["idle"] in (19, 20, 21)


def test_a_tenant_that_had_the_servers_to_itself_owes_nothing_for_that(client):
    worker = Worker(client, "w")
    enqueue(client, *(job(f"early{n}", tenant="early", size=LONG_LIMIT) for n in range(400)))
    worker.work(300, tokens=lambda _: (10, 1000))
    enqueue(client, *(job(f"late{n}", tenant="late", size=LONG_LIMIT) for n in range(100)))

    assert 16 <= turns(worker.work(40, tokens=lambda _: (10, 1000)))["early"] <= 24


def test_a_new_tenant_is_served_promptly_even_after_a_huge_turn(client):
    worker = Worker(client, "w")
    backlog(client, "small", 100)
    worker.work(20)
    backlog(client, "huge", 2, tokens=100_000)
    while worker.work(1)[0].tenant != "huge":
        pass
    backlog(client, "new", 1)

    assert turns(worker.work(3))["new"] == 1


def test_a_stream_of_new_tenants_does_not_shut_an_old_one_out(client):
    worker, served = Worker(client, "w"), []
    backlog(client, "old", 100)
    for n in range(100):
        backlog(client, f"new{n}", 1)
        served += worker.work(1)

    assert turns(served)["old"] >= 5


def test_a_tenant_gains_nothing_by_spreading_over_the_models_of_one_server(client):
    needs = [Need("chat", name) for name in ("base", "adapter-1", "adapter-2")]
    for need, tokens in zip(needs, (10, 10, 40), strict=True):
        enqueue(client, *(sized(f"{need.name}-{n}", tokens, tenant="wide", need=need) for n in range(200)))
    backlog(client, "narrow", 400, need=needs[0])

    leases = Worker(client, "w").work(420, rules=dict.fromkeys(needs, WAY))

    served = Counter((lease.tenant, lease.need.name) for lease in leases)
    assert served == pytest.approx(
        {("narrow", "base"): 240, ("wide", "base"): 80, ("wide", "adapter-1"): 80, ("wide", "adapter-2"): 20}, abs=4
    )


def test_models_on_other_servers_are_not_held_to_each_others_pace(client):
    other = Need("chat", "other")
    backlog(client, "a", 50)
    backlog(client, "b", 50, tokens=1000, need=other)

    leases = Worker(client, "w").claim(rules={CHAT: WAY, other: ServerSet(("http://other",), "other")}, cap=20).leases

    assert turns(leases) == {"a": 20, "b": 20}


def cancel(client, worker, ids):
    controls.revoke(client, ids)


def expire(client, worker, ids):
    client.zadd("forebay:v2:expiring", dict.fromkeys(ids, 1))
    worker.claim(0)


def evict(client, worker, ids):
    full = {"jobs": demand.count_jobs("forebay").run(client).backlog}
    arrivals = [job(f"evicts-{job_id}", "batch", delay_seconds=3600) for job_id in ids]
    assert set(producer.enqueue(arrivals, capacity=full).run(client)) == {"accepted"}


def retry(client, worker, ids):
    worker.finish(*(JobCommit(lease, again_in_seconds=3600) for lease in worker.claim(len(ids)).leases))


def lose_lease(client, worker, ids):
    worker.claim(len(ids))
    worker.join()
    controls.revoke(client, ids)


@pytest.mark.parametrize("mishap", [cancel, expire, evict, retry, lose_lease])
def test_jobs_that_got_no_work_neither_cost_nor_earn_their_tenant_turns(client, mishap):
    worker = Worker(client, "w")
    backlog(client, "a", 5, tokens=10_000, lane="sheddable")
    mishap(client, worker, [f"a-sheddable-{n}" for n in range(5)])
    enqueue(client, *(sized(f"{tenant}{n}", 10, "sheddable", tenant) for tenant in "ab" for n in range(100)))

    assert 18 <= turns(worker.work(40))["a"] <= 22


def test_a_failed_request_is_refunded_while_others_wait(client):
    worker, answered = Worker(client, "w"), []
    backlog(client, "unlucky", 400)
    backlog(client, "lucky", 400)
    for number in range(300):
        (lease,) = worker.claim(1).leases
        if lease.tenant == "unlucky" and number % 3:
            worker.finish(JobCommit(lease, again_in_seconds=3600))
        else:
            worker.answer(lease)
            answered.append(lease)

    assert turns(answered)["unlucky"] / turns(answered)["lucky"] == pytest.approx(1, abs=0.1)


def test_each_lower_lane_gets_its_share_while_higher_ones_could_take_it_all(client):
    for lane in ("critical", "default", "batch", "sheddable"):
        backlog(client, "t", 1000, lane=lane)
    worker = Worker(client, "w", scheduling={"shares": {"default": 0.1, "batch": 0.05, "sheddable": 0}})

    served = Counter(lease.lane for lease in worker.work(1000))

    assert served == pytest.approx({"critical": 850, "default": 100, "batch": 50}, abs=3)


def test_the_guard_holds_when_critical_jobs_fill_even_the_headroom(client):
    backlog(client, "t", 600, lane="critical")
    backlog(client, "t", 100, lane="batch")
    worker, served = Worker(client, "w", scheduling={"shares": {"batch": 0.1}}), Counter()
    out = worker.claim(cap=10, headroom=2).leases
    for _ in range(500):
        served[out[0].lane] += 1
        worker.answer(out.pop(0))
        out += worker.claim(cap=10, headroom=2).leases

    assert 35 <= served["batch"] <= 60


def test_a_tasks_requests_are_charged_to_the_same_account_as_jobs(client):
    worker = Worker(client, "w")
    backlog(client, "jobs", 100)
    asks = [
        PermitRequest(f"p{n}", "default", "tasks", WAY, size=Size(40, 0, 0), from_user_task=True) for n in range(100)
    ]

    claim = worker.claim(asks=asks, cap=50)

    assert (len(claim.leases), len(claim.grants)) == pytest.approx((40, 10), abs=1)
    assert {grant.server for grant in claim.grants.values()} == {GPU}


def test_terms_that_an_operator_sets_hold_at_once_and_outlast_a_join(client):
    worker = Worker(client, "w", tenants={"a": {"weight": 2}})
    backlog(client, "a", 300)
    backlog(client, "b", 300)
    read_tenants("b", {"weight": 8}).run(client)
    worker.join()
    assert turns(worker.work(100))["b"] == pytest.approx(80, abs=2)

    read_tenants("b", {"weight": None}).run(client)

    assert turns(worker.work(90))["b"] == pytest.approx(30, abs=2)


def test_a_tenant_at_its_cap_waits_and_lets_others_by(client):
    one, two = Worker(client, "one"), Worker(client, "two")
    read_tenants("capped", {"max_in_flight": 2}).run(client)
    backlog(client, "capped", 10)
    backlog(client, "free", 10)
    enqueue(client, *(job(f"task{n}", tenant="capped", need=TASK) for n in range(5)))

    leases = one.claim().leases
    assert Counter((lease.tenant, lease.need) for lease in leases) == {
        ("capped", CHAT): 2,
        ("capped", TASK): 2,
        ("free", CHAT): 10,
    }
    assert two.ids() == []
    one.answer(next(lease for lease in leases if (lease.tenant, lease.need) == ("capped", CHAT)))
    assert two.ids() == ["capped-default-2"]
    read_tenants("capped", {"max_in_flight": None}).run(client)
    assert len(two.ids()) == 10


def test_a_claim_takes_as_few_commands_with_many_tenants_as_with_few(client):
    def commands_for_a_job(tenants):
        client.flushall()
        worker = Worker(client, "w")
        enqueue(
            client, *(sized(f"{t}-{n}", 10, tenant=f"t{t}") for t in range(tenants) for n in range(2 + 400 // tenants))
        )
        worker.work(tenants // 100, at_once=1)
        worker.work(20, at_once=1)
        served = []
        commands = commands_of(client, lambda: served.extend(worker.work(100, at_once=1)))
        assert len(served) == 100
        return commands / 100

    assert commands_for_a_job(5000) <= 1.2 * commands_for_a_job(5)


def test_a_large_job_that_kept_nobody_waiting_leaves_no_debt(client):
    worker = Worker(client, "w")
    backlog(client, "a", 1, tokens=100_000)
    worker.work(1, tokens=lambda _: (100_000, 5000))
    for tenant in "ba":
        backlog(client, tenant, 50)

    assert 9 <= turns(worker.work(20))["a"] <= 11


def test_a_raised_weight_holds_from_the_next_turn(client):
    worker = Worker(client, "w")
    read_tenants("a", {"weight": 0.001}).run(client)
    for tenant in "ab":
        backlog(client, tenant, 50)
    worker.work(8)

    read_tenants("a", {"weight": 1}).run(client)

    assert 9 <= turns(worker.work(20))["a"] <= 11


def test_the_template_around_a_short_prompt_does_not_scale_a_long_one(client):
    worker = Worker(client, "w")
    enqueue(client, sized("hi", 5, tenant="a"))
    worker.work(1, tokens=lambda _: (30, 0))
    backlog(client, "b", 400, tokens=100)
    backlog(client, "a", 2, tokens=5000)

    leases = worker.work(100, tokens=lambda lease: (5025 if lease.tenant == "a" else 100, 0))

    assert turns(leases)["a"] == 2


def test_a_new_tenants_answers_are_taken_to_be_as_long_as_the_others(client):
    worker = Worker(client, "w")
    enqueue(client, *(job(f"old{n}", tenant="old", size=LONG_LIMIT) for n in range(100)))
    worker.work(10, tokens=lambda _: (10, 1000))
    enqueue(client, *(job(f"new{n}", tenant="new", size=LONG_LIMIT) for n in range(100)))

    assert 28 <= turns(worker.claim(64).leases)["new"] <= 36


def test_a_guarded_lane_of_new_tenants_with_long_answers_gets_its_share_of_the_tokens(client):
    enqueue(client, *(job(f"d{n}", size=LONG_LIMIT) for n in range(2000)))
    enqueue(client, *(job(f"b{n}", "batch", f"t{n}", size=LONG_LIMIT) for n in range(100)))
    worker = Worker(client, "w", scheduling={"shares": {"batch": 0.1}})

    lanes = Counter(
        lease.lane for lease in worker.work(1500, tokens=lambda lease: (0, 1000 if lease.lane == "batch" else 100))
    )

    assert 10 * lanes["batch"] / (10 * lanes["batch"] + lanes["default"]) == pytest.approx(0.1, abs=0.02)
