"""A row of plots for each scenario."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from benchmarks.scheduling.figures import Run
from forebay.settings import LANES

_STYLES = ("-", ":")
_LANE_COLOURS = dict(zip(LANES, ("tab:red", "tab:blue", "tab:green", "tab:gray"), strict=True))


def draw(pairs: list[list[Run]], path: Path) -> None:
    figure = Figure(figsize=(13, 2.1 * len(pairs) + 0.5), layout="constrained")
    for runs, row in zip(pairs, figure.subplots(len(pairs), 3, squeeze=False), strict=True):
        _draw_row(runs, *row)
    keys = [
        Line2D([], [], color="black", ls=ls, label=run.contender) for run, ls in zip(pairs[0], _STYLES, strict=True)
    ]
    keys += [Line2D([], [], color=colour, label=lane) for lane, colour in _LANE_COLOURS.items()]
    figure.legend(handles=keys, loc="outside upper center", ncols=len(keys))
    figure.savefig(path, dpi=80)


def _draw_row(runs: list[Run], queue: Any, stock: Any, waits: Any) -> None:
    for run, style in zip(runs, _STYLES, strict=True):
        times = [level.at for level in run.levels]
        queue.plot(times, [level.queued for level in run.levels], color="black", ls=style)
        stock.plot(times, [level.stock for level in run.levels], color="black", ls=style)
        for lane, colour in _LANE_COLOURS.items():
            if ranked := run.waits(lane):
                waits.ecdf([max(wait, 0.001) for wait in ranked], color=colour, ls=style)
    scenario = runs[0].scenario
    stock.axhline(sum(scenario.slots), color="tab:orange", lw=0.8)
    queue.set(title=f"{scenario.name}: jobs waiting in Redis", xlabel="seconds", ylim=(0, max(queue.get_ylim()[1], 5)))
    stock.set(title="Stock, and the servers' slots", xlabel="seconds", ylim=(0, None))
    waits.set(title="Share of jobs that waited less", xlabel="seconds", xscale="log", xlim=(0.001, 50))
    for axes in (queue, stock, waits):
        axes.grid(alpha=0.3)
