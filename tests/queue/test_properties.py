"""Random histories of the queue, in Redis and in a plain model side by side."""

import dataclasses
import functools
import itertools
import json
import sys
from collections import Counter

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from benchmarks.chaos.mutants import MUTATIONS, mutated
from forebay.queue import consumer, scripts
from forebay.queue.admin import controls, dead_letters
from forebay.queue.admin.status import read_status
from forebay.queue.records import Cause, JobCommit, Need, ServerSet
from forebay.settings import LANES
from tests.queue.model import Model
from tests.queue.support import Worker, enqueue, job, outcome
from tests.support.cell import leftovers

CAP = 2
SERVERS = ("http://x:1", "!http://y,z")
# Names that would collide if a separator got into a key.
NAMES = ["a:b", "a%3Ab", "é /,"]
NEEDS = [*(Need("chat", name) for name in NAMES[:2]), Need.of_task("a:b"), Need.of_task("a", 2)]
RULES = {need: need.is_task or ServerSet(SERVERS) for need in NEEDS} | {
    Need("settled", end_reason): True for end_reason in ("revoked", "killed")
}

workers = st.sampled_from(["one", "two"])
picks = st.integers(0, 1000)
shapes = st.fixed_dictionaries(
    {
        "lane": st.sampled_from(LANES),
        "tenant": st.sampled_from(NAMES),
        "need": st.sampled_from(NEEDS),
        "delay_seconds": st.sampled_from([0, 0, 0, 3600]),
        "digest": st.sampled_from([None, "x"]),
        "followers": st.sampled_from([(), ("killed",), ("revoked", "killed")]),
        "chords": st.sampled_from([(), ("g",)]),
    }
)


def one_of(things, pick):
    return things[pick % len(things)]


