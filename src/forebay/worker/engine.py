"""The parts of a running worker, started and stopped together."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, Protocol

from forebay.client.blocking import BlockingCalls
from forebay.client.calls import Calls
from forebay.errors import ScriptFailed
from forebay.messages.parse import EnqueueSettings
from forebay.queue import consumer
from forebay.queue.connection import REDIS_ERRORS, connect, connect_async
from forebay.queue.records import Retention
from forebay.queue.scripts import in_batches
from forebay.servers.attempts import Retrier
from forebay.servers.call import InferenceCall
from forebay.session.heartbeat import shared_settings, worker_report
from forebay.settings import Settings
from forebay.system.aio import LoopThread
from forebay.task_context.job import RunningJob
from forebay.task_context.threads import TaskThreads, shielded
from forebay.task_context.worker import WorkerHandle
from forebay.telemetry.metrics import Metrics
from forebay.worker.builtin_jobs import DocumentJobs, answer_job
from forebay.worker.dispatcher import Dispatcher
from forebay.worker.gc_tuning import GcTuner
from forebay.worker.inbox import adopt_from
from forebay.worker.mailbox import Mailbox
from forebay.worker.upkeep import Upkeep
from forebay.worker.watchdog import Watchdog, named_task

logger = logging.getLogger(__name__)

_LEAVE_SECONDS = 2
_DRAIN_POLL_SECONDS = 0.05
_BYTES_A_BATCH = 2**20
_SEND_THREADS = 8
_HELPER_THREADS = 32


class Host(Protocol):
    """What the engine needs from the Celery worker around it."""

    @property
    def is_stopping(self) -> bool: ...
    @property
    def is_terminating(self) -> bool: ...
    def exit_with_failure(self) -> None: ...
    def propagate_to_canvas(self, job: RunningJob) -> None: ...


class Engine(WorkerHandle):
    """Starts and stops the job loop, the dispatcher, the heartbeat and the threads of one worker.

    A process has one. Its methods are for the main thread, apart from the coroutines, which run on the job loop.
    """

    running: ClassVar["Engine | None"]

    def __init__(
        self, host: Host, settings: Settings, name: str, concurrency: int, retention: Retention, metrics: Metrics | None
    ) -> None:
        self.settings = settings
        self.is_stopping = False
        self.mailbox = Mailbox()
        self.shortcut: Callable[[list[RunningJob]], list[RunningJob]] | None = None
        """Starts on the job loop those of some new jobs that need no Celery, and returns the rest."""
        self.task_threads = TaskThreads()
        self.send_threads = TaskThreads(_SEND_THREADS)
        """These send the jobs of `submit`. In an outage of Redis sends wait, and must not use up the other threads."""
        self.jobs = LoopThread("forebay-jobs")
        self._host = host
        self._retention = retention
        self._has_crashed = False
        self._consumers: dict[str, Callable[[RunningJob], None]] = {}
        self._services: list[asyncio.Task[None]] = []
        self._adopters: dict[str, list[asyncio.Task[None]]] = {}
        self.jobs.submit(self._start(concurrency, metrics)).result()
        calls = Calls(self._retrier, self._await_on_job_loop)
        self.clients = calls, BlockingCalls(calls, self._block_on_job_loop)
        self._documents = DocumentJobs(settings, calls)
        dispatcher, shared = self.dispatcher, shared_settings(settings)
        self._heartbeat = dispatcher.start_heartbeat(
            lambda: worker_report(name, concurrency, dispatcher.queues, dispatcher.servers, dispatcher.rules, shared)
        )
        self._upkeep = Upkeep(settings.shared_redis_url, dispatcher.name, self._exit_for)
        self._upkeep.start()
        self._watchdog = Watchdog(self.jobs)
        self._watchdog.start()
        WorkerHandle.running = self

    def consume(self, queue: str, inboxes: Sequence[str], deliver: Callable[[RunningJob], None]) -> None:
        """Claim the queue's jobs for `deliver`, and adopt what plain Celery producers push to the `inboxes`."""
        self._consumers[queue] = deliver
        self.jobs.call(self._set_queue, queue, inboxes)

    def stop_consuming(self, queue: str) -> None:
        if self._consumers.pop(queue, None):
            self.jobs.call(self._set_queue, queue, ())

    def end(self, job: RunningJob) -> None:
        """Commit what the job has left behind, and free its slot."""
        self.jobs.call(self.dispatcher.end, job)

    def hand_back(self, job: RunningJob) -> None:
        """Stop the job and return it to the queue, with no attempt spent."""
        self.jobs.call(self.dispatcher.hand_back, job)

    def emit(self, job: RunningJob, event: bytes) -> None:
        """Add an event in JSON to the job's stream. Any thread may call this."""
        if self.is_on_job_loop:
            self.dispatcher.add_emitted(job, event)
        else:
            self.jobs.call(self.dispatcher.add_emitted, job, event)

    def slot_released(self) -> AbstractAsyncContextManager[None]:
        """Return a context, for the job loop, in which the current job gives up its slot."""
        return self.dispatcher.permits.slot_released(for_outage=False)

    async def answer(self, job: RunningJob, call: InferenceCall, *, is_verbatim: bool) -> dict[str, Any]:
        """Run the request of a built-in job. It raises Postponed if the job has to go back to the queue."""
        return await answer_job(self._retrier, self.dispatcher.add_segment, job, call, is_verbatim=is_verbatim)

    async def extract(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Read the document of one job of `forebay extract`."""
        return await self._documents.read(fields)

    def stop(self, drain_seconds: float) -> None:
        """Claim no more, let running jobs finish for a while, and hand back the rest."""
        # A second signal calls this from inside the first call's wait.
        if self.is_stopping:
            return
        self.is_stopping = True
        self._upkeep.stop()
        for queue in list(self._consumers):
            self.stop_consuming(queue)
        deadline = time.monotonic() + (0 if self._has_crashed else drain_seconds)
        while self.dispatcher.held and time.monotonic() < deadline and not self._host.is_terminating:
            self.mailbox.empty(_DRAIN_POLL_SECONDS)
        try:
            self.jobs.submit(self._leave()).result(_LEAVE_SECONDS)
        except (*REDIS_ERRORS, ScriptFailed):
            self._leave_without_the_loop()
        self._heartbeat.stop()
        self._watchdog.stop()
        self.jobs.stop()

    def _leave_without_the_loop(self) -> None:
        """Leave the queue from a new thread, since a task may be blocking the loop and Redis may be frozen."""

        def leave() -> None:
            with connect(self.settings.shared_redis_url) as client:
                consumer.leave(self.dispatcher.name).run(client)

        try:
            self.task_threads.submit(leave).result(_LEAVE_SECONDS)
        except (*REDIS_ERRORS, ScriptFailed):
            logger.warning("Could not hand the running jobs back. They return to the queue when their leases lapse.")

    async def _start(self, concurrency: int, metrics: Metrics | None) -> None:
        self.jobs.loop.set_task_factory(named_task)
        self.jobs.loop.set_default_executor(TaskThreads(_HELPER_THREADS))
        self._client = connect_async(self.settings.shared_redis_url)
        self.dispatcher = dispatcher = Dispatcher(
            self.settings,
            self._client,
            concurrency,
            self._retention,
            self._start_jobs,
            metrics,
            GcTuner(concurrency).count_ended,
            self._exit_for,
        )
        self._retrier = Retrier(dispatcher.servers)
        self._services = list(map(self._service, dispatcher.services()))
        if metrics:
            self._services.append(self._service(dispatcher.servers.keep_reading_load()))

    async def _leave(self) -> None:
        for service in self._services:
            service.cancel()
        await asyncio.wait(self._services)
        try:
            await self.dispatcher.leave()
        finally:
            await self._retrier.close()
            await self._client.aclose()

    def _set_queue(self, queue: str, inboxes: Sequence[str]) -> None:
        for adopter in self._adopters.pop(queue, ()):
            adopter.cancel()
        if inboxes:
            enqueue_settings = EnqueueSettings.of(self.settings)
            self._adopters[queue] = [
                self._service(adopt_from(self._client, inbox, queue, enqueue_settings, self._retention.results))
                for inbox in inboxes
            ]
        self.dispatcher.queues = tuple(self._adopters)
        self.dispatcher.look_for_work()
        self.dispatcher.report_is_stale.set()

    def _start_jobs(self, jobs: list[RunningJob]) -> None:
        is_open = (
            self.shortcut and not self._host.is_stopping and {job.lease.queue for job in jobs} <= self._consumers.keys()
        )
        self._post_to_main_thread(self.shortcut(jobs) if self.shortcut and is_open else jobs)

    def _post_to_main_thread(self, jobs: list[RunningJob]) -> None:
        if urgent := [job for job in jobs if job.lease.lane == "critical"]:
            self.mailbox.put_first(self._deliver, urgent)
        others = (job for job in jobs if job.lease.lane != "critical")
        # Decoding a large message takes the main thread milliseconds, and an urgent job can go between two batches.
        for batch in in_batches(others, lambda job: len(job.lease.message), _BYTES_A_BATCH):
            self.mailbox.put(self._deliver, batch)

    def _deliver(self, jobs: list[RunningJob]) -> None:
        for job in jobs:
            # Celery takes a moment to act on a signal, and a claim may have been under way.
            if self._host.is_stopping or job.is_closed:
                self.hand_back(job)
            elif job.lease.need.end_reason:
                self.task_threads.submit(self._propagate_to_canvas, job)
            else:
                self._consumers.get(job.lease.queue, self.hand_back)(job)

    def _propagate_to_canvas(self, job: RunningJob) -> None:
        try:
            self._host.propagate_to_canvas(job)
        except Exception:
            logger.exception("The chain, chord or errbacks of job %s could not be told of its end", job.lease.id)
        self.end(job)

    def _service(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(self._exit_if_crashed)
        return task

    def _exit_if_crashed(self, service: asyncio.Task[None]) -> None:
        if not service.cancelled() and (error := service.exception()):
            self._exit_for(error)

    def _exit_for(self, error: BaseException) -> None:
        """Shut the worker down, since one that went on without one of its parts would hold its jobs for ever."""
        logger.critical("A part of the worker crashed, so the worker exits", exc_info=error)
        self._has_crashed = True
        self._host.exit_with_failure()

    def _await_on_job_loop(self, work: Coroutine[Any, Any, Any]) -> Awaitable[Any]:
        # A plain task may run a loop of its own.
        return work if self.is_on_job_loop else asyncio.wrap_future(self.start_on_job_loop(work))

    def _block_on_job_loop(self, work: Coroutine[Any, Any, Any]) -> Any:
        with shielded():
            return self.start_on_job_loop(work).result()
