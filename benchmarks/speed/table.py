"""Taking turns, and the table that comes of it."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

HEADER = "| Measure | Of | Median (range) | Forebay's, as a ratio | Target |\n|---|---|---|---|---|"


def in_turns(rounds: int, ways: Mapping[str, Callable[[], T]]) -> dict[str, list[T]]:
    """Every other round goes backwards, so that a machine whose speed drifts favours nobody."""
    results: dict[str, list[T]] = {name: [] for name in ways}
    for number in range(rounds):
        for name in reversed(list(ways)) if number % 2 else ways:
            results[name].append(ways[name]())
    return results


class Target(NamedTuple):
    name: str
    """Of the row. It bounds the ratio to that row, or with `is_absolute` the row's own median."""
    least: float = 0
    most: float = float("inf")
    is_absolute: bool = False

    def __str__(self) -> str:
        bound = f"At least {self.least:g}" if self.least else f"At most {self.most:g}"
        return bound if self.is_absolute else f"{bound} times"


class Measure(NamedTuple):
    title: str
    rows: Mapping[str, Sequence[float]]
    """Each has a figure from every round. Ratios are of the first row to the others."""
    targets: Sequence[Target] = ()

    def ratio_to(self, name: str) -> float:
        """The median of the rounds' own ratios, which a drift between rounds leaves as it is."""
        first = next(iter(self.rows.values()))
        return statistics.median(ours / theirs for ours, theirs in zip(first, self.rows[name], strict=True))

    def meets(self, target: Target) -> bool:
        figure = statistics.median(self.rows[target.name]) if target.is_absolute else self.ratio_to(target.name)
        return target.least <= figure <= target.most

    def lines(self) -> Iterable[str]:
        for place, (name, values) in enumerate(self.rows.items()):
            spread = f" ({_short(min(values))} to {_short(max(values))})" if len(values) > 1 else ""
            verdicts = (f"{t}: {'met' if self.meets(t) else '**missed**'}" for t in self.targets if t.name == name)
            figure, ratio = _short(statistics.median(values)) + spread, _short(self.ratio_to(name)) if place else ""
            yield f"| {'' if place else self.title} | {name} | {figure} | {ratio} | {'. '.join(verdicts)} |"


def _short(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
