"""The queue as plain Python: what the scripts are meant to do, with no Redis and no regard for speed."""

from collections import Counter
from dataclasses import dataclass

from forebay.queue.records import NewJob
from forebay.settings import LANES


@dataclass
class Job:
    new: NewJob
    sequence: int
    stage: str
    attempts: int = 0
    deaths: int = 0
    end_reason: str | None = None
    worker: str | None = None
    token: str | None = None

    @property
    def is_suspect(self):
        return self.deaths >= 2

    @property
    def needs_server(self):
        return not self.end_reason and not self.new.need.is_task

    @property
    def line(self):
        return self.new.lane, self.new.tenant, self.end_reason or self.new.need, self.is_suspect


class Model:
    def __init__(self, servers, cap):
        self.servers, self.cap = servers, cap
        self.jobs = {}
        self.outcomes = {}
        self.digests = {}
        self.letters = []
        self.permits = {}
        """By worker and token: the server, and whether it is a suspect's."""
        self.suspect_slots = {}
        self.is_paused = False
        self.admitted = 0

    def ids(self, stage):
        return sorted(job_id for job_id, job in self.jobs.items() if job.stage == stage)

    def stock(self):
        return Counter(server for server, _ in self.permits.values())

    def submit(self, new):
        if new.digest and self.digests.get(new.id, new.digest) != new.digest:
            return "conflict"
        if new.id in self.jobs or (new.digest and new.id in self.digests):
            return "duplicate"
        tells_followers = self.outcomes.get(new.id) == "REVOKED" and "revoked" in new.followers
        if new.id in self.outcomes and not tells_followers:
            return "duplicate"
        if new.digest:
            self.digests[new.id] = new.digest
        self.admitted += 1
        stage = "delayed" if new.delay_seconds and not tells_followers else "waiting"
        self.jobs[new.id] = Job(new, self.admitted, stage, end_reason="revoked" if tells_followers else None)
        return "accepted"

    def open_servers(self, job):
        watched = {server for server, is_suspects in self.permits.values() if is_suspects and job.is_suspect}
        return [server for server in self.servers if self.stock()[server] < self.cap and server not in watched]

    def claimable(self, worker):
        """Those that may go next. Which need and which tenant has the turn is left open."""
        able = [
            job
            for job in self.jobs.values()
            if job.stage == "waiting"
            and not self.is_paused
            and not (job.is_suspect and self.suspect_slots.get(worker))
            and (not job.needs_server or self.open_servers(job))
        ]
        lane = min((job.new.lane for job in able), key=LANES.index, default=None)
        return {
            job.new.id
            for job in able
            if job.new.lane == lane and job.sequence == min(other.sequence for other in able if other.line == job.line)
        }

    def lease(self, worker, job_id, token, server):
        job = self.jobs[job_id]
        job.stage, job.worker, job.token = "running", worker, token
        if server:
            self.permits[worker, token] = server, job.is_suspect
        if job.is_suspect:
            self.suspect_slots[worker] = token

    def holds(self, worker, job_id, token):
        job = self.jobs.get(job_id)
        return job is not None and (job.stage, job.worker, job.token) == ("running", worker, token)

    def release(self, worker, token):
        self.permits.pop((worker, token), None)
        if self.suspect_slots.get(worker) == token:
            del self.suspect_slots[worker]

    def end(self, job_id, outcome, has_letter=False):
        del self.jobs[job_id]
        self.outcomes.setdefault(job_id, outcome)
        if has_letter:
            self.letters.append(job_id)

    def put_back(self, job_id, is_delayed, attempt_spent, server_died):
        job = self.jobs[job_id]
        job.stage = "delayed" if is_delayed else "waiting"
        job.attempts += attempt_spent
        job.deaths += server_died

    def lose_worker(self, worker, counts_death):
        for job_id, job in list(self.jobs.items()):
            if (job.stage, job.worker) != ("running", worker):
                continue
            job.stage = "waiting"
            job.deaths += counts_death and (not job.is_suspect or self.suspect_slots.get(worker) == job.token)
            if counts_death and job.deaths >= 4 and job.end_reason:
                del self.jobs[job_id]
            elif counts_death and job.deaths >= 4:
                self.letters.append(job_id)
                self._settle(job_id, "killed", "FAILURE")
        self.permits = {key: permit for key, permit in self.permits.items() if key[0] != worker}
        self.suspect_slots.pop(worker, None)

    def revoke(self, job_id):
        if job_id in self.outcomes:
            return "ended"
        if job_id not in self.jobs:
            self.outcomes[job_id] = "REVOKED"
            return "unknown"
        stage = self.jobs[job_id].stage
        self._settle(job_id, "revoked", "REVOKED")
        return stage

    def purge(self, tenant):
        doomed = [
            job_id
            for job_id, job in self.jobs.items()
            if job.stage != "running" and job.new.tenant == tenant and not job.end_reason
        ]
        for job_id in doomed:
            self._settle(job_id, "revoked", "REVOKED")
        return len(doomed)

    def _settle(self, job_id, end_reason, outcome):
        job = self.jobs[job_id]
        self.outcomes[job_id] = outcome
        if end_reason in job.new.followers:
            job.stage, job.end_reason, job.deaths = "waiting", end_reason, 0
        else:
            del self.jobs[job_id]