class Queue(RuleBasedStateMachine):
    def __init__(self, server, seen):
        super().__init__()
        self.server, self.client, self.seen = server, server.client, seen
        self.client.flushall()
        self.model = Model(SERVERS, CAP)
        self.workers = {name: Worker(self.client, name) for name in ("one", "two")}
        self.numbers = itertools.count()
        self.sent = []
        self.held = []
        """What the workers believe that they hold."""
        self.stale = []

    def new_job(self, shape):
        self.sent.append(job(f"{next(self.numbers):04}", **shape))
        return self.sent[-1]

    @rule(batch=st.lists(shapes, min_size=1, max_size=3))
    def submit(self, batch):
        for new in map(self.new_job, batch):
            assert enqueue(self.client, new) == [self.model.submit(new)]

    @precondition(lambda self: self.sent)
    @rule(pick=picks, digest=st.sampled_from(["x", "other"]))
    def submit_again(self, pick, digest):
        new = one_of(self.sent, pick)
        new = dataclasses.replace(new, digest=new.digest and digest)
        assert enqueue(self.client, new) == [self.model.submit(new)]

    @rule(name=workers, slots=st.integers(0, 5))
    def claim(self, name, slots):
        model = self.model
        claim = self.workers[name].claim(slots, rules=RULES, cap=CAP, suspect_slot=model.suspect_slots.get(name))
        for lease in claim.leases:
            assert lease.id in model.claimable(name)
            known = model.jobs[lease.id]
            assert (lease.message, lease.lane, lease.tenant) == (known.new.message, known.new.lane, known.new.tenant)
            assert (lease.attempts, lease.deaths, lease.need.end_reason) == (
                known.attempts,
                known.deaths,
                known.end_reason,
            )
            assert lease.is_suspect == known.is_suspect
            assert lease.server in (model.open_servers(known) if known.needs_server else [None])
            model.lease(name, lease.id, lease.token, lease.server)
            self.held.append((name, lease))
            self.seen.update(suspect=lease.is_suspect, settled=bool(known.end_reason))
        assert len(claim.leases) == slots or (len(claim.leases) < slots and not model.claimable(name))

    @precondition(lambda self: self.held)
    @rule(pick=picks, fails=st.booleans(), follower=st.none() | shapes, times=st.sampled_from([1, 2]))
    def finish(self, pick, fails, follower, times):
        name, lease = self.held.pop(pick % len(self.held))
        status = "FAILURE" if fails else "SUCCESS"
        commit = JobCommit(lease, {lease.id: outcome(None, status)}, [self.new_job(follower)] if follower else [])
        commit.cause = Cause("Error", "why") if fails and not lease.need.end_reason else None
        for _ in range(times):
            if self.send(name, commit):
                self.model.end(lease.id, status, has_letter=bool(commit.cause))
                for new in commit.jobs:
                    self.model.submit(new)
        self.stale.append((name, lease))

    @precondition(lambda self: self.held)
    @rule(pick=picks, delay=st.sampled_from([0, 0, 3600]), spent=st.booleans(), server_died=st.booleans())
    def put_back(self, pick, delay, spent, server_died):
        name, lease = self.held.pop(pick % len(self.held))
        # At the fourth the worker fails the job itself.
        server_died = server_died and lease.deaths < 3
        if self.send(name, JobCommit(lease, again_in_seconds=delay, attempt_spent=spent, server_died=server_died)):
            self.model.put_back(lease.id, delay, spent, server_died)
        self.stale.append((name, lease))

    @precondition(lambda self: self.stale)
    @rule(pick=picks)
    def finish_with_a_stale_lease(self, pick):
        name, lease = one_of(self.stale, pick)
        assert not self.send(
            name, JobCommit(lease, {lease.id: outcome("stale")}, [job("never")], cause=Cause("Stale", ""))
        )

    def send(self, name, commit):
        lease = commit.lease
        holds = self.model.holds(name, lease.id, lease.token)
        assert self.workers[name].finish(commit) == (set() if holds else {lease.token})
        self.model.release(name, lease.token)
        return holds

    @rule(name=workers, how=st.sampled_from(["dies", "dies", "leaves", "loses a reply", "dies while Redis is away"]))
    def lose_worker(self, name, how):
        if how == "leaves":
            consumer.leave(name).run(self.client)
        elif how.startswith("dies"):
            if how != "dies":
                self.lapse(name, was_away=True)
                self.redis_agrees_with_the_model()
            self.seen.update(killers=len(self.lapse(name).killers))
        self.workers[name].join()
        self.model.lose_worker(name, counts_death=how == "dies")
        self.stale += [each for each in self.held if each[0] == name]
        self.held = [each for each in self.held if each[0] != name]

    @rule(name=workers, times=st.integers(2, 4))
    def crash_loop(self, name, times):
        for _ in range(times):
            self.claim(name, 5)
            self.lose_worker(name, "dies")

    def lapse(self, name, **options):
        self.client.zadd("forebay:v2:workers", {name: 1})
        return consumer.renew("bystander", 60, **options).run(self.client)

    @precondition(lambda self: self.sent)
    @rule(pick=picks, is_early=st.sampled_from([False, False, False, True]))
    def revoke(self, pick, is_early):
        job_id = f"{len(self.sent):04}" if is_early else one_of(self.sent, pick).id
        assert controls.revoke(self.client, [job_id]) == [self.model.revoke(job_id)]

    @rule(tenant=st.sampled_from(NAMES))
    def cancel_backlog(self, tenant):
        assert controls.purge(self.client, "forebay", tenant=tenant) == self.model.purge(tenant)

    @rule(is_paused=st.sampled_from([False, False, True]))
    def pause(self, is_paused):
        assert controls.pause("forebay", is_paused=is_paused).run(self.client) == (is_paused != self.model.is_paused)
        self.model.is_paused = is_paused

    @precondition(lambda self: self.model.ids("delayed"))
    @rule(pick=picks)
    def come_due(self, pick):
        job_id = one_of(self.model.ids("delayed"), pick)
        self.client.zadd("forebay:v2:delayed", {job_id: 1})
        self.model.jobs[job_id].stage = "waiting"
        self.claim("one", 0)

    @precondition(lambda self: self.model.letters)
    @rule(pick=picks, shape=st.none() | shapes)
    def retry_or_discard_a_letter(self, pick, shape):
        letter_id = self.model.letters.pop(pick % len(self.model.letters))
        if shape is None:
            assert dead_letters.discard(self.client, [letter_id] * 2) == 1
        else:
            new = self.new_job(shape)
            assert [dead_letters.revive(letter_id, new).run(self.client) for _ in range(2)] == [True, False]
            self.model.submit(new)

    @invariant()
    def redis_agrees_with_the_model(self):
        model, client = self.model, self.client
        status = read_status(client)
        (queue,) = status.queues
        assert (queue.waiting, queue.delayed, queue.running) == tuple(
            len(model.ids(stage)) for stage in ("waiting", "delayed", "running")
        )
        assert sum(queue.lanes.values()) == queue.waiting
        assert client.zcard("forebay:v2:delayed") == queue.delayed
        assert {server.url: server.in_flight for server in status.servers} == model.stock()
        keys = client.keys("celery-task-meta-*")
        stored = {
            key.decode().rpartition("-")[2]: json.loads(meta)["status"]
            for key, meta in zip(keys, client.mget(keys), strict=True)
        }
        assert stored == model.outcomes
        assert sorted(letter.id for letter in dead_letters.all_dead_letters(client)) == sorted(model.letters)
        assert int(client.hget("forebay:v1:chords", "g") or 0) == sum(bool(j.new.chords) for j in model.jobs.values())

    def teardown(self):
        """Whatever has happened, the rest can be run, and then nothing is left."""
        if sys.exception():
            return
        self.pause(False)
        while self.model.jobs or self.held:
            if self.model.ids("delayed"):
                self.come_due(0)
            self.claim("one", 5)
            while self.held:
                self.finish(0, False, None, 1)
        for name in self.workers:
            self.claim(name, 0)
        self.redis_agrees_with_the_model()
        assert leftovers(self.server) == []


def check(server, **options):
    seen = Counter()
    chosen = settings(max_examples=80, stateful_step_count=50, report_multiple_bugs=False, **options)
    run_state_machine_as_test(lambda: Queue(server, seen), settings=chosen)
    return seen


@pytest.mark.slow
def test_the_scripts_do_what_the_model_does(redis_server):
    seen = check(redis_server)

    assert min(seen[rare] for rare in ("suspect", "settled", "killers")) >= 10


@pytest.mark.parametrize("safeguard", MUTATIONS)
def test_the_model_notices_a_missing_safeguard(redis_server, monkeypatch, safeguard):
    read = scripts._read
    monkeypatch.setattr(scripts, "_read", lambda name: mutated(safeguard, name, read(name)))
    monkeypatch.setattr(scripts, "_load", functools.cache(scripts._load.__wrapped__))

    with pytest.raises(AssertionError):
        check(redis_server, phases=[Phase.generate])
