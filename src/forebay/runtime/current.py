"""The client of the task that is running."""

import asyncio
from collections.abc import Awaitable, Coroutine
from concurrent.futures import Future
from functools import cache
from typing import Any, Literal, overload

from forebay.client.blocking import BlockingCalls
from forebay.client.calls import Calls
from forebay.errors import ConfigurationError
from forebay.runtime.engine import Engine
from forebay.runtime.thread_run import ThreadRun, shielded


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
