"""Asks for as many embeddings as its argument says, and stores each reply's bytes in Redis with no look at them."""

import asyncio
import sys

import aiohttp
import redis.asyncio
import uvloop

from benchmarks.peers import work

BODY = {"model": "simulator", "input": ["a"] * 32}
_AT_ONCE = 8


async def store_all(count: int) -> None:
    numbers = iter(range(count))
    async with aiohttp.ClientSession(work.server_url(), raise_for_status=True) as session:
        client = redis.asyncio.Redis.from_url(work.redis_url())

        async def work_off() -> None:
            for number in numbers:
                async with session.post("/v1/embeddings", json=BODY) as reply:
                    await client.set(f"reply:{number}", await reply.read())

        await asyncio.gather(*(work_off() for _ in range(_AT_ONCE)))
    # It is measured from outside, and must not end first.
    await asyncio.Future()


if __name__ == "__main__":
    uvloop.run(store_all(int(sys.argv[1])))
