"""What one probe learns of a server, and the state that the search for its limit keeps between probes."""

from typing import Literal, NamedTuple

from pydantic import BaseModel

from forebay.admission.watermarks import FIRST_LEVEL, Watermarks, under_capacity, up_to

FIRST_REST_SECONDS = 60.0
LONGEST_REST_SECONDS = 600.0

Phase = Literal["climbing", "settling", "checking", "holding", "sparing"]


class ReplyTotals(NamedTuple):
    """Sums over the replies to a set of requests."""

    number: float = 0
    ms: float = 0
    work: float = 0
    stock: float = 0

    @property
    def pace(self) -> float:
        """The milliseconds for one unit of work, including the wait inside the server."""
        return max(self.ms, 1) / self.work

    @property
    def mean_stock(self) -> float:
        return self.stock / self.number


class ServerSample(NamedTuple):
    """What Redis has recorded about a server since the last probe."""

    now: float
    stock: int
    size: int = 0
    workers: int = 0
    spare_slots: int | None = None
    """How many free slots a worker had when its job waited for the limit. None if no job waited."""
    is_short: bool = False
    """Whether a job had room at the server but had to wait for a worker's slot."""
    accepted: int | None = None
    """How many of our requests the server kept when it refused one. None if it refused none."""
    answered: int = 0
    """The number of replies so far."""
    round: ReplyTotals = ReplyTotals()
    """The replies to requests that were sent at the present level."""
    calm: ReplyTotals = ReplyTotals()
    """The replies to requests that found the server nearly idle."""
    answered_extra: int = 0
    """The sequences in all replies so far, beyond the first of each."""
    is_in_tokens: bool = True
    """Whether tokens are the unit of `size`."""
    urgent: int = 0
    """The most slots of the headroom that critical jobs have wanted at once."""
    reading_seconds: float = 0
    """How long this probe waited for the metrics, less the time in which its own process was busy."""

    @property
    def answered_sequences(self) -> int:
        return self.answered + self.answered_extra

    @property
    def is_pressed(self) -> bool:
        return self.spare_slots is not None


class LimitState(BaseModel):
    """The state of the search for one server's limit. It is kept in Redis, so any worker can make the next probe."""

    phase: Phase = "climbing"
    level: int = FIRST_LEVEL
    """While holding, how many of our requests the server runs at once. In other phases, the upper mark being tried."""
    round: int = 0
    """Counts the changes of `level`."""
    changed_at: float = 0
    answered_before: int = 0
    probe_at: float = 0
    rest_seconds: float = FIRST_REST_SECONDS
    size_limit: int | None = None

    ceiling: int | None = None
    """A limit learnt from the server's refusals, which overrides `level`."""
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
    """When a worker joined whose slots the search has not tried yet."""
    spared_level: int = 0
    """The highest level at which the workers' slots have ended a climb."""
    running_before: int = 0
    """How many requests were running when the level last rose."""
    progress: float = 0
    read_at: float = 0
    full_readings: list[tuple[int, int]] = []
    """The counts of running and waiting requests, at each of the latest readings in a row at which some waited."""
    full_since: tuple[float, float] = (0, 0)
    """The server's counters of prompt and generated tokens when that row of readings began."""
    strangers: list[int] = []
    """Other callers' requests at the latest readings. It is negative where some of ours did not show."""
    quickest_reading_seconds: float | None = None
    lags: list[float] = []
    """By how many seconds each of the latest readings was slower than the quickest."""
    excused_lag: float = 0
    """The lag that was left when we had hardly any requests there."""
    lagged_at: float = 0
    counted: tuple[int, int] = (0, 0)
    """The replies so far and their sequences, at the latest reading."""
    request_sequences: int = 1

    best_pace: float | None = None
    last: ReplyTotals | None = None
    """The round with which the next one is compared."""
    level_before: int = 0
    usual_pace: float = 0

    urgent: int = 0
    """The most slots of the headroom that critical jobs have wanted lately."""
    urgent_at: float = 0

    rate: float = 0
    rated_at: float = 0
    rated_seconds: float = 0
    answered_when_rated: int = 0

    def marks(self, headroom: int | None) -> Watermarks:
        is_found = self.phase == "holding"
        found = under_capacity(self.level, headroom, self.urgent) if is_found else up_to(self.level, headroom)
        return min(found, under_capacity(self.ceiling, headroom, self.urgent)) if self.ceiling else found

    def move(self, phase: Phase, level: float, sample: ServerSample) -> None:
        self.phase, self.level = phase, max(round(level), 1)
        self.round, self.changed_at, self.answered_before = self.round + 1, sample.now, sample.answered_sequences

    def hold(self, capacity: float, sample: ServerSample, *, is_as_before: bool) -> None:
        """Settle on a limit, and plan the next try of a higher one. Tries grow rarer while they find nothing new."""
        self._rest(sample, is_as_before=is_as_before)
        self.spared_level = 0
        self.move("holding", capacity, sample)

    def spare(self, level: int, sample: ServerSample) -> None:
        """Stop just under the workers' slots, by the most that they have shown, and plan the next try."""
        self._rest(sample, is_as_before=level <= self.spared_level)
        self.spared_level = max(level, self.spared_level)
        self.move("sparing", self.spared_level, sample)

    def _rest(self, sample: ServerSample, *, is_as_before: bool) -> None:
        self.rest_seconds = min(2 * self.rest_seconds, LONGEST_REST_SECONDS) if is_as_before else FIRST_REST_SECONDS
        self.probe_at = sample.now + self.rest_seconds
