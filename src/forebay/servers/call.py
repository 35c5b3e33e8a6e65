"""One request as it goes from attempt to attempt, and the failures after which it is sent again."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Protocol

from forebay.admission.sizes import RequestUsage
from forebay.errors import InferenceError
from forebay.protocol.chunks import Event
from forebay.protocol.requests import Body
from forebay.protocol.routes import Route

DEATHS_OF_A_SUSPECT = 2
"""After this many deaths a request is a suspect, and a server runs only one at a time. The Lua has the same number."""
DEATHS_OF_A_KILLER = 4

_JITTER = 0.25
_LONGEST_RETRY_AFTER_SECONDS = 3600


class ChunkSink(Protocol):
    """Where the chunks of a streamed reply go."""

    def put(self, events: list[Event]) -> bool:
        """Take chunks, and return True when full. Nothing more is then read from the server until there is room."""

    async def until_room(self) -> None: ...


@dataclass(slots=True)
class InferenceCall:
    route: Route
    body: Body
    reader: ChunkSink | None = None
    is_urgent: bool = False
    may_restart: bool = False
    """Whether the reader can cope with a second answer after a part of the first."""
    was_let_in: bool = False
    attempts: int = 0
    """How many attempts it has spent."""
    deaths: int = 0
    """How many deaths of servers and workers count against it."""
    failed_at: set[str] = field(default_factory=set)
    """These servers get it again only if no other is ready."""
    doubts: dict[str, bool] = field(default_factory=dict)
    """The servers whose failure may have been their own fault, and whether each would otherwise cost an attempt."""
    verifiers: frozenset[str] = frozenset()
    """The other servers that should get it next, to show whose fault that failure was."""
    made_at: float = field(default_factory=time.monotonic)
    first_chunk_at: float | None = None
    chunks: int = 0
    """How many chunks its reader has been given."""
    use: RequestUsage | None = None
    """What the latest attempt used, which the gate reports with the permit."""
    is_only_stored: bool = False
    """Whether its reply may be skimmed. If it is, `content` has the bytes to store, and the reply is not whole."""
    content: bytes | None = None
    request_id: str | None = None
    """The caller's own id for it, which the server gets as X-Request-Id."""

    @property
    def model(self) -> str | None:
        return self.body.get("model")

    @property
    def as_chat(self) -> Body:
        return self.route.as_chat(self.body)

    @property
    def is_past_retrying(self) -> bool:
        return self.first_chunk_at is not None and not self.may_restart


class RetryableFailure(Exception):
    """One attempt did not get an answer, and another may."""

    def __init__(
        self, error: InferenceError, *, spends_attempt: bool, retry_after: float = 0, server_died: bool = False
    ) -> None:
        super().__init__(error)
        self.error = error
        self.spends_attempt = spends_attempt
        """This is true only if the request failed on a server that is otherwise healthy."""
        self.retry_after = retry_after
        self.server_died = server_died
        """Whether the server went down while it had the request."""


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
    """Return the seconds until the next attempt, or None if no retry is left after those already `spent`."""
    if not retryable.spends_attempt:
        return retryable.retry_after
    if spent >= len(waits):
        return None
    return max(waits[spent] * uniform(1 - _JITTER, 1 + _JITTER), retryable.retry_after)


def parse_retry_after(header: str | None, now: datetime | None = None) -> float:
    """Return the wait that Retry-After asks for, in seconds or as a date, up to an hour. A bad or missing one is 0."""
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


class Postponed(Exception):
    """The request is to be sent again after `seconds`, by a new run of its job."""

    def __init__(self, retryable: RetryableFailure, seconds: float) -> None:
        super().__init__(retryable.error)
        self.retryable = retryable
        self.seconds = seconds
