"""A task that waits for another job frees its slot meanwhile, from whichever thread or loop it waits."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager

from forebay.runtime.engine import Engine
from forebay.runtime.held import current_job
from forebay.runtime.thread_run import ThreadRun, shielded
from forebay.runtime.threads import TaskThreads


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
