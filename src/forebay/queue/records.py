"""What goes into the scripts and what comes out."""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from forebay import errors
from forebay.admission.sizes import RequestUsage, Size
from forebay.errors import InvalidJob

DEFAULT_QUEUE = "forebay"
DEFAULT_TENANT = "default"
GATEWAY_PREFIX = "gateway-"
"""Of the name under which a gateway holds its permits."""
LONGEST_NAME = 256
DEEPEST = 32
"""Jobs that are nested deeper than this share one depth."""
_TASK = "task"
_SETTLED = "settled"
_OWN = "own"
SUSPECT_PREFIX = "suspect:"


def check_name(what: str, name: Any) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= LONGEST_NAME or not name.isprintable():
        raise InvalidJob(f"A job's {what} is printable text of 1 to {LONGEST_NAME} characters")
    return name


@lru_cache(maxsize=4096)
def encode_name(name: str) -> str:
    """A user's text as one part of a key: it can hold no separator, and no two texts share a form."""
    return quote(name, safe="", errors="surrogatepass")


@lru_cache(maxsize=4096)
def decode_name(part: bytes | str) -> str:
    return unquote(part, errors="surrogatepass")


@dataclass(frozen=True, slots=True)
class Need:
    """What a job waits for: a route and a model for a built-in task, or else only a slot for a task."""

    kind: str
    name: str
    depth: int = 0
    """How many ancestors may be waiting for the job. Those of one depth can never crowd out the next."""

    @classmethod
    def of_task(cls, task_name: str, depth: int = 0) -> "Need":
        return cls(_TASK, task_name, min(depth, DEEPEST))

    @classmethod
    def of_follow_up(cls, task_name: str) -> "Need":
        """For a job of Forebay's own that carries out part of another's ending, and that no purge may take."""
        return cls(_OWN, task_name)

    @classmethod
    def of_end_reason(cls, end_reason: str) -> "Need":
        return cls(_SETTLED, end_reason)

    @property
    def is_always_met(self) -> bool:
        return self.kind in (_OWN, _SETTLED)

    @property
    def end_reason(self) -> str | None:
        """How the job has ended, if it has its outcome and only its followers are yet to be told."""
        return self.name if self.kind == _SETTLED else None

    @property
    def is_task(self) -> bool:
        return self.kind == _TASK

    def encode(self) -> str:
        return f"{self.kind}:{encode_name(self.name)}" + (f":{self.depth}" if self.depth else "")


@lru_cache(maxsize=4096)
def decode_need(text: str) -> Need:
    kind, name, *depth = text.removeprefix(SUSPECT_PREFIX).split(":")
    return Need(kind, decode_name(name), *map(int, depth))


class ServerSet(NamedTuple):
    """The servers that can meet a need."""

    servers: tuple[str, ...]
    pool: str = ""
    """Needs of one pool share their servers, so a tenant has one virtual time for all of them."""


Rule = ServerSet | bool
"""How a worker can meet a need: with a permit for a server, with none (True), or not now (False)."""


class FreeSlots(NamedTuple):
    """How many jobs a claim may take in all, by the kind of the one that it is about to take."""

    free: int
    tasks: int
    critical: int
    guarded: int
    """For a lower lane whose turn the starvation guard takes from the critical one."""
    bytes: int = 2**53
    critical_bytes: int = 2**53
    """The size of their messages, which the last one may pass."""


class Origin(NamedTuple):
    """Lets a parent that runs again find the job that its first run sent with other ids."""

    parent: str
    name: str
    """It is the same in every run."""
    ids: list[str]
    """The job's own, and those of the steps that follow it."""


@dataclass(slots=True)
class NewJob:
    id: str
    message: bytes
    queue: str
    lane: str | None
    """None leaves it to the default that the workers have for the job's model."""
    tenant: str
    need: Need
    size: Size | None = None
    delay_seconds: float = 0
    expires_in_seconds: float | None = None
    digest: str | None = None
    """Of the arguments, for a job submitted under a key."""
    followers: tuple[str, ...] = ()
    """The fates that its chain, chord or errbacks have to be told of."""
    chords: tuple[str, ...] = ()
    """The group ids of the chords that cannot end without it."""
    groups: tuple[str, ...] = ()
    """The groups, or the `delay_many`, that have not ended while it is there. Its result is kept with the first."""
    origin: Origin | None = None
    is_resent: bool = False
    """It may have been sent and have run before, and have left no result to say so."""
    notice: str | None = None
    """Handed to the gateways when the job has ended, for a webhook."""


WITHHELD = "text withheld; see `forebay dead show ID --prompt`, or set show_exception_text"


