"""Waiting for results from any thread or event loop, over one subscription for the whole process."""

import asyncio
import logging
import math
import os
import queue
import threading
import time
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence, Set
from contextlib import contextmanager, suppress

from celery.exceptions import TimeoutError as CeleryTimeoutError

from forebay.queue.connection import REDIS_ERRORS, Redis, connect_async
from forebay.queue.producer import RESULTS_A_CALL, read_results
from forebay.queue.watcher import Listener, ResultWatcher, StreamWatcher
from forebay.system.aio import LoopThread

logger = logging.getLogger(__name__)

_TOO_SHORT_TO_SUBSCRIBE_SECONDS = 0.25
_RESTART_SECONDS = 5


class WaitTimeout(CeleryTimeoutError, TimeoutError):
    """A wait for a job timed out, and the job goes on. It can be caught as Celery's timeout or as Python's."""


def iter_states(
    url: str, client: Redis, unfinished: Set[str], timeout: float | None, interval: float
) -> Generator[tuple[str, bytes] | None, None, None]:
    """Yield each new state of the jobs, and None after each quiet `interval`.

    It stops at the timeout, or when the caller has taken every job out of `unfinished`.
    """
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    heard: queue.SimpleQueue[tuple[str, bytes]] = queue.SimpleQueue()
    job_ids = list(unfinished)
    # Otherwise all reading is left to the subscription's thread, so that a frozen Redis cannot outlast the timeout.
    if timeout is not None and timeout < _TOO_SHORT_TO_SUBSCRIBE_SECONDS:
        with suppress(*REDIS_ERRORS):
            unread = job_ids
            while unread:
                found = read_results(unread[:RESULTS_A_CALL], tells_expiry=True).run(client)
                for job_id, stored in zip(unread, found, strict=False):
                    if stored:
                        heard.put((job_id, stored))
                unread = unread[len(found) :]

    latest: dict[str, bytes] = {}
    with _watching(url, job_ids, lambda job_id, payload: heard.put((job_id, payload))):
        while unfinished:
            try:
                job_id, payload = heard.get(timeout=max(min(interval, deadline - time.monotonic()), 0))
            except queue.Empty:
                if time.monotonic() >= deadline:
                    return
                yield None
                continue
            if job_id in unfinished and latest.get(job_id) != payload:
                latest[job_id] = payload
                yield job_id, payload


async def aiter_states(url: str, job_id: str) -> AsyncGenerator[bytes, None]:
    """Yield each state of the job, for as long as the caller goes on."""
    loop = asyncio.get_running_loop()
    heard: asyncio.Queue[bytes] = asyncio.Queue()

    def listener(_: str, payload: bytes) -> None:
        # The caller's loop may have closed by the time that a late result is heard.
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(heard.put_nowait, payload)

    with _watching(url, [job_id], listener):
        while True:
            yield await heard.get()


class _Subscription:
    def __init__(self, url: str) -> None:
        self.thread = LoopThread("forebay-results")
        client = connect_async(url)
        self.watcher = ResultWatcher(client, tells_expiry=True)
        self.cues = StreamWatcher(client)
        for watcher in (self.watcher, self.cues):
            self.thread.keep_running(_run_for_ever(watcher))


async def _run_for_ever(watcher: ResultWatcher) -> None:
    """Run the watcher, and restart it after a crash, since every caller in the process would wait for ever."""
    while True:
        try:
            await watcher.run()
        except Exception:
            logger.critical("The watcher of results crashed, and is started again", exc_info=True)
        await asyncio.sleep(_RESTART_SECONDS)


# By process too, since a thread does not survive a fork. The parent's entry is kept, so that the child never
# closes a socket that the parent still uses.
_subscriptions: dict[tuple[int, str], _Subscription] = {}
_lock = threading.Lock()


def subscription_for(url: str) -> _Subscription:
    key = (os.getpid(), url)
    if key not in _subscriptions:
        with _lock:
            if key not in _subscriptions:
                _subscriptions[key] = _Subscription(url)
    return _subscriptions[key]


@contextmanager
def _watching(url: str, job_ids: Sequence[str], listener: Listener) -> Iterator[None]:
    subscription = subscription_for(url)
    subscription.thread.call(subscription.watcher.watch, job_ids, listener)
    try:
        yield
    finally:
        subscription.thread.call(subscription.watcher.unwatch, job_ids, listener)
