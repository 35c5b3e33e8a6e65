"""Tenants' shares, and an urgent job's time beside a backlog, against their targets. Exits 1 if one is missed."""

import argparse
import asyncio
import random
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial

from benchmarks.rig import simulated_server
from benchmarks.scheduling.player import Cell, Job, fresh_cell, player_of

MOST_SHARE_ERROR = 0.05
MOST_SLOWDOWN = 1.5
CRITICAL_JOBS = 20
_TOKEN_SECONDS = 0.005


def _server(slots: int, token_seconds: float, *flags: str) -> list[str]:
    times = ("--first-token-seconds", "0", "--token-seconds", str(token_seconds))
    return ["--slots", str(slots), "--output-tokens", "1", *times, *flags]


def shares(weights: list[int], jobs: int) -> bool:
    """Every other tenant's answers are five times as long. Tokens are counted while all have a backlog."""
    names = {f"t{number}": weight for number, weight in enumerate(weights)}
    backlog = [
        Job("default", name, 10, length)
        for (name, weight), length in zip(names.items(), [20, 100] * (len(weights) // 2), strict=True)
        for _ in range(round(jobs * weight * 30 / (10 + length)))
    ]

    async def play(cell: Cell) -> float:
        async with player_of(cell, samples=False) as player:
            await player.pause(True)
            commits = await player.send(backlog)
            await player.pause(False)
            start = player.now
            await asyncio.gather(*commits)
        first_dry = min(max(job.ended for job in backlog if job.tenant == name) for name in names)
        # All have the same work for their weight, so at the very end any order would look fair.
        return start + 0.75 * (first_dry - start)

    settings = {f"tenants__{name}__weight": weight for name, weight in names.items()}
    with simulated_server(*_server(32, 0.001)) as url, fresh_cell([url], settings, workers=2) as cell:
        until = asyncio.run(play(cell))
    tokens: Counter[str] = Counter()
    for job in backlog:
        tokens[job.tenant] += job.tokens * (job.ended <= until)
    fair = tokens.total() / sum(weights)
    errors = [tokens[name] / weight / fair - 1 for name, weight in names.items()]
    if len(weights) == 2:
        errors.append(tokens["t0"] / tokens["t1"] / (weights[0] / weights[1]) - 1)
    worst = max(map(abs, errors))
    print(f"{len(weights)} tenants: their parts of {tokens.total():,} tokens are within {worst:.1%} of their weights")
    return worst <= MOST_SHARE_ERROR


def urgency(slots: int, least_busy: float, *flags: str, settling_seconds: float = 3) -> bool:
    """Critical jobs of 0.25 s, one after another, beside a backlog of jobs of 0.5 to 2.5 s."""
    draw = random.Random(slots)

    async def play(cell: Cell) -> tuple[float, float, float]:
        async with player_of(cell) as player:
            idle = statistics.median([await player.seconds_of(Job("critical", "web", 20, 50)) for _ in range(5)])
            count = round(slots * (settling_seconds + 30))
            await player.send([Job("batch", "bulk", 100, draw.randint(100, 500)) for _ in range(count)])
            await asyncio.sleep(settling_seconds)
            start, times = player.now, []
            for _ in range(CRITICAL_JOBS):
                times.append(await player.seconds_of(Job("critical", "web", 20, 50)))
                await asyncio.sleep(draw.uniform(0.1, 0.5))
        return idle, max(times), statistics.mean(level.running for level in player.levels if level.at > start) / slots

    with simulated_server(*_server(slots, _TOKEN_SECONDS, *flags)) as url, fresh_cell([url]) as cell:
        idle, slowest, busy = asyncio.run(play(cell))
    print(
        f"{slots} slots {' '.join(flags)}".strip() + f": the slowest critical job took {slowest / idle:.2f} times "
        f"its {idle:.3f} s on the idle server, with the slots {busy:.1%} busy"
    )
    return slowest <= MOST_SLOWDOWN * idle and busy > least_busy


TARGETS: dict[str, Callable[[], bool]] = {
    "two-tenants": partial(shares, [3, 1], 1000),
    "100-tenants": partial(shares, [1 + number // 2 % 4 for number in range(100)], 200),
    "8-slots": partial(urgency, 8, 0.75),
    "24-slots": partial(urgency, 24, 0.85),
    "256-slots": partial(urgency, 256, 0.85),
    "no-metrics": partial(urgency, 24, 0.75, "--no-metrics", settling_seconds=30),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scheduling.targets", description=__doc__)
    parser.add_argument("--only", choices=TARGETS, action="append")
    missed = [name for name in parser.parse_args().only or TARGETS if not TARGETS[name]()]
    sys.exit(f"Missed: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
