"""The cases on four simulated servers of the profile gpu-like, with two workers at their default settings."""

import asyncio
import io
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.gpu_time import work
from benchmarks.gpu_time.contenders import check, count_lines, seconds_of
from benchmarks.rig import environment_with, running, simulated_server, wait_until
from benchmarks.scheduling.player import Cell, Job, fresh_cell, player_of
from forebay.queue.batches.records import all_batches
from forebay.queue.connection import connect
from forebay.settings import Settings
from forebay.simulator.options import CHARACTERS_A_TOKEN, PROFILES, Options
from forebay.simulator.steps import Generation
from forebay.workload.arrivals import body_of
from forebay.workload.traces import read_workload

SERVERS, WORKERS, DOCUMENTS = 4, 2, 4000
_BATCH_SPEED = 1 / 3
"""At its own speed the profile would answer more rows a second than two cores can send beside it."""
_TRACE_SPEED, _TRACE_MEMORY_TOKENS = 4, 2_000_000
_SLOTS = SERVERS * Options().slots
_BLOCK_TOKENS = 16
_URGENT_SECONDS = 30


@contextmanager
def _servers(speed: float, **changes: int) -> Iterator[list[str]]:
    times = {name: value / speed for name, value in PROFILES["gpu-like"].items() if name.endswith("_seconds")}
    with ExitStack() as stack:
        urls = [stack.enter_context(simulated_server("--profile", "gpu-like")) for _ in range(SERVERS)]
        for url in urls:
            httpx.post(f"{url}/simulator", json=times | changes, trust_env=False).raise_for_status()
        yield urls


def _states(urls: Sequence[str]) -> list[dict[str, Any]]:
    return [httpx.get(f"{url}/simulator", trust_env=False).json() for url in urls]


def _cached_share(urls: Sequence[str]) -> float:
    states = _states(urls)
    return float(sum(each["cached_tokens"] for each in states) / sum(each["prompt_tokens"] for each in states))


