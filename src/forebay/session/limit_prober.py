"""Probes the servers at which this process has requests, and stores their limits. Processes take turns at it."""

import asyncio
import math
import time
from contextlib import suppress

from forebay.admission import search
from forebay.admission.state import LimitState, ServerSample
from forebay.queue import stock
from forebay.queue.connection import REDIS_ERRORS, AsyncRedis
from forebay.servers.pool import ServerPool
from forebay.servers.server import Server


def _idle_seconds() -> float:
    """Read a clock that stands still while this process computes, so that a busy worker blames no server."""
    return time.monotonic() - time.process_time()


class LimitProber:
    """Runs the search for each busy server's limit. It sends an idle server nothing, and belongs to one loop."""

    def __init__(self, servers: ServerPool, client: AsyncRedis) -> None:
        self._servers = servers
        self._client = client
        self._watched: dict[Server, tuple[float, float]] = {}
        """When each one's next probe is due, without and with jobs waiting."""
        self._is_watching = False
        self._used: set[str] = set()
        self.is_starved = False
        """Whether the latest claim left something waiting because the servers were full."""

    def notice(self, url: str) -> None:
        """Start probing a server, since a permit for it has been granted."""
        self._used.add(url)
        if (server := self._servers.registry.by_url.get(url)) and server not in self._watched:
            self._watched[server] = 0, 0
            if not self._is_watching:
                self._is_watching = True
                self._servers.in_background(self._watch())

    async def _watch(self) -> None:
        try:
            while self._drop_the_idle():
                await asyncio.sleep(search.QUICK_SECONDS)
                now = time.monotonic()
                due = [each for each, at in self._watched.items() if now >= (min(at) if self.is_starved else at[0])]
                with suppress(*REDIS_ERRORS):
                    await self._take_turns(due)
        finally:
            self._is_watching = False

    def _drop_the_idle(self) -> bool:
        """Stop watching the servers that this process no longer uses, and return whether any is left."""
        self._watched = {each: at for each, at in self._watched.items() if each.open_requests or each.url in self._used}
        self._used.clear()
        return bool(self._watched)

    async def _take_turns(self, servers: list[Server]) -> None:
        probes = await stock.take_probe_turns([each.url for each in servers]).send(self._client) if servers else []
        for server, probe in zip(servers, probes, strict=True):
            if probe.turn:
                self._look_again(server, math.inf, math.inf)
                self._servers.in_background(self._probe(server, *probe.turn))
            else:
                # The worker whose turn it is sets a nearer time when it is done.
                self._look_again(server, min(probe.seconds, 0.5), min(probe.pressed_seconds, 0.5))

    def _look_again(self, server: Server, seconds: float, pressed_seconds: float) -> None:
        if server in self._watched:
            self._watched[server] = time.monotonic() + seconds, time.monotonic() + pressed_seconds

    async def _probe(self, server: Server, state: LimitState, sample: ServerSample) -> None:
        sample = sample._replace(is_in_tokens=self._servers.settings.scheduling.sizer == "tokens")
        admission = self._servers.settings.admission
        search.update_rate(state, sample)
        if admission.find_limit:
            idle_before = _idle_seconds()
            load = await server.read_metrics() if search.wants_metrics(state, sample) else None
            search.update_limit(state, sample._replace(reading_seconds=max(_idle_seconds() - idle_before, 0)), load)
        with suppress(*REDIS_ERRORS):
            await stock.store_limits(server.url, state, sample, admission.headroom).send(self._client)
        self._look_again(server, *search.seconds_to_next_probe(state, admission.headroom))
