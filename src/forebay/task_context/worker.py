"""The client of the task that is running."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from typing import Any, Literal, TypeVar, overload

from celery.exceptions import Reject

from forebay.client.blocking import BlockingCalls
from forebay.client.calls import Calls
from forebay.errors import ConfigurationError, RedisUnreachable
from forebay.queue.connection import RECONNECT_SECONDS, translated_errors
from forebay.task_context.job import current_job
from forebay.task_context.threads import ThreadRun, shielded
from forebay.worker.engine import Engine
from forebay.worker.threads import TaskThreads

T = TypeVar("T")


@overload
def current_client(*, blocking: Literal[True]) -> BlockingCalls: ...
@overload
def current_client(*, blocking: Literal[False] | None = None) -> Calls: ...
def current_client(*, blocking: bool | None = None) -> Calls | BlockingCalls:
    """The worker's client, whose calls take permits and wait out outages.

    Its calls are awaited in an `async def` task and block in a plain one. `blocking=True` says the latter to a
    type checker.
    """
    if Engine.running is None:
        raise ConfigurationError("current_client() works in a task that a worker runs. Elsewhere, use forebay.Client.")
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        loop = None
    if blocking and loop is Engine.running.jobs.loop:
        raise ConfigurationError("A blocking call in an `async def` task would stop every job. Await the call instead.")
    awaited, blocked = _clients(Engine.running)
    return blocked if (loop is None if blocking is None else blocking) else awaited


@cache
def _clients(engine: Engine) -> tuple[Calls, BlockingCalls]:
    def hop(call: Coroutine[Any, Any, Any]) -> Awaitable[Any]:
        # A plain task may run a loop of its own.
        return call if engine.is_on_job_loop else asyncio.wrap_future(_on_job_loop(engine, call))

    def block_on(call: Coroutine[Any, Any, Any]) -> Any:
        with shielded():
            return _on_job_loop(engine, call).result()

    calls = Calls(engine.retrier, hop)
    return calls, BlockingCalls(calls, block_on)


def _on_job_loop(engine: Engine, call: Coroutine[Any, Any, Any]) -> Future[Any]:
    """Start a thread's call so that interrupting the job cancels it, which frees its place at the server."""
    future = engine.jobs.submit(call)
    if run := ThreadRun.current.get():
        run.add_call(future)
    return future


@asynccontextmanager
async def slot_released() -> AsyncIterator[None]:
    engine = Engine.running
    if engine is None or current_job.get() is None:
        yield
    elif engine.is_on_job_loop:
        async with engine.dispatcher.permits.slot_released(for_outage=False):
            yield
    else:
        with _release_on_job_loop(engine) as has_slot:
            yield
        await asyncio.wrap_future(has_slot)


@contextmanager
def slot_released_blocking() -> Iterator[None]:
    engine = Engine.running
    if engine is None or current_job.get() is None:
        yield
        return
    if engine.is_on_job_loop:
        raise RuntimeError("get() in an `async def` task would stop every job, its own too. Use `await job.wait()`.")
    with TaskThreads.not_counting_this_thread():
        with _release_on_job_loop(engine) as has_slot:
            yield
        with shielded():
            has_slot.result()


@contextmanager
def _release_on_job_loop(engine: Engine) -> Iterator[Future[None]]:
    is_over: Future[None] = Future()

    async def rest() -> None:
        async with engine.dispatcher.permits.slot_released(for_outage=False):
            await asyncio.shield(asyncio.wrap_future(is_over))

    has_slot = engine.jobs.submit(rest())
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
    """In a job's thread, try until Redis answers. On a thread that all jobs share, have the job run again instead.

    Outside a job this only translates the errors. `call` has to be safe to repeat.
    """
    job = current_job.get()
    while True:
        try:
            with shielded(), translated_errors(url):
                return call()
        except RedisUnreachable as error:
            if job is None or job.is_closed:
                raise
            if threading.current_thread() is threading.main_thread() or (
                Engine.running and Engine.running.is_on_job_loop
            ):
                job.run_again(RECONNECT_SECONDS)
                raise Reject(error, requeue=True) from None
        time.sleep(RECONNECT_SECONDS)
