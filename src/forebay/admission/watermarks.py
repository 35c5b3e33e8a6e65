"""Computes the three marks that bound a server's stock, which is the number of sequences in flight there."""

from typing import NamedTuple

from forebay.settings import AdmissionSettings

FIRST_LEVEL = 15
"""The upper mark of a server of which nothing is known."""


class Watermarks(NamedTuple):
    limit: int
    """Critical jobs may fill the server up to here."""
    upper: int
    """Other jobs stop here, and start again when the stock has fallen to `lower`."""
    lower: int


def under_capacity(capacity: int, headroom: int | None, urgent: int | None = None) -> Watermarks:
    """Return the marks for a server that is known to run `capacity` requests at once.

    Unless the headroom is set, it shrinks to the `urgent` slots that critical jobs have wanted, but never below one.
    """
    kept = _headroom(capacity, headroom)
    upper = max(capacity - (kept if headroom is not None or urgent is None else min(kept, max(urgent, 1))), 1)
    return Watermarks(capacity, upper, upper - max(upper // 200, 1))


def up_to(level: int, headroom: int | None) -> Watermarks:
    """Return the marks for trying whether a server takes `level` requests."""
    return Watermarks(level + _headroom(level, headroom), level, level - 1)


def allowed_by(settings: AdmissionSettings) -> dict[str, int]:
    marks = under_capacity(settings.max_requests, settings.headroom)._asdict() if settings.max_requests else {}
    return marks | ({"size_limit": settings.max_size} if settings.max_size else {})


def _headroom(capacity: int, chosen: int | None) -> int:
    """Return the slots kept for critical jobs: by default none of 2, 1 of 8, 3 of 32 or 256, and 10 of 1,024."""
    return max(min((capacity + 5) // 10, max(3, capacity // 100)), capacity > 2) if chosen is None else chosen
