"""Reads the state of the queue, its workers and their servers."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from forebay.protocol.routes import ROUTES
from forebay.queue.admin.status_models import (
    Backlog,
    Memory,
    QueueStatus,
    ServerHealth,
    ServerReport,
    ServerStatus,
    Status,
    WorkerStatus,
)
from forebay.queue.connection import Redis
from forebay.queue.records import (
    DEFAULT_QUEUE,
    GATEWAY_PREFIX,
    SUSPECT_PREFIX,
    decode_name,
    decode_need,
    encode_name,
)
from forebay.queue.scripts import ScriptCall
from forebay.queue.stock import read_levels
from forebay.settings import LANES

_RATE_MS = 60_000
_PER_QUEUE = ("servers", "model", "models", "retry", "request_timeout_seconds")
_TOTALS = {"accepted": "accepted", "success": "succeeded", "failure": "failed", "revoked": "revoked"}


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
    queues = [[*facts, json.loads(places)] for *facts, places in queues]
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
        backlogs=_backlogs([queue[-1] for queue in queues], *json.loads(by_tenant)),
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
    places: dict[str, int],
) -> QueueStatus:
    lanes: Counter[str] = Counter(dict.fromkeys(LANES, 0))
    tenants: Counter[str] = Counter()
    models: Counter[str] = Counter()
    needs: Counter[str] = Counter()
    models_of: defaultdict[str, set[str]] = defaultdict(set)
    for place, length in places.items():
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
