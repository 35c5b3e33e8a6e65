"""A server's tokens a second through Forebay, beside calling it directly."""

import asyncio
import random
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

import aiohttp
import httpx

from benchmarks.peers.work import PATH
from benchmarks.rig import simulated_server, wait_until
from benchmarks.scheduling.on_vllm import RealJob
from benchmarks.scheduling.player import Cell, Job, fresh_cell, player_of
from benchmarks.speed.table import Measure, Target, in_turns
from forebay.protocol.server_metrics import parse_metrics
from forebay.queue.admin import controls
from forebay.queue.connection import connect
from forebay.queue.records import DEFAULT_QUEUE

SLOTS = 256
VLLM_CONCURRENCY = 16
_SETTLING_SECONDS, _MEASURED_SECONDS = 4, 6
_VLLM_JOBS = 32


async def _directly(url: str, jobs: Iterable[Job], concurrency: int) -> None:
    waiting = iter(jobs)
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as session:

        async def work_off() -> None:
            for job in waiting:
                async with session.post(PATH, json=job.body()) as reply:
                    await reply.read()

        await asyncio.gather(*(work_off() for _ in range(concurrency)))


async def _through(cell: Cell, jobs: list[Job]) -> None:
    async with player_of(cell, samples=False) as player:
        await asyncio.gather(*await player.send(jobs))
    if any(job.end_reason != "answered" for job in jobs):
        raise SystemExit("A job got no answer")


def _steady_rate(url: str, cell: Cell | None) -> float:
    """By the server's own count, under a backlog that outlasts the round."""
    draw = random.Random(1)
    jobs = [Job("batch", "bulk", 100, draw.randint(100, 500)) for _ in range(12 * SLOTS)]

    async def play() -> float:
        feeding = asyncio.create_task(_through(cell, jobs) if cell else _directly(url, jobs, 2 * SLOTS))
        samples = []
        async with httpx.AsyncClient(trust_env=False) as http:
            for seconds in (_SETTLING_SECONDS, _MEASURED_SECONDS):
                await asyncio.sleep(seconds)
                load = parse_metrics((await http.get(f"{url}/metrics")).content)
                samples.append((load.generated_tokens or 0, time.monotonic()))
        feeding.cancel()
        with suppress(asyncio.CancelledError):
            await feeding
        return (samples[1][0] - samples[0][0]) / (samples[1][1] - samples[0][1])

    rate = asyncio.run(play())
    if cell:
        with connect(cell.redis_url) as client:
            controls.purge(client, DEFAULT_QUEUE)
    wait_until(lambda: not httpx.get(f"{url}/simulator", trust_env=False).json()["in_flight"], "an idle server")
    return rate


def on_simulator(rounds: int) -> Iterator[Measure]:
    """Two workers have twice the server's slots, so it is the search for the limit that holds the stock."""
    flags = ("--slots", str(SLOTS), "--output-tokens", "1", "--first-token-seconds", "0", "--token-seconds", "0.005")
    with simulated_server(*flags) as url, fresh_cell([url], workers=2) as cell:
        ways = {"Forebay": lambda: _steady_rate(url, cell), "Every slot filled": lambda: _steady_rate(url, None)}
        rows = in_turns(rounds, ways)
    yield Measure(f"Tokens/s, {SLOTS} simulated slots", rows, [Target("Every slot filled", least=0.97)])


def on_vllm(url: str, rounds: int) -> Iterator[Measure]:
    def rate(cell: Cell | None) -> float:
        draw, start = random.Random(1), time.monotonic()
        jobs: list[Job] = [RealJob("batch", "bulk", 0, draw.randint(16, 48)) for _ in range(_VLLM_JOBS)]
        asyncio.run(_through(cell, jobs) if cell else _directly(url, jobs, VLLM_CONCURRENCY))
        return sum(job.output_tokens for job in jobs) / (time.monotonic() - start)

    with fresh_cell([url], {"admission__max_requests": VLLM_CONCURRENCY, "admission__headroom": 0}) as cell:
        rate(cell)
        rows = in_turns(rounds, {"Forebay": lambda: rate(cell), "Direct": lambda: rate(None)})
    yield Measure(f"Tokens/s, vLLM, {VLLM_CONCURRENCY} in flight", rows, [Target("Direct", least=0.97)])
