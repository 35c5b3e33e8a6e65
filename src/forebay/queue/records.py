"""The records that go into the queue's scripts and come out of them."""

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
"""A gateway's name as a member of the queue starts with this."""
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
    """Encode a user's text as one part of a Redis key. It then holds no separator, and no two texts collide."""
    return quote(name, safe="", errors="surrogatepass")


@lru_cache(maxsize=4096)
def decode_name(part: bytes | str) -> str:
    return unquote(part, errors="surrogatepass")


@dataclass(frozen=True, slots=True)
class Need:
    """What a job needs in order to run: a server for a route and a model, or for a user's task only a slot."""

    kind: str
    name: str
    depth: int = 0
    """How many ancestors may be waiting for the job. Each depth waits apart, so parents cannot crowd out children."""

    @classmethod
    def of_task(cls, task_name: str, depth: int = 0) -> "Need":
        return cls(_TASK, task_name, min(depth, DEEPEST))

    @classmethod
    def of_follow_up(cls, task_name: str) -> "Need":
        """Return the need of a follow-up job of Forebay's own, which is always met and which no purge may remove."""
        return cls(_OWN, task_name)

    @classmethod
    def of_end_reason(cls, end_reason: str) -> "Need":
        return cls(_SETTLED, end_reason)

    @property
    def is_always_met(self) -> bool:
        return self.kind in (_OWN, _SETTLED)

    @property
    def end_reason(self) -> str | None:
        """Why the job ended without running, if this entry exists only to tell its chain, chord or errbacks."""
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
    """Needs with the same pool share their servers, so a tenant has one fair share over all of them."""


Rule = ServerSet | bool
"""How a worker can meet a need: with a permit for a server, with none (True), or not now (False)."""


class FreeSlots(NamedTuple):
    """How many jobs a claim may take in all. Which bound applies depends on the kind of the next job."""

    free: int
    tasks: int
    critical: int
    guarded: int
    """The bound for a job of a lower lane that goes before critical ones so that its lane is not starved."""
    bytes: int = 2**53
    critical_bytes: int = 2**53
    """This and `bytes` bound the total size of the messages. The last job may go over."""


class Origin(NamedTuple):
    """Lets a parent that runs again find the job that its first run sent with other ids."""

    parent: str
    name: str
    """The child's name, which is the same in every run of the parent."""
    ids: list[str]
    """The job's own id, and those of the steps that follow it."""


@dataclass(slots=True)
class NewJob:
    id: str
    message: bytes
    queue: str
    lane: str | None
    """With None the job gets the default lane that the workers have for its model."""
    tenant: str
    need: Need
    size: Size | None = None
    delay_seconds: float = 0
    expires_in_seconds: float | None = None
    digest: str | None = None
    """A digest of the arguments, for a job that was sent with a key."""
    followers: tuple[str, ...] = ()
    """The reasons for an early end that its chain, chord or errbacks have to be told of."""
    chords: tuple[str, ...] = ()
    """The group ids of the chords that cannot end without it."""
    groups: tuple[str, ...] = ()
    """The groups, or the `delay_many`, that it is part of. Its result is kept until the first of them has ended."""
    origin: Origin | None = None
    is_resent: bool = False
    """Whether it may have been sent before, and have run and left no result to say so."""
    notice: str | None = None
    """The webhook that the gateways are to send when the job has ended."""
    batch: str | None = None
    goes_first: bool = False
    """Whether it goes to the front of its line."""


WITHHELD = "text withheld; see `forebay dead show ID --prompt`, or set show_exception_text"


class Cause(NamedTuple):
    """Why a job failed, as its dead letter has it."""

    type: str
    message: str
    server_message: str | None = None
    """This is kept apart from `message`, since it may quote the prompt."""
    traceback: str | None = None
    text: str | None = None
    whole_traceback: str | None = None
    """This and `text` have the exception's text, which may quote the prompt. Format 1 had it in the public fields."""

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
    """The message, or only its end if it is over the size limit."""


@dataclass(slots=True)
class BadMessage:
    """An entry of an inbox that cannot become a job. If it has an id, whoever waits on that id gets the reason."""

    reason: str
    id: str | None = None
    to_followers: NewJob | None = None
    """A job that is queued in its place, to tell its chain, chord or errbacks."""


