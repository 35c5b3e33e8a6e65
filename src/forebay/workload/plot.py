"""A picture of one run, or of two over each other."""

import io
import warnings
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forebay.errors import ConfigurationError
from forebay.files.atomic import check_own
from forebay.system.extras import require_extra
from forebay.workload.runs import ReplayRun

_FORMATS = ("png", "svg", "pdf")
_MOST_POINTS = 5000
_BINS = 40
_MAKER = "Forebay replay plot"


def check_plot(path: Path) -> None:
    if path.suffix[1:].lower() not in _FORMATS:
        raise ConfigurationError("Bad flag --plot: the name has to end in .png, .svg or .pdf")
    require_extra("plot", ("matplotlib",), "--plot needs matplotlib.")
    check_own(path, "plot", lambda start: _MAKER.encode() in start)


def draw(runs: Sequence[tuple[str, ReplayRun]], path: Path) -> bytes:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # A file's name is no formula, and a glyph that the font lacks is no reason for a warning.
    with rc_context({"text.parse_math": False}), warnings.catch_warnings(action="ignore", category=UserWarning):
        figure = Figure(figsize=(11, 7), layout="constrained")
        (latency, first_token), (over_time, throughput) = figure.subplots(2, 2)
        for number, (_, run) in enumerate(runs):
            color = f"C{number}"
            done = [sample for sample in run.samples if not sample.error]
            _shares(latency, [sample.latency for sample in done], color)
            _shares(first_token, [sample.first_token for sample in done if sample.first_token is not None], color)
            for samples, marker in ((done, "."), ([sample for sample in run.samples if sample.error], "x")):
                some = _thinned(samples)
                over_time.scatter(
                    [one.due for one in some], [one.latency for one in some], 12, color, marker=marker, clip_on=False
                )
            _throughput(throughput, run, color)
        latency.set(title="Latency", xlabel="seconds", ylabel="% of requests within")
        first_token.set(title="Time to first token", xlabel="seconds", ylabel="% of requests within")
        over_time.set(title="Latency of each request (x: failed)", xlabel="due at, seconds", ylabel="seconds")
        throughput.set(title="Throughput, by when requests ended", xlabel="seconds", ylabel="output tokens a second")
        for axes in figure.axes:
            axes.set(xlim=(0, None), ylim=(0, None))
            axes.grid(alpha=0.3)
        latency.legend(latency.lines, [name for name, _ in runs], loc="lower right")
        picture = io.BytesIO()
        figure.savefig(picture, format=path.suffix[1:].lower(), metadata={"Title": _MAKER})
    return picture.getvalue()


def _shares(axes: Any, values: list[float], color: str) -> None:
    points = _thinned([(value, 100 * rank / len(values)) for rank, value in enumerate(sorted(values), 1)])
    axes.step([value for value, _ in points], [share for _, share in points], color=color, where="post")


def _throughput(axes: Any, run: ReplayRun, color: str) -> None:
    width = (max((sample.due + sample.latency for sample in run.samples), default=0) or 1) / _BINS
    tokens: Counter[int] = Counter()
    for sample in run.samples:
        tokens[min(int((sample.due + sample.latency) / width), _BINS - 1)] += sample.output_tokens
    axes.stairs([tokens[at] / width for at in range(_BINS)], [at * width for at in range(_BINS + 1)], color=color)


def _thinned(points: list[Any]) -> list[Any]:
    """Return fewer values to draw, counted from the end so that the slowest is among them."""
    return points[:: -(len(points) // _MOST_POINTS + 1)][::-1]
