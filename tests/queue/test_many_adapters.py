"""Many adapters with work at once, whose lines share a subqueue."""

import random
from collections import Counter
from itertools import groupby

import pytest

from forebay.queue.admin import controls
from forebay.queue.admin.status import read_status
from forebay.queue.records import JobCommit, Need, PermitRequest, ServerSet
from forebay.queue.scripts import ScriptCall
from tests.queue.support import CHAT, GPU, WAY, Worker, commands_of, enqueue, outcome, plan, send_batch, sized
from tests.support.cell import leftovers

NEEDS = [Need("chat", f"adapter {n}") for n in range(1000)]
OTHER = ServerSet(("http://other",))


def backlog(needs, each, tenant="default", lane="default"):
    return [sized(f"{tenant}/{need.name}/{n}", 10, lane, tenant, need) for need in needs for n in range(each)]


def settle(worker, **options):
    """Claim, as a worker does, for as long as the script asks for another claim at once."""
    for _ in range(50):
        if worker.claim(0, **options).next_due_seconds != 0:
            return
    raise AssertionError("The lines never came to rest")


def subqueues(client):
    return client.zcard("forebay:v2:subqueues:forebay")


def control(client, batch, action, **terms):
    assert (
        ScriptCall("control_batch", {"id": batch, "action": action, "by": "operator", **terms}, bytes).run(client)
        == b"done"
    )


@pytest.mark.parametrize("can_run", [True, False], ids=["with a server", "with none"])
def test_a_claim_takes_as_few_commands_beside_a_thousand_adapters_as_beside_twenty(client, can_run):
    def commands(adapters):
        client.flushall()
        worker, options = Worker(client, "w"), {"rules": dict.fromkeys(NEEDS, can_run and WAY) | {CHAT: WAY}}
        enqueue(client, *backlog(NEEDS[:adapters], 3), *backlog([CHAT], 30))
        settle(worker, **options)
        return commands_of(client, lambda: worker.work(20, at_once=1, looks_at_all=False, **options))

    assert commands(1000) <= 1.1 * commands(20)


def test_a_critical_job_goes_in_the_first_claim_that_finds_a_thousand_adapters(client):
    enqueue(client, *backlog(NEEDS, 1), sized("urgent", 10, "critical", need=NEEDS[-1]))

    assert Worker(client, "w").ids(1, rules=dict.fromkeys(NEEDS, WAY)) == ["urgent"]


def test_a_tenant_gains_nothing_by_having_many_adapters_and_each_of_them_moves(client):
    worker, rules = Worker(client, "w"), dict.fromkeys(NEEDS, WAY)
    enqueue(client, *backlog(NEEDS[:40], 40, "wide"), *backlog(NEEDS[-1:], 900, "narrow"))

    leases = worker.work(1400, at_once=50, rules=rules)

    assert subqueues(client) == 1
    assert Counter(lease.tenant for lease in leases)["narrow"] == pytest.approx(700, abs=2)
    assert len({lease.need for lease in leases}) == 41


def test_an_adapter_that_loses_its_server_holds_no_other_up_and_runs_when_it_is_back(client, redis_server):
    worker, rules = Worker(client, "w"), dict.fromkeys(NEEDS[:20], WAY)
    enqueue(client, *backlog(NEEDS[:20], 2))
    settle(worker, rules=rules)

    without = rules | {NEEDS[0]: False, NEEDS[1]: OTHER}
    leases = worker.work(40, rules=without) + worker.work(40, rules=without)

    assert Counter(lease.server for lease in leases) == {GPU: 36, "http://other": 2}
    assert worker.claim(rules=without).stranded == NEEDS[:1]
    assert [lease.need for lease in worker.work(40, rules=rules)] == NEEDS[:1] * 2
    worker.claim(rules=rules)
    assert leftovers(redis_server) == []


def test_lines_follow_a_change_of_servers_and_a_new_worker_learns_their_needs_at_once(client):
    enqueue(client, *backlog(NEEDS[:20], 1))
    settle(Worker(client, "old"), rules=dict.fromkeys(NEEDS, WAY))
    worker = Worker(client, "new")

    assert set(worker.claim().needs) == set(NEEDS[:20])
    assert {lease.server for lease in worker.work(20, at_once=20, rules=dict.fromkeys(NEEDS, OTHER))} == {
        "http://other"
    }
    assert subqueues(client) == 0


