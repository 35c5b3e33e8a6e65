"""Keeps the list of servers in step with the `servers` setting, the shared servers, DNS and a fleet's directory."""

import asyncio
import logging
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from pydantic import SecretStr

from forebay import errors
from forebay.protocol.routes import Route
from forebay.queue.directory import Directory
from forebay.queue.shared_servers import SharedServers, with_shared
from forebay.servers.health.monitor import PoolContext
from forebay.servers.http import HttpPool
from forebay.servers.server import Server
from forebay.settings import DNS_PREFIX, FLEET_PREFIX, ServerSettings, Settings, load_server

logger = logging.getLogger(__name__)

_LOOKUP_SECONDS = 4
_NO_SUCH_NAME = {socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME)}


class ServerRegistry:
    def __init__(self, context: PoolContext) -> None:
        self._context = context
        self._http = HttpPool(context.settings.http)
        self.addresses = Addresses(context.settings)
        self._retired: list[Server] = []
        self._draining: set[str] = set()
        self._shared: SharedServers = {}
        self.removed_routes: set[Route] = set()
        """The routes of the servers that the operator has removed. Their jobs wait for another server."""
        self.by_url: dict[str, Server] = {}
        """The servers by URL. Any thread may read this, since it is replaced and never changed."""
        self._settle()

    async def follow_addresses(self) -> None:
        await self.addresses.look_up()
        if self._settle():
            self._context.on_change()

    @property
    def is_empty(self) -> bool:
        return not (self.by_url or self.addresses.empty_names)

    def follow_shared(self, shared: SharedServers) -> bool:
        """Take in what the operator has set for all, and return whether that has changed."""
        if shared == self._shared:
            return False
        self._shared = shared
        self.addresses.replace(with_shared(self._context.settings.servers, shared))
        self._draining = {url for url, server in shared.items() if server.state != "active"}
        for server in self.by_url.values():
            if server.url not in self.addresses.urls and server.catalog:
                self.removed_routes.update(server.catalog.routes)
        self._settle()
        self._context.on_change()
        return True

    def named(self, url: str) -> list[Server]:
        """Return the servers that a URL stands for. A `dns+` entry can stand for several."""
        url = load_server(url=url).url
        if url in self.by_url:
            return [self.by_url[url]]
        if self.addresses.entry(url) is None:
            known = ", ".join(self.by_url) or "none"
            raise errors.InvalidServerUrl(f"{url} is not one of this client's servers. It has: {known}")
        return [self.by_url[address] for address in self.addresses.urls_of(url)]

    async def add(self, url: str, **options: object) -> list[Server]:
        """Add an entry, and return its servers. One that is there already keeps the options that are not given."""
        entry = load_server(url=url, **options)
        if known := self.addresses.entry(entry.url):
            self.addresses.add(known.model_copy(update={name: getattr(entry, name) for name in options}))
        elif entry.url not in self.by_url:
            self.addresses.add(entry)
        elif options:
            raise errors.InvalidServerUrl(f"{entry.url} is an address of a dns+ entry. Give the options to the entry.")
        await self.follow_addresses()
        return self.named(url)

    def set_draining(self, url: str, is_draining: bool) -> list[Server]:
        servers, name = self.named(url), load_server(url=url).url
        if is_draining:
            self._draining.add(name)
        else:
            self._draining -= {name, *(server.url for server in servers)}
        self._settle()
        self._context.on_change()
        return servers

    def remove(self, url: str) -> list[Server]:
        servers, name = self.named(url), load_server(url=url).url
        if self.addresses.entry(name) is None:
            raise errors.InvalidServerUrl(f"{name} is an address of a dns+ entry. Drain it, or remove the entry.")
        self.addresses.remove(name)
        self._draining.discard(name)
        self._settle()
        self._context.on_change()
        return servers

    async def close(self) -> None:
        for server in (*self.by_url.values(), *self._retired):
            server.stop()
        await self._http.close()
        await self.addresses.close()

    def _settle(self) -> bool:
        """Make the servers match the addresses, and say whether the set has changed."""
        entries = self.addresses.urls
        for server in self.by_url.values():
            if server.url not in entries:
                logger.info("Inference server at %s has left", server.url)
                server.retire()
                self._retired.append(server)
        has_changed = list(self.by_url) != list(entries)
        self.by_url = {url: self._configured(url, entry) for url, entry in entries.items()}
        for server in [server for server in self._retired if not server.open_requests]:
            self._retired.remove(server)
            if server.url not in entries:
                self._context.gate.router.forget(server.url)
                if self._context.metrics:
                    self._context.metrics.forget_server(server.url)
        return has_changed

    def _configured(self, url: str, entry: ServerSettings) -> Server:
        named = None if entry.url.startswith(FLEET_PREFIX) else entry.url.removeprefix(DNS_PREFIX)
        server = self.by_url.get(url) or Server(self._http.connection(url, named=named), self._context)
        key = self.addresses.key_of(url, entry)
        server.connection.use_key(self._context.settings.server_api_key if key is None else key)
        server.is_draining = not self._draining.isdisjoint((url, entry.url))
        weights = self._context.gate.router.weights
        if entry.weight == 1:
            weights.pop(url, None)
        else:
            weights[url] = entry.weight
        return server


