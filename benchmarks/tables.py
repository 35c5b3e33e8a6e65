"""`forebay.run` beside Curator, and Parquet shards from S3 and back at two sizes. Exits 1 if a target is missed."""

import argparse
import secrets
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import pyarrow
import pyarrow.parquet

import forebay
from benchmarks.gateway.rig import bucket_of, object_store
from benchmarks.gpu_time.contenders import Contender, check, missed, seconds_of
from benchmarks.large_file import MOST_GROWTH, killed_twice
from benchmarks.rig import simulated_server

_SHARDS = 20
_FILLER = "The kettle boils fast, but its lid broke after a week. " * 5


def beside_curator(rows: int, rounds: int) -> None:
    prompts = [{"prompt": f"{number} {_FILLER}", "max_tokens": 16} for number in range(rows)]
    seconds: dict[Contender, list[float]] = {"forebay.run": [], "Curator": []}
    with simulated_server("--slots", "4096", "--first-token-seconds", "0.05", "--token-seconds", "0") as server:
        for number in range(rounds):
            for contender in list(seconds)[:: -1 if number % 2 else 1]:
                seconds[contender].append(seconds_of(contender, prompts, [server], "simulator"))
                print(f"{rows:,} rows, {contender}: {seconds[contender][-1]:.1f} s", flush=True)
        calls = []
        for _ in range(6):
            started = time.monotonic()
            forebay.run(prompts[:1], server=server, progress=False)
            calls.append(time.monotonic() - started)
    print(f"A call of one row: the first {calls[0]:.2f} s, later ones {statistics.median(calls[1:]):.2f} s")
    ratios = (ours / theirs for ours, theirs in zip(*seconds.values(), strict=True))
    check("its time, against Curator's", statistics.median(ratios), most=1)


def through_s3(rows: int) -> None:
    if not (weed := shutil.which("weed")):
        raise SystemExit("This needs `weed` on PATH, from conda-forge's seaweedfs")
    with (
        tempfile.TemporaryDirectory() as folder,
        object_store(weed, Path(folder)) as store,
        simulated_server("--token-seconds", "0") as server,
    ):
        variables = {name: value for name, value in store.items() if not name.startswith("FOREBAY_")}
        small, large = (_peak_for(count, server, variables, Path(folder, str(count))) for count in (rows // 10, rows))
    check("the command's memory for ten times the rows", large / small, most=MOST_GROWTH)


def _peak_for(rows: int, server: str, variables: Mapping[str, str], folder: Path) -> float:
    bucket, root, each = bucket_of(variables), f"forebay/{rows}", rows // _SHARDS
    for shard in range(_SHARDS):
        columns = {
            "number": range(shard * each, (shard + 1) * each),
            "text": [secrets.token_hex(500) for _ in range(each)],
        }
        with bucket.open(f"{root}/in/part-{shard}.parquet", "wb") as file:
            pyarrow.parquet.write_table(pyarrow.table(columns), file)
    command = [sys.executable, "-m", "forebay", "run", f"s3://{root}/in", "-o", f"s3://{root}/out.parquet"]
    command += ["--template", "{{ number }} {{ text }}", "--keep-columns", "--server", server]
    figures = killed_twice(
        command, {**variables, "XDG_DATA_HOME": str(folder)}, rows, lambda: next(folder.rglob("*.journal"), None)
    )
    with bucket.open(f"{root}/out.parquet") as file:
        table = pyarrow.parquet.read_table(file, columns=["number", "answer"]).to_pydict()
    if not table["number"] == [int(answer.split()[1]) for answer in table["answer"]] == list(range(each * _SHARDS)):
        raise SystemExit("The output does not have each row once, with its own answer")
    size = bucket.du(f"{root}/in") / 2**20
    print(
        f"{rows:,} rows of {size:.0f} MiB, each once: {figures.seconds:.0f} s, {figures.command_mib:.0f} MiB",
        flush=True,
    )
    return figures.command_mib


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tables", description=__doc__)
    parser.add_argument("--only", choices=["curator", "s3"])
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if given.only != "s3":
        beside_curator(20_000, given.rounds)
    if given.only != "curator":
        through_s3(100_000)
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
