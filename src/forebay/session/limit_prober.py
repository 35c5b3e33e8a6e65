"""Looking at the servers that this worker has requests at, when it is its turn, and setting their marks."""

import asyncio
import time
from contextlib import suppress

from forebay.admission import search
from forebay.queue import stock
from forebay.queue.connection import REDIS_ERRORS, AsyncRedis
from forebay.servers.pool import ServerPool
from forebay.servers.server import Server


class LimitProber:
    """Belongs to the job loop. It sends an idle server nothing."""

    def __init__(self, servers: ServerPool, client: AsyncRedis) -> None:
        self._servers = servers
        self._client = client
        self._watched: set[str] = set()
        self._used: set[str] = set()
        self.is_starved = False
        """The latest claim left something for want of stock."""

    def notice(self, url: str) -> None:
        """A permit for the server has come."""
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
        """Returns the seconds until the next look, if nothing waits and if something does."""
        look = await stock.take_probe_turn(server.url).send(self._client)
        if look.turn is None:
            # The worker whose turn it is sets a nearer time when it is done.
            return min(look.seconds, 0.5), min(look.pressed_seconds, 0.5)
        state, sample = look.turn
        admission = self._servers.settings.admission
        search.update_rate(state, sample)
        if admission.find_limit:
            search.update_limit(
                state, sample, await server.read_metrics() if search.wants_metrics(state, sample) else None
            )
        await stock.store_limits(server.url, state, sample, admission.headroom).send(self._client)
        return search.seconds_to_next_probe(state)
