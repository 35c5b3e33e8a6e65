"""A CSV file of 200,000 rows beside one of 20,000, each killed twice on the way. Exits 1 if a target is missed."""

import argparse
import csv
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.rig import peak_mib, running, simulated_server

MOST_GROWTH = 1.5
MOST_SLOWDOWN = 1.25
"""Of the time for each row."""
_FILLER = "The kettle boils fast, but its lid broke after a week. " * 5


@dataclass
class Figures:
    seconds: float = 0
    command_mib: float = 0
    redis_mib: float = 0


def measure(rows: int, server: str, folder: Path) -> Figures:
    source, output = folder / f"{rows}.csv", folder / f"{rows}.out.csv"
    with source.open("w", newline="") as file:
        csv.writer(file).writerows([("id", "review"), *((f"{number:07}", _FILLER) for number in range(rows))])
    command = [sys.executable, "-m", "forebay", "run", str(source), "-o", str(output), "--server", server]
    command += ["--template", "{{ id }} {{ review }}", "--keep-columns"]
    journal = Path(f"{output}.journal")
    figures = killed_twice(command, {}, rows, lambda: journal if journal.exists() else None)
    _check(rows, journal, output)
    return figures


def killed_twice(
    command: Sequence[str], variables: Mapping[str, str], rows: int, find_journal: Callable[[], Path | None]
) -> Figures:
    """Run the command to its end, killing it and all that it has started at a third and at two thirds of the rows."""
    figures, start, done, read = Figures(), time.monotonic(), 0, 0
    for kill_at in (rows // 3, 2 * rows // 3, rows + 1):
        with running(command, variables) as process:
            while done < kill_at and process.status() != psutil.STATUS_ZOMBIE:
                _note_peaks(process, figures)
                if journal := find_journal():
                    with journal.open("rb") as results:
                        results.seek(read)
                        done, read = done + results.read().count(b"\n"), results.tell()
                time.sleep(0.05)
    figures.seconds = time.monotonic() - start
    return figures


def _note_peaks(command: psutil.Process, figures: Figures) -> None:
    with suppress(psutil.NoSuchProcess, OSError):
        figures.command_mib = max(figures.command_mib, peak_mib(command))
        for child in command.children(recursive=True):
            if child.name().startswith(("redis", "valkey")):
                figures.redis_mib = max(figures.redis_mib, peak_mib(child))


def _check(rows: int, journal: Path, output: Path) -> None:
    with output.open(encoding="utf-8-sig", newline="") as file, journal.open("rb") as results:
        answered = [(row["id"], row["answer"].split()[1]) for row in csv.DictReader(file)]
        if answered != [(f"{number:07}",) * 2 for number in range(rows)] or sum(1 for _ in results) != rows:
            raise SystemExit(f"{output} does not have each row once, with its own answer")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_file", description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    rows = parser.parse_args().rows
    runs = []
    with tempfile.TemporaryDirectory() as folder, simulated_server("--token-seconds", "0") as server:
        for count in (rows // 10, rows):
            runs.append(run := measure(count, server, Path(folder)))
            peaks = f"the command {run.command_mib:.0f} MiB, Redis {run.redis_mib:.0f} MiB"
            print(
                f"{count:,} rows, each once: {run.seconds:.1f} s, {count / run.seconds:,.0f} rows/s. Peaks: {peaks}",
                flush=True,
            )
    small, large = runs
    growths = large.command_mib / small.command_mib, large.redis_mib / small.redis_mib
    slowdown = large.seconds / small.seconds / 10
    print(
        f"Ten times the rows: {growths[0]:.2f} times the command's memory and {growths[1]:.2f} times Redis's "
        f"(at most {MOST_GROWTH})"
    )
    print(f"{slowdown:.2f} times the time for each row (at most {MOST_SLOWDOWN})")
    sys.exit(0 if max(growths) <= MOST_GROWTH and slowdown <= MOST_SLOWDOWN else 1)


if __name__ == "__main__":
    main()
