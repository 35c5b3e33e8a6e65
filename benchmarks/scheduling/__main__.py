"""Forebay beside first in, first out. Both get the same jobs at the same time, each in a cell of its own."""

import argparse
import asyncio
import copy
import json
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import httpx

from benchmarks.rig import simulated_server
from benchmarks.scheduling.figures import Run
from benchmarks.scheduling.player import Cell, Job, fresh_cell, player_of
from benchmarks.scheduling.plots import draw
from benchmarks.scheduling.scenarios import PREFILL_SHARE, Scenario, scenarios

_HEADER = (
    f"{'':<9}{'tokens/s':>9}{'queued':>8}{'stock':>7}{'Jain':>7}  "
    f"{'lane':<10}{'wait, s: p50':>13}{'p90':>7}{'p99':>7}{'refused':>9}{'evicted':>9}"
)


def compare(scenario: Scenario) -> list[Run]:
    def servers() -> list[str]:
        flags = ["--first-token-seconds", "0", "--token-seconds", str(scenario.token_seconds), "--output-tokens", "1"]
        flags += ["--prefill-token-seconds", str(scenario.token_seconds * PREFILL_SHARE)]
        return [stack.enter_context(simulated_server("--slots", str(slots), *flags)) for slots in scenario.slots]

    async def both(cells: list[Cell]) -> list[Run]:
        for cell in cells:
            # A worker takes its first job a second after it joins, which would count against the later cell.
            async with player_of(cell, samples=False) as player:
                await player.seconds_of(Job("default", "warm-up", 2, 1))
        return await asyncio.gather(*(_play(scenario, cell) for cell in cells))

    with ExitStack() as stack:
        cells = [stack.enter_context(fresh_cell(servers(), scenario.settings, is_fifo=fifo)) for fifo in (False, True)]
        return asyncio.run(both(cells))


async def _play(scenario: Scenario, cell: Cell) -> Run:
    jobs = copy.deepcopy(scenario.jobs)
    async with player_of(cell) as player:
        await asyncio.gather(player.play(jobs), *([_outage(cell, *scenario.outage)] if scenario.outage else []))
    return Run("FIFO" if cell.is_fifo else "Forebay", scenario, jobs, player.levels)


async def _outage(cell: Cell, start: float, seconds: float) -> None:
    await asyncio.sleep(start)
    async with httpx.AsyncClient(trust_env=False) as http:
        reply = await http.post(f"{cell.servers[0]}/simulator", json={"fault": "closed", "seconds": seconds})
    reply.raise_for_status()


def _show(summary: dict[str, Any]) -> None:
    start = "{contender:<9}{tokens_per_second:9,.0f}{queued:8.0f}{stock:7.1f}{jain:7.3f}".format_map(summary)
    for lane, figures in summary["lanes"].items():
        waits = "".join(f"{figures[share] or 0:7.2f}" for share in ("p50", "p90", "p99"))
        print(f"{start:<42}{lane:<16}{waits}{figures['refused']:9,}{figures['evicted']:9,}", flush=True)
        start = ""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scheduling", description=__doc__)
    parser.add_argument("traces", type=Path, nargs="*", help="of github.com/Azure/AzurePublicDataset, or any other")
    parser.add_argument("--only", action="append", metavar="SCENARIO")
    parser.add_argument("--output", type=Path, default=Path("build"), help="for scheduling.png and scheduling.json")
    options = parser.parse_args()
    known = {scenario.name: scenario for scenario in scenarios(options.traces)}
    if unknown := set(options.only or ()) - set(known):
        parser.error(f"no scenario {min(unknown)}; there are {', '.join(known)}")
    options.output.mkdir(parents=True, exist_ok=True)

    pairs = []
    for name in options.only or known:
        pairs.append(compare(known[name]))
        print(f"\n{name}\n{_HEADER}")
        for run in pairs[-1]:
            _show(run.summary())
    summaries = [run.summary() for runs in pairs for run in runs]
    (options.output / "scheduling.json").write_text(json.dumps(summaries, indent=1))
    draw(pairs, options.output / "scheduling.png")
    failed = sum(summary["failed"] for summary in summaries)
    sys.exit(f"{failed} jobs failed" if failed else 0)


main()
