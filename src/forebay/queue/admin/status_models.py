"""What workers report of themselves, and the state of the queue that is put together from that."""

from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, Field

from forebay.humanize import counted
from forebay.queue.records import (
    Rule,
)
from forebay.settings import LANES, AdmissionSettings

RENEWALS_A_LEASE = 4


_SILENCE_MARGIN_SECONDS = 3

BreakerState = Literal["closed", "half-open", "open"]
ServerHealth = Literal["well", "draining", "hung", "down"]


class ServerReport(BaseModel):
    url: str
    breaker: BreakerState
    is_ready: bool
    models: list[str]
    problem: str | None
    routes: list[str] = []
    base_model: str = ""
    is_stalled: bool = False
    """Whether it has requests, and has shown no progress for some seconds."""
    is_draining: bool = False


class WorkerReport(BaseModel):
    """What a worker says of itself with each heartbeat."""

    name: str = ""
    queues: list[str] = []
    concurrency: int = 0
    max_requests: int | None = None
    admission: AdmissionSettings = AdmissionSettings()
    rules: dict[str, Rule] = {}
    """How it can meet each need that it has seen waiting."""
    model: str | None = None
    servers: list[ServerReport] = []
    hold_seconds: float = 0
    """How long its lease lasts from each heartbeat."""
    settings: dict[str, str] = {}
    """The settings that all workers of a queue should share, where they are not at their defaults."""


class WorkerStatus(WorkerReport):
    is_alive: bool
    """If this is false its lease has lapsed, and the next heartbeat of any worker returns its jobs to the queue."""
    jobs: int
    silent_seconds: float = 0
    """The time since its last heartbeat."""

    @property
    def is_heard(self) -> bool:
        """Whether it has missed no heartbeat. One that has died counts as alive until its lease lapses."""
        return self.is_alive and self.silent_seconds <= self.hold_seconds / RENEWALS_A_LEASE + _SILENCE_MARGIN_SECONDS


class Backlog(BaseModel):
    """The jobs and rows that have no outcome yet. Each is in just one of `waiting`, `delayed` and `running`."""

    waiting: int = 0
    """Those in a line, and the rows that batches have yet to send."""
    held: int = 0
    """Those of them that wait because their batch or their tenant is held."""
    delayed: int = 0
    """Those that wait for a retry, or for their time."""
    running: int = 0
    lanes: dict[str, int] = Field(default_factory=lambda: {str(lane): 0 for lane in LANES})
    """The waiting ones by lane."""


class QueueStatus(BaseModel):
    name: str
    is_paused: bool
    inbox: int
    """Messages from plain Celery, and jobs of format 1, that no worker has taken in yet."""
    waiting: int
    """The jobs that are in a line, and the rows of batches that are still to be sent."""
    held: int
    """Those of them that wait because their batch or their tenant is held."""
    delayed: int
    running: int
    oldest_wait_seconds: float
    lanes: dict[str, int]
    tenants: dict[str, int]
    models: dict[str, int]
    """What waits for each model. The default model has no name, and a user's task has no model."""
    needs: dict[str, int] = Field(default={}, exclude=True)
    """What waits and is not held, by need."""
    models_of: dict[str, set[str]] = Field(default={}, exclude=True)
    """The models that each tenant's jobs wait for."""


class ServerStatus(BaseModel):
    url: str
    in_flight: int
    limit: int | None = None
    """The most requests that may be in flight, including the headroom for critical jobs."""
    models: list[str]
    ready_for: int
    """How many workers can send to it."""
    breakers: dict[BreakerState, int]
    problem: str | None
    health: ServerHealth = "well"
    """A breaker says nothing of a hang, so this is the one word to go by."""

    @property
    def is_overloaded(self) -> bool:
        """Whether it is well, and has asked every worker for a pause."""
        return self.health == "well" and not self.ready_for


class Memory(BaseModel):
    used: int
    limit: int
    is_holding_jobs: bool
    """Whether jobs below the critical lane are waiting because their results would not fit."""

    @property
    def in_words(self) -> str:
        return f"Redis uses {self.used / 2**20:,.0f} of {self.limit / 2**20:,.0f} MiB"


class Status(BaseModel):
    queues: list[QueueStatus]
    workers: list[WorkerStatus]
    gateways: list[WorkerStatus] = []
    servers: list[ServerStatus]
    totals: dict[str, int]
    rates: dict[str, float] | None
    """Jobs a second, over up to a minute. Workers take the samples, so this is None without a worker."""
    suspects: int
    dead_letters: int
    memory: Memory | None = None
    """None if Redis has no maxmemory."""
    missing_models: dict[str, int] = {}
    """The jobs that wait for each model for which no worker has a ready server. The default model has no name."""
    differing_settings: dict[str, dict[str, list[str]]] = {}
    """For each setting on which the workers of a queue disagree, the workers that have each value."""

    backlogs: dict[str, Backlog] = Field(default={}, exclude=True)
    """Each tenant's part of all the queues."""
    now: float = Field(default=0, exclude=True)
    """When it was read, by Redis's clock."""

    def backlog_of(self, tenant: str | None) -> Backlog:
        """Return a tenant's backlog, or with None the whole, which also has what no worker has taken in yet."""
        if tenant is not None:
            return self.backlogs.get(tenant) or Backlog()
        sums = {name: sum(getattr(queue, name) for queue in self.queues) for name in ("held", "delayed", "running")}
        lanes: dict[str, int] = {lane: sum(queue.lanes[lane] for queue in self.queues) for lane in LANES}
        return Backlog(waiting=sum(queue.waiting + queue.inbox for queue in self.queues), lanes=lanes, **sums)

    def can_answer(self, model: str) -> bool:
        """Return whether a server that has the model is well. It is so taken if no server is known to have it."""
        having = [server for server in self.servers if not model or model in server.models]
        return not having or any(server.health in ("well", "draining") for server in having)

    def missing_models_in_words(self) -> Iterator[str]:
        for name, jobs in self.missing_models.items():
            model = f"the model {name!r}" if name else "the default model"
            yield f"No server is ready for {model}, which has {counted(jobs, 'job')} waiting"

    def differing_settings_in_words(self) -> Iterator[str]:
        for name, values in self.differing_settings.items():
            parts = (f"{value} on {', '.join(workers)}" for value, workers in values.items())
            yield f"The workers differ in {name}: {'; '.join(parts)}"

    @property
    def admission(self) -> AdmissionSettings:
        return next((worker.admission for worker in self.workers if worker.is_alive), AdmissionSettings())
