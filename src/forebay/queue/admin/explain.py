"""Explains why a job waits: where it stands in the queue, what is ahead of it, and what holds it back."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from pydantic import BaseModel, field_validator

from forebay.humanize import counted, duration
from forebay.protocol.routes import ROUTES
from forebay.queue.admin import controls
from forebay.queue.admin.controls import Stage
from forebay.queue.admin.status import read_status
from forebay.queue.admin.status_models import Status, WorkerStatus
from forebay.queue.batches.records import BatchRecord, find_batch, read_batch
from forebay.queue.batches.reports import hold_of, report_of
from forebay.queue.connection import Redis
from forebay.queue.records import SUSPECT_PREFIX, Rule, ServerSet, decode_name, decode_need, encode_name
from forebay.queue.scripts import ScriptCall
from forebay.queue.stock import ServerLevels, read_levels
from forebay.settings import LANES, Settings

ReasonKind = Literal[
    "delay",
    "retry",
    "pause",
    "no_worker",
    "no_server",
    "memory",
    "cap",
    "suspect",
    "stock",
    "slots",
    "lane",
    "share",
    "hold",
    "deadline",
    "batch",
]

_OPEN_ENDED = {"pause", "hold", "no_worker", "no_server", "memory"}
"""The reasons for which nothing in the queue says when they will end."""
_NEARLY_FULL = 0.9
"""A server counts as full from this share of its limit, since it is refilled in steps and seldom exactly full."""


class Subqueue(BaseModel):
    """One tenant's waiting jobs of one need and batch. They compete with the job that is being explained."""

    lane: str
    tenant: str
    length: int
    cost: float
    """The estimated cost of its first job, which stands for the rest."""
    weight: float
    is_own: bool
    due: float = math.inf
    """Its place among the tenant's batches that go ahead for their deadlines."""


class Ahead(NamedTuple):
    higher_lanes: int
    own_tenant: int
    other_tenants: int


class Position(BaseModel):
    stage: Stage
    queue: str
    lane: str
    need: str
    tenant: str
    waited_ms: int
    attempts: int
    due_ms: int | None = None
    rank: int
    asks: int
    """The requests of its tenant's running tasks that wait in its lane."""
    lines: list[Subqueue]
    shares: dict[str, float]
    cap_reached: int | None = None
    batch: str
    is_tenant_paused: bool = False

    @field_validator("queue", "tenant")
    @classmethod
    def _decoded(cls, name: str) -> str:
        return decode_name(name)

    @field_validator("lines", mode="before")
    @classmethod
    def _listed(cls, lines: object) -> object:
        # Lua writes an empty list as an object.
        return lines or []

    @property
    def weights(self) -> dict[str, float]:
        """The weights of the tenants that wait in the job's lane, by their encoded names."""
        return {line.tenant: line.weight for line in self.lines if line.lane == self.lane}

    @property
    def share(self) -> float:
        return self.weights[encode_name(self.tenant)] / sum(self.weights.values())

    @property
    def own(self) -> Subqueue:
        return next(line for line in self.lines if line.is_own)

    def ahead(self) -> Ahead:
        """Estimate the jobs that go first. Each other tenant gets work in proportion to its weight meanwhile."""
        own = self.own
        by_tenant: defaultdict[str, list[Subqueue]] = defaultdict(list)
        for line in self.lines:
            if line.lane == self.lane and not line.is_own:
                by_tenant[line.tenant].append(line)
        in_line = self.rank * own.cost
        siblings = [
            _served([line], math.inf if line.due < own.due else in_line)
            for line in by_tenant.pop(own.tenant, [])
            if line.due <= own.due
        ]
        of_own = in_line + own.cost + sum(work for _, work in siblings)
        rivals = [_served(lines, of_own * lines[0].weight / own.weight) for lines in by_tenant.values()]

        of_lane = of_own + sum(work for _, work in rivals)
        share = self.shares.get(self.lane)
        higher = [line for line in self.lines if LANES.index(line.lane) < LANES.index(self.lane)]
        overtaking, _ = _served(higher, of_lane * (1 - share) / share if share else float("inf"))
        return Ahead(
            round(overtaking),
            self.rank + round(sum(jobs for jobs, _ in siblings)),
            round(sum(jobs for jobs, _ in rivals)),
        )


