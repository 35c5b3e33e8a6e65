"""What goes into the scripts and what comes out."""

from dataclasses import dataclass, field
from functools import lru_cache
from urllib.parse import quote, unquote

DEFAULT_QUEUE = "forebay"
DEFAULT_TENANT = "default"
_TASK = "task"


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

    @classmethod
    def of_task(cls, task_name: str) -> "Need":
        return cls(_TASK, task_name)

    @property
    def is_task(self) -> bool:
        return self.kind == _TASK

    def encode(self) -> str:
        return f"{self.kind}:{encode_name(self.name)}"

    @classmethod
    def decode(cls, text: str) -> "Need":
        kind, _, name = text.partition(":")
        return cls(kind, decode_name(name))


Rule = tuple[str, ...] | bool
"""How a worker can meet a need: with a permit for one of these servers, with none (True), or not now (False)."""


@dataclass(slots=True)
class NewJob:
    id: str
    message: bytes
    queue: str
    lane: str
    tenant: str
    need: Need
    delay_seconds: float = 0
    digest: str | None = None
    """Of the arguments, for a job submitted under a key."""


@dataclass(slots=True)
class Refusal:
    """An inbox entry that is no job. If it has an id, `outcome` is stored for whoever waits on it."""

    id: str | None = None
    outcome: bytes = b""


@dataclass(slots=True)
class Lease:
    id: str
    token: str
    queue: str
    lane: str
    tenant: str
    server: str | None
    """Where the permit that came with the claim is good. The permit's name is the token."""
    attempts: int
    """Those already spent."""
    waited_seconds: float
    """Since the job was first due."""
    message: bytes


@dataclass(slots=True)
class Ask:
    """A running job's place in line for a permit at any one of `servers`."""

    permit: str
    lane: str
    tenant: str
    servers: tuple[str, ...]


@dataclass(slots=True)
class Claim:
    leases: list[Lease]
    grants: dict[str, str]
    """The server of each permit that was asked for and is now out."""
    needs: list[Need]
    """Every need that waits, if one of them had no rule. Nothing was leased then."""
    next_due_seconds: float | None
    starved: bool
    """Something was left only because the stock is full."""
    stranded: list[Need]
    """Those that were left because their rule says not now."""


@dataclass(slots=True)
class ChordPart:
    key: str
    member: str
    index: str
    payload: bytes
    ttl: int
    join: NewJob
    """Admitted if this part is the last."""


@dataclass(slots=True)
class Ending:
    """How a lease ends, with all that the job leaves behind."""

    lease: Lease
    results: dict[str, bytes] = field(default_factory=dict)
    jobs: list[NewJob] = field(default_factory=list)
    chord_parts: list[ChordPart] = field(default_factory=list)
    again_in_seconds: float | None = None
    """If set the job returns to the queue, and nothing above is committed."""
    attempt_spent: bool = False
