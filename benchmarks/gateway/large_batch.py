"""A batch of 200,000 rows beside one of 20,000, on two gateways and S3, through kills. Exits 1 at a miss."""

import argparse
import json
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import openai
import psutil
from openai.types import Batch

from benchmarks.gateway.rig import KEY, gateway, object_store
from benchmarks.rig import family, fresh_redis, peak_mib, running, simulated_server
from forebay.local.process import free_port
from forebay.protocol.routes import CHAT

MOST_GROWTH = 1.5
KILLS = ("gateway", "worker", "gateway", "gateway")
"""At even steps through the batch. The gateway is the one that feeds it."""
_STALL_SECONDS = 600


@dataclass
class Figures:
    seconds: Counter[str] = field(default_factory=Counter)
    mib: Counter[str] = field(default_factory=Counter)
    repeated: int = 0


class Site(ExitStack):
    """Two gateways and a worker. Closing the stack of one kills it, with all its processes."""

    def __init__(self, variables: Mapping[str, str], figures: Figures) -> None:
        super().__init__()
        self._variables = variables
        self._figures = figures
        self.gateways: list[tuple[int, psutil.Process, ExitStack]] = []
        """Oldest first, and it is the oldest that has the batch."""
        self._worker = self.enter_context(ExitStack())

    def start_gateway(self) -> None:
        port, stack = free_port(), self.enter_context(ExitStack())
        self.gateways.append((port, stack.enter_context(gateway(port, self._variables)), stack))

    def restart_worker(self) -> None:
        self._worker.close()
        self._worker.enter_context(running([sys.executable, "-m", "forebay", "worker"], self._variables))

    def kill_gateway(self) -> None:
        self.note_peaks()
        self.gateways.pop(0)[2].close()

    def note_peaks(self) -> None:
        for _, process, _ in self.gateways:
            for name, member in zip(("serving", "feeding"), family(process), strict=True):
                self._figures.mib[name] = max(self._figures.mib[name], round(peak_mib(member)))

    def sdk(self) -> openai.OpenAI:
        http = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{self.gateways[-1][0]}/v1"
        return self.enter_context(openai.OpenAI(base_url=url, api_key=KEY, http_client=http))


def measure(rows: int, row_bytes: int, folder: Path, store: Mapping[str, str]) -> Figures:
    figures, source = Figures(), folder / "rows.jsonl"
    with source.open("w") as file:
        for number in range(rows):
            messages = [{"role": "user", "content": f"{number:07} ".ljust(row_bytes - 120, "x")}]
            row = {"custom_id": f"{number:07}", "method": "POST", "url": CHAT.path, "body": {"messages": messages}}
            print(json.dumps(row), file=file)
    with fresh_redis() as (url, redis), simulated_server("--token-seconds", "0") as server:
        variables = {"FOREBAY_REDIS_URL": url, "FOREBAY_SERVERS": server, "FOREBAY_LEASE_SECONDS": "5", **store}
        with Site(variables, figures) as site:
            site.start_gateway()
            site.restart_worker()
            batch = _run(site, source, rows, figures)
            _check(site.sdk(), batch, rows)
            site.note_peaks()
        figures.mib["Redis"] = round(peak_mib(redis))
        figures.repeated = httpx.get(f"{server}/simulator", trust_env=False).json()["requests"] - rows
    return figures


def _run(site: Site, source: Path, rows: int, figures: Figures) -> Batch:
    sdk, start = site.sdk(), time.monotonic()
    with source.open("rb") as file:
        file_id = sdk.files.create(file=file, purpose="batch").id
    figures.seconds["upload"] = round(time.monotonic() - start)
    batch = sdk.batches.create(input_file_id=file_id, endpoint="/v1/chat/completions", completion_window="24h")
    kills = [(rows * step // (len(KILLS) + 1), victim) for step, victim in enumerate(KILLS, 1)]
    done, done_at, killed_at_row = 0, time.monotonic(), 0
    while batch.status in ("validating", "in_progress", "finalizing"):
        time.sleep(0.25)
        batch = sdk.batches.retrieve(batch.id)
        if batch.request_counts and batch.request_counts.completed > done:
            done, done_at = batch.request_counts.completed, time.monotonic()
        if time.monotonic() > done_at + _STALL_SECONDS:
            raise SystemExit(f"The batch has stalled at row {done:,}")
        # The spare starts only when the other is seen at work, so it is known which has the batch.
        if len(site.gateways) == 1 and done > killed_at_row:
            site.start_gateway()
            sdk = site.sdk()
        elif kills and kills[0][0] <= done < rows and len(site.gateways) == 2:
            if kills.pop(0)[1] == "worker":
                site.restart_worker()
            else:
                site.kill_gateway()
                counts = sdk.batches.retrieve(batch.id).request_counts
                killed_at_row = counts.completed if counts else 0
    if kills or not (batch.completed_at and batch.finalizing_at and batch.in_progress_at):
        raise SystemExit(f"The batch is {batch.status}, with {len(kills)} kills to go: {batch.errors}")
    figures.seconds["validating"] = batch.in_progress_at - batch.created_at
    figures.seconds["running"] = batch.finalizing_at - batch.in_progress_at
    figures.seconds["finalizing"] = batch.completed_at - batch.finalizing_at
    return batch


def _check(sdk: openai.OpenAI, batch: Batch, rows: int) -> None:
    seen, tokens = bytearray(rows), 0
    with sdk.files.with_streaming_response.content(batch.output_file_id or "") as content:
        for row in map(json.loads, content.iter_lines()):
            body = row["response"]["body"]
            if body["choices"][0]["message"]["content"].split()[1] != row["custom_id"]:
                raise SystemExit(f"Row {row['custom_id']} has another's answer")
            seen[int(row["custom_id"])] += 1
            tokens += body["usage"]["total_tokens"]
    if seen.count(1) != rows or batch.error_file_id or not batch.usage or batch.usage.total_tokens != tokens:
        raise SystemExit(f"{seen.count(1):,} of {rows:,} rows are there once, with {tokens:,} tokens: {batch}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gateway.large_batch", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000], help="of each batch")
    parser.add_argument("--row-bytes", type=int, default=400)
    options = parser.parse_args()
    if not (weed := shutil.which("weed")):
        raise SystemExit("This needs `weed` on PATH, from conda-forge's seaweedfs")
    runs = []
    with tempfile.TemporaryDirectory() as folder, object_store(weed, Path(folder)) as store:
        for rows in options.rows:
            runs.append(run := measure(rows, options.row_bytes, Path(folder), store))
            print(f"{rows:,} rows, each once, through {len(KILLS)} kills. {run.repeated} requests were repeated.")
            print("  Seconds:", ", ".join(f"{name} {value}" for name, value in run.seconds.items()))
            print("  Peak MiB:", ", ".join(f"{name} {value}" for name, value in run.mib.items()), flush=True)
    growth = max(runs[-1].mib[name] / runs[0].mib[name] for name in runs[0].mib)
    print(f"The last took at most {growth:.2f} times the memory of the first (at most {MOST_GROWTH})")
    sys.exit(0 if growth <= MOST_GROWTH else 1)


if __name__ == "__main__":
    main()