def test_a_worker_without_the_servers_leaves_the_others_lines_where_they_are(client):
    able, unable = Worker(client, "able"), Worker(client, "unable")
    enqueue(client, *backlog(NEEDS[:50], 1))
    settle(able, rules=dict.fromkeys(NEEDS, WAY))

    claim = unable.claim(rules=dict.fromkeys(NEEDS, False))

    assert (claim.leases, claim.next_due_seconds, subqueues(client)) == ([], None, 1)


def test_needs_that_nobody_could_meet_are_passed_over_until_a_claim_looks_at_all(client):
    worker, key = Worker(client, "w"), "forebay:v2:subqueues:forebay"
    enqueue(client, *backlog(NEEDS[:50], 1))
    assert len(worker.claim(rules=dict.fromkeys(NEEDS, False)).stranded) == 50
    for group in client.zrange(key, 0, -1):
        client.zincrby(key, -5000, group)

    assert worker.claim(rules=dict.fromkeys(NEEDS, False), looks_at_all=False).stranded == []
    assert len(worker.ids(rules=dict.fromkeys(NEEDS, WAY))) == 50


def test_asks_for_many_adapters_are_all_granted(client, redis_server):
    worker = Worker(client, "w")
    asks = [PermitRequest(f"p{n}", "default", f"t{n % 3}", WAY, need.name) for n, need in enumerate(NEEDS[:30])]

    first = worker.claim(0, asks=asks, cap=10).grants

    assert (len(first), first.keys() | worker.claim(0).grants) == (10, {ask.permit for ask in asks})
    worker.join()
    assert leftovers(redis_server) == []


def test_a_deadline_a_hold_and_a_change_of_lane_reach_lines_that_are_shared(client):
    worker, rules = Worker(client, "w"), dict.fromkeys(NEEDS, WAY)
    for name in "abc":
        send_batch(client, name, [sized(f"{name}{n}", 10, "batch", need=NEEDS[n % 12]) for n in range(24)])
    settle(worker, rules=rules)

    plan(client, b=1)
    control(client, "a", "pause")
    assert {lease.id[0] for lease in worker.work(24, rules=rules)} == {"b"}
    control(client, "a", "set", lane="critical")
    control(client, "a", "resume")
    assert [lease.id[0] for lease in worker.work(48, rules=rules)] == ["a"] * 24 + ["c"] * 24


@pytest.mark.parametrize("seed", range(8))
def test_every_job_ends_once_whatever_happens_to_rules_and_lines(client, redis_server, seed):
    draw, workers, needs = random.Random(seed), [Worker(client, name) for name in "ab"], NEEDS[:40]
    rules = {worker: dict.fromkeys(needs, WAY) for worker in workers}
    sent, ended = [], []

    def work(worker, **options):
        for lease in worker.claim(draw.randint(0, 20), rules=rules[worker], **options).leases:
            assert lease.server in rules[worker][lease.need].servers
            is_back = draw.random() < 0.2
            worker.finish(JobCommit(lease, again_in_seconds=0)) if is_back else worker.answer(lease)
            ended.extend([lease.id] * (not is_back))

    for step in range(60):
        worker, lane = draw.choice(workers), draw.choice(["default", "batch"])
        jobs = [sized(f"{step}-{n}", 10, lane, f"t{step % 3}", draw.choice(needs)) for n in range(draw.randint(1, 25))]
        send_batch(client, f"batch{step}", jobs) if step % 2 else enqueue(client, *jobs)
        sent += [each.id for each in jobs]
        changed = draw.sample(needs, draw.choice([0, 1, 5, 40]))
        rules[worker] |= dict.fromkeys(changed, draw.choice([WAY, WAY, OTHER, False]))
        if step % 7 == 0:
            client.hdel("forebay:v2:records", "rules")
        work(worker, cap=draw.choice([None, 3]))
        if (doomed := draw.choice(sent)) not in ended:
            assert controls.revoke(client, [doomed]) == ["waiting"]
            ended.append(doomed)
        assert read_status(client).queues[0].waiting == len(sent) - len(ended)

    rules = {worker: dict.fromkeys(needs, WAY) for worker in workers}
    for _ in range(300):
        work(workers[0])
    workers[1].claim(0, rules=rules[workers[1]])
    assert (sorted(ended), leftovers(redis_server)) == (sorted(sent), [])


