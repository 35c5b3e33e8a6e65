"""The asyncio peers' ways to the server: httpx's client over aiohttp, or the cheaper aiohttp alone.

Forebay is between the two, since it calls httpx's transport without the client.
"""

from functools import cache

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from benchmarks.peers import work


@cache
def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(work.server_url(), connector=aiohttp.TCPConnector(limit=0), raise_for_status=True)


@cache
def _client() -> httpx.AsyncClient:
    transport = AiohttpTransport(limits=httpx.Limits(max_connections=None))
    return httpx.AsyncClient(base_url=work.server_url(), transport=transport, timeout=300, trust_env=False)


async def chat(body: work.Body) -> work.Body:
    return dict((await _client().post(work.PATH, json=body)).raise_for_status().json())


async def bare_chat(body: work.Body) -> work.Body:
    async with _session().post(work.PATH, json=body) as reply:
        return dict(await reply.json())
