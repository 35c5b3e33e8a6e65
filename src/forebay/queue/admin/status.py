"""The state of the queue, its workers and their servers, as `forebay status` and `forebay doctor` see it."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any, Literal

from pydantic import BaseModel, Field

from forebay.humanize import counted
from forebay.protocol.routes import ROUTES
from forebay.queue.connection import Redis
from forebay.queue.records import (
    DEFAULT_QUEUE,
    GATEWAY_PREFIX,
    SUSPECT_PREFIX,
    Rule,
    decode_name,
    decode_need,
    encode_name,
)
from forebay.queue.scripts import ScriptCall
from forebay.queue.stock import read_levels
from forebay.settings import LANES, AdmissionSettings

RENEWALS_A_LEASE = 4

_RATE_MS = 60_000
_PER_QUEUE = ("servers", "model", "models", "retry", "request_timeout_seconds")
_TOTALS = {"accepted": "accepted", "success": "succeeded", "failure": "failed", "revoked": "revoked"}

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

    @property
    def total(self) -> int:
        return self.waiting + self.delayed + self.running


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


def read_status(client: Redis) -> Status:
    status = _status([DEFAULT_QUEUE]).run(client)
    served = {queue for worker in status.workers for queue in worker.queues}
    if not served <= {queue.name for queue in status.queues}:
        status = _status({DEFAULT_QUEUE, *served}).run(client)
    found = read_levels([server.url for server in status.servers], status.admission).run(client).servers
    for server in status.servers:
        server.limit = found[server.url].limit
    return status


def read_brief_status(client: Redis) -> Status:
    """Read the workers, the gateways, their servers and the pauses. The counts of the queues are left out."""
    return _status([DEFAULT_QUEUE], is_brief=True).run(client)


def _status(queues: Collection[str], *, is_brief: bool = False) -> ScriptCall[Status]:
    return ScriptCall("status", {"queues": list(map(encode_name, queues)), "is_brief": is_brief}, _parse)


def _parse(reply: list[Any]) -> Status:
    now, queues, workers, stock, counts, samples, suspects, dead_letters, memory, by_tenant = reply
    totals = _totals([count.decode() for count in counts])
    all_workers = _workers(row for row in workers if not row[0].decode().startswith(GATEWAY_PREFIX))
    gateways = _workers(row for row in workers if row[0].decode().startswith(GATEWAY_PREFIX))
    watching = [each for each in all_workers if each.is_alive] or [each for each in gateways if each.is_alive]
    in_flight = {decode_name(server): int(count) for server, count in zip(stock[::2], stock[1::2], strict=True)}
    all_queues = sorted((_queue(*queue) for queue in queues), key=lambda queue: queue.name)
    alive = [worker for worker in all_workers if worker.is_alive]
    return Status(
        queues=all_queues,
        workers=all_workers,
        gateways=gateways,
        servers=list(_servers(watching, in_flight)),
        totals=totals,
        rates=_rates(now, totals, samples),
        suspects=suspects,
        dead_letters=dead_letters,
        memory=Memory(used=memory[0], limit=memory[1], is_holding_jobs=bool(memory[2])) if memory else None,
        missing_models=_missing_models(all_queues, alive),
        differing_settings=_differing_settings(alive),
        backlogs=_backlogs([json.loads(queue[-1]) for queue in queues], *json.loads(by_tenant)),
        now=now / 1000,
    )


def _backlogs(places: list[dict[str, int]], running: dict[str, int], not_waiting: dict[str, int]) -> dict[str, Backlog]:
    backlogs: defaultdict[str, Backlog] = defaultdict(Backlog)
    for place, length in (pair for queue in places for pair in queue.items()):
        is_held, lane, tenant, _ = place.split(":", 3)
        own = backlogs[decode_name(tenant)]
        own.waiting, own.held = own.waiting + length, own.held + length * int(is_held)
        own.lanes[lane] += length
    for tenant in running.keys() | not_waiting.keys():
        own = backlogs[decode_name(tenant)]
        own.running = running.get(tenant, 0)
        own.delayed = max(not_waiting.get(tenant, 0) - own.running, 0)
    return dict(backlogs)


def _missing_models(queues: list[QueueStatus], workers: list[WorkerStatus]) -> dict[str, int]:
    missing: Counter[str] = Counter()
    for queue in queues:
        for text, jobs in queue.needs.items():
            rules = [worker.rules.get(text) for worker in workers if queue.name in worker.queues]
            if (need := decode_need(text)).kind in ROUTES and False in rules and not any(rules):
                missing[need.name] += jobs
    return dict(missing.most_common())


def _differing_settings(workers: list[WorkerStatus]) -> dict[str, dict[str, list[str]]]:
    differing: dict[str, dict[str, list[str]]] = {}
    for name in sorted({name for worker in workers for name in worker.settings}):
        values = [(worker, worker.settings.get(name, "its default")) for worker in workers]
        # Workers of different queues may well have servers and models of their own.
        is_per_queue = name.partition(".")[0] in _PER_QUEUE
        places = {(queue * is_per_queue, value) for worker, value in values for queue in worker.queues}
        if len(places) > len({queue for queue, _ in places}):
            for worker, value in values:
                differing.setdefault(name, {}).setdefault(value, []).append(worker.name)
    return differing


def _queue(
    name: bytes,
    is_paused: int,
    backlog: int,
    inbox: int,
    queued: int,
    unsent: int,
    running: int,
    oldest_ms: int,
    backlogs: bytes,
) -> QueueStatus:
    lanes: Counter[str] = Counter(dict.fromkeys(LANES, 0))
    tenants: Counter[str] = Counter()
    models: Counter[str] = Counter()
    needs: Counter[str] = Counter()
    models_of: defaultdict[str, set[str]] = defaultdict(set)
    for place, length in json.loads(backlogs).items():
        is_held, lane, tenant, need = place.split(":", 3)
        lanes[lane] += length
        tenants[decode_name(tenant)] += length
        if decode_need(need).kind in ROUTES:
            models[decode_need(need).name] += length
            models_of[decode_name(tenant)].add(decode_need(need).name)
        if is_held == "0":
            needs[need.removeprefix(SUSPECT_PREFIX)] += length
    return QueueStatus(
        name=decode_name(name),
        is_paused=bool(is_paused),
        inbox=inbox,
        waiting=queued + unsent,
        held=lanes.total() - needs.total(),
        delayed=backlog - queued - running,
        running=running,
        oldest_wait_seconds=oldest_ms / 1000,
        lanes=lanes,
        tenants=dict(tenants.most_common()),
        models=dict(models.most_common()),
        needs=needs,
        models_of=models_of,
    )


def _workers(rows: Iterable[Any]) -> list[WorkerStatus]:
    return sorted((_worker(*row) for row in rows), key=lambda worker: worker.name)


def _worker(worker_id: bytes, left_ms: int, jobs: int, report: bytes) -> WorkerStatus:
    said: dict[str, Any] = json.loads(report) if report else {"name": worker_id.decode()}
    silent = round(max(said.get("hold_seconds", 0) - left_ms / 1000, 0), 1)
    return WorkerStatus(**said, is_alive=left_ms > 0, jobs=jobs, silent_seconds=silent)


def _servers(workers: list[WorkerStatus], in_flight: dict[str, int]) -> Iterator[ServerStatus]:
    reports = [server for worker in workers for server in worker.servers]
    for url in sorted({report.url for report in reports} | set(in_flight)):
        views = [report for report in reports if report.url == url]
        yield ServerStatus(
            url=url,
            in_flight=in_flight.get(url, 0),
            models=sorted({model for view in views for model in view.models}),
            ready_for=sum(view.is_ready for view in views),
            breakers=Counter(view.breaker for view in views),
            problem=next((view.problem for view in views if view.problem), None),
            health=_health_of(views),
        )


def _health_of(views: list[ServerReport]) -> ServerHealth:
    if any(view.is_stalled for view in views):
        return "hung"
    if all(view.is_draining for view in views):
        return "draining"
    # One that has only asked for a pause is not ready either, and is well.
    is_well = any(view.is_ready or (view.breaker == "closed" and not view.problem) for view in views)
    return "well" if is_well else "down"


def _totals(pairs: list[str]) -> dict[str, int]:
    # Lua writes an empty list as an object.
    counts = dict(zip(list(pairs)[::2], list(pairs)[1::2], strict=True))
    return {shown: int(counts.get(stored, 0)) for stored, shown in _TOTALS.items()}


def _rates(now: int, totals: dict[str, int], samples: list[bytes]) -> dict[str, float] | None:
    recent = [(at, pairs) for at, pairs in map(json.loads, samples) if 0 < now - at <= _RATE_MS]
    if not recent:
        return None
    at, pairs = recent[-1]
    return {kind: round((totals[kind] - before) * 1000 / (now - at), 2) for kind, before in _totals(pairs).items()}
