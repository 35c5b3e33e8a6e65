"""Random histories under every limit at once. The model in test_properties covers the fence and the fates."""

import itertools
import json
import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from forebay.admission.sizes import RequestUsage, Size
from forebay.queue import producer, stock
from forebay.queue.admin import controls
from forebay.queue.admin.tenants import read_tenants
from forebay.queue.records import JobCommit, Need, PermitRequest, Release, ServerSet
from forebay.settings import LANES, AdmissionSettings
from tests.queue.support import TASK, Worker, enqueue, outcome, sized
from tests.support.cell import leftovers

SERVERS = ("http://one", "http://two")
RULES = {Need("chat", "both"): ServerSet(SERVERS), Need("chat", "first"): ServerSet(SERVERS[:1]), TASK: True}
LIMITS = {"cap": 4, "headroom": 1, "max_size": 200}
CAPACITY = {"jobs": 10, "flow_jobs": 4}

lanes, tenants, picks = st.sampled_from([*LANES, "sheddable"]), st.sampled_from("abc"), st.integers(0, 1000)
needs, tokens, workers = st.sampled_from(list(RULES)), st.sampled_from([1, 50, 500]), st.sampled_from(["one", "two"])
uses = st.sampled_from(
    [None, RequestUsage(), RequestUsage((5, 900), 1), RequestUsage((1, 1), 0.1), RequestUsage(is_refused=True)]
)


class Queue(RuleBasedStateMachine):
    def __init__(self, server, seen):
        super().__init__()
        self.server, self.client, self.seen = server, server.client, seen
        self.client.flushall()
        self.workers = {name: Worker(self.client, name, capacity=CAPACITY) for name in ("one", "two")}
        self.numbers = itertools.count()
        self.open = {}
        """The jobs that have no outcome."""
        self.leases, self.asked = [], set()
        self.permits = {}
        """By worker and name: the server."""

    def new_outcomes(self):
        results = dict(zip(self.open, self.client.mget(map(producer.result_key, self.open)), strict=True))
        return [(self.open.pop(job_id), json.loads(text)["result"]) for job_id, text in results.items() if text]

    @rule(
        shapes=st.lists(st.tuples(tokens, lanes, tenants, needs), min_size=1, max_size=6),
        delay=st.sampled_from([0, 0, 9e3]),
    )
    def submit(self, shapes, delay):
        for shape in shapes:
            new = sized(str(next(self.numbers)), *shape, delay_seconds=delay, expires_in_seconds=9e4)
            running = {lease.id for _, lease in self.leases}
            spare = [each.id for each in self.open.values() if each.lane == "sheddable" and each.id not in running]
            in_flow = sum((each.lane, each.tenant) == (new.lane, new.tenant) for each in self.open.values())
            is_full = len(self.open) >= CAPACITY["jobs"]
            fits = in_flow < CAPACITY["flow_jobs"] and (not is_full or bool(spare and new.lane != "sheddable"))

            assert (enqueue(self.client, new) == ["accepted"]) == fits

            victims = self.new_outcomes()
            assert [(victim.id in spare, error["exc_type"]) for victim, error in victims] == [(True, "Evicted")] * (
                fits and is_full
            )
            self.seen.update(evicted=len(victims), refused=not fits)
            self.open |= {new.id: new} if fits else {}

    @rule(name=workers, slots=st.integers(0, 4), ask=st.none() | st.tuples(lanes, tenants, tokens))
    def claim(self, name, slots, ask):
        asks = (
            [PermitRequest(f"ask{next(self.numbers)}", *ask[:2], ServerSet(SERVERS), size=Size(ask[2], 0, 9))]
            if ask
            else []
        )
        self.asked |= {(name, each.permit) for each in asks}
        # The second collects what the first granted to the other worker's asks.
        for turn in (name, *self.workers, *self.workers):
            claim = self.workers[turn].claim(slots, rules=RULES, asks=asks, **LIMITS)
            slots, asks = 0, []
            assert {lease.id for lease in claim.leases} <= set(self.open)
            self.leases += [(turn, lease) for lease in claim.leases]
            self.permits |= {(turn, lease.token): lease.server for lease in claim.leases if lease.server}
            self.permits |= {(turn, permit): grant.server for permit, grant in claim.grants.items()}

    @precondition(lambda self: self.leases)
    @rule(pick=picks, use=uses, again=st.sampled_from([None, None, 0, 9e3]))
    def finish(self, pick, use, again):
        name, lease = self.leases.pop(pick % len(self.leases))
        commit = JobCommit(lease, {lease.id: outcome(1)}, again_in_seconds=again)
        self.workers[name].finish(commit, releases=[Release(lease.token, use)])
        self.permits.pop((name, lease.token), None)
        self.new_outcomes()

    @precondition(lambda self: self.asked)
    @rule(pick=picks, use=uses)
    def release(self, pick, use):
        name, permit = key = sorted(self.asked)[pick % len(self.asked)]
        self.workers[name].finish(releases=[Release(permit, use)])
        self.asked.remove(key)
        self.permits.pop(key, None)

    @rule(name=workers)
    def lose_worker(self, name):
        self.workers[name].join()
        self.leases = [each for each in self.leases if each[0] != name]
        self.asked = {key for key in self.asked if key[0] != name}
        self.permits = {key: server for key, server in self.permits.items() if key[0] != name}

    @precondition(lambda self: self.open)
    @rule(pick=picks, expires=st.booleans())
    def cancel_or_expire(self, pick, expires):
        job_id = sorted(self.open)[pick % len(self.open)]
        is_running = any(lease.id == job_id for _, lease in self.leases)
        if expires:
            self.client.zadd("forebay:v2:expiring", {job_id: 1})
            self.claim("one", 0, None)
        else:
            controls.revoke(self.client, [job_id])
        assert [ended.id for ended, _ in self.new_outcomes()] == [job_id] * (not (expires and is_running))

    @rule(tenant=tenants, cap=st.sampled_from([None, 1, 2]), weight=st.sampled_from([None, 0.001, 1000]))
    def set_terms(self, tenant, cap, weight):
        read_tenants(tenant, {"max_in_flight": cap, "weight": weight}).run(self.client)

    @invariant()
    def the_stock_is_what_the_workers_hold(self):
        levels = stock.read_levels(SERVERS, AdmissionSettings()).run(self.client)
        held = Counter(self.permits.values())
        assert {url: server.stock for url, server in levels.servers.items()} == {url: held[url] for url in SERVERS}
        assert max(held.values(), default=0) <= LIMITS["cap"]
        assert sum(levels.stock.values()) == len(self.permits)
        assert sum(tenant.backlog for tenant in read_tenants().run(self.client)) == len(self.open)

    def teardown(self):
        """Whatever has happened, every job can still be run, and then nothing is left."""
        if sys.exception():
            return
        while self.asked:
            self.release(0, None)
        while self.open or self.leases:
            for job_id in self.client.zrange("forebay:v2:delayed", 0, -1):
                self.client.zadd("forebay:v2:delayed", {job_id: 1})
            self.claim("one", 4, None)
            assert self.leases
            self.finish(0, None, None)
        self.claim("one", 0, None)
        assert leftovers(self.server) == []


