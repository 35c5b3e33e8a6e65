"""`make chaos`. It exits 1 if Forebay broke its promise. Plain Celery's breaches are only reported."""

import argparse
import sys
import tempfile
from collections import Counter
from contextlib import nullcontext
from pathlib import Path

from benchmarks.chaos.checker import Verdict
from benchmarks.chaos.faults import plan
from benchmarks.chaos.mutants import MUTATIONS, copy_without
from benchmarks.chaos.run import CONCURRENCY, Result, run


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=120)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=CONCURRENCY, help="run one of the two systems")
    parser.add_argument("--without", choices=MUTATIONS, help="take the fence, or a lease's return, out of Forebay")
    parser.add_argument("--patience", type=float, default=90, help="seconds of silence after which a job is lost")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder in which to leave the logs")
    options = parser.parse_args()

    faults = plan(options.seed, options.jobs, options.faults)
    kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(fault.kind for fault in faults).most_common())
    print(f"Seed {options.seed}: {options.jobs:,} jobs and {len(faults)} faults ({kinds})", flush=True)
    results: dict[str, Result] = {}
    with nullcontext(options.keep) if options.keep else tempfile.TemporaryDirectory() as root:
        for system in [options.only] if options.only else CONCURRENCY:
            folder = Path(root).absolute() / system
            folder.mkdir(parents=True)
            if options.without:
                copy_without(options.without, folder)
            results[system] = run(system, options.jobs, faults, folder, options.patience, options.seed)
            print(f"{system} is done after {results[system].seconds:.0f} s", flush=True)

    rows = {"": list(results)}
    for name in Verdict._fields:
        rows[name.replace("_", " ")] = [f"{getattr(result.verdict, name):,}" for result in results.values()]
    rows["crashes"] = [str(result.crashes) for result in results.values()]
    for name, cells in rows.items():
        print(f"{name:<18}" + "".join(f"{cell:>10}" for cell in cells))
    if (ours := results.get("forebay")) and ours.batches:
        print("\nForebay's batches, under random controls")
        for name, figure in ours.batches._asdict().items():
            print(f"{name.replace('_', ' '):<18}{figure:>10,}")
        breaches = ours.verdict.breaches + ours.batches.breaches + ours.crashes
        sys.exit(bool(breaches) or ours.verdict.accepted != options.jobs)


main()
