"""The one seam to the network. Below it are httpx and aiohttp; above it, only Forebay's errors."""

import asyncio
from collections.abc import Mapping
from functools import lru_cache

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from forebay.errors import ConnectionLost, RequestTimeout, ServerUnreachable

CONNECT_SECONDS = 3
# vLLM closes an idle connection after 5 s, and reusing one at that moment fails the request.
_KEEPALIVE_SECONDS = 2
_EXTENSIONS = {"timeout": {"connect": CONNECT_SECONDS}}

_parse_url = lru_cache(maxsize=1024)(httpx.URL)


class Http:
    """One pool of connections for all servers. It has no limit of its own, since permits are the limit."""

    def __init__(self, api_key: str | None) -> None:
        limits = httpx.Limits(max_connections=None, keepalive_expiry=_KEEPALIVE_SECONDS)
        self._client = httpx.AsyncClient(transport=AiohttpTransport(limits=limits), trust_env=False)
        self._headers = httpx.Headers({"content-type": "application/json", "user-agent": "forebay"})
        if api_key:
            self._headers["authorization"] = f"Bearer {api_key}"

    async def send(
        self,
        server: str,
        path: str,
        content: bytes | None,
        timeout: float | None,
        headers: Mapping[str, str] | None = None,
    ) -> httpx.Response:
        """POST `content`, or GET without. `timeout` covers the whole exchange."""
        method = "GET" if content is None else "POST"
        url = _parse_url(server + path)
        request = httpx.Request(method, url, content=content, headers=self._headers, extensions=_EXTENSIONS)
        if headers:
            request.headers.update(headers)
        try:
            async with asyncio.timeout(timeout):
                return await self._client.send(request)
        except (httpx.HTTPError, aiohttp.ClientError) as error:
            # The transport calls a connection that broke later a ConnectError too, so the cause decides.
            if isinstance(error, httpx.ConnectTimeout) or isinstance(error.__cause__, aiohttp.ClientConnectorError):
                raise unreachable(server, str(error)) from None
            raise ConnectionLost(f"The connection to {server} broke: {error}") from None
        except TimeoutError:
            raise RequestTimeout(f"No reply from {server} within {timeout:g} s") from None

    async def close(self) -> None:
        await self._client.aclose()


def unreachable(server: str, reason: str) -> ServerUnreachable:
    return ServerUnreachable(f"Inference server unreachable at {server} ({reason})")
