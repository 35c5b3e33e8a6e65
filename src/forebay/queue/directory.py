"""The servers that a fleet's operator has published, for workers and gateways to follow."""

import json
from collections.abc import Collection, Mapping

from forebay.queue.connection import REDIS_ERRORS, AsyncRedis, connect_async
from forebay.queue.records import encode_name
from forebay.queue.scripts import ScriptCall

_KEY = "forebay:v1:directory"

Listing = Mapping[str, Mapping[str, str]]
"""By tenant, each server's URL and its key."""


async def publish(client: AsyncRedis, listing: Listing, models: Collection[str]) -> None:
    """Jobs for these models wait from now on, where those for an unknown one fail."""
    fields = {"listing": json.dumps(listing), "models": list(map(encode_name, models))}
    await ScriptCall("publish_servers", fields, bool).send(client)


class Directory:
    """Belongs to one event loop."""

    def __init__(self, redis_url: str) -> None:
        self._redis_url = redis_url
        self._client: AsyncRedis | None = None
        self._listing: Listing = {}

    async def read(self) -> Listing:
        """When Redis is away or has lost the list, the servers are still there, so the last list stands."""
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