def _served(lines: list[Subqueue], most_work: float) -> tuple[float, float]:
    """Return how many jobs and how much work leave these subqueues, if they are given up to `most_work`."""
    jobs, work = sum(line.length for line in lines), sum(line.length * line.cost for line in lines)
    return (jobs * most_work / work, most_work) if work > most_work else (jobs, work)


def read_position(job_id: str, rules: Mapping[str, Rule]) -> ScriptCall[Position | None]:
    """Read where a job stands. `rules` are the workers' rules, by encoded need."""
    pools = {need: encode_name(rule.pool) for need, rule in rules.items() if isinstance(rule, ServerSet)}
    return ScriptCall(
        "read_position", {"id": job_id, "pools": pools}, lambda reply: reply and Position.model_validate_json(reply)
    )


class Reason(BaseModel):
    cause: ReasonKind
    text: str


class Explanation(BaseModel):
    id: str
    stage: controls.Stage
    outcome: str | None = None
    lane: str | None = None
    tenant: str | None = None
    batch: str | None = None
    waited_seconds: float | None = None
    reasons: list[Reason] = []
    ahead: dict[str, int] | None = None
    position: int | None = None
    """Its estimated place in line, which is 1 for the next job to start. Only a job that waits and is due has one."""
    starts_in_seconds: float | None = None

    def __str__(self) -> str:
        return "\n".join(self.in_words())

    def in_words(self) -> Iterator[str]:
        if self.stage == "unknown":
            yield (
                f"{self.id} is unknown. Its result has expired, it is a later step of a chain, "
                "no worker has read it from plain Celery yet, or the id is wrong."
            )
        elif self.stage == "ended":
            yield f"{self.id} has ended" + (f" as {self.outcome}." if self.outcome else ".")
        else:
            state = {"running": "is running", "delayed": "is not due yet"}.get(self.stage)
            state = state or ("waits" if self.waited_seconds is None else f"has waited {duration(self.waited_seconds)}")
            part = f", as a row of {self.batch}" if self.batch not in (None, self.id) else ""
            place = f", in the lane {self.lane} for the tenant {self.tenant}" if self.lane else ""
            yield f"{self.id} {state}{place}{part}."
        yield from (f"- {reason.text}" for reason in self.reasons)
        if self.ahead is not None:
            kinds = {"higher_lanes": "in higher lanes", "own_tenant": "of its own tenant"}
            parts = [f"{n:,} {kinds.get(kind, 'of other tenants')}" for kind, n in self.ahead.items() if n]
            total = counted(sum(self.ahead.values()), "job")
            yield f"Ahead of it: about {total} ({', '.join(parts)})." if parts else "No job is ahead of it."
        if self.starts_in_seconds is not None:
            when = f"in about {duration(self.starts_in_seconds)}" if self.starts_in_seconds >= 1 else "in a moment"
            yield f"It should start {when}, unless more urgent work arrives."
        elif any(reason.cause in _OPEN_ENDED for reason in self.reasons):
            yield "It cannot start until that changes."
        elif self.stage == "waiting" and self.ahead is not None:
            yield "No job has ended lately, so there is no rate to tell its start by."