@pytest.mark.parametrize("lane", ["critical", "default"])
def test_no_lower_lane_overtakes_while_lines_are_moving(client, lane):
    absent = [Need("chat", f"absent {n}") for n in range(40)]
    enqueue(client, *backlog(absent, 1, lane=lane), *backlog(NEEDS, 1, lane="batch"), sized("first", 10, lane))

    rules = dict.fromkeys(absent, False) | dict.fromkeys([*NEEDS, CHAT], WAY)

    assert Worker(client, "w").ids(1, rules=rules) == ["first"]


def test_no_lower_lane_overtakes_lines_whose_rule_has_changed(client):
    worker, rules = Worker(client, "w"), dict.fromkeys([*NEEDS[:10], CHAT], WAY)
    enqueue(client, *backlog(NEEDS[:10], 1), *backlog([CHAT], 10, lane="batch"))
    settle(worker, rules=rules)
    rules |= dict.fromkeys(NEEDS[:10], ServerSet((GPU, "http://other")))

    leases = worker.claim(4, rules=rules).leases + worker.claim(4, rules=rules).leases

    assert {lease.lane for lease in leases} == {"default"}


def test_a_worker_that_has_one_of_the_adapters_gets_its_jobs_and_the_other_can_still_run_all(client):
    full, partial, rules = Worker(client, "full"), Worker(client, "partial"), dict.fromkeys(NEEDS[:12], WAY)
    enqueue(client, *backlog(NEEDS[:12], 2))
    settle(full, rules=rules)

    (lease,) = partial.claim(1, rules=dict.fromkeys(NEEDS, False) | {NEEDS[11]: OTHER}).leases

    assert (lease.need, len(full.ids(rules=rules))) == (NEEDS[11], 23)


def test_near_the_limit_on_memory_an_adapter_with_large_results_holds_no_other_up(client):
    worker, rules = Worker(client, "w"), dict.fromkeys(NEEDS, WAY)
    enqueue(client, *backlog(NEEDS[:1], 20, "a"), *backlog(NEEDS[1:12], 5, "b"))
    client.set("ballast", b"x" * 2**24)
    client.config_set("maxmemory", 2**30)
    client.delete("forebay:v2:unlimited")
    try:
        (lease,) = worker.claim(1, rules=rules).leases
        worker.finish(JobCommit(lease, {lease.id: outcome("x" * 100_000)}))
        client.config_set("maxmemory", int(client.info("memory")["used_memory"] / 0.9))

        leases = worker.claim(rules=rules).leases + worker.claim(rules=rules).leases
    finally:
        client.config_set("maxmemory", 0)

    assert (lease.tenant, Counter(each.tenant for each in leases)) == ("a", {"b": 55})


def test_critical_jobs_go_on_while_a_lower_lanes_lines_are_moving(client):
    worker, needs = Worker(client, "w", servers=[GPU]), [*NEEDS, CHAT]
    urgent = [sized(f"c{n}", 10, "critical") for n in range(300)]
    enqueue(client, *backlog(NEEDS, 2), *backlog([CHAT], 50, "b", "batch"), *urgent)
    settle(worker, rules=dict.fromkeys(needs, WAY))
    client.hdel("forebay:v2:records", "rules")

    claims = [worker.claim(30, rules=dict.fromkeys(needs, ServerSet((GPU, "http://other")))) for _ in range(8)]

    assert [len(claim.leases) for claim in claims] == [30] * 8


def test_lines_that_a_worker_cannot_meet_and_another_keeps_sharing_hold_up_none_of_its_lanes(client):
    able, unable = Worker(client, "able"), Worker(client, "unable")
    enqueue(client, *backlog(NEEDS[:20], 5), *backlog([CHAT], 20, lane="batch"))

    for _ in range(3):
        settle(able, rules=dict.fromkeys([*NEEDS, CHAT], WAY))
        assert len(unable.claim(2, rules=dict.fromkeys(NEEDS, False) | {CHAT: WAY}).leases) == 2


@pytest.mark.parametrize(("slots", "in_a_row"), [(4, 1), (128, 16)])
def test_a_batch_has_turns_in_a_row_only_in_a_large_claim(client, slots, in_a_row):
    worker = Worker(client, "w")
    for name in "ab":
        send_batch(client, name, [sized(f"{name}{n}", 10, "batch") for n in range(300)])
    worker.work(100, at_once=4)

    order = [lease.id[0] for lease in worker.claim(slots, expected=slots).leases]

    assert in_a_row <= max(len(list(run)) for _, run in groupby(order)) <= 2 * in_a_row
    assert abs(order.count("a") - order.count("b")) <= 2 * in_a_row
