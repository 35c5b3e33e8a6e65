"""Random histories of the queue, checked against a plain model of it."""

import itertools
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from forebay.queue import calls
from forebay.queue.records import Ending, Need, decode_name
from forebay.settings import LANES
from tests.queue.test_scripts import Worker, enqueue, job, outcome, stored

CAP = 3
# Names that would collide if a separator got into a key.
NAMES = ["a", "a:b", "b", "a%3Ab", "é /,"]
RULES = {Need("chat", name): ("http://x:1", "http://y,z") for name in NAMES} | {Need.of_task("a:b"): True}
workers = st.sampled_from(["one", "two"])


def test_no_job_is_lost_or_ends_twice_and_no_permit_leaks(redis_server):
    client = redis_server.client

    class Queue(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            client.flushall()
            self.workers = {name: Worker(client, name) for name in ("one", "two")}
            self.numbers = itertools.count()
            self.jobs = {}
            self.waiting = set()
            self.leased = {}
            self.stale = []
            self.outcomes = {}

        @rule(lane=st.sampled_from(LANES), tenant=st.sampled_from(NAMES), need=st.sampled_from(list(RULES)))
        def submit(self, lane, tenant, need):
            new = job(f"{len(self.jobs):04}", lane, tenant, need)
            assert enqueue(client, new) == ["accepted"]
            self.jobs[new.id] = new
            self.waiting.add(new.id)

        @precondition(lambda self: self.jobs)
        @rule(data=st.data())
        def submit_again(self, data):
            assert enqueue(client, self.jobs[data.draw(st.sampled_from(sorted(self.jobs)))]) == ["duplicate"]

        @rule(name=workers, slots=st.integers(0, 5))
        def claim(self, name, slots):
            leases = self.workers[name].claim(slots, rules=RULES, cap=CAP).leases
            assert len(leases) <= slots
            for lease in leases:
                new = self.jobs[lease.id]
                assert (lease.message, lease.lane, lease.tenant) == (new.message, new.lane, new.tenant)
                rivals = [self.jobs[other] for other in self.runnable()]
                assert LANES.index(new.lane) == min(LANES.index(rival.lane) for rival in rivals)
                line = [r.id for r in rivals if (r.lane, r.tenant, r.need) == (new.lane, new.tenant, new.need)]
                assert new.id == min(line)
                self.waiting.remove(lease.id)
                self.leased[lease.id] = name, lease
            assert len(leases) == slots or not self.runnable()

        @precondition(lambda self: self.leased)
        @rule(data=st.data(), again=st.booleans())
        def finish(self, data, again):
            name, lease = self.leased.pop(data.draw(st.sampled_from(sorted(self.leased))))
            value = next(self.numbers)
            ending = Ending(lease, {lease.id: outcome(value)}, again_in_seconds=0 if again else None)
            assert self.workers[name].finish(ending) == set()
            self.stale.append((name, lease))
            if again:
                self.waiting.add(lease.id)
            else:
                self.outcomes[lease.id] = value

        @precondition(lambda self: self.stale)
        @rule(data=st.data())
        def finish_with_a_stale_lease(self, data):
            name, lease = data.draw(st.sampled_from(self.stale))
            assert self.workers[name].finish(Ending(lease, {lease.id: outcome("stale")})) == {lease.token}

        @rule(name=workers, by_lapse=st.booleans())
        def lose_worker(self, name, by_lapse):
            if by_lapse:
                client.zadd("forebay:v1:workers", {name: 1})
                calls.renew("bystander", 60).run(client)
            self.workers[name].join()
            for job_id, (holder, lease) in list(self.leased.items()):
                if holder == name:
                    del self.leased[job_id]
                    self.waiting.add(job_id)
                    self.stale.append((name, lease))

        def stock(self):
            return Counter(lease.server for _, lease in self.leased.values() if lease.server)

        def runnable(self):
            has_room = self.stock().total() < 2 * CAP
            return [job_id for job_id in self.waiting if has_room or self.jobs[job_id].need.is_task]

        @invariant()
        def redis_agrees_with_the_model(self):
            stock = {decode_name(server): int(n) for server, n in client.hgetall("forebay:v1:stock").items()}
            assert stock == self.stock()
            assert max(stock.values(), default=0) <= CAP
            assert calls.census("forebay").run(client).backlog == len(self.waiting) + len(self.leased)
            assert client.llen(f"forebay\x06\x16{calls.TALLY_STEP}") == len(self.waiting)
            assert len(client.keys("celery-task-meta-*")) == len(self.outcomes)
            assert {job_id: stored(client, job_id) for job_id in self.outcomes} == self.outcomes
            if not self.waiting and not self.leased:
                assert set(redis_server.queue_keys()) <= {"sequence", "workers", "steps", "hungry", "starved"}

    run_state_machine_as_test(Queue, settings=settings(max_examples=60, stateful_step_count=60))