def explain(client: Redis, job_id: str, tenant: str | None = None, status: Status | None = None) -> Explanation:
    """Explain a job, or a batch by its id or its name. With `tenant`, a name is only looked for among its batches."""
    status = status or read_status(client)
    alive = [worker for worker in status.workers if worker.is_alive]
    found = read_position(job_id, {need: rule for w in alive for need, rule in w.rules.items() if rule}).run(client)
    stage, outcome = controls.locate(job_id).run(client)
    if stage == "unknown" and (batch := _batch_named_in(client, job_id, tenant)):
        return _of_a_batch(job_id, batch, status)
    if stage == "waiting" and not found:
        text = "The last release queued it, and no worker of this one has taken it over yet."
        return Explanation(id=job_id, stage=stage, reasons=[Reason(cause="no_worker", text=text)])
    if not found or stage in ("ended", "unknown"):
        return Explanation(id=job_id, stage=stage, outcome=outcome)
    said = Explanation(id=job_id, stage=found.stage, lane=found.lane, tenant=found.tenant, batch=found.batch or None)
    if found.stage == "running":
        said.reasons = list(_ill_servers(found, status))
        if found.asks and decode_need(found.need).is_task:
            text = f"Its tenant's tasks have {counted(found.asks, 'request')} waiting for a server, perhaps its own."
            said.reasons.append(Reason(cause="stock", text=text))
        return said

    workers = [worker for worker in alive if worker.is_heard and found.queue in worker.queues]
    rules = [worker.rules.get(found.need.removeprefix(SUSPECT_PREFIX), True) for worker in workers]
    said.reasons = [*_holds(client, found), *_obstacles(found, status, rules)]
    if found.stage == "delayed":
        seconds = max(found.due_ms or 0, 0) / 1000
        said.starts_in_seconds = None if said.reasons else seconds
        said.reasons.insert(0, _delay(found, seconds))
        return said

    urls = sorted({url for rule in rules if isinstance(rule, ServerSet) for url in rule.servers})
    servers = list(read_levels(urls, status.admission).run(client).servers.values())
    ahead = found.ahead()
    said.waited_seconds, said.ahead = max(found.waited_ms, 0) / 1000, ahead._asdict()
    said.position = sum(ahead) + 1
    if not any(reason.cause in _OPEN_ENDED for reason in said.reasons) and (rate := _rate(status, servers)):
        if found.cap_reached and (stock := sum(server.stock for server in servers)):
            # Its tenant has that many of the requests in flight, and so that share of the replies.
            rate, ahead = rate * min(found.cap_reached / stock, 1), ahead._replace(higher_lanes=0, other_tenants=0)
        said.starts_in_seconds = round((sum(ahead) + 1) / rate, 1)
    said.reasons += [*_fullness(found, workers, servers), *_competition(found)]
    return said


def _batch_named_in(client: Redis, text: str, tenant: str | None) -> BatchRecord | None:
    """Return the batch that has this id or name, or the gateway's batch that has yet to send the row with this id."""
    batch_id, _, row = text.rpartition("-")
    if (batch := read_batch(client, batch_id)) and row.isdecimal() and int(row) < batch["total"]:
        is_unsent = int(row) >= batch["completed"] + batch["failed"] and not batch.has_ended
        return batch if is_unsent else None
    return find_batch(client, text, tenant, only_open=True)


def _of_a_batch(asked: str, batch: BatchRecord, status: Status) -> Explanation:
    report = report_of(batch, status, Settings())
    if batch.has_ended:
        return Explanation(id=asked, stage="ended", outcome=report.state, tenant=report.tenant, batch=batch.id)
    text = (
        f"The batch has {report.waiting:,} of {counted(report.total, 'row')} to go: {report.forecast or report.state}."
    )
    reasons = [Reason(cause="hold" if hold_of(batch) else "batch", text=text)]
    named = asked if asked.startswith(f"{batch.id}-") else batch.id
    return Explanation(
        id=named, stage="waiting", lane=report.lane, tenant=report.tenant, batch=batch.id, reasons=reasons
    )


def _holds(client: Redis, found: Position) -> Iterator[Reason]:
    batch = read_batch(client, found.batch) if found.batch else None
    if batch and (hold := hold_of(batch)):
        yield Reason(cause="hold", text=f"Its batch is held: {hold}.")
    elif found.is_tenant_paused:
        yield Reason(cause="hold", text="Its tenant is paused. `forebay tenant resume` ends that.")


def _delay(found: Position, seconds: float) -> Reason:
    if found.attempts:
        text = f"It has failed {counted(found.attempts, 'time')}, and waits {duration(seconds)} more for its retry."
        return Reason(cause="retry", text=text)
    text = f"It is due in {duration(seconds)}, by its countdown or eta, or a wait that its task or a server asked for."
    return Reason(cause="delay", text=text)


