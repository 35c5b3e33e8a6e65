"""Says whether all is well with the queue, and otherwise what is wrong and what to do about it."""

from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Literal

from pydantic import BaseModel, Field

from forebay.humanize import counted
from forebay.queue.admin.status_models import ServerStatus, Status
from forebay.queue.records import DEFAULT_QUEUE

Kind = Literal["no_worker", "paused", "server", "no_server", "memory", "tenant_paused", "budget", "batches", "failures"]

_ASK = "the work goes on by itself once the operator has mended that"


class Problem(BaseModel):
    kind: Kind
    subject: str = ""
    """The queue, the server, the model or the tenant that it is about."""
    stops_work: bool
    what: str
    """The start of a sentence, such as `No worker is running`."""
    advice: str
    """Its end, which says what to do."""
    since: datetime | None = None
    is_since_exact: bool = True
    """If this is false, nobody was watching before `since`, and it may have begun earlier."""
    key: str = Field(default="", exclude=True)
    """What its start is noted under."""


def problems_of(status: Status, tenant: str | None = None) -> list[Problem]:
    """Return the problems, worst first. A tenant is told of those that touch its work, with no server's address."""
    found = [*_of_the_queues(status, tenant), *_of_the_servers(status, tenant)]
    if status.memory and status.memory.is_holding_jobs:
        advice = "raise its maxmemory, or have callers forget the results that they have read"
        what = "Redis is near its limit on memory, and holds back all but critical jobs"
        found.append(Problem(kind="memory", key="memory", stops_work=True, what=what, advice=advice))
    for problem in found if tenant is not None else ():
        problem.advice = _ASK
    return sorted(found, key=lambda problem: not problem.stops_work)


def with_starts(problems: list[Problem], starts: Mapping[str, float]) -> list[Problem]:
    """Add to each problem when it was first seen. A negative time says that it was there at the first look."""
    for problem in problems:
        if (at := starts.get(problem.key)) is not None:
            problem.since, problem.is_since_exact = datetime.fromtimestamp(int(abs(at)), UTC), at > 0
    return problems


def _of_the_queues(status: Status, tenant: str | None) -> Iterator[Problem]:
    for queue in status.queues:
        has_work = queue.waiting + queue.inbox + queue.delayed + queue.running > 0
        own = status.backlog_of(tenant)
        # Jobs that are delayed or run are not counted by queue and tenant at once.
        matters = has_work and (tenant is None or tenant in queue.tenants or own.delayed + own.running > 0)
        name, is_usual = queue.name, queue.name == DEFAULT_QUEUE
        stopped, heard = partial(Problem, subject=name, stops_work=True), [w for w in status.workers if w.is_heard]
        if not (matters or is_usual):
            continue
        if not heard or (matters and not any(name in worker.queues for worker in heard)):
            what = "No worker is running" if is_usual and not heard else f"No worker serves the queue {name}"
            advice = "start one with `forebay worker" + ("`" if is_usual else f" -Q {name}`")
            yield stopped(kind="no_worker", key=f"worker:{name}", what=what, advice=advice)
        if queue.is_paused:
            what = "The queue is paused" if is_usual else f"The queue {name} is paused"
            yield stopped(kind="paused", key=f"paused:{name}", what=what, advice="resume it when you are ready")


def _of_the_servers(status: Status, tenant: str | None) -> Iterator[Problem]:
    ill = [server for server in status.servers if server.health in ("hung", "down")]
    has_none = not any(server.health == "well" for server in status.servers)
    for server in ill if tenant is None else ill[:1]:
        is_needed = tenant is None and not status.missing_models.keys().isdisjoint(server.models)
        yield _of_a_server(server, is_named=tenant is None, stops_work=has_none or is_needed)
    if has_none and not ill and any(worker.is_heard for worker in status.workers):
        what = "Every server is drained" if status.servers else "There is no server"
        advice = "add a server, or put one back"
        yield Problem(kind="no_server", key="servers", stops_work=True, what=what, advice=advice)
    own = {model for queue in status.queues for model in queue.models_of.get(tenant or "", ())}
    for model, jobs in () if has_none else status.missing_models.items():
        if tenant is None or model in own:
            what = f"No server is ready for {f'the model {model!r}' if model else 'the default model'}"
            what += f", which has {counted(jobs, 'job')} waiting" * bool(tenant is None and model)
            advice = "start or add a server that has it, or cancel those jobs"
            if any(server.is_overloaded for server in status.servers if not model or model in server.models):
                what = f"The servers of {repr(model) if model else 'the default model'} say that they are overloaded"
                advice = "see what else loads them or add a server, and the work goes on once they have room"
            yield Problem(
                kind="no_server", subject=model, key=f"model:{model}", stops_work=True, what=what, advice=advice
            )


def _of_a_server(server: ServerStatus, *, is_named: bool, stops_work: bool) -> Problem:
    if is_named:
        what = f"The server {server.url} {'hangs' if server.health == 'hung' else 'is down'}"
    else:
        what = "No server is answering" if stops_work else "Not every server is answering"
    rest = (
        "and the work goes on after its next check, by default within a minute"
        if stops_work
        else "while the other servers go on"
    )
    advice = f"{'restart' if server.health == 'hung' else 'start or mend'} it, {rest}"
    return Problem(
        kind="server",
        subject=server.url * is_named,
        key=f"server:{server.url}",
        stops_work=stops_work,
        what=what,
        advice=advice,
    )
