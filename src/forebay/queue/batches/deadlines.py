"""Reads a deadline as people write it."""

import re
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta

from forebay.errors import ConfigurationError

Deadline = str | datetime | timedelta | float
"""A number is in seconds."""

NO_DEADLINE = "none"
_LONGEST_SECONDS = 365 * 86_400
_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}
_PART = r" *([0-9]{1,9}(?:\.[0-9]{1,9})?) *(s|min|m|h|d)"
_TIME_OF_DAY = re.compile(r"([0-9]{1,2}):([0-9]{2})(?::([0-9]{2}))?")


def seconds_until(deadline: Deadline, now: datetime | None = None, *, may_have_passed: bool = False) -> float:
    """Return the seconds to a deadline. A time of day is the next one, and with no zone it is this machine's."""
    now, shown = (now or datetime.now(UTC)).astimezone(), repr(str(deadline)[:80])
    match deadline:
        case datetime():
            seconds: float | None = (deadline.astimezone() - now).total_seconds()
        case timedelta():
            seconds = deadline.total_seconds()
        case int() | float():
            seconds = deadline
        case _:
            seconds = _seconds_in(str(deadline).strip(), now)
    if seconds is None:
        raise ConfigurationError(
            f"Bad deadline {shown}: give a span such as 90s, 8h or 1h30m, a time such as 08:00, "
            "or a date and a time such as 2031-05-17T08:00"
        )
    if not -_LONGEST_SECONDS * may_have_passed < seconds <= _LONGEST_SECONDS:
        raise ConfigurationError(f"Bad deadline {shown}: it has to be in the future, and within a year")
    return seconds


def _seconds_in(text: str, now: datetime) -> float | None:
    if re.fullmatch(f"(?:{_PART})+", text.lower()):
        return sum(float(number) * _UNITS[unit] for number, unit in re.findall(_PART, text.lower()))
    with suppress(ValueError, OverflowError, OSError):
        if found := _TIME_OF_DAY.fullmatch(text):
            hour, minute, second = map(int, found.groups("0"))
            # Each day gets its own offset, since the clocks may change overnight.
            days = (now.date() + timedelta(later) for later in (0, 1))
            moments = (datetime.combine(day, time(hour, minute, second)).astimezone() for day in days)
            return (next(moment for moment in moments if moment > now) - now).total_seconds()
        # A date alone could mean its start or its end.
        if ":" in text:
            return (datetime.fromisoformat(text).astimezone() - now).total_seconds()
    return None
