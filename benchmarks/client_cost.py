"""`make bench-client`: the client's times beside their limits, and its CPU beside that of OpenAI's SDK.

It exits 1 if a figure is over its limit.
"""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

import aiohttp
import openai
import psutil

from benchmarks.rig import simulated_server
from forebay import Client
from forebay.protocol.chunks import Chunk, ChunkReader
from forebay.protocol.replies import ChatReply, typed
from forebay.protocol.requests import ChatRequest, encode
from forebay.protocol.routes import CHAT
from forebay.workload.runs import percentiles

Call = Callable[[], Awaitable[object]]

MESSAGES: Any = [{"role": "system", "content": "word " * 200}, {"role": "user", "content": "word " * 600}]
BODY = {"model": "simulator", "messages": MESSAGES, "max_tokens": 256, "temperature": 0.7}
ROUNDS = 9
STREAMS = 1000


class Verdicts:
    def __init__(self) -> None:
        self.misses = 0

    def times(self, name: str, seconds: list[float], limits: tuple[float, float]) -> None:
        found = percentiles(seconds)
        p50, p99 = (1000 * (found[share] or 0) for share in ("p50", "p99"))
        self._say(
            f"{name:<34}p50 {p50:7.3f} ms  p99 {p99:7.3f} ms  limits {limits}", p50 < limits[0] and p99 < limits[1]
        )

    def cpu(self, name: str, costs: dict[str, float]) -> None:
        ours = costs["Forebay"]
        peers = "  ".join(
            f"{peer} {1000 * cost:.3f} ms ({ours / cost:.2f})" for peer, cost in costs.items() if cost is not ours
        )
        self._say(f"{name:<34}Forebay {1000 * ours:.3f} ms  {peers}", ours <= costs["SDK"] / 2)

    def _say(self, line: str, holds: bool) -> None:
        self.misses += not holds
        print(line + ("" if holds else "  MISSED"), flush=True)


def timed(work: Callable[[], object], count: int = 5000) -> list[float]:
    seconds = []
    for _ in range(count):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return seconds


async def took(call: Call) -> float:
    started = time.perf_counter()
    await call()
    return time.perf_counter() - started


async def times(url: str, verdicts: Verdicts) -> None:
    async with aiohttp.ClientSession() as session, Client(url) as client:

        async def bare(content: bytes = json.dumps(BODY).encode()) -> bytes:
            async with session.post(url + CHAT.path, data=content) as reply:
                return await reply.read()

        whole, reader = await bare(), ChunkReader()
        event = (await bare(json.dumps(BODY | {"stream": True}).encode())).split(b"\n\n")[5] + b"\n\n"
        verdicts.times("Serialising a request", timed(lambda: encode(ChatRequest.body_from(BODY))), (0.5, 2))
        verdicts.times("Parsing a reply", timed(lambda: typed(ChatReply, CHAT.decode(whole) or {})), (1, 5))
        verdicts.times("Parsing a chunk", timed(lambda: [typed(Chunk, one) for one in reader.feed(event)]), (0.1, 0.5))
        verdicts.times("A health check", [await took(client.health) for _ in range(1000)], (10, 50))
        added = [await took(lambda: client.chat(BODY)) - await took(bare) for _ in range(2000)]
        verdicts.times("Added to a bare aiohttp request", added, (5, 5))


async def cpu_for_each(calls: dict[str, Call], at_once: int, each: int, units: int) -> dict[str, float]:
    """The median of rounds in which they take turns, so that all meet the same machine."""

    async def repeat(call: Call) -> None:
        for _ in range(each):
            await call()

    costs: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS + 1):
        for name, call in calls.items():
            started = time.process_time()
            await asyncio.gather(*(repeat(call) for _ in range(at_once)))
            costs[name].append((time.process_time() - started) / (at_once * each * units))
    return {name: statistics.median(rounds[1:]) for name, rounds in costs.items()}


async def cpu(url: str, paced_url: str, verdicts: Verdicts) -> None:
    for server, is_paced in ((url, False), (paced_url, True)):
        options: Any = {"base_url": f"{server}/v1", "api_key": "none"}
        async with (
            Client(server) as client,
            openai.AsyncOpenAI(**options) as sdk,
            openai.AsyncOpenAI(**options, http_client=openai.DefaultAioHttpClient()) as faster_sdk,
        ):
            sdks = {"SDK": sdk, "SDK on aiohttp": faster_sdk}
            asks = {"Forebay": lambda: client.chat(BODY)} | {name: ask_with(one) for name, one in sdks.items()}
            reads = {"Forebay": read_with(client)} | {name: read_with(one) for name, one in sdks.items()}
            for at_once in () if is_paced else (1, 16, 256):
                verdicts.cpu(
                    f"CPU for a request, {at_once} at once", await cpu_for_each(asks, at_once, 512 // at_once, 1)
                )
            name = "CPU for a chunk, " + ("one by one" if is_paced else "in a rush")
            verdicts.cpu(name, await cpu_for_each(reads, 16, 1, 257))


def ask_with(sdk: Any) -> Call:
    return lambda: sdk.chat.completions.create(**BODY)


def read_with(client: Any) -> Call:
    async def read() -> None:
        stream = (
            client.stream(BODY)
            if isinstance(client, Client)
            else await client.chat.completions.create(**BODY, stream=True)
        )
        deltas = [chunk.choices[0].delta async for chunk in stream]
        assert len(deltas) == 257

    return read


async def streams(url: str, verdicts: Verdicts) -> None:
    """Each stream is read to its first token and held there, until all are open at once."""
    all_open = asyncio.Barrier(STREAMS + 1)

    async def read(client: Client) -> int:
        stream = client.stream(MESSAGES)
        await anext(stream)
        await all_open.wait()
        return 1 + len([chunk async for chunk in stream])

    async with Client(url, retry={"waits": []}) as client, asyncio.TaskGroup() as group:
        await client.models()
        before = psutil.Process().memory_info().rss
        readers = [group.create_task(read(client)) for _ in range(STREAMS)]
        await all_open.wait()
        running = (await client.metrics())[url].running
        memory = (psutil.Process().memory_info().rss - before) / 2**20
        whole = (await asyncio.gather(*readers)).count(101)
    verdicts.misses += (running, whole) != (STREAMS, STREAMS)
    print(f"{running:,.0f} streams open at the server at once, in {memory:.0f} MiB more; {whole:,} came whole")


def main() -> None:
    verdicts = Verdicts()
    at_once = ("--first-token-seconds", "0", "--output-tokens", "256")
    with simulated_server("--token-seconds", "0.1", "--output-tokens", "100", "--slots", "2000") as url:
        asyncio.run(streams(url, verdicts))
    with (
        simulated_server(*at_once, "--token-seconds", "0") as url,
        simulated_server(*at_once, "--token-seconds", "0.01") as paced,
    ):
        asyncio.run(times(url, verdicts))
        print(f"In brackets, the share of the CPU of OpenAI's SDK {openai.__version__}. The limit is 0.5 of the first.")
        asyncio.run(cpu(url, paced, verdicts))
    sys.exit(verdicts.misses > 0)


main()
