"""Runs a file through each contender, as a command from its start to its exit, and prints what is measured."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from benchmarks.gpu_time.work import Row, write
from benchmarks.rig import environment_with

Contender = Literal["Forebay", "forebay.run", "Script", "Curator"]

CURATOR = Path(".venv-curator/bin/python")
_OFFLINE = {
    "TELEMETRY_ENABLED": "false",
    "CURATOR_VIEWER": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    # Nothing listens there, so whatever else it would fetch fails on this machine.
    "https_proxy": "http://127.0.0.1:1",
    "no_proxy": "127.0.0.1",
}

missed: list[str] = []


def seconds_of(
    contender: Contender,
    rows: Iterable[Row],
    servers: Sequence[str],
    model: str,
    *,
    embeds: bool = False,
    redis_url: str = "",
) -> float:
    with tempfile.TemporaryDirectory() as folder:
        source, output = write(Path(folder, "in.jsonl"), rows), Path(folder, "out.jsonl")
        files, kind = [source, output, model], "embed" if embeds else "chat"
        where = ["--redis-url", redis_url] if redis_url else ["--server", ",".join(servers)]
        flags = ["-o", output, *where, *["--embed"] * embeds]
        commands: dict[Contender, list[object]] = {
            "Forebay": [sys.executable, "-m", "forebay", "run", source, *flags],
            "forebay.run": [sys.executable, "-m", "benchmarks.peers.file_as_a_frame", *files, servers[0]],
            "Script": [sys.executable, "-m", "benchmarks.peers.file_on_sdk", *files, kind, *servers],
            "Curator": [CURATOR, "-m", "benchmarks.peers.file_on_curator", *files, servers[0]],
        }
        variables = environment_with(
            _OFFLINE | {"HOME": folder} if contender == "Curator" else {"XDG_DATA_HOME": folder}
        )
        started = time.monotonic()
        ran = subprocess.run(list(map(str, commands[contender])), env=variables, capture_output=True, check=False)
        seconds = time.monotonic() - started
        if ran.returncode or count_lines(output) != count_lines(source):
            raise SystemExit(f"{contender} did not answer every row:\n{ran.stderr.decode()[-3000:]}")
    return seconds


def count_lines(path: Path) -> int:
    with path.open("rb") as file:
        return sum(1 for _ in file)


def check(what: str, value: float, *, least: float | None = None, most: float | None = None) -> None:
    is_met = (least is None or value >= least) and (most is None or value <= most)
    target = " and ".join(f"at {name} {bound:g}" for name, bound in (("least", least), ("most", most)) if bound)
    print(f"  {'ok    ' if is_met else 'MISSED'} {what}: {value:.3f} (target: {target})", flush=True)
    missed.extend([what] * (not is_met))
