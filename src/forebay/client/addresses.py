"""From the `servers` setting to servers. `dns+http://vllm:8000` stands for each address of that name."""

import asyncio
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from forebay.settings import DNS_PREFIX

_LOOKUP_SECONDS = 4
_NO_SUCH_NAME = {socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME)}


class Addresses:
    def __init__(self, entries: Sequence[str]) -> None:
        self._urls = {entry: [] if entry.startswith(DNS_PREFIX) else [entry] for entry in entries}

    @property
    def urls(self) -> list[str]:
        return list(dict.fromkeys(url for urls in self._urls.values() for url in urls))

    @property
    def empty_names(self) -> list[str]:
        """The entries that stand for no server at the moment."""
        return [entry for entry, urls in self._urls.items() if not urls]

    async def look_up(self) -> None:
        await asyncio.gather(*(self._look_up(entry) for entry in self._urls if entry.startswith(DNS_PREFIX)))

    async def _look_up(self, entry: str) -> None:
        parts = urlsplit(entry.removeprefix(DNS_PREFIX))
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                found = await asyncio.get_running_loop().getaddrinfo(parts.hostname, None, type=socket.SOCK_STREAM)
        except OSError as error:
            # A Service with no ready pod has no name. When DNS itself fails, the servers are still there.
            if error.errno in _NO_SUCH_NAME:
                self._urls[entry] = []
            return
        # A pod on a dual-stack cluster has two addresses, and must not count as two servers.
        hosts = {f"{address[0]}" for family, *_, address in found if family == socket.AF_INET}
        hosts = hosts or {f"[{address[0]}]" for *_, address in found}
        self._urls[entry] = [f"http://{host}:{parts.port or 80}{parts.path}" for host in sorted(hosts)]
