"""What is seen of a server at one look, and what is believed of it between looks."""

from typing import Literal, NamedTuple

from pydantic import BaseModel

from forebay.admission.watermarks import FIRST_LEVEL, Watermarks, under_capacity, up_to

FIRST_REST_SECONDS = 60.0
LONGEST_REST_SECONDS = 600.0

Phase = Literal["climbing", "settling", "checking", "holding", "sparing"]


class ReplyTotals(NamedTuple):
    """Sums over some replies."""

    number: float = 0
    ms: float = 0
    work: float = 0
    stock: float = 0

    @property
    def pace(self) -> float:
        """Time for a unit of work, the wait inside the server included."""
        return max(self.ms, 1) / self.work

    @property
    def mean_stock(self) -> float:
        return self.stock / self.number


class ServerSample(NamedTuple):
    """What Redis has noted since the last look."""

    now: float
    stock: int
    size: int = 0
    workers: int = 0
    spare_slots: int | None = None
    """If something waited for the marks: how many slots its worker had left."""
    is_short: bool = False
    """Something had room at the server, and waited for a worker's slot."""
    accepted: int | None = None
    """If the server has refused requests: how many of ours it kept."""
    answered: int = 0
    """Replies so far."""
    round: ReplyTotals = ReplyTotals()
    """Those to the requests that were sent in this round."""
    calm: ReplyTotals = ReplyTotals()
    """Those to requests that found the server nearly idle."""
    answered_extra: int = 0
    """The sequences in all replies so far, beyond the first of each."""

    @property
    def answered_sequences(self) -> int:
        return self.answered + self.answered_extra

    @property
    def is_pressed(self) -> bool:
        return self.spare_slots is not None


class LimitState(BaseModel):
    """It is kept in Redis, so that any worker can take the next look."""

    phase: Phase = "climbing"
    level: int = FIRST_LEVEL
    """While holding, how many of our requests the server runs at once. Otherwise the upper mark."""
    round: int = 0
    """Counts the changes of `level`."""
    changed_at: float = 0
    answered_before: int = 0
    probe_at: float = 0
    rest_seconds: float = FIRST_REST_SECONDS
    size_limit: int | None = None

    ceiling: int | None = None
    """From refusals. It holds over all else."""
    raise_ceiling_at: float = 0
    refused_above: int = 0
    ceiling_rest_seconds: float = 0

    has_metrics: bool | None = None
    ask_for_metrics_at: float = 0
    slots: int = 0
    """What the server runs at once, for all its callers."""
    replicas: int = 1
    most_running: int = 0
    workers: int = 0
    joined_at: float | None = None
    """When a worker joined whose slots no climb has tried yet."""
    running_before: int = 0
    """When the level last rose."""
    progress: float = 0
    read_at: float = 0
    full_readings: list[tuple[int, int]] = []
    """Running and waiting, at each of the latest readings in a row at which some waited."""
    strangers: list[int] = []
    """Others' requests, at the latest readings. Negative where some of ours were not to be seen."""

    best_pace: float | None = None
    last: ReplyTotals | None = None
    """The round that the next is compared with."""
    level_before: int = 0
    usual_pace: float = 0

    rate: float = 0
    rated_at: float = 0
    rated_seconds: float = 0
    answered_when_rated: int = 0

    def marks(self, headroom: int | None) -> Watermarks:
        found = (under_capacity if self.phase == "holding" else up_to)(self.level, headroom)
        return min(found, under_capacity(self.ceiling, headroom)) if self.ceiling else found

    def move(self, phase: Phase, level: float, sample: ServerSample) -> None:
        self.phase, self.level = phase, max(round(level), 1)
        self.round, self.changed_at, self.answered_before = self.round + 1, sample.now, sample.answered_sequences

    def hold(self, capacity: float, sample: ServerSample, *, is_as_before: bool) -> None:
        """A probe takes the headroom for a moment, so they grow rarer while they find nothing new."""
        self.rest_seconds = min(2 * self.rest_seconds, LONGEST_REST_SECONDS) if is_as_before else FIRST_REST_SECONDS
        self.probe_at = sample.now + self.rest_seconds
        self.move("holding", capacity, sample)
