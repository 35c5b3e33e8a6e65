"""`forebay replay` sends recorded traffic to servers, and reports how they took it."""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from forebay.cli import flags
from forebay.cli.compare import Plot, check_writable, show, write
from forebay.errors import ConfigurationError
from forebay.humanize import counted, duration
from forebay.terminal import harmless

if TYPE_CHECKING:
    from forebay.workload.arrivals import Arrival
    from forebay.workload.replay import Replay

_LAG_WORTH_A_WORD_SECONDS = 0.05
_INTERRUPTED = 130


def replay(
    file: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="A recording, an Azure trace or a Mooncake trace.")
    ] = None,
    servers: flags.Servers = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The model for every request.")] = None,
    speed: Annotated[float, typer.Option(metavar="X", help="How many times as fast the requests arrive.")] = 1,
    scale: Annotated[float, typer.Option(metavar="X", help="Multiplies the counts of tokens.")] = 1,
    requests: Annotated[
        int | None, typer.Option("--requests", "-n", min=1, max=2_000_000, metavar="N", help="Only so many.")
    ] = None,
    rate: Annotated[float | None, typer.Option(metavar="N", help="With no file: make up N requests a second.")] = None,
    arrivals: Annotated[
        str | None, typer.Option(metavar="HOW", help="constant, poisson (default) or gamma:CV.")
    ] = None,
    prompt_tokens: Annotated[
        str | None, typer.Option(metavar="SIZE", help="A number (256), or as in uniform:10,500 or lognormal:300,0.8.")
    ] = None,
    output_tokens: Annotated[str | None, typer.Option(metavar="SIZE", help="Likewise (64).")] = None,
    seed: Annotated[int, typer.Option(help="For the times and sizes of made-up load.")] = 0,
    strategy: Annotated[str | None, typer.Option(metavar="NAME", help="In place of routing.strategy.")] = None,
    no_stream: Annotated[bool, typer.Option("--no-stream", help="Ask for whole replies.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", metavar="FILE", help="Save the run.")] = None,
    compare: Annotated[Path | None, typer.Option(metavar="FILE", help="Show a saved run beside this one.")] = None,
    plot: Plot = None,
    as_json: flags.Json = False,
) -> None:
    """Play recorded, traced or made-up load at servers, and report throughput, latency and time to first token.

    Each request goes when it is due, however slow the servers are. Ctrl-C stops, and reports on what was sent.
    """
    import uvloop

    from forebay.client.client import Client
    from forebay.files.atomic import check_own
    from forebay.settings import load_settings
    from forebay.workload.plot import check_plot
    from forebay.workload.replay import CLIENT_SETTINGS, Replay
    from forebay.workload.runs import ReplayRun, is_saved_run, read_run

    for flag, value in (("speed", speed), ("scale", scale), ("rate", rate)):
        if value is not None and not (math.isfinite(value) and 1e-4 <= value <= 1e9):
            raise ConfigurationError(f"Bad flag --{flag}: expected a number above 0")
    if plot:
        check_plot(plot)
        check_writable(plot, file, compare, output)
    if output:
        check_writable(output, file, compare)
        check_own(output, "saved replay", is_saved_run)
    runs = [(str(compare), read_run(compare))] if compare else []
    workload = _workload(file, requests, rate, arrivals, prompt_tokens, output_tokens, seed)
    routing = {"strategy": strategy} if strategy else None
    client = Client(flags.joined(servers), routing=routing, registry=None, **CLIENT_SETTINGS)
    player = Replay(client, speed, scale, model, streams=not no_stream)

    _note(f"Playing {counted(len(workload), 'request')} over {duration(workload[-1].at / speed)}")
    is_whole = uvloop.run(_play(player, workload))
    run = ReplayRun(
        source=str(file or "synthetic"),
        speed=speed,
        strategy=load_settings(routing=routing).routing.strategy,
        servers=client.servers,
        cache_hit_rate=player.cache_hit_rate,
        samples=sorted(player.samples, key=lambda sample: sample.due),
    )
    try:
        if output:
            write(output, run.text().encode())
    finally:
        show([*runs, (str(output or "this run"), run)], plot, as_json=as_json)

    summary = run.summary()
    for error, count in summary["errors"].items():
        _note(f"{count:,} {error}: {player.messages.get(error, 'open when the replay was stopped')[:200]}")
    for url in player.lost:
        _note(f"{url} was no longer ready at the end")
    if (lag := summary["lag_seconds"]["p99"] or 0) > _LAG_WORTH_A_WORD_SECONDS:
        _note(f"This process fell behind, by {lag * 1000:,.0f} ms at p99. That is part of the times above.")
    raise typer.Exit(_INTERRUPTED if not is_whole else int(summary["failed"] > 0))


def _workload(
    file: Path | None,
    requests: int | None,
    rate: float | None,
    arrivals: str | None,
    prompt_tokens: str | None,
    output_tokens: str | None,
    seed: int,
) -> list["Arrival"]:
    from forebay.workload.arrivals import synthesize
    from forebay.workload.traces import read_workload

    if file and (rate or arrivals or prompt_tokens or output_tokens):
        raise ConfigurationError("A file has its own times and sizes. Change them with --speed and --scale.")
    if file:
        return read_workload(file, requests)
    if not rate:
        raise ConfigurationError("Name a file to play, or make load up with --rate.")
    return synthesize(requests or 100, rate, arrivals or "poisson", prompt_tokens or "256", output_tokens or "64", seed)


async def _play(player: "Replay", workload: list["Arrival"]) -> bool:
    import asyncio
    import signal

    async with player.client:
        playing = asyncio.create_task(player.play(workload))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, playing.cancel)
        await asyncio.wait([playing])
    return not playing.cancelled() and playing.result() is None


def _note(text: str) -> None:
    print(harmless(text, sys.stderr.encoding), file=sys.stderr)
