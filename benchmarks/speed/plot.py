"""A bar for each row of the table."""

import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.speed.table import Measure

_COLUMNS = 2


def draw(measures: list[Measure], path: Path) -> None:
    compared = [measure for measure in measures if len(measure.rows) > 1]
    lines = -(-len(compared) // _COLUMNS)
    figure = Figure(figsize=(12, 1.9 * lines), layout="constrained")
    for place, measure in enumerate(compared, 1):
        medians = list(map(statistics.median, measure.rows.values()))
        below = [median - min(values) for median, values in zip(medians, measure.rows.values(), strict=True)]
        above = [max(values) - median for median, values in zip(medians, measure.rows.values(), strict=True)]
        axes = figure.add_subplot(lines, _COLUMNS, place, title=measure.title)
        names = [name.replace("`", "") for name in measure.rows]
        axes.barh(names, medians, xerr=[below, above], color=["tab:blue"] + ["silver"] * (len(names) - 1))
        axes.invert_yaxis()
    figure.savefig(path, dpi=80)
