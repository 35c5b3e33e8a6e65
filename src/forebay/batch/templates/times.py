"""Dates, times and durations in a condition, which compare by their value and not as text."""

import operator
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from forebay.batch.templates.cells import Cell, Empty

_MOMENT = re.compile(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d[\d:.+Z-]*)?", re.ASCII)
_CLOCK = re.compile(r"(?:(-?\d{1,8}) days?,? \+?)?(\d{1,6}):(\d\d)(?::(\d\d(?:\.\d+)?))?", re.ASCII)
_AMOUNT = re.compile(
    r"(-?\d{1,7}(?:\.\d+)?) ?(?:(w)(?:eeks?)?|(d)(?:ays?)?|(h)(?:ours?)?|(m)in(?:ute)?s?|(s)(?:econds?)?)"
)
_UNITS = {"w": "weeks", "d": "days", "h": "hours", "m": "minutes", "s": "seconds"}
_PARTS = ("year", "month", "day", "hour", "minute")


def _comparison(operation: Callable[[Any, Any], bool]) -> Callable[["Time", Any], bool]:
    def compare(cell: "Time", other: Any) -> bool:
        if isinstance(other, Empty):
            return False
        if (time := cell.as_its_kind(other)) is not None:
            return operation(cell.time, time)
        if operation is operator.eq:
            return str(cell) == (str(other) if isinstance(other, str) else other)
        example = "'2025-03-31 09:00'" if isinstance(cell.time, datetime) else "'2 days' or '1:30:00'"
        raise ValueError(f"{cell.column!r} holds {cell[:40]!r}. Compare it with a text such as {example}")

    return compare


class Time(Cell):
    time: datetime | timedelta

    def as_its_kind(self, other: Any) -> datetime | timedelta | None:
        if not isinstance(other, str):
            return None
        if isinstance(self.time, timedelta):
            return _duration_in(str(other))
        # A year or a month stands for its start.
        moment = _moment_in(str(other) + "0000-01-01"[len(other) :] * (len(other) in (4, 7)))
        # As in pandas, a time with no zone is in that of the cell.
        return moment.replace(tzinfo=self.time.tzinfo) if moment and not moment.tzinfo else moment

    def __getattr__(self, name: str) -> Any:
        if name not in _PARTS:
            raise AttributeError(name)
        return getattr(self.time, name)

    __hash__ = str.__hash__
    __eq__, __lt__, __le__, __gt__, __ge__ = map(
        _comparison, (operator.eq, operator.lt, operator.le, operator.gt, operator.ge)
    )


def or_time(value: Any, name: str) -> Any:
    """Return a text that is a date, a time or a duration as one, and any other value as it is."""
    if not isinstance(value, str) or isinstance(value, Time):
        return value
    text = str(value)
    if (time := _moment_in(text) or (_duration_in(text) if ":" in text else None)) is None:
        return value
    cell = Time(text, name, None)
    cell.time = time
    return cell


def _moment_in(text: str) -> datetime | None:
    with suppress(ValueError):
        return datetime.fromisoformat(text) if _MOMENT.fullmatch(text) else None
    return None


def _duration_in(text: str) -> timedelta | None:
    if found := _CLOCK.fullmatch(text):
        days, hours, minutes, seconds = (float(each or 0) for each in found.groups())
        return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
    found = _AMOUNT.fullmatch(text)
    return found and timedelta(**{_UNITS[found[found.lastindex or 0]]: float(found[1])})
