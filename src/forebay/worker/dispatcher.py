"""The worker's conversation with the queue. Whatever has piled up goes in one call, so batches grow with the load."""

import asyncio
import logging
import math
import time
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

import redis

from forebay.errors import ScriptFailed
from forebay.messages.parse import EnqueueSettings
from forebay.protocol.routes import ROUTES
from forebay.queue import claiming, consumer, finishing
from forebay.queue.connection import RECONNECT_SECONDS, REDIS_ERRORS, AsyncRedis, OutageLog
from forebay.queue.records import Claim, JobCommit, Lease, Need, Retention, Rule, StreamSegment
from forebay.servers.pool import ServerPool, log_crash
from forebay.servers.routing import Router
from forebay.session.heartbeat import MOST_SCRIPT_FAILURES, hold_seconds
from forebay.session.limit_prober import LimitProber
from forebay.session.permits import PermitMetrics
from forebay.settings import Settings
from forebay.task_context.job import RunningJob
from forebay.telemetry.metrics import Metrics
from forebay.worker.permits import WorkerPermits
from forebay.worker.rules import ClaimRules
from forebay.worker.slots import Slots

logger = logging.getLogger(__name__)

_BACKSTOP_SECONDS = 1.0
"""An idle worker is woken by a message. It also looks this often, in case one was lost."""
_MOST_BYTES_A_CALL = 64 * 2**20


