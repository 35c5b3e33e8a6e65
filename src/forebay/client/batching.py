"""Sends many requests at once: `many` with a bound on how many are open, and `Batcher` in timed groups."""

import asyncio
import math
import uuid
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractContextManager
from typing import Any, Self, TypeVar

from forebay.errors import ConfigurationError, InferenceError, InvalidBatchConfig, WaitQueueFull
from forebay.telemetry import tracing

T = TypeVar("T")
R = TypeVar("R")

Prepare = Callable[[Any, dict[str, Any], bool], Callable[[], Awaitable[Any]]]
"""Checks a request, given its fields and whether it is urgent, and returns the function that sends it."""
_Send = Callable[[], Awaitable[Any]]


async def map_concurrently(
    call: Callable[[T], Awaitable[R]], items: Iterable[T], concurrency: int
) -> list[R | InferenceError]:
    """Call `call` on each item, and return the results in order, with its error in the place of each that fails."""
    results: list[Any] = list(items)
    turns = iter(range(len(results)))

    async def work() -> None:
        for index in turns:
            try:
                results[index] = await call(results[index])
            except InferenceError as error:
                # Its traceback would keep the request alive.
                results[index] = error.with_traceback(None)

    with batch_span(len(results)) as attributes:
        workers = [asyncio.create_task(work()) for _ in range(min(concurrency, len(results)))]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        attributes["failed"] = sum(isinstance(result, InferenceError) for result in results)
    return results


def batch_span(size: int) -> AbstractContextManager[dict[str, Any]]:
    return tracing.span("vllm.batch", batch_size=size, batch_id=uuid.uuid4().hex)


def check_counts(**counts: Any) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise InvalidBatchConfig(f"{name} is a whole number of at least 1, not {count!r}")


class Batcher:
    """Holds requests until enough have come or a time has passed, and then sends them. It belongs to one loop."""

    def __init__(
        self,
        prepare: Prepare,
        max_batch_size: int,
        batch_timeout_seconds: float,
        max_queue_depth: int,
        max_concurrent_batches: int,
    ) -> None:
        check_counts(
            max_batch_size=max_batch_size,
            max_queue_depth=max_queue_depth,
            max_concurrent_batches=max_concurrent_batches,
        )
        if not isinstance(batch_timeout_seconds, int | float) or not 0 <= batch_timeout_seconds < math.inf:
            raise InvalidBatchConfig(f"batch_timeout_seconds is 0 or more, not {batch_timeout_seconds!r}")
        self._prepare = prepare
        self._size = max_batch_size
        self._timeout = batch_timeout_seconds
        self._most_waiting = max_queue_depth
        self._most_batches = max_concurrent_batches
        self._waiting: OrderedDict[asyncio.Future[Any], tuple[_Send, float]] = OrderedDict()
        """For each waiting reply, the function that sends its request and the time at which it is due."""
        self._batches: set[asyncio.Task[None]] = set()
        self._unanswered: set[asyncio.Future[Any]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    @property
    def queue_depth(self) -> int:
        """How many requests have not been sent yet."""
        return len(self._waiting)

    def submit(self, request: Any = None, /, *, urgent: bool = False, **fields: Any) -> asyncio.Future[Any]:
        """Add a request, and return a future for its reply. An urgent one goes at once, past every bound here."""
        if self._is_closed:
            raise ConfigurationError("The batcher is closed")
        if not urgent and len(self._waiting) >= self._most_waiting:
            raise WaitQueueFull(f"{len(self._waiting):,} requests wait already, which is max_queue_depth")
        send = self._prepare(request, fields, urgent)
        loop = asyncio.get_running_loop()
        reply = asyncio.ensure_future(send()) if urgent else loop.create_future()
        self._unanswered.add(reply)
        reply.add_done_callback(self._unanswered.discard)
        if not urgent:
            self._waiting[reply] = (send, loop.time() + self._timeout)
            reply.add_done_callback(lambda _: self._waiting.pop(reply, None))
            self._send_what_is_due()
        return reply

    async def flush(self) -> None:
        """Hold nothing back, and return when all that was submitted so far has its reply or its error."""
        self._waiting = OrderedDict((reply, (send, -math.inf)) for reply, (send, _) in self._waiting.items())
        self._send_what_is_due()
        if self._unanswered:
            await asyncio.wait(self._unanswered)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Wait for all that was submitted to be answered, unless the block was cancelled."""
        self._is_closed = True
        try:
            if kind is None or issubclass(kind, Exception):
                await self.flush()
        finally:
            self._waiting.clear()
            for reply in self._unanswered:
                reply.cancel()

    def _send_what_is_due(self, _ended: object = None) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting and len(self._batches) < self._most_batches:
            _, due_at = next(iter(self._waiting.values()))
            if len(self._waiting) < self._size and loop.time() < due_at:
                self._timer = self._timer or loop.call_at(due_at, self._on_timer)
                return
            taken = [self._waiting.popitem(last=False) for _ in range(min(self._size, len(self._waiting)))]
            items = [(send, reply) for reply, (send, _) in taken]
            batch = loop.create_task(_send(items))
            self._batches.add(batch)
            batch.add_done_callback(self._batches.discard)
            batch.add_done_callback(self._send_what_is_due)

    def _on_timer(self) -> None:
        self._timer = None
        self._send_what_is_due()


async def _send(items: list[tuple[_Send, asyncio.Future[Any]]]) -> None:
    with batch_span(len(items)):
        tasks = [_start(_answer(send, reply), reply) for send, reply in items if not reply.done()]
        await asyncio.gather(*tasks, return_exceptions=True)


def _start(work: Coroutine[Any, Any, None], reply: asyncio.Future[Any]) -> asyncio.Task[None]:
    task = asyncio.create_task(work)
    reply.add_done_callback(lambda _: task.cancel())
    task.add_done_callback(lambda _: reply.cancel())
    return task


async def _answer(send: Callable[[], Awaitable[Any]], reply: asyncio.Future[Any]) -> None:
    try:
        answer = await send()
    except Exception as error:
        if not reply.done():
            reply.set_exception(error)
    else:
        if not reply.done():
            reply.set_result(answer)