def _obstacles(found: Position, status: Status, rules: list[Rule]) -> Iterator[Reason]:
    need = decode_need(found.need)
    if any(queue.is_paused for queue in status.queues if queue.name == found.queue):
        yield Reason(cause="pause", text=f"The queue {found.queue} is paused. `forebay resume` opens it.")
    if not rules:
        yield Reason(cause="no_worker", text=f"No worker serves the queue {found.queue}.")
    elif not any(rules) and need.is_task:
        yield Reason(
            cause="no_server", text=f"The running jobs of {need.name} wait for a server or for their children."
        )
    elif not any(rules):
        model = f"the model {need.name}" if need.name else "the default model"
        text = f"No server is ready for {model}. One that has failed is tried again after `breaker.reset_seconds`."
        yield Reason(cause="no_server", text=f"{text} `forebay status` shows each.")
    else:
        yield from _ill_servers(found, status)
    if status.memory and status.memory.is_holding_jobs and found.lane != "critical":
        text = f"{status.memory.in_words}, which is near its maxmemory, so there is no room for more results."
        yield Reason(cause="memory", text=f"{text} Forget those that have been read, or raise maxmemory.")
    if found.cap_reached:
        yield Reason(cause="cap", text=f"Its tenant is at its cap of {counted(found.cap_reached, 'job')} in flight.")
    if found.need.startswith(SUSPECT_PREFIX):
        text = "It was at work when a server or a worker died twice, and each runs one such job at a time."
        yield Reason(cause="suspect", text=text)


def _ill_servers(found: Position, status: Status) -> Iterator[Reason]:
    need = decode_need(found.need)
    if need.kind in ROUTES and not status.can_answer(need.name):
        yield Reason(cause="no_server", text="Every server that has its model hangs or is down.")


def _fullness(found: Position, workers: list[WorkerStatus], servers: list[ServerLevels]) -> Iterator[Reason]:
    def mark_of(server: ServerLevels) -> float:
        return (server.limit if found.lane == "critical" else server.upper) or float("inf")

    def is_full_by_size(server: ServerLevels) -> bool:
        return server.size >= 0.5 * (server.size_limit or float("inf"))

    stock, jobs = sum(server.stock for server in servers), sum(worker.jobs for worker in workers)
    if servers and all(server.stock >= int(_NEARLY_FULL * min(mark_of(server), 2**53)) for server in servers):
        most = sum(map(mark_of, servers))
        text = f"Its servers are full, with {counted(stock, 'request')} in flight. Its lane may fill {most:,.0f}."
        yield Reason(cause="stock", text=text)
    elif workers and found.lane != "critical" and all(w.jobs >= _NEARLY_FULL * w.concurrency for w in workers):
        yield Reason(cause="slots", text=f"The workers are full, with {counted(jobs, 'job')}. Raise --concurrency.")
    elif servers and all(map(is_full_by_size, servers)):
        yield Reason(cause="stock", text=f"Its servers are full by the size of the {counted(stock, 'request')} there.")


def _competition(found: Position) -> Iterator[Reason]:
    if found.ahead().higher_lanes:
        share = found.shares.get(found.lane)
        meanwhile = f"gets {share:.0%} of the work" if share else "gets nothing"
        yield Reason(cause="lane", text=f"Higher lanes have jobs waiting. Until they are done, its lane {meanwhile}.")
    own = found.own
    if rows := sum(
        each.length for each in found.lines if (each.lane, each.tenant) == (own.lane, own.tenant) and each.due < own.due
    ):
        text = f"Batches of its tenant go ahead with {counted(rows, 'row')}, to meet their deadlines."
        yield Reason(cause="deadline", text=text)
    if others := len(found.weights) - 1:
        text = (
            f"Its tenant shares the lane with {counted(others, 'other')}, and by weight gets {found.share:.1%} of it."
        )
        yield Reason(cause="share", text=text)


def _rate(status: Status, servers: list[ServerLevels]) -> float:
    """Return the jobs finished a second. The servers' own figure is better, as it leaves out their idle time."""
    return sum(server.rate for server in servers) or sum(
        (status.rates or {}).get(k, 0) for k in ("succeeded", "failed")
    )
