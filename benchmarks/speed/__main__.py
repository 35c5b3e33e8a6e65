"""Forebay beside Taskiq, Dramatiq, plain Celery and direct calls, as one table. Exits 1 if a target is missed."""

import argparse
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.speed import backlog, depth, file_run, latency, memory, start, throughput
from benchmarks.speed.plot import draw
from benchmarks.speed.table import HEADER, Measure

PARTS: dict[str, Callable[[argparse.Namespace], Iterable[Measure]]] = {
    # Many short rounds even out a server whose speed drifts.
    "vllm": lambda options: throughput.on_vllm(options.vllm, 2 * options.rounds) if options.vllm else (),
    "backlog": lambda options: backlog.measure(options.rounds),
    "depth": lambda options: depth.measure(options.rounds),
    "latency": lambda options: latency.measure(options.rounds),
    "simulator": lambda options: throughput.on_simulator(options.rounds),
    "file": lambda options: file_run.measure(options.rounds),
    "help": lambda _: start.measure(),
    "memory": lambda options: memory.measure(options.soak),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--soak", type=int, default=1_000_000, metavar="JOBS", help="10,000 or more")
    parser.add_argument("--vllm", metavar="URL", help="an idle vLLM that runs 16 requests or more at once")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    options = parser.parse_args()
    if options.rounds < 1 or options.soak < 10_000:
        parser.error("--rounds is 1 or more, and --soak 10,000 or more")

    measures = []
    print(HEADER, flush=True)
    for part in options.only or PARTS:
        for measure in PARTS[part](options):
            measures.append(measure)
            print(*measure.lines(), sep="\n", flush=True)
    if not options.vllm:
        print("\nReal vLLM was left out, since --vllm names none.")
    if options.plot:
        draw(measures, options.plot)
    missed = [measure.title for measure in measures if not all(map(measure.meets, measure.targets))]
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