def _endless_share(prompts: Iterator[str]) -> float:
    """Return the share of the tokens that one cache without a limit would have."""
    seen: set[int] = set()
    hits = tokens = 0
    for text in prompts:
        generation = Generation(len(text) // CHARACTERS_A_TOKEN + 1, 0, "stop", text)
        blocks = generation.blocks(_BLOCK_TOKENS)
        hits, tokens = hits + _BLOCK_TOKENS * len(seen.intersection(blocks)), tokens + generation.prompt_tokens
        seen.update(blocks)
    return hits / tokens


def _run_command(cell: Cell, source: Path, tenant: str) -> list[str]:
    flags = ["-o", f"{source}.out", "--redis-url", cell.redis_url, "--tenant", tenant]
    return [sys.executable, "-m", "forebay", "run", str(source), *flags]


def many_documents() -> None:
    print(f"{DOCUMENTS * work.QUESTIONS:,} such rows, shuffled. Curator takes only one server")
    rows = work.shuffled(work.questions(DOCUMENTS))
    endless = _endless_share(row["prompt"] for row in rows)
    with _servers(_BATCH_SPEED) as urls:
        script = seconds_of("Script", rows, urls, "simulator")
        print(f"  Script  {script:6.1f} s, {_cached_share(urls):.1%} of prompt tokens from the cache", flush=True)
    with _servers(_BATCH_SPEED) as urls, fresh_cell(urls, workers=WORKERS) as cell, tempfile.TemporaryDirectory() as at:
        source = work.write(Path(at, "in.jsonl"), rows)
        started = time.monotonic()
        with running(_run_command(cell, source, "a")) as command:
            wait_until(lambda: any(each["requests"] for each in _states(urls)), "the first request")
            waited = time.monotonic() - started
            wait_until(lambda: command.status() == psutil.STATUS_ZOMBIE, "the run")
        seconds, share = time.monotonic() - started, _cached_share(urls)
        assert count_lines(Path(f"{source}.out")) == len(rows)
        print(
            f"  Forebay {seconds:6.1f} s, {share:.1%} of prompt tokens from the cache; an endless one has {endless:.1%}"
        )
        check("Cache hits over those of an endless cache", share / endless, least=0.9)
        busy = min(each["busy_seconds"] for each in _states(urls)) / (seconds - waited)
        check(f"The idlest server's share of time in steps, from the first request at {waited:.1f} s", busy, least=0.9)


def beside_others(before: str) -> None:
    print(f"The same beside a second tenant that shares nothing, and critical jobs; and so at the commit {before}")
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", before, "src"], capture_output=True, check=True).stdout
        with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
            tar.extractall(folder, filter="data")
        variables = {"PYTHONPATH": f"{folder}/src"}
        with _contended(Path(folder), variables) as (cell, urls):
            # This code cannot read that commit's batches, so the servers say when they have turned over.
            wait_until(lambda: sum(each["requests"] for each in _states(urls)) >= 3 * _SLOTS, "the first answers")
            earlier = _urgent_times(cell, variables)
    with tempfile.TemporaryDirectory() as folder, _contended(Path(folder), {}) as (cell, urls):
        # Replies lag behind the turns by what is in the servers, and that is steady only once they have turned over.
        wait_until(lambda: sum(count >= _SLOTS for count in _completed(cell)) == 2, "both tenants' answers")
        start = _charged(cell)
        now = _urgent_times(cell, {})
        charged = _charged(cell) - start
        print(f"  Charged {dict(charged)}, with {_cached_share(urls):.1%} of all prompt tokens from the cache")
    check("One tenant's charge over the other's", max(charged.values()) / min(charged.values()), most=1.05)
    for what, cut in (("median", 9), ("95th percentile", 18)):
        ours, theirs = (statistics.quantiles(each, n=20)[cut] for each in (now, earlier))
        check(f"Critical jobs' {what}, {ours:.2f} s, over the earlier {theirs:.2f} s", ours / theirs, most=1)


@contextmanager
def _contended(folder: Path, variables: Mapping[str, str]) -> Iterator[tuple[Cell, list[str]]]:
    """Give two tenants a backlog each, and yield the cell with its servers."""
    files = {"a": work.shuffled(work.questions(DOCUMENTS)), "b": work.unrelated(20_000)}
    with (
        _servers(_BATCH_SPEED) as urls,
        fresh_cell(urls, workers=WORKERS, variables=variables) as cell,
        ExitStack() as stack,
    ):
        for tenant, rows in files.items():
            stack.enter_context(running(_run_command(cell, work.write(folder / tenant, rows), tenant), variables))
        yield cell, urls


def _completed(cell: Cell) -> list[int]:
    with connect(cell.redis_url) as client:
        return [batch["completed"] for batch in all_batches(client)]


def _charged(cell: Cell) -> Counter[str]:
    discount = 1 - Settings().scheduling.cached_token_share
    charged: Counter[str] = Counter()
    with connect(cell.redis_url) as client:
        for batch in all_batches(client, with_report=True):
            for each in batch.tokens:
                charged[batch.tenant] += round(each.input_tokens - discount * each.cached_tokens + each.output_tokens)
    return charged


def _urgent_times(cell: Cell, variables: Mapping[str, str]) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.gpu_time.urgent", cell.redis_url, str(_URGENT_SECONDS)]
    printed = subprocess.run(command, env=environment_with(variables), stdout=subprocess.PIPE, check=True).stdout
    return [float(each) for each in printed.split()]


@dataclass
class _TracedJob(Job):
    request: dict[str, Any] = field(default_factory=dict)

    def body(self) -> dict[str, Any]:
        return self.request


def conversations(trace: Path) -> None:
    print("The Mooncake trace as loose jobs")
    bodies = [(each.at, body_of(each, "", number, 1)) for number, each in enumerate(read_workload(trace, 1200))]
    endless = _endless_share(body["messages"][0]["content"] for _, body in bodies)

    async def play(cell: Cell) -> float:
        jobs = [_TracedJob("default", "default", 0, 0, at / _TRACE_SPEED, request=body) for at, body in bodies]
        async with player_of(cell, samples=False) as player:
            await player.play(jobs)
        assert all(job.end_reason == "answered" for job in jobs)
        return statistics.mean(job.ended - job.at for job in jobs) * _TRACE_SPEED

    for what, settings in (("least_loaded", {"routing__strategy": "least_loaded"}), ("No settings", {})):
        servers = _servers(_TRACE_SPEED, memory_tokens=_TRACE_MEMORY_TOKENS, max_model_len=2**18)
        with servers as urls, fresh_cell(urls, settings, workers=WORKERS) as cell:
            mean, share = asyncio.run(play(cell)), _cached_share(urls)
            busy = ", ".join(f"{each['requests']}" for each in _states(urls))
        print(f"  {what:<14}{share:.1%} from the cache, {mean:.2f} s a job at speed 1. Requests by server: {busy}")
    check(f"The share from the cache, where an endless one has {endless:.3f}", share, least=0.2)
