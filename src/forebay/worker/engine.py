"""The parts of a running worker, started and stopped together."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any, ClassVar

from celery.worker import state as celery_state

from forebay.errors import ScriptFailed
from forebay.messages.parse import EnqueueSettings
from forebay.queue import consumer
from forebay.queue.connection import REDIS_ERRORS, connect, connect_async
from forebay.servers.attempts import Retrier
from forebay.session.heartbeat import Heartbeat, shared_settings, worker_report
from forebay.session.session import listen_for_wakes
from forebay.settings import Settings
from forebay.system.loop_thread import LoopThread
from forebay.task_context.job import RunningJob
from forebay.telemetry.metrics import Metrics
from forebay.worker.dispatcher import Dispatcher
from forebay.worker.gc_tuning import GcTuner
from forebay.worker.inbox import adopt_from
from forebay.worker.threads import Mailbox, TaskThreads
from forebay.worker.watchdog import Watchdog, named_task

logger = logging.getLogger(__name__)

_LEAVE_SECONDS = 2
_DRAIN_LOOK_SECONDS = 0.05
_BYTES_A_BATCH = 2**20
_SEND_THREADS = 8
_HELPER_THREADS = 32


class Engine:
    """Its methods are for the main thread. A process has one, as it has one set of Celery's worker state."""

    running: ClassVar["Engine | None"] = None
    has_crashed: ClassVar[bool] = False

    def __init__(self, app: Any, name: str, concurrency: int) -> None:
        self.settings: Settings = app.settings
        self._backend = app.backend
        self.mailbox = Mailbox()
        self.task_threads = TaskThreads()
        self.send_threads = TaskThreads(_SEND_THREADS)
        """For `submit`. In an outage of Redis sends wait, and must not take the threads of every `to_thread`."""
        self.jobs = LoopThread("forebay-jobs")
        self._result_ttl: int = app.backend.ttl
        self._has_news = threading.Event()
        self._consumers: dict[str, Callable[[RunningJob], None]] = {}
        self._services: list[asyncio.Task[None]] = []
        self._adopters: dict[str, list[asyncio.Task[None]]] = {}
        self.is_stopping = False
        self.jobs.submit(self._start(concurrency, app.metrics)).result()
        dispatcher, shared = self.dispatcher, shared_settings(self.settings)
        self._heartbeat = Heartbeat(
            self.settings,
            dispatcher.worker,
            lambda: worker_report(name, concurrency, dispatcher.queues, dispatcher.servers, dispatcher.rules, shared),
            self._has_news,
            _exit_for,
        )
        self._heartbeat.start()
        self._watchdog = Watchdog(self.jobs)
        self._watchdog.start()
        Engine.running = self

    @property
    def is_on_job_loop(self) -> bool:
        """For any thread."""
        return threading.get_ident() == self.jobs.thread_id

    def consume(self, queue: str, inboxes: Sequence[str], deliver: Callable[[RunningJob], None]) -> None:
        self._consumers[queue] = deliver
        self.jobs.call(self._set_queue, queue, inboxes)

    def stop_consuming(self, queue: str) -> None:
        if self._consumers.pop(queue, None):
            self.jobs.call(self._set_queue, queue, ())

    def end(self, job: RunningJob) -> None:
        self.jobs.call(self.dispatcher.end, job)

    def hand_back(self, job: RunningJob) -> None:
        self.jobs.call(self.dispatcher.hand_back, job)

    def stop(self, drain_seconds: float) -> None:
        """Claim no more, let running jobs finish for a while, and hand back the rest."""
        # A second signal calls this from inside the first call's wait.
        if self.is_stopping:
            return
        self.is_stopping = True
        for queue in list(self._consumers):
            self.stop_consuming(queue)
        deadline = time.monotonic() + (0 if self.has_crashed else drain_seconds)
        while self.dispatcher.held and time.monotonic() < deadline and celery_state.should_terminate is None:
            self.mailbox.empty(_DRAIN_LOOK_SECONDS)
        try:
            self.jobs.submit(self._leave()).result(_LEAVE_SECONDS)
        except (*REDIS_ERRORS, ScriptFailed):
            self._leave_without_the_loop()
        self._heartbeat.stop()
        self._watchdog.stop()
        self.jobs.stop()

    def _leave_without_the_loop(self) -> None:
        """A task may be blocking it. In a thread, so that a frozen Redis cannot hold up the exit."""

        def leave() -> None:
            with connect(self.settings.shared_redis_url) as client:
                consumer.leave(self.dispatcher.worker).run(client)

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
            self._result_ttl,
            self._post_to_main_thread,
            metrics,
            self._has_news.set,
            GcTuner(concurrency).count_ended,
            keeps_by_group=self._backend.keeps_by_group,
            on_crash=_exit_for,
        )
        self.retrier = Retrier(dispatcher.servers)
        self._services = [
            self._service(dispatcher.run()),
            self._service(dispatcher.servers.keep_fresh()),
            self._service(listen_for_wakes(self._client, dispatcher.worker, dispatcher.look_for_work)),
        ]
        if metrics:
            self._services.append(self._service(dispatcher.servers.keep_reading_load()))

    async def _leave(self) -> None:
        for service in self._services:
            service.cancel()
        await asyncio.wait(self._services)
        try:
            await self.dispatcher.leave()
        finally:
            await self.retrier.close()
            await self._client.aclose()

    def _set_queue(self, queue: str, inboxes: Sequence[str]) -> None:
        for adopter in self._adopters.pop(queue, ()):
            adopter.cancel()
        if inboxes:
            enqueue_settings = EnqueueSettings.of(self.settings)
            self._adopters[queue] = [
                self._service(adopt_from(self._client, inbox, queue, enqueue_settings, self._result_ttl))
                for inbox in inboxes
            ]
        self.dispatcher.queues = tuple(self._adopters)
        self.dispatcher.look_for_work()
        self._has_news.set()

    def _post_to_main_thread(self, jobs: list[RunningJob]) -> None:
        if urgent := [job for job in jobs if job.lease.lane == "critical"]:
            self.mailbox.put_first(self._deliver, urgent)
        for batch in _in_small_batches([job for job in jobs if job.lease.lane != "critical"]):
            self.mailbox.put(self._deliver, batch)

    def _deliver(self, jobs: list[RunningJob]) -> None:
        for job in jobs:
            # Celery takes a moment to act on a signal, and a claim may have been under way.
            if celery_state.should_stop is not None or job.is_closed:
                self.hand_back(job)
            elif job.lease.need.end_reason:
                self.task_threads.submit(self._propagate_to_canvas, job)
            else:
                self._consumers.get(job.lease.queue, self.hand_back)(job)

    def _propagate_to_canvas(self, job: RunningJob) -> None:
        from forebay.celery_app.canvas import propagate_to_canvas

        try:
            propagate_to_canvas(self._backend, job)
        except Exception:
            logger.exception("The chain, chord or errbacks of job %s could not be told of its end", job.lease.id)
        self.end(job)

    def _service(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        task.add_done_callback(_exit_if_crashed)
        return task


def _in_small_batches(jobs: list[RunningJob]) -> Iterator[list[RunningJob]]:
    """Decoding a large message takes the main thread milliseconds, and an urgent job can go between two batches."""
    batch, size = [], 0
    for job in jobs:
        batch.append(job)
        size += len(job.lease.message)
        if size >= _BYTES_A_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _exit_if_crashed(service: asyncio.Task[None]) -> None:
    """A worker that went on without one of its parts would hold its jobs for ever."""
    if not service.cancelled() and (error := service.exception()):
        _exit_for(error)


def _exit_for(error: BaseException) -> None:
    logger.critical("A part of the worker crashed, so the worker exits", exc_info=error)
    Engine.has_crashed = True
    # Celery passes the exit status on only from a warm shutdown.
    celery_state.should_stop = 1
