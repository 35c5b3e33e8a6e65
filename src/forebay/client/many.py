"""Many requests at once, with a bound on how many are open."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from forebay.errors import InferenceError, InvalidBatchConfig
from forebay.telemetry import tracing

T = TypeVar("T")
R = TypeVar("R")


async def map_concurrently(
    call: Callable[[T], Awaitable[R]], items: Iterable[T], concurrency: int
) -> list[R | InferenceError]:
    """In the order of `items`, with its error in the place of each that fails."""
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
