"""The client for use with no queue."""

import asyncio
import os
from collections.abc import Coroutine, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeVar

from prometheus_client import CollectorRegistry

from forebay.client import admin
from forebay.client.calls import Calls
from forebay.errors import ConfigurationError
from forebay.protocol.replies import ModelCard
from forebay.protocol.server_metrics import ServerMetrics
from forebay.servers.attempts import Retrier
from forebay.servers.gates import LimitedGate
from forebay.servers.gauges import ClientCollector
from forebay.servers.pool import ServerPool
from forebay.settings import load_client_settings
from forebay.system.limits import raise_open_file_limit
from forebay.telemetry.metrics import RequestMetrics

T = TypeVar("T")

ServerList = str | Sequence[str | Mapping[str, Any]] | None


class Client(Calls):
    """Calls servers directly, with retries and a breaker for each, and no queue. Other keywords are settings."""

    def __init__(
        self, servers: ServerList = None, *, registry: CollectorRegistry | None = None, **settings: Any
    ) -> None:
        loaded = load_client_settings(servers=servers, **settings)
        if not loaded.servers:
            raise ConfigurationError("No inference server is set. Give the client a URL, or set FOREBAY_SERVERS.")
        metrics = None if registry is None else RequestMetrics()
        gate = LimitedGate(loaded)
        self._servers: ServerPool = ServerPool(
            loaded, gate, is_direct=True, metrics=metrics, on_change=lambda: gate.reroute(self._servers.candidates)
        )
        super().__init__(Retrier(self._servers), self._here)
        self._loop: asyncio.AbstractEventLoop | None = None
        self._registration = None
        if registry is not None and metrics:
            self._registration = (registry, ClientCollector(self._servers, metrics))
            try:
                registry.register(self._registration[1])
            except ValueError:
                raise ConfigurationError("The registry has a client's series already. Give each its own.") from None

    def __repr__(self) -> str:
        return f"Client({self.servers})"

    @property
    def servers(self) -> list[str]:
        return list(self._servers.registry.by_url)

    async def health(self, server: str | None = None) -> admin.Health:
        """Return the health of the servers. It does not raise when one is down."""
        return await self._here(admin.check_health(self._servers, server))

    async def metrics(self, server: str | None = None) -> dict[str, ServerMetrics]:
        """Return the metrics of each server that answers, by its URL."""
        return await self._here(admin.read_metrics(self._servers, server))

    async def version(self, server: str | None = None) -> dict[str, str]:
        """Return the version of each server that answers, by its URL."""
        return await self._here(admin.read_versions(self._servers, server))

    async def adapters(self) -> list[ModelCard]:
        return [card for card in await self.models() if card.parent]

    async def load_adapter(
        self, name: str, path: str | os.PathLike[str], *, model: str | None = None, server: str | None = None
    ) -> list[str]:
        """Load a LoRA adapter on each server of the base model, and return their URLs. The servers read `path`."""
        return await self._here(admin.load_adapter(self._servers, name, os.fspath(path), server, model))

    async def unload_adapter(self, name: str, *, server: str | None = None) -> list[str]:
        return await self._here(admin.unload_adapter(self._servers, name, server))

    async def add_server(self, url: str, *, weight: float | None = None, api_key: str | None = None) -> None:
        """Add a server. If it is there already, this ends its drain and applies the options."""
        options = {name: value for name, value in (("weight", weight), ("api_key", api_key)) if value is not None}
        added = await self._here(self._servers.registry.add(url, **options))
        await asyncio.gather(*(server.come_back() for server in added))
        self._servers.registry.set_draining(url, False)

    async def drain_server(self, url: str) -> None:
        """Send the server nothing new, and return when this client's requests there have ended."""
        for server in self._servers.registry.set_draining(url, True):
            await self._here(server.until_idle())

    async def remove_server(self, url: str) -> None:
        """Drain the server and then forget it."""
        for server in self._servers.registry.remove(url):
            await self._here(server.until_idle())

    async def aclose(self) -> None:
        if not self._retrier.is_closed:
            if self._registration:
                self._registration[0].unregister(self._registration[1])
            await self._retrier.close()

    if not TYPE_CHECKING:

        def __enter__(self) -> None:
            raise TypeError("A Client needs `async with`. For code that does not await, use forebay.BlockingClient.")

        __exit__ = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def _here(self, work: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
        loop = asyncio.get_running_loop()
        if self._retrier.is_closed or self._loop not in (None, loop):
            work.close()
            raise ConfigurationError(
                "The client is closed"
                if self._retrier.is_closed
                else "A Client works on one event loop. Make one for each loop, or use BlockingClient."
            )
        if self._loop is None:
            self._loop = loop
            # Each open request is an open file, and the usual limit is about a thousand.
            raise_open_file_limit()
            self._servers.in_background(self._servers.keep_fresh())
            if self._registration:
                self._servers.in_background(self._servers.keep_reading_load())
        return work
