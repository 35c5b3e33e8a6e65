"""From the `servers` setting to servers. A `dns+` or `fleet://` entry stands for any number of them."""

import asyncio
import socket
from urllib.parse import urlsplit

from pydantic import SecretStr

from forebay.queue.directory import Directory
from forebay.settings import DNS_PREFIX, FLEET_PREFIX, ServerSettings, Settings

_LOOKUP_SECONDS = 4
_NO_SUCH_NAME = {socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME)}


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
