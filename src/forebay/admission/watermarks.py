"""The band within which a server's stock is kept."""

from typing import NamedTuple

from forebay.settings import AdmissionSettings

FIRST_LEVEL = 15
"""The upper mark of a server of which nothing is known."""


class Watermarks(NamedTuple):
    limit: int
    """Critical jobs go up to here."""
    upper: int
    """The others stop here, and start again at `lower`."""
    lower: int


def under_capacity(capacity: int, headroom: int | None) -> Watermarks:
    """For a server that runs `capacity` requests at once."""
    upper = max(capacity - _headroom(capacity, headroom), 1)
    return Watermarks(capacity, upper, upper - max(upper // 200, 1))


def up_to(level: int, headroom: int | None) -> Watermarks:
    """For a trial of whether a server takes `level` requests."""
    return Watermarks(level + _headroom(level, headroom), level, level - 1)


def allowed_by(settings: AdmissionSettings) -> dict[str, int]:
    marks = under_capacity(settings.max_requests, settings.headroom)._asdict() if settings.max_requests else {}
    return marks | ({"size_limit": settings.max_size} if settings.max_size else {})


def _headroom(capacity: int, chosen: int | None) -> int:
    """A large server frees a slot every few milliseconds, so it needs a smaller share. One of two cannot spare any."""
    return max(min((capacity + 5) // 10, max(3, capacity // 100)), capacity > 2) if chosen is None else chosen
