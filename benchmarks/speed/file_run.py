"""`forebay run` from its start to its end, beside a script on OpenAI's SDK."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.peers import work
from benchmarks.rig import environment_with, simulated_server
from benchmarks.speed.contenders import PEERS_PYTHON
from benchmarks.speed.table import Measure, Target, in_turns

SCRIPT = "A script on OpenAI's SDK"
ROWS = 20_000


def write_rows(folder: Path, count: int) -> Path:
    with (path := folder / "rows.jsonl").open("w") as file:
        for number in range(count):
            row = {"custom_id": str(number), "method": "POST", "url": work.PATH, "body": work.body(number)}
            print(json.dumps(row), file=file)
    return path


def check_replies(path: Path, count: int) -> None:
    with path.open() as file:
        pairs = [(int(row["custom_id"]), work.number_in(row["response"]["body"])) for row in map(json.loads, file)]
    if sorted(pairs) != [(number, number) for number in range(count)]:
        raise SystemExit("Not every row has its own answer, once")


def script_command(source: Path, output: Path) -> list[str]:
    return [PEERS_PYTHON, "-m", "benchmarks.peers.on_sdk", str(source), str(output)]


def _forebay_command(source: Path, output: Path) -> list[str]:
    return [sys.executable, "-m", "forebay", "run", str(source), "-o", str(output)]


def _seconds(command_for: Callable[[Path, Path], list[str]]) -> float:
    flags = ("--slots", "4096", "--first-token-seconds", "0.05", "--token-seconds", "0")
    with simulated_server(*flags) as url, tempfile.TemporaryDirectory() as folder:
        source, output = write_rows(Path(folder), ROWS), Path(folder) / "replies.jsonl"
        environment, start = environment_with({"BENCH_SERVER_URL": url, "FOREBAY_SERVERS": url}), time.monotonic()
        subprocess.run(command_for(source, output), env=environment, check=True, capture_output=True)
        seconds = time.monotonic() - start
        check_replies(output, ROWS)
    return seconds


def measure(rounds: int) -> Iterator[Measure]:
    ways = {"`forebay run`": lambda: _seconds(_forebay_command), SCRIPT: lambda: _seconds(script_command)}
    yield Measure(f"A file of {ROWS:,} rows, s", in_turns(rounds, ways), [Target(SCRIPT, most=1)])
