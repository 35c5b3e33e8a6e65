"""How long to wait before a request is sent again."""

import math
import random
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from forebay.errors import InferenceError

_JITTER = 0.25
_LONGEST_RETRY_AFTER_SECONDS = 3600


class RetryableFailure(Exception):
    """One attempt did not get an answer, and another may."""

    def __init__(
        self, error: InferenceError, *, spends_attempt: bool, retry_after: float = 0, server_died: bool = False
    ) -> None:
        super().__init__(error)
        self.error = error
        self.spends_attempt = spends_attempt
        """True only if the request failed on a server that is otherwise well. Waiting is not failing."""
        self.retry_after = retry_after
        self.server_died = server_died
        """The server had the request when it fell ill."""


class ServerInDoubt(RetryableFailure):
    """The request failed at a server that may itself be at fault, and a peer is to try it."""

    def __init__(self, error: InferenceError) -> None:
        super().__init__(error, spends_attempt=False)


def wait_after(
    retryable: RetryableFailure,
    spent: int,
    waits: Sequence[float],
    uniform: Callable[[float, float], float] = random.uniform,
) -> float | None:
    """Seconds until the next attempt, given those `spent` before this one. None when no retry is left."""
    if not retryable.spends_attempt:
        return retryable.retry_after
    if spent >= len(waits):
        return None
    return max(waits[spent] * uniform(1 - _JITTER, 1 + _JITTER), retryable.retry_after)


def parse_retry_after(header: str | None, now: datetime | None = None) -> float:
    """Seconds, from either form of the header. One that is missing or makes no sense counts as 0."""
    if not header:
        return 0
    try:
        seconds = float(header)
    except ValueError:
        try:
            moment = parsedate_to_datetime(header)
        except (ValueError, OverflowError):
            return 0
        seconds = (moment.replace(tzinfo=moment.tzinfo or UTC) - (now or datetime.now(UTC))).total_seconds()
    return 0 if math.isnan(seconds) else min(max(seconds, 0), _LONGEST_RETRY_AFTER_SECONDS)
