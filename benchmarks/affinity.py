"""Prefix affinity beside round robin and least loaded, on a trace with shared openings and four simulated servers."""

import argparse
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.rig import simulated_server
from forebay.workload.runs import read_run

SERVERS = 4
PREFILL_TOKENS_A_SECOND = 10_000
OUTPUT_TOKENS_A_SECOND = 40
CACHE_TOKENS = 2_000_000


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.affinity", description=__doc__)
    parser.add_argument("trace", type=Path, help="conversation_trace.jsonl of github.com/kvcache-ai/Mooncake")
    parser.add_argument("--requests", default="1200")
    parser.add_argument("--speed", type=float, default=4, help="of the trace and the servers alike")
    options = parser.parse_args()
    flags = {
        "--first-token-seconds": 0.02 / options.speed,
        "--prefill-token-seconds": 1 / PREFILL_TOKENS_A_SECOND / options.speed,
        "--token-seconds": 1 / OUTPUT_TOKENS_A_SECOND / options.speed,
        "--cache-tokens": CACHE_TOKENS,
        "--max-model-len": 2**18,
    }

    print(f"{'':<16}{'cache hits':>12}{'first token: mean':>20}{'p50':>8}{'p90':>8}{'p99':>8}  (seconds at speed 1)")
    for strategy in ("round_robin", "least_loaded", "prefix_affinity"):
        with ExitStack() as stack:
            words = [str(word) for flag in flags.items() for word in flag]
            urls = ",".join(stack.enter_context(simulated_server(*words)) for _ in range(SERVERS))
            saved = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "run.json"
            command = [sys.executable, "-m", "forebay", "replay", options.trace, "--server", urls, "-o", saved]
            command += ["--strategy", strategy, "--speed", str(options.speed), "--requests", options.requests]
            subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
            run = read_run(saved)
        summary = run.summary()
        mean = sum(sample.first_token or 0 for sample in run.samples) / len(run.samples) * options.speed
        times = "".join(
            f"{summary['first_token_seconds'][share] * options.speed:8.2f}" for share in ("p50", "p90", "p99")
        )
        print(f"{strategy:<16}{run.cache_hit_rate:12.1%}{mean:20.2f}{times}", flush=True)


main()
