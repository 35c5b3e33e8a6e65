"""Playing a workload in an open loop: each request goes when it is due, however many are still open."""

import asyncio
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import cast

from forebay.client.calls import Kind, typed_call
from forebay.client.client import Client
from forebay.errors import InferenceError, InvalidOutput, ServerUnreachable
from forebay.protocol.requests import Body
from forebay.protocol.routes import ROUTES
from forebay.workload.arrivals import Arrival, body_of
from forebay.workload.runs import Sample

CLIENT_SETTINGS = {
    "retry": {"waits": ()},
    "limits": {"requests_per_second": None, "max_connections": None},
    "record": {"path": None},
}
"""Retries and limits are off, since they would change the load, and a replay is not recorded."""


@dataclass
class Replay:
    client: Client
    speed: float = 1
    scale: float = 1
    model: str | None = None
    """The model to use in place of each request's own."""
    streams: bool = True
    samples: list[Sample] = field(default_factory=list)
    """The finished requests, which are kept when `play` is cancelled."""
    messages: dict[str, str] = field(default_factory=dict)
    """The first message of each kind of error."""
    cache_hit_rate: float | None = None
    lost: list[str] = field(default_factory=list)
    """The servers that were not ready at the end."""

    async def play(self, arrivals: Sequence[Arrival]) -> None:
        # Also the first contact, which no request should pay for.
        await self.client.models()
        for url, health in (await self.client.health()).servers.items():
            if not health.ready:
                raise ServerUnreachable(f"{url} is not ready, and the figures would be of the others. {health.problem}")
        before = await self._cache_counts()
        salt = uuid.uuid4().hex
        start = time.monotonic()
        async with asyncio.TaskGroup() as group:
            for number, arrival in enumerate(arrivals):
                body = body_of(arrival, salt, number, self.scale) | ({"model": self.model} if self.model else {})
                due = arrival.at / self.speed
                await asyncio.sleep(start + due - time.monotonic())
                group.create_task(self._send(arrival.kind, body, start, due))
        after = await self._cache_counts()
        self.lost = [url for url, health in (await self.client.health()).servers.items() if not health.ready]
        both = before.keys() & after.keys()
        queries, hits = (sum(after[url][part] - before[url][part] for url in both) for part in (0, 1))
        self.cache_hit_rate = hits / queries if 0 <= hits <= queries > 0 else None

    async def _send(self, kind: str, body: Body, start: float, due: float) -> None:
        def since_due() -> float:
            return round(max(time.monotonic() - start - due, 0), 6)

        route, lag, first_token, tokens = ROUTES[kind], since_due(), None, (0, 0)
        error: str | None = "Cancelled"
        try:
            if self.streams and route.can_stream:
                stream, chunks = self.client.stream(body, kind=cast(Kind, kind)), 0
                async for chunk in stream:
                    # A chunk that only names the role may come before any work is done.
                    delta = chunk.choices[0].delta
                    if chunk.text or chunk.reasoning or chunk.finish_reason or (delta and delta.tool_calls):
                        chunks += 1
                        first_token = since_due() if first_token is None else first_token
                tokens = route.usage({"usage": stream.usage.model_dump()})[:2] if stream.usage else (0, chunks)
            else:
                reply = await typed_call(self.client, route, body)
                tokens = route.usage(reply.model_dump(include={"usage", "meta", "text"}))[:2]
            error = None
        except InvalidOutput as unusable:
            # A replay measures load, and the answers to made-up prompts need make no sense.
            tokens, error = route.usage(unusable.body)[:2], None
        except InferenceError as failure:
            error = type(failure).__name__
            self.messages.setdefault(error, failure.message)
        finally:
            self.samples.append(Sample(round(due, 6), lag, since_due(), first_token, *tokens, error))

    async def _cache_counts(self) -> dict[str, tuple[float, float]]:
        with suppress(InferenceError):
            pages = await self.client.metrics()
            return {url: (page.prefix_cache_queries or 0, page.prefix_cache_hits or 0) for url, page in pages.items()}
        return {}
