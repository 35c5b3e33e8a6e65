"""The servers that a fleet's operator has published, for workers and gateways to follow."""

import json
from collections.abc import Collection, Mapping

from forebay.queue.connection import REDIS_ERRORS, AsyncRedis, connect_async
from forebay.queue.records import encode_name
from forebay.queue.scripts import ScriptCall

_KEY = "forebay:v1:directory"

Listing = Mapping[str, Mapping[str, str]]
"""For each tenant, the key of each of its servers by the server's URL."""


async def publish(client: AsyncRedis, listing: Listing, models: Collection[str]) -> None:
    """Store the fleet's servers. Jobs for `models` wait from now on, where those for an unknown model would fail."""
    fields = {"listing": json.dumps(listing), "models": list(map(encode_name, models))}
    await ScriptCall("publish_servers", fields, bool).send(client)


class Directory:
    """Reads the fleet's servers from Redis. It belongs to one event loop."""

    def __init__(self, redis_url: str) -> None:
        self._redis_url = redis_url
        self._client: AsyncRedis | None = None
        self._listing: Listing = {}

    async def read(self) -> Listing:
        """Return the list. If Redis is away or has lost it, the servers are still there, so the last list stands."""
        self._client = self._client or connect_async(self._redis_url)
        try:
            text = await self._client.get(_KEY)
        except REDIS_ERRORS:
            text = None
        if text:
            self._listing = json.loads(text)
        return self._listing

    async def close(self) -> None:
        if self._client:
            await self._client.aclose()
