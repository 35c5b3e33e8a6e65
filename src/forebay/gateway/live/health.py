"""Whether any server is alive, for a route that anyone may call as often as they like."""

import asyncio
import math
import time

from forebay.client.admin import Health, check_health
from forebay.servers.pool import ServerPool

_FRESH_SECONDS = 1


class SharedHealth:
    """Asks the servers at most once at a time, and once a second. It belongs to the gateway's loop."""

    def __init__(self, servers: ServerPool) -> None:
        self._servers = servers
        self._check: asyncio.Task[Health] | None = None
        self._asked_at = -math.inf

    async def any_is_alive(self) -> bool:
        if self._servers.settings.probe_on_demand:
            # Asking would wake a server that has scaled to zero, and a request will.
            return True
        if self._check is None or (self._check.done() and time.monotonic() > self._asked_at + _FRESH_SECONDS):
            self._asked_at = time.monotonic()
            self._check = self._servers.in_background(check_health(self._servers, None))
        return (await asyncio.shield(self._check)).live
