"""What a task has when it runs with no worker: in a direct call, in `apply` or in eager mode."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from forebay.errors import ConfigurationError
from forebay.settings import load_client_settings

if TYPE_CHECKING:
    from forebay.client.blocking import BlockingCalls, BlockingClient
    from forebay.client.calls import Calls

T = TypeVar("T")

GivenSettings = Callable[[], Mapping[str, Any]]
"""Returns the keywords with which the task's app was made."""

stand_in: dict[str, Any] = {}
"""Settings that win over an app's own while a test's mock runs, so that no request reaches a real server."""


class _Clients:
    """Makes a client at the first need, and so with the settings of that moment."""

    def __init__(self, given: GivenSettings) -> None:
        self._given = given
        self._client: BlockingClient | None = None
        self._lock = threading.Lock()

    def get(self, *, blocking: bool) -> "Calls | BlockingCalls":
        from forebay.client.blocking import BlockingClient, awaited_calls

        with self._lock:
            if self._client is None:
                settings = {**self._given(), **stand_in}
                if not load_client_settings(**settings).servers:
                    raise ConfigurationError(
                        "The task runs with no worker, and no inference server is set. In a test use the fixture "
                        "forebay_mock, and elsewhere set FOREBAY_SERVERS."
                    )
                self._client = BlockingClient(**settings)
        return self._client if blocking else awaited_calls(self._client)

    def close(self) -> None:
        if self._client:
            self._client.close()


class DirectRun(NamedTuple):
    clients: _Clients
    blocked_loop: asyncio.AbstractEventLoop | None
    """The loop from which a plain task was called. A worker would have given that task a thread with none."""

    def client(self, *, blocking: bool | None) -> "Calls | BlockingCalls":
        is_plain = running_loop() in (None, self.blocked_loop)
        return self.clients.get(blocking=is_plain if blocking is None else blocking)


direct_run: ContextVar[DirectRun | None] = ContextVar("forebay_direct_run", default=None)


@contextmanager
def running_directly(given: GivenSettings, *, is_async: bool = False) -> Iterator[None]:
    """Give a task's body a client for the length of the block. A task that it calls shares that one."""
    outer = direct_run.get()
    clients = outer.clients if outer else _Clients(given)
    token = direct_run.set(DirectRun(clients, None if is_async else running_loop()))
    try:
        yield
    finally:
        direct_run.reset(token)
        if not outer:
            clients.close()


async def awaited_directly(body: Coroutine[Any, Any, T], given: GivenSettings) -> T:
    with running_directly(given, is_async=True):
        return await body


def off_the_loop(context: Context, call: Callable[[], T]) -> T:
    """Make a blocking call that may start a loop of its own, on another thread if this one has a loop already."""
    if not running_loop():
        return context.run(call)
    with ThreadPoolExecutor(1, "forebay-direct") as thread:
        return thread.submit(context.run, call).result()


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
