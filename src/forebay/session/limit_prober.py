"""Probes the servers at which this process has requests, and stores their limits. Processes take turns at it."""

import asyncio
import time
from contextlib import suppress

from forebay.admission import search
from forebay.queue import stock
from forebay.queue.connection import REDIS_ERRORS, AsyncRedis
from forebay.servers.pool import ServerPool
from forebay.servers.server import Server


class LimitProber:
    """Runs the search for each busy server's limit. It sends an idle server nothing, and belongs to one loop."""

    def __init__(self, servers: ServerPool, client: AsyncRedis) -> None:
        self._servers = servers
        self._client = client
        self._watched: set[str] = set()
        self._used: set[str] = set()
        self.is_starved = False
        """Whether the latest claim left something waiting because the servers were full."""

    def notice(self, url: str) -> None:
        """Start probing a server, since a permit for it has been granted."""
        self._used.add(url)
        if url not in self._watched and (server := self._servers.registry.by_url.get(url)):
            self._watched.add(url)
            self._servers.in_background(self._watch(server))

    async def _watch(self, server: Server) -> None:
        due = pressed_due = 0.0
        try:
            while server.open_requests or server.url in self._used:
                self._used.discard(server.url)
                await asyncio.sleep(search.QUICK_SECONDS)
                if time.monotonic() >= (min(due, pressed_due) if self.is_starved else due):
                    with suppress(*REDIS_ERRORS):
                        due, pressed_due = (time.monotonic() + seconds for seconds in await self._look(server))
        finally:
            self._watched.discard(server.url)

    async def _look(self, server: Server) -> tuple[float, float]:
        """Probe the server if it is our turn. Return the seconds until the next probe, without and with jobs
        waiting."""
        probe = await stock.take_probe_turn(server.url).send(self._client)
        if probe.turn is None:
            # The worker whose turn it is sets a nearer time when it is done.
            return min(probe.seconds, 0.5), min(probe.pressed_seconds, 0.5)
        state, sample = probe.turn
        sample = sample._replace(is_in_tokens=self._servers.settings.scheduling.sizer == "tokens")
        admission = self._servers.settings.admission
        search.update_rate(state, sample)
        if admission.find_limit:
            search.update_limit(
                state, sample, await server.read_metrics() if search.wants_metrics(state, sample) else None
            )
        await stock.store_limits(server.url, state, sample, admission.headroom).send(self._client)
        return search.seconds_to_next_probe(state, admission.headroom)
