"""Forebay beside Taskiq, Dramatiq, plain Celery and direct calls, as one table. Exits 1 if a target is missed."""

import argparse
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks.speed import backlog, commands, embeddings, file_run, latency, memory, scale, start, throughput
from benchmarks.speed.plot import draw
from benchmarks.speed.table import HEADER, Measure

Part = Callable[[argparse.Namespace], Iterable[Measure]]

PARTS: dict[str, Part] = {
    "commands": lambda _: commands.measure(),
    "backlog": lambda options: backlog.measure(options.rounds),
    "tenants": lambda options: scale.of_tenants(options.rounds),
    "adapters": lambda options: scale.of_adapters(options.rounds),
    "servers": lambda options: scale.of_servers(options.rounds),
    "latency": lambda options: latency.measure(options.rounds),
    "embeddings": lambda options: embeddings.measure(options.rounds),
    "help": lambda _: start.measure(),
}
LONG_PARTS: dict[str, Part] = {
    "site": lambda options: scale.of_a_large_site(options.rounds),
    "simulator": lambda options: throughput.on_simulator(options.rounds),
    "file": lambda options: file_run.measure(options.rounds),
    "memory": lambda options: memory.measure(options.soak),
    # Many short rounds even out a server whose speed drifts.
    "vllm": lambda options: throughput.on_vllm(options.vllm, 3 * options.rounds),
}
"""These run only when they are named."""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", choices=PARTS | LONG_PARTS, action="append")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--soak", type=int, default=1_000_000, metavar="JOBS", help="10,000 or more")
    parser.add_argument("--vllm", metavar="URL", help="an idle vLLM that runs 16 requests or more at once")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    options = parser.parse_args()
    if options.rounds < 1 or options.soak < 10_000:
        parser.error("--rounds is 1 or more, and --soak 10,000 or more")
    if ("vllm" in (options.only or ())) != bool(options.vllm):
        parser.error("--only vllm and --vllm go together")

    measures = []
    print(HEADER, flush=True)
    for part in options.only or PARTS:
        for measure in (PARTS | LONG_PARTS)[part](options):
            measures.append(measure)
            print(*measure.lines(), sep="\n", flush=True)
    if options.plot:
        draw(measures, options.plot)
    missed = [measure.title for measure in measures if not all(map(measure.meets, measure.targets))]
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