class Addresses:
    def __init__(self, settings: Settings) -> None:
        self._entries: dict[str, ServerSettings] = {}
        self._urls: dict[str, list[str]] = {}
        self._directory = Directory(settings.shared_redis_url)
        self._keys: dict[str, SecretStr] = {}
        for entry in settings.servers:
            self.add(entry)

    @property
    def urls(self) -> dict[str, ServerSettings]:
        """Each server, with the entry that it comes from."""
        return {url: self._entries[name] for name, urls in self._urls.items() for url in urls}

    def entry(self, name: str) -> ServerSettings | None:
        return self._entries.get(name)

    def key_of(self, url: str, entry: ServerSettings) -> SecretStr | None:
        return self._keys.get(url, entry.api_key)

    def urls_of(self, name: str) -> list[str]:
        return self._urls.get(name, [])

    def add(self, entry: ServerSettings) -> None:
        self._entries[entry.url] = entry
        self._urls.setdefault(entry.url, [] if entry.url.startswith((DNS_PREFIX, FLEET_PREFIX)) else [entry.url])

    def replace(self, entries: Sequence[ServerSettings]) -> None:
        for name in self._entries.keys() - {entry.url for entry in entries}:
            self.remove(name)
        for entry in entries:
            self.add(entry)

    def remove(self, name: str) -> None:
        del self._entries[name], self._urls[name]

    @property
    def empty_names(self) -> list[str]:
        """The entries that stand for no server at the moment."""
        return [entry for entry, urls in self._urls.items() if not urls]

    async def look_up(self) -> None:
        await asyncio.gather(*(self._look_up(entry) for entry in self._urls if entry.startswith(DNS_PREFIX)))
        if any(entry.startswith(FLEET_PREFIX) for entry in self._urls):
            await self._read_directory()

    async def close(self) -> None:
        await self._directory.close()

    async def _read_directory(self) -> None:
        listing = await self._directory.read()
        self._keys = {url: SecretStr(key) for servers in listing.values() for url, key in servers.items()}
        for entry in [entry for entry in self._urls if entry.startswith(FLEET_PREFIX)]:
            wanted = entry.removeprefix(FLEET_PREFIX)
            self._urls[entry] = [url for tenant, urls in listing.items() if wanted in (tenant, "*") for url in urls]

    async def _look_up(self, entry: str) -> None:
        parts = urlsplit(entry.removeprefix(DNS_PREFIX))
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                found = await asyncio.get_running_loop().getaddrinfo(parts.hostname, None, type=socket.SOCK_STREAM)
        except OSError as error:
            # A Service with no ready pod has no name. When DNS itself fails, the servers are still there.
            if error.errno in _NO_SUCH_NAME and entry in self._urls:
                self._urls[entry] = []
            return
        # A pod on a dual-stack cluster has two addresses, and must not count as two servers.
        hosts = {f"{address[0]}" for family, *_, address in found if family == socket.AF_INET}
        hosts = hosts or {f"[{address[0]}]" for *_, address in found}
        if entry in self._urls:
            self._urls[entry] = [f"http://{host}:{parts.port or 80}{parts.path}" for host in sorted(hosts)]
