"""An urgent job beside a backlog on a real, otherwise idle vLLM. Exits 1 if a target is missed.

The peer is the same backlog and the same urgent requests, sent straight to the server all at once.
"""

import argparse
import asyncio
import itertools
import random
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import httpx

from benchmarks.scheduling.player import Cell, Job, fresh_cell, player_of

MOST_SLOWDOWN = 2
LEAST_THROUGHPUT = 0.95
_NUMBERS = itertools.count(random.randrange(10**6, 9 * 10**6))


class RealJob(Job):
    def body(self) -> dict[str, Any]:
        """It starts with a number of its own, so that no run meets the cache that another has warmed."""
        messages = [{"role": "user", "content": f"{next(_NUMBERS)}. Tell a story about a river."}]
        return {"messages": messages, "max_tokens": self.output_tokens, "ignore_eos": True, "temperature": 0}


class Round(NamedTuple):
    tokens_a_second: float
    alone: float
    beside: list[float]


Timer = Callable[[Job], Awaitable[float]]


async def _round(timed: Timer, count: int) -> Round:
    """An urgent job follows each sixth of the backlog, so that both contenders do the same work."""
    draw = random.Random(1)
    backlog = [RealJob("batch", "bulk", 0, draw.randint(32, 96)) for _ in range(count)]
    urgent = [RealJob("critical", "web", 0, 16) for _ in range(8)]
    alone = statistics.median([await timed(job) for job in urgent[:3]])
    start = time.monotonic()
    probes: list[asyncio.Future[float]] = []
    for done, commit in enumerate(asyncio.as_completed([asyncio.ensure_future(timed(job)) for job in backlog]), 1):
        await commit
        if done % (count // 6) == 0 and len(probes) < 5:
            probes.append(asyncio.ensure_future(timed(urgent[3 + len(probes)])))
    beside = await asyncio.gather(*probes)
    return Round(sum(job.output_tokens for job in backlog + urgent[3:]) / (time.monotonic() - start), alone, beside)


async def _through_forebay(cell: Cell, count: int) -> Round:
    async with player_of(cell, samples=False) as player:
        return await _round(player.seconds_of, count)


async def _directly(url: str, count: int) -> Round:
    async with httpx.AsyncClient(trust_env=False, timeout=None, limits=httpx.Limits(max_connections=None)) as http:

        async def timed(job: Job) -> float:
            start = time.monotonic()
            (await http.post(f"{url}/v1/chat/completions", json=job.body())).raise_for_status()
            return time.monotonic() - start

        return await _round(timed, count)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scheduling.on_vllm", description=__doc__)
    parser.add_argument("server", metavar="URL")
    parser.add_argument("--jobs", type=int, default=72)
    parser.add_argument("--rounds", type=int, default=10, help="many short ones even out a machine whose speed drifts")
    options = parser.parse_args()

    rounds: dict[str, list[Round]] = {"Forebay": [], "All at once": []}
    for number in range(options.rounds):
        for name in sorted(rounds, reverse=number % 2 == 1):
            if name == "Forebay":
                with fresh_cell([options.server]) as cell:
                    one = asyncio.run(_through_forebay(cell, options.jobs))
            else:
                one = asyncio.run(_directly(options.server, options.jobs))
            rounds[name].append(one)
            beside = ", ".join(f"{seconds:.2f}" for seconds in one.beside)
            print(f"{name}: {one.tokens_a_second:.1f} tokens/s. Urgent, s: {one.alone:.2f} alone; {beside}", flush=True)

    ours, direct = (statistics.harmonic_mean([one.tokens_a_second for one in each]) for each in rounds.values())
    ratios = [a.tokens_a_second / b.tokens_a_second for a, b in zip(*rounds.values(), strict=True)]
    slowdowns = [seconds / one.alone for one in rounds["Forebay"] for seconds in one.beside]
    print(f"Tokens/s: {ours / direct:.1%} of all at once (target: {LEAST_THROUGHPUT:.0%})")
    print(f"In single rounds: {min(ratios):.0%} to {max(ratios):.0%}")
    print(
        f"An urgent job: {statistics.median(slowdowns):.2f} times its time alone at the median, "
        f"and {max(slowdowns):.2f} at most (target: {MOST_SLOWDOWN})"
    )
    sys.exit(0 if ours >= LEAST_THROUGHPUT * direct and max(slowdowns) <= MOST_SLOWDOWN else 1)


if __name__ == "__main__":
    main()