@pytest.mark.slow
def test_no_stock_leaks_and_only_sheddable_jobs_are_evicted(redis_server):
    seen = Counter()

    run_state_machine_as_test(
        lambda: Queue(redis_server, seen), settings=settings(max_examples=60, stateful_step_count=40)
    )

    assert min(seen["evicted"], seen["refused"]) >= 20


def test_no_job_starves_under_a_flood_that_never_ends(redis_server):
    client, chats = redis_server.client, st.sampled_from([need for need in RULES if not need.is_task])

    @settings(max_examples=40)
    @given(
        victim=st.tuples(st.sampled_from([1, 50, 300]), lanes, tenants, needs),
        floods=st.lists(
            st.tuples(st.sampled_from([20, 50, 300]), lanes, st.none() | tenants, chats), min_size=1, max_size=3
        ),
    )
    def check(victim, floods):
        client.flushall()
        shares = dict.fromkeys(LANES[1:], 0.1)
        worker, numbers = Worker(client, "w", scheduling={"shares": shares}), itertools.count()

        def flood(tokens, lane, tenant, need):
            """With no tenant each job brings a new one."""
            number = next(numbers)
            return sized(
                f"{floods.index((tokens, lane, tenant, need))}-{number}", tokens, lane, tenant or f"n{number}", need
            )

        enqueue(client, *(flood(*shape) for shape in floods for _ in range(9)))
        out = worker.claim(8, rules=RULES, **LIMITS).leases
        enqueue(client, sized("victim", *victim))
        for _ in range(2500):
            if any(lease.id == "victim" for lease in out):
                return
            ended = out.pop(0)
            worker.answer(ended)
            enqueue(client, flood(*floods[int(ended.id.partition("-")[0])]))
            out += worker.claim(8 - len(out), rules=RULES, **LIMITS).leases
        raise AssertionError("The job never had its turn")

    check()