@dataclass(frozen=True, slots=True)
class Retention:
    """How long Redis keeps what has ended."""

    results: int
    """The seconds for which a result is kept, with 0 for ever."""
    dead_seconds: float
    dead_jobs: int
    dead_bytes: int
    by_group: bool = False
    """Whether the time for a group's results starts only when its last job ends."""


@dataclass(slots=True)
class Lease:
    id: str
    token: str
    queue: str
    lane: str
    tenant: str
    need: Need
    server: str | None
    """The server of the permit that came with the claim, if one did. The permit's name is the token."""
    attempts: int
    """How many attempts it has spent already."""
    deaths: int
    """How many deaths of workers and servers count against the job."""
    is_suspect: bool
    waited_seconds: float
    """The time since the job was first due."""
    is_bypass: bool
    """Whether it got its permit at once, with nothing else waiting."""
    message: bytes
    sequence: int = 0
    """This number is the same in every run of the job, and new if the job's id is used again."""


@dataclass(slots=True)
class PermitRequest:
    """Asks for a permit at any one server of a set, for a running task's request or a gateway's."""

    permit: str
    lane: str
    tenant: str
    server_set: ServerSet
    model: str = ""
    """The model's name as the caller gave it."""
    size: Size | None = None
    from_user_task: bool = False
    is_suspect: bool = False
    preferred: str | None = None
    """The server that it gets, unless that is full."""
    job_id: str | None = None
    """The job that asks, whose batch is charged."""


class Grant(NamedTuple):
    server: str
    waited_seconds: float
    is_bypass: bool


class Release(NamedTuple):
    permit: str
    use: RequestUsage | None = None
    """This is None if the server did no work under the permit, so that the tenant pays nothing."""


@dataclass(slots=True)
class Claim:
    leases: list[Lease]
    grants: dict[str, Grant]
    """The permits that were asked for and are now granted, by name."""
    revoked: list[str]
    """The tokens of leases that a revoke has taken away."""
    needs: list[Need]
    """If some waiting need had no rule, this has all that wait, and nothing was leased."""
    next_due_seconds: float | None
    starved: bool
    """Whether something was left waiting only because its servers are full or its tenant is at its cap."""
    stranded: list[Need]
    """The needs that were left waiting because their rule is False."""
    urgent: list[Need]
    """The stranded needs that critical jobs have."""
    is_short_of_memory: bool
    """Whether something was left waiting because Redis has no room for its result."""


class StreamSegment(NamedTuple):
    """Some chunks of a job's streamed answer."""

    lease: Lease
    number: int
    """Its place in the stream, counted from 0 in each run of the job."""
    payload: bytes


@dataclass(slots=True)
class ChordPart:
    group: str
    member: str
    index: str
    payload: bytes
    join: NewJob
    """The job that sends the chord's body. It is queued if this part is the last."""


@dataclass(slots=True)
class JobCommit:
    """All that a job leaves behind. The finish script applies it in one step, if the lease is still valid."""

    lease: Lease
    results: dict[str, bytes] = field(default_factory=dict)
    jobs: list[NewJob] = field(default_factory=list)
    chord_parts: list[ChordPart] = field(default_factory=list)
    chord_additions: list[str] = field(default_factory=list)
    """The group id of a chord, for each part that the job adds to it."""
    joined_chord: str | None = None
    """The group id of a chord whose parts are no longer needed."""
    outcome: str | None = None
    """The total in which the job is counted, such as `success`."""
    cause: Cause | None = None
    """If this is set, the job leaves a dead letter."""
    retries: int = 0
    """Celery's own count of retries, for the dead letter."""
    moves: int = 0
    """Attempts that were spent within this run, and that Redis has not counted."""
    again_in_seconds: float | None = None
    """If this is set, the job returns to the queue and nothing above is committed."""
    attempt_spent: bool = False
    is_a_child: bool = False
    server_died: bool = False

    @property
    def size(self) -> int:
        payloads = (*self.results.values(), *(job.message for job in self.jobs), *(p.payload for p in self.chord_parts))
        return sum(map(len, payloads))
