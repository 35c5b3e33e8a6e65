"""What a task can ask of the worker that runs it: a client, giving up its slot, and waiting for Redis."""

import asyncio
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeVar, overload

import redis
from celery.exceptions import Reject

from forebay.errors import ConfigurationError, RedisUnreachable
from forebay.queue.connection import RECONNECT_SECONDS, translated_errors
from forebay.queue.outages import wait_for_redis_blocking
from forebay.system.aio import LoopThread
from forebay.task_context.direct import direct_run, running_loop
from forebay.task_context.job import RunningJob, current_job
from forebay.task_context.threads import TaskThreads, ThreadRun, shielded

if TYPE_CHECKING:
    from forebay.client.blocking import BlockingCalls
    from forebay.client.calls import Calls
    from forebay.servers.call import InferenceCall

T = TypeVar("T")


class WorkerHandle(ABC):
    """All that tasks and the transport know of a worker. `worker.engine.Engine` implements it and documents it."""

    running: ClassVar["WorkerHandle | None"] = None
    """The worker of this process. It is None in a producer."""

    jobs: LoopThread
    send_threads: TaskThreads
    clients: "tuple[Calls, BlockingCalls]"
    jobs_shown: Callable[[], AbstractContextManager[None]] = nullcontext
    """Makes a context in which Celery's list of active jobs also has those that run without it."""

    @property
    def is_on_job_loop(self) -> bool:
        return threading.get_ident() == self.jobs.thread_id

    def start_on_job_loop(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Start a coroutine for a task's thread. Interrupting the job cancels it, which closes its request."""
        future = self.jobs.submit(work)
        if run := ThreadRun.current.get():
            run.add_call(future)
        return future

    @abstractmethod
    def consume(self, queue: str, inboxes: Sequence[str], deliver: Callable[[RunningJob], None]) -> None: ...
    @abstractmethod
    def stop_consuming(self, queue: str) -> None: ...
    @abstractmethod
    def end(self, job: RunningJob) -> None: ...
    @abstractmethod
    def hand_back(self, job: RunningJob) -> None: ...
    @abstractmethod
    def emit(self, job: RunningJob, event: bytes) -> None: ...
    @abstractmethod
    def slot_released(self) -> AbstractAsyncContextManager[None]: ...
    @abstractmethod
    async def answer(self, job: RunningJob, call: "InferenceCall", *, is_verbatim: bool) -> dict[str, Any]: ...
    @abstractmethod
    async def extract(self, fields: dict[str, Any]) -> dict[str, Any]: ...


@overload
def current_client(*, blocking: Literal[True]) -> "BlockingCalls": ...
@overload
def current_client(*, blocking: Literal[False] | None = None) -> "Calls": ...
def current_client(*, blocking: bool | None = None) -> "Calls | BlockingCalls":
    """Return the worker's client, whose calls take permits and wait out outages.

    Its calls are awaited in an `async def` task and block in a plain one. `blocking=True` says the latter to a
    type checker. A task that runs with no worker gets a client that calls the servers directly.
    """
    if (worker := WorkerHandle.running) is None:
        if run := direct_run.get():
            return run.client(blocking=blocking)
        raise ConfigurationError("current_client() works inside a task. Elsewhere, use forebay.Client.")
    loop = running_loop()
    if blocking and loop is worker.jobs.loop:
        raise ConfigurationError("A blocking call in an `async def` task would stop every job. Await the call instead.")
    awaited, blocked = worker.clients
    return blocked if (loop is None if blocking is None else blocking) else awaited


@asynccontextmanager
async def slot_released() -> AsyncIterator[None]:
    """Let another job use the current job's slot for the length of the block. Outside a job it does nothing."""
    worker = WorkerHandle.running
    if worker is None or current_job.get() is None:
        yield
    elif worker.is_on_job_loop:
        async with worker.slot_released():
            yield
    else:
        with _release_on_job_loop(worker) as has_slot:
            yield
        await asyncio.wrap_future(has_slot)


@contextmanager
def slot_released_blocking() -> Iterator[None]:
    """Do what `slot_released` does, for a task that blocks its thread while it waits."""
    worker = WorkerHandle.running
    if worker is None or current_job.get() is None:
        yield
        return
    if worker.is_on_job_loop:
        raise RuntimeError("get() in an `async def` task would stop every job, its own too. Use `await job.wait()`.")
    with TaskThreads.not_counting_this_thread():
        with _release_on_job_loop(worker) as has_slot:
            yield
        with shielded():
            has_slot.result()


@contextmanager
def _release_on_job_loop(worker: WorkerHandle) -> Iterator[Future[None]]:
    """Release the slot from another thread. The future that it yields is done when the job has a slot again."""
    is_over: Future[None] = Future()

    async def wait_without_slot() -> None:
        async with worker.slot_released():
            await asyncio.shield(asyncio.wrap_future(is_over))

    has_slot = worker.jobs.submit(wait_without_slot())
    try:
        yield has_slot
    except BaseException:
        has_slot.cancel()
        raise
    finally:
        is_over.set_result(None)
    if run := ThreadRun.current.get():
        run.add_call(has_slot)


def retry_while_redis_is_down(url: str, call: Callable[[], T]) -> T:
    """Make a call to Redis so that an outage does not fail the current job. `call` has to be safe to repeat.

    A job that has a thread to itself waits there. One on a thread that all jobs share is put back to run again.
    Outside a job, this raises RedisUnreachable at once.
    """
    job, worker = current_job.get(), WorkerHandle.running

    def attempt() -> T:
        try:
            with shielded(), translated_errors(url):
                return call()
        except RedisUnreachable as error:
            if job is None or job.is_closed:
                raise
            if threading.current_thread() is threading.main_thread() or (worker and worker.is_on_job_loop):
                job.run_again(RECONNECT_SECONDS)
                raise Reject(error, requeue=True) from None
            raise redis.ConnectionError from None

    return wait_for_redis_blocking(attempt, retry_on=(redis.ConnectionError,))