class Dispatcher:
    """Belongs to the job loop."""

    def __init__(
        self,
        settings: Settings,
        client: AsyncRedis,
        concurrency: int,
        result_ttl: int,
        deliver: Callable[[list[RunningJob]], None],
        metrics: Metrics | None,
        on_change: Callable[[], None] = lambda: None,
        count_ended: Callable[[int], None] = lambda _: None,
        *,
        keeps_by_group: bool = False,
        on_crash: Callable[[BaseException], None] = log_crash,
    ) -> None:
        """`on_change` is called when the worker has joined, and when a server's state or a rule changes.

        `count_ended` is given the size of each job that is no longer held.
        """
        self.worker = uuid.uuid4().hex
        self.queues: Collection[str] = ()
        self.held: dict[str, RunningJob] = {}
        """By token, from the claim until Redis has the job's ending."""
        self.timed_out_at = -math.inf
        """When Redis last left a call unanswered, on the monotonic clock."""
        self.slots = Slots(concurrency, settings.held_bytes, self.look_for_work)
        self._has_news = asyncio.Event()
        self._meter = PermitMetrics(metrics, lambda: self.servers)
        self.permits = WorkerPermits(
            self.slots,
            Router(settings.routing),
            EnqueueSettings.of(settings).sizer,
            self._meter,
            lambda urls: self.servers.pool_of(urls),
            self._has_news.set,
        )
        self.servers: ServerPool = ServerPool(
            settings,
            self.permits,
            share_models=self._remember_models,
            metrics=metrics,
            on_change=self._on_servers_change,
            on_crash=on_crash,
        )
        self._claim_rules = ClaimRules(self.servers, self.slots)
        self.rules: Mapping[Need, Rule] = {}
        """As of the latest claim. Safe to read from any thread."""
        self._prober = LimitProber(self.servers, client)
        self._count_ended = count_ended
        self._settings = settings
        self._client = client
        self._metrics = metrics
        self._result_ttl = result_ttl
        self._keeps_by_group = keeps_by_group
        self._deliver = deliver
        self._on_change = on_change
        self._loop = asyncio.get_running_loop()
        self._commits: list[JobCommit] = []
        self._notes: list[tuple[Lease, bytes]] = []
        self._segments: list[StreamSegment] = []
        self._step = 0
        self._has_joined = False
        self._should_claim = True
        self._is_limited = False
        """The last claim stopped for want of a slot or a permit, so each one that comes free is worth another."""
        self._timer: asyncio.TimerHandle | None = None

    def look_for_work(self) -> None:
        self._should_claim = True
        self._has_news.set()

    def end(self, job: RunningJob) -> None:
        """Close the job and send its ending. Only the first call counts."""
        if job.is_closed:
            return
        self._close(job)
        if any(sent.id == job.lease.id for sent in job.commit.jobs):
            job.outcome = "retried"
        elif job.outcome != "ignored" and not job.lease.need.end_reason:
            job.commit.outcome = job.outcome
        job.commit.is_a_child = job.depth > 0
        self._commits.append(job.commit)
        self._has_news.set()

    def add_segment(self, segment: StreamSegment) -> None:
        self._segments.append(segment)
        self._has_news.set()

    def hand_back(self, job: RunningJob) -> None:
        """Stop the job and return it to the queue, with no attempt spent."""
        if not job.is_closed:
            job.commit = JobCommit(job.lease, again_in_seconds=0)
            self.end(job)
            if job.interrupt:
                job.interrupt()

    def start_over(self, job: RunningJob) -> RunningJob:
        """Close the job, and return one that has the same lease and an empty ending. Its run can write no more."""
        self._close(job)
        self.held[job.lease.token] = fresh = RunningJob(job.lease, job.note)
        fresh.name, fresh.trace_id, fresh.depth = job.name, job.trace_id, job.depth
        return fresh

    async def run(self) -> None:
        outage = OutageLog(self._settings.shared_redis_url)
        script_failures = 0
        while True:
            self._has_news.clear()
            try:
                await self._exchange()
            except ScriptFailed:
                # It has been logged. Waiting does not mend one that comes again, and a supervisor notices an exit.
                self._has_joined, script_failures = False, script_failures + 1
                if script_failures == MOST_SCRIPT_FAILURES:
                    raise
                await asyncio.sleep(RECONNECT_SECONDS)
            except REDIS_ERRORS as error:
                # The script may or may not have run.
                self._has_joined = False
                if isinstance(error, redis.TimeoutError):
                    self.timed_out_at = time.monotonic()
                outage.failed(error)
                await asyncio.sleep(RECONNECT_SECONDS)
            else:
                outage.succeeded()
                script_failures = 0
                await self._has_news.wait()

    async def leave(self) -> None:
        """Once `run` has stopped: commit what has ended, and hand back the rest."""
        for job in list(self.held.values()):
            self.hand_back(job)
        with suppress(ScriptFailed):
            while self._commits:
                await self._finish()
        await consumer.leave(self.worker).send(self._client)

    def _close(self, job: RunningJob) -> None:
        job.close()
        self.permits.release_unused(job)
        self.slots.free(job)

    async def _exchange(self) -> None:
        frees_room = bool(self._commits or self.permits.to_release)
        if frees_room or self._notes or self._segments:
            await self._finish()
            self._should_claim |= self._is_limited and frees_room
        if not self._has_joined:
            await self._join()
        if self._should_claim or self.permits.to_ask:
            await self._claim()

    async def _finish(self) -> None:
        # Each stays on its list until Redis has answered, so a call that fails is sent again.
        commits, notes, releases = self._next_commits(), self._notes[:], self.permits.to_release[:]
        segments = self._segments[:]
        call = finishing.finish(
            self.worker,
            self._next_step(),
            commits=commits,
            releases=releases,
            notes=notes,
            segments=segments,
            ttl=self._result_ttl,
        )
        fenced = await call.send(self._client)
        del self._commits[: len(commits)], self._notes[: len(notes)], self.permits.to_release[: len(releases)]
        del self._segments[: len(segments)]
        for commit in commits:
            job = self.held.pop(commit.lease.token)
            self.servers.large_replies.urgent_work -= job.lease.lane == "critical"
            # Its traceback leads back to the job.
            job.error = None
            self._count_ended(len(job.lease.message))
            # The script wakes every worker but this one for the jobs that an ending adds.
            if commit.jobs or commit.chord_parts or job.will_run_again:
                self._should_claim = True
            if job.will_run_again or job.lease.need.end_reason:
                continue
            if commit.lease.token in fenced:
                logger.warning("Job %s was no longer this worker's, so this run of it is not recorded", job.lease.id)
            elif self._metrics:
                self._metrics.count_job(job.name, job.outcome)
        if self._commits:
            self._has_news.set()

    def _next_commits(self) -> list[JobCommit]:
        """Redis hangs up on a call of over a gigabyte, and would do so each time that it was sent again."""
        size = 0
        for count, commit in enumerate(self._commits, 1):
            size += commit.size
            if size > _MOST_BYTES_A_CALL:
                return self._commits[:count]
        return self._commits[:]

    async def _join(self) -> None:
        dead = self._settings.dead_letters
        call = consumer.join(
            self.worker,
            self._next_step(),
            hold_seconds=hold_seconds(self._settings),
            leases=self.held,
            permits=self.permits.held,
            retention=Retention(
                self._result_ttl, dead.keep_seconds, dead.max_jobs, dead.max_bytes, self._keeps_by_group
            ),
            settings=self._settings,
        )
        confirmed = await call.send(self._client)
        self._has_joined = self._should_claim = True
        self._on_change()
        self.permits.ask_again()
        lost = [job for token, job in self.held.items() if token not in confirmed and not job.is_closed]
        if lost:
            logger.warning("The leases of %d jobs lapsed. They are back in the queue, and are stopped here.", len(lost))
        for job in lost:
            self.hand_back(job)

    async def _claim(self) -> None:
        self._should_claim = False
        rules, self.rules = self.rules, self._claim_rules.current()
        if rules != self.rules:
            self._on_change()
        with self.slots.reserve(self.permits.waiting) as slots:
            asks, self.permits.to_ask = self.permits.to_ask, {}
            claim = await claiming.claim(
                self.worker,
                self._next_step(),
                queues=self.queues,
                slots=slots,
                rules=self.rules,
                asks=asks.values(),
                admission=self._settings.admission,
                server_weights=self.permits.router.weights,
                suspect_slot=self.slots.suspect_slot.before_claim(),
            ).send(self._client)
            if claim is None:
                self._has_joined = False
                self.look_for_work()
                return
            self._accept(claim)
        is_full = len(claim.leases) >= slots.tasks or sum(len(lease.message) for lease in claim.leases) >= slots.bytes
        self._is_limited = is_full or claim.starved or claim.is_short_of_memory or bool(claim.stranded)
        if self._timer:
            self._timer.cancel()
        wait = _BACKSTOP_SECONDS if claim.next_due_seconds is None else min(claim.next_due_seconds, _BACKSTOP_SECONDS)
        self._timer = self._loop.call_later(wait, self.look_for_work)

    def _accept(self, claim: Claim) -> None:
        self.permits.granted(claim.grants)
        self._prober.is_starved = claim.starved
        for grant in claim.grants.values():
            self._prober.notice(grant.server)
        self.slots.suspect_slot.after_claim()
        for token in claim.revoked:
            self._stop_revoked(self.held.get(token))
        jobs = [RunningJob(lease, self._note_from_any_thread) for lease in claim.leases]
        for job in jobs:
            self.held[job.lease.token] = job
            self.slots.take(job)
            self.servers.large_replies.urgent_work += job.lease.lane == "critical"
            if job.lease.is_suspect:
                self.slots.suspect_slot.take(job)
            if job.permit_at:
                self.permits.held.add(job.lease.token)
                self._prober.notice(job.permit_at)
            self._meter.count_lease(job.lease)
        if jobs:
            self._deliver(jobs)
        if claim.needs:
            self._claim_rules.learn(claim.needs)
            self.look_for_work()
        self._note_what_waits(claim)

    def _note_what_waits(self, claim: Claim) -> None:
        if claim.starved:
            self.servers.want_room()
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
        """Redis has stored its outcome already, and the fence will turn its ending away."""
        if job and not job.is_closed:
            job.outcome = "revoked"
            if self._metrics:
                self._metrics.count_job(job.name or "unknown", job.outcome)
            self.hand_back(job)

    def _on_servers_change(self) -> None:
        self.look_for_work()
        self._on_change()

    def _note_from_any_thread(self, lease: Lease, payload: bytes) -> None:
        self._notes.append((lease, payload))
        self._loop.call_soon_threadsafe(self._has_news.set)

    def _next_step(self) -> int:
        self._step += 1
        return self._step

    async def _remember_models(self, seen: Collection[str]) -> Collection[str]:
        # A job must not fail for an unknown model on a guess, so this waits for Redis.
        while True:
            try:
                return await consumer.share_models(seen).send(self._client)
            except REDIS_ERRORS:
                await asyncio.sleep(RECONNECT_SECONDS)