class Cause(NamedTuple):
    """Why a job failed, as its dead letter has it."""

    type: str
    message: str
    server_message: str | None = None
    """Kept apart, since it may quote the prompt."""
    traceback: str | None = None
    text: str | None = None
    whole_traceback: str | None = None
    """These two have the exception's text, which may quote the prompt. Format 1 had it in `message` and `traceback`."""

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()

    @classmethod
    def decode(cls, encoded: str) -> "Cause":
        fields = json.loads(encoded)
        cause = cls(**fields)
        if "text" in fields or not cause.traceback or hasattr(errors, cause.type):
            return cause
        frames = "".join(line for line in cause.traceback.splitlines(True) if line.startswith('  File "'))
        return cause._replace(message=WITHHELD, traceback=frames, text=cause.message, whole_traceback=cause.traceback)


class InboxEntry(NamedTuple):
    size: int
    text: bytes
    """Only the end, if the entry is over the size limit."""


@dataclass(slots=True)
class BadMessage:
    """An inbox entry that is no job. If it has an id, whoever waits on that gets the reason."""

    reason: str
    id: str | None = None
    to_followers: NewJob | None = None
    """Admitted to tell its chain, chord or errbacks."""


@dataclass(frozen=True, slots=True)
class Retention:
    """How long Redis keeps what has ended."""

    results: int
    """Seconds, with 0 for ever."""
    dead_seconds: float
    dead_jobs: int
    dead_bytes: int
    by_group: bool = False
    """The time of a group's results starts when its last job ends."""


@dataclass(slots=True)
class Lease:
    id: str
    token: str
    queue: str
    lane: str
    tenant: str
    need: Need
    server: str | None
    """Where the permit that came with the claim is good. The permit's name is the token."""
    attempts: int
    """Those already spent."""
    deaths: int
    """Of workers and servers, that count against the job."""
    is_suspect: bool
    waited_seconds: float
    """Since the job was first due."""
    is_bypass: bool
    """It got its permit at once, with nothing waiting."""
    message: bytes
    sequence: int = 0
    """It is the same in every run of the job, and new if the job's id is used again."""


@dataclass(slots=True)
class PermitRequest:
    """A running job's place in line for a permit at any one server of its way."""

    permit: str
    lane: str
    tenant: str
    server_set: ServerSet
    model: str = ""
    """As requested."""
    size: Size | None = None
    from_user_task: bool = False
    is_suspect: bool = False
    preferred: str | None = None
    """The server that it gets, unless that is full."""


class Grant(NamedTuple):
    server: str
    waited_seconds: float
    is_bypass: bool


class Release(NamedTuple):
    permit: str
    use: RequestUsage | None = None
    """None if the server did no work under it, so that the tenant pays nothing."""


@dataclass(slots=True)
class Claim:
    leases: list[Lease]
    grants: dict[str, Grant]
    """For each permit that was asked for and is now out."""
    revoked: list[str]
    """The tokens of leases that a revoke has taken away."""
    needs: list[Need]
    """Every need that waits, if one of them had no rule. Nothing was leased then."""
    next_due_seconds: float | None
    starved: bool
    """Something was left only because the stock is full, or its tenant is at its cap."""
    stranded: list[Need]
    """Those that were left because their rule says not now."""
    urgent: list[Need]
    """Those of them that critical jobs have."""
    is_short_of_memory: bool
    """Something was left because Redis has no room for its result."""


class StreamSegment(NamedTuple):
    """Some chunks of a job's streamed answer."""

    lease: Lease
    number: int
    """From 0 in each run of the job."""
    payload: bytes


@dataclass(slots=True)
class ChordPart:
    group: str
    member: str
    index: str
    payload: bytes
    join: NewJob
    """Admitted if this part is the last."""


@dataclass(slots=True)
class JobCommit:
    """How a lease ends, with all that the job leaves behind."""

    lease: Lease
    results: dict[str, bytes] = field(default_factory=dict)
    jobs: list[NewJob] = field(default_factory=list)
    chord_parts: list[ChordPart] = field(default_factory=list)
    chord_additions: list[str] = field(default_factory=list)
    """The group id of a chord, for each part that the job adds to it."""
    joined_chord: str | None = None
    """The group id of a chord whose parts are no longer needed."""
    outcome: str | None = None
    """The total that it counts in."""
    cause: Cause | None = None
    """If set the job leaves a dead letter."""
    retries: int = 0
    """Celery's own, for the dead letter."""
    moves: int = 0
    """Attempts that were spent within this run, and that Redis has not counted."""
    again_in_seconds: float | None = None
    """If set the job returns to the queue, and nothing above is committed."""
    attempt_spent: bool = False
    is_a_child: bool = False
    server_died: bool = False

    @property
    def size(self) -> int:
        payloads = (*self.results.values(), *(job.message for job in self.jobs), *(p.payload for p in self.chord_parts))
        return sum(map(len, payloads))
