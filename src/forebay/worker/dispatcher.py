"""The worker's session with the queue, which claims jobs as well as permits and commits their outcomes."""

import logging
import time
import uuid
from collections.abc import Callable, Collection, Mapping

from forebay.protocol.routes import ROUTES
from forebay.queue.connection import AsyncRedis
from forebay.queue.records import Claim, JobCommit, Lease, Need, Retention, Rule, StreamSegment
from forebay.queue.scripts import in_batches
from forebay.servers.pool import log_crash
from forebay.session.session import Finish, Session
from forebay.settings import Settings
from forebay.task_context.job import RunningJob
from forebay.telemetry.metrics import Metrics
from forebay.worker.emitted import EmittedChunks
from forebay.worker.permits import WorkerPermits
from forebay.worker.rules import ClaimRules
from forebay.worker.slots import Slots

logger = logging.getLogger(__name__)

_MOST_BYTES_A_CALL = 64 * 2**20
"""Redis hangs up on a call of over a gigabyte, and would do so each time that it was sent again."""


class Dispatcher(Session):
    """Holds each job from its claim until Redis has its commit. It belongs to the job loop."""

    permits: WorkerPermits

    def __init__(
        self,
        settings: Settings,
        client: AsyncRedis,
        concurrency: int,
        retention: Retention,
        deliver: Callable[[list[RunningJob]], None],
        metrics: Metrics | None = None,
        count_ended: Callable[[int], None] = lambda _: None,
        on_crash: Callable[[BaseException], None] = log_crash,
    ) -> None:
        """`deliver` gets the jobs of each claim, and `count_ended` the size of each job that is no longer held."""
        self.slots = Slots(concurrency, settings.held_bytes, self.look_for_work)
        super().__init__(uuid.uuid4().hex, settings, client, WorkerPermits(settings, metrics, self.slots), on_crash)
        self.queues: Collection[str] = ()
        self.held: dict[str, RunningJob] = {}
        """The jobs that this worker holds, by the tokens of their leases."""
        self.rules: Mapping[Need, Rule] = {}
        """The rules that went with the latest claim. Any thread may read them."""
        self._claim_rules = ClaimRules(self.servers, self.slots)
        self._retention = retention
        self._deliver = deliver
        self._metrics = metrics
        self._count_ended = count_ended
        self._commits: list[JobCommit] = []
        self._notes: list[tuple[Lease, bytes]] = []
        self._segments: list[StreamSegment] = []
        self._emitted = EmittedChunks(self._segments.append)
        self._should_claim = True
        self._last_leased = 1
        self._is_limited = False
        """The last claim stopped for want of a slot or a permit, so each one that comes free is worth a new claim."""

    def look_for_work(self) -> None:
        self._should_claim = True
        super().look_for_work()

    def end(self, job: RunningJob) -> None:
        """Close the job and send its commit. Only the first call counts."""
        if job.is_closed:
            return
        self._close(job)
        if any(sent.id == job.lease.id for sent in job.commit.jobs):
            job.outcome = "retried"
        elif job.outcome != "ignored" and not job.lease.need.end_reason:
            job.commit.outcome = job.outcome
        self._emitted.end(job)
        job.commit.is_a_child = job.depth > 0
        self._commits.append(job.commit)
        self._has_news.set_after_work(0 if job.lease.lane == "critical" else time.monotonic() - job.claimed_at)

    def add_segment(self, segment: StreamSegment) -> None:
        self._segments.append(segment)
        self._has_news.set()

    def add_emitted(self, job: RunningJob, event: bytes) -> None:
        self._emitted.add(job, event)
        self._has_news.set()

    def hand_back(self, job: RunningJob) -> None:
        """Stop the job and return it to the queue, with no attempt spent."""
        if not job.is_closed:
            job.commit = JobCommit(job.lease, again_in_seconds=0)
            self.end(job)
            if job.interrupt:
                job.interrupt()

    def start_over(self, job: RunningJob) -> RunningJob:
        """Close the job, and return a new one with the same lease and an empty commit. The old run can write no
        more."""
        self._close(job)
        self.held[job.lease.token] = fresh = RunningJob(job.lease, job.note)
        fresh.name, fresh.trace_id, fresh.depth = job.name, job.trace_id, job.depth
        return fresh

    async def leave(self) -> None:
        for job in list(self.held.values()):
            self.hand_back(job)
        await super().leave()

    def _close(self, job: RunningJob) -> None:
        job.close()
        self.permits.release_unused(job)
        self.slots.free(job)

    def _has_finished_work(self) -> bool:
        return bool(self._commits or self._notes or self._segments or self._emitted or self.permits.to_release)

    def _wants_to_claim(self) -> bool:
        return self._should_claim or bool(self.permits.to_ask)

    async def _join(self) -> None:
        confirmed = await self._send_join(leases=self.held, retention=self._retention, settings=self._settings)
        self._should_claim = True
        lost = [job for token, job in self.held.items() if token not in confirmed and not job.is_closed]
        if lost:
            logger.warning("The leases of %d jobs lapsed. They are back in the queue, and are stopped here.", len(lost))
        for job in lost:
            self.hand_back(job)

    async def _claim(self, finish: Finish | None) -> None:
        self._should_claim = False
        rules = self._claim_rules.current()
        if rules.by_need is not self.rules:
            self.rules = rules.by_need
            self.report_is_stale.set()
        about = {"queues": self.queues, "rules": rules.text, "looks_at_all": rules.looks_at_all}
        with self.slots.reserve(self.permits.waiting) as slots:
            suspect = self.slots.suspect_slot.before_claim()
            claim = await self._send_claim(finish, slots, suspect_slot=suspect, expected=self._last_leased, **about)
            if claim is None:
                return
            self._accept(claim)
        self._last_leased = len(claim.leases)
        is_full = len(claim.leases) >= slots.tasks or sum(len(lease.message) for lease in claim.leases) >= slots.bytes
        self._is_limited = is_full or claim.starved or claim.is_short_of_memory or bool(claim.stranded)

    def _next_finish(self) -> Finish:
        commits = next(in_batches(self._commits, lambda commit: commit.size, _MOST_BYTES_A_CALL), [])
        self._emitted.flush()
        notes, segments = self._notes[:], self._segments[:]
        # The script wakes every worker but this one for the jobs that a commit adds.
        adds_jobs = any(each.jobs or each.chord_parts or each.again_in_seconds is not None for each in commits)
        self._should_claim |= adds_jobs or (self._is_limited and bool(commits or self.permits.to_release))
        finish = self._finish_with(self._retention.results, commits=commits, notes=notes, segments=segments)

        def on_answer(fenced: set[str]) -> None:
            # Each stays on its list until Redis has answered, so a call that fails is sent again.
            finish.on_answer(fenced)
            del self._commits[: len(commits)], self._notes[: len(notes)], self._segments[: len(segments)]
            for commit in commits:
                self._forget(self.held.pop(commit.lease.token), was_fenced=commit.lease.token in fenced)
            if self._commits:
                self._has_news.set()

        return Finish(finish.call, on_answer)

    def _on_servers_change(self) -> None:
        self._claim_rules.forget_servers()
        super()._on_servers_change()

    def _forget(self, job: RunningJob, *, was_fenced: bool) -> None:
        """Count and let go of a job whose commit Redis has answered."""
        self.servers.large_replies.urgent_work -= job.lease.lane == "critical"
        # Its traceback refers to the job, and the cycle would keep both in memory.
        job.error = job.earlier_run = None
        self._count_ended(len(job.lease.message))
        if job.will_run_again or job.lease.need.end_reason:
            return
        if was_fenced:
            logger.warning("Job %s was no longer this worker's, so this run of it is not recorded", job.lease.id)
        elif self._metrics:
            self._metrics.count_job(job.name, job.outcome)

    def _accept(self, claim: Claim) -> None:
        self.slots.suspect_slot.after_claim()
        for token in claim.revoked:
            self._stop_revoked(self.held.get(token))
        jobs = [RunningJob(lease, self._note_from_any_thread) for lease in claim.leases]
        for job in jobs:
            lease = job.lease
            self.held[lease.token] = job
            self.slots.take(job)
            self.servers.large_replies.urgent_work += lease.lane == "critical"
            if lease.is_suspect:
                self.slots.suspect_slot.take(job)
            if job.permit_at:
                self.permits.held.add(lease.token)
                self._prober.notice(job.permit_at)
            # The wait of a job that comes back after a failed attempt has been counted already.
            if self._metrics and not (lease.need.is_always_met or lease.attempts):
                kind, model = lease.need.kind, lease.need.name
                self.permits.count_wait(lease.lane, kind, model, lease.waited_seconds, is_bypass=lease.is_bypass)
        if jobs:
            self._deliver(jobs)
        if claim.needs:
            self._claim_rules.learn(claim.needs)
            self.look_for_work()
        self._note_what_waits(claim)

    def _note_what_waits(self, claim: Claim) -> None:
        for need in claim.stranded:
            if need.kind in ROUTES:
                self.servers.want(ROUTES[need.kind], need.name)
        for need in claim.urgent:
            self.servers.hurry(ROUTES.get(need.kind), need.name)
        if claim.is_short_of_memory:
            self.servers.throttled_log.warn(
                "Redis is near its maxmemory, so jobs below the critical lane wait for room"
            )

    def _stop_revoked(self, job: RunningJob | None) -> None:
        """Stop a revoked job. Redis has stored its outcome already, and will turn its commit away."""
        if job and not job.is_closed:
            job.outcome = "revoked"
            if self._metrics:
                self._metrics.count_job(job.name or "unknown", job.outcome)
            self.hand_back(job)

    def _note_from_any_thread(self, lease: Lease, payload: bytes) -> None:
        self._notes.append((lease, payload))
        self._loop.call_soon_threadsafe(self._has_news.set)
