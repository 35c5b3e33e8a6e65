"""`forebay compare`, and showing a replay's figures."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from forebay.cli import flags
from forebay.errors import InputError
from forebay.files.atomic import atomic_write
from forebay.terminal import say, say_json, table

if TYPE_CHECKING:
    from forebay.workload.runs import ReplayRun

Plot = Annotated[Path | None, typer.Option("--plot", metavar="FILE", help="Draw it, as .png, .svg or .pdf.")]

_ROWS = {
    "requests": "Requests",
    "failed": "Failed",
    "seconds": "Seconds in all",
    "offered_per_second": "Offered a second",
    "requests_per_second": "Answered a second",
    "prompt_tokens_per_second": "Prompt tokens a second",
    "output_tokens_per_second": "Output tokens a second",
    "cache_hit_rate": "Prefix cache hits, %",
}
_TIMES = {"latency_seconds": "Latency", "first_token_seconds": "First token"}


def compare(
    before: Annotated[Path, typer.Argument(help="A run that `forebay replay --output` saved.")],
    after: Annotated[Path, typer.Argument(help="Another.")],
    plot: Plot = None,
    as_json: flags.Json = False,
) -> None:
    """Show two saved replays side by side, with the change in each figure."""
    from forebay.workload.plot import check_plot
    from forebay.workload.runs import read_run

    if plot:
        check_plot(plot)
        check_writable(plot, before, after)
    show([(str(path), read_run(path)) for path in (before, after)], plot, as_json=as_json)


def show(runs: Sequence[tuple[str, "ReplayRun"]], plot: Path | None, *, as_json: bool) -> None:
    from forebay.workload.plot import draw

    summaries = [run.summary() for _, run in runs]
    figures = [dict(_figures(summary)) for summary in summaries]
    # First, since whoever reads the figures may close the pipe.
    if plot:
        write(plot, draw(runs, plot))
    if as_json:
        is_pair = len(runs) == 2
        say_json(
            {"before": summaries[0], "after": summaries[1], "change": _changes(*summaries)} if is_pair else summaries[0]
        )
    else:
        header = ["", *(name for name, _ in runs), *["CHANGE"] * (len(runs) - 1)]
        say(table(header, (_row(label, [some[label] for some in figures]) for label in figures[0]), right_from=1))


def check_writable(path: Path, *inputs: Path | None) -> None:
    """Raise now if the file cannot be written, and not after a run that may take an hour."""
    if path.is_dir() or not all(os.access(each, os.W_OK) for each in (path.parent, *[path] * path.exists())):
        raise InputError(f"Cannot write {path}: it is a folder, its folder is missing, or it is not yours to write")
    if any(other and other.resolve() == path.resolve() for other in inputs):
        raise InputError(f"Cannot write {path}: this command reads or writes it for another purpose")


def write(path: Path, content: bytes) -> None:
    with atomic_write(path) as file:
        file.write(content)


def _figures(summary: dict[str, Any]) -> Iterator[tuple[str, float | None]]:
    for name, label in _ROWS.items():
        yield label, summary[name] and summary[name] * (100 if name == "cache_hit_rate" else 1)
    for name, label in _TIMES.items():
        for share, seconds in summary[name].items():
            yield f"{label} {share}, ms", seconds and seconds * 1000


def _row(label: str, values: list[float | None]) -> list[str]:
    cells = ["-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:,.1f}" for value in values]
    if len(values) == 2:
        change = _changes(*values)
        cells.append("-" if change is None else f"{change:+.1%}")
    return [label, *cells]


def _changes(before: Any, after: Any) -> Any:
    """Return each change as a share of `before`."""
    if isinstance(before, dict):
        names = [name for name in before if name in (*_ROWS, *_TIMES)] or list(before)
        return {name: _changes(before[name], after[name]) for name in names}
    return after / before - 1 if before and after is not None else None
