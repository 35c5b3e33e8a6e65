"""Calling the scripts as a worker and a producer do."""

import dataclasses
import itertools
import json

from forebay.admission.sizes import RequestUsage, Size
from forebay.queue import claiming, consumer, finishing, producer
from forebay.queue.records import FreeSlots, JobCommit, Need, NewJob, Release, ServerSet
from forebay.queue.scripts import ScriptCall
from forebay.settings import AdmissionSettings, Settings

CHAT = Need("chat", "")
TASK = Need.of_task("mine")
GPU = "http://gpu:8000"
STOCK = "forebay:v2:counts", "stock:http%3A%2F%2Fgpu%3A8000"
WAY = ServerSet((GPU,))


def job(job_id, lane="default", tenant="default", need=CHAT, **more):
    return NewJob(job_id, f"message {job_id}".encode(), "forebay", lane, tenant, need, **more)


def sized(job_id, tokens, *args, **more):
    """A job whose prompt is estimated at `tokens`, and that asks for no output."""
    return job(job_id, *args, size=Size(tokens, 4 * tokens, 0), **more)


def outcome(value, status="SUCCESS"):
    return json.dumps({"status": status, "result": value}).encode()


def enqueue(client, *jobs):
    return producer.enqueue(jobs).run(client)


def stored(client, job_id):
    return json.loads(client.get(producer.result_key(job_id)))["result"]


class Worker:
    """Keywords are settings. Without them there is no starvation guard."""

    def __init__(self, client, name, hold_seconds=60, **settings):
        self.client, self.name, self.hold_seconds = client, name, hold_seconds
        self.settings = Settings(**settings) if settings else None
        self.steps = itertools.count(1)
        self.join()

    def join(self, **known):
        call = consumer.join(
            self.name, next(self.steps), hold_seconds=self.hold_seconds, settings=self.settings, **known
        )
        return call.run(self.client)

    def claim(self, *args, **options):
        return claiming.claim(self.name, next(self.steps), **self._options(*args, **options)).run(self.client)

    def answer_and_claim(self, leases, *args, **options):
        releases = [Release(lease.token, RequestUsage((10, 10), 1, model="m")) for lease in leases]
        commits = [JobCommit(lease, {lease.id: outcome(1)}, outcome="success") for lease in leases]
        finish = finishing.finish(self.name, next(self.steps), commits=commits, releases=releases, ttl=60)
        return claiming.finish_and_claim(finish, **self._options(*args, **options)).run(self.client)

    def _options(self, slots=100, *, cap=None, headroom=0, max_size=None, find_limit=False, **options):
        options = {"rules": {CHAT: WAY, TASK: True}, "queues": ["forebay"]} | options
        admission = AdmissionSettings(max_requests=cap, headroom=headroom, max_size=max_size, find_limit=find_limit)
        own = {"slots": FreeSlots(*[slots] * 4), "routing": (self.settings or Settings()).routing}
        return options | own | {"admission": admission, "rules": claiming.encode_rules(options["rules"])}

    def ids(self, *args, **options):
        return [lease.id for lease in self.claim(*args, **options).leases]

    def answer(self, *leases, tokens=None):
        """`tokens` gives a lease's usage, in and out."""
        releases = [Release(lease.token, RequestUsage(tokens and tokens(lease), 1)) for lease in leases]
        self.finish(*(JobCommit(lease, {lease.id: outcome(1)}) for lease in leases), releases=releases)

    def work(self, turns, at_once=4, tokens=None, **options):
        """Run that many jobs, with `at_once` of them in flight, and return their leases."""
        leases = []
        while len(leases) < turns and (claim := self.claim(min(at_once, turns - len(leases)), **options)).leases:
            self.answer(*claim.leases, tokens=tokens)
            leases += claim.leases
        return leases

    def finish(self, *commits, releases=None, **options):
        releases = [Release(commit.lease.token) for commit in commits] if releases is None else releases
        call = finishing.finish(self.name, next(self.steps), commits=commits, releases=releases, ttl=60, **options)
        return call.run(self.client)


def send_batch(client, name, jobs, *, is_last=True):
    """Send jobs as a `delay_many` does. The batch's id is its name."""
    jobs = [dataclasses.replace(each, batch=name) for each in jobs]
    return producer.enqueue(jobs, sender=producer.BatchPart(name, True, is_last, name)).run(client)


def plan(client, **dues):
    """Say which batches go ahead, as the planner does."""
    plans = {name: {"forecast": "[0, 1, 0, false]", "due": due, "deadline": False} for name, due in dues.items()}
    ScriptCall("store_plans", {"plans": plans}, bool).run(client)


def commands_of(client, work):
    """How many commands the scripts make while `work` runs."""
    client.config_resetstat()
    work()
    stats = client.info("commandstats")
    return sum(each["calls"] for name, each in stats.items() if not name.startswith(("cmdstat_eval", "cmdstat_config")))
