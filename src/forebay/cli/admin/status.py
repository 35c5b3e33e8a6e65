"""`forebay status` shows the queues, workers and servers, and `forebay why` says what holds one job back."""

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from forebay.cli import flags
from forebay.cli.admin.shared_redis import checked, shared_redis
from forebay.errors import ConfigurationError, RedisUnreachable
from forebay.humanize import counted, duration
from forebay.runs.watching import batch_table
from forebay.terminal import say, say_json, table

if TYPE_CHECKING:
    from forebay.queue.admin.status_models import Status
    from forebay.queue.batches.reports import BatchReport

_WATCH_SECONDS = 2
_NAMES_SHOWN = 5
_BATCHES_SHOWN = 10
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def status(
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Show it again every 2 s, until Ctrl-C.")] = False,
    job: Annotated[str | None, typer.Option("--job", metavar="ID", help="Say only where this job is.")] = None,
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Show the backlog, the open batches, the rates, the workers, and the servers as the workers see them."""
    if job is not None:
        if watch:
            raise ConfigurationError("--watch is for the whole queue, and does not go with --job")
        _show_job(checked("id", job), as_json, redis_url)
    elif watch:
        _watch(as_json, redis_url)
    else:
        _show(*_read(redis_url), as_json)


def _show_job(job_id: str, as_json: bool, redis_url: str | None) -> None:
    from forebay.queue.admin import controls

    with shared_redis(redis_url) as client:
        stage, outcome = controls.locate(job_id).run(client)
    if as_json:
        say_json({"id": job_id, "stage": stage, "outcome": outcome})
    else:
        say(f"{job_id}: {stage}" + (f" as {outcome}" if outcome else ""))
    raise typer.Exit(stage == "unknown")


def _read(redis_url: str | None) -> "tuple[Status, list[BatchReport]]":
    from forebay.queue.admin.status import read_status
    from forebay.queue.batches.records import all_batches
    from forebay.queue.batches.reports import report_of
    from forebay.settings import load_settings

    settings = load_settings(redis_url=redis_url)
    with shared_redis(redis_url) as client:
        state, batches = read_status(client), all_batches(client, only_open=True, with_report=True)
        return state, [report_of(batch, state, settings) for batch in batches]


def _watch(as_json: bool, redis_url: str | None) -> None:
    """Show the status again and again, also through an outage of Redis."""
    before = _CLEAR_SCREEN if sys.stdout.isatty() and not as_json else ""
    try:
        while True:
            try:
                state, batches = _read(redis_url)
                print(end=before)
                _show(state, batches, as_json)
                print(end="" if as_json else "\n", flush=True)
            except RedisUnreachable as error:
                print(end=before, flush=True)
                print(error, file=sys.stderr)
            time.sleep(_WATCH_SECONDS)
    except KeyboardInterrupt:
        pass


def _show(state: "Status", batches: "list[BatchReport]", as_json: bool) -> None:
    if as_json:
        shown = state.model_dump(exclude={"workers": {"__all__": {"rules", "settings"}}})
        say_json(shown | {"batches": [batch.model_dump(mode="json") for batch in batches]})
    else:
        parts = ["\n".join(_queues(state)), *_batches(batches), "\n".join(_flow(state)), _workers(state)]
        say("\n\n".join([*parts, *_gateways(state), *_servers(state), *filter(None, ["\n".join(_troubles(state))])]))


def _batches(batches: "list[BatchReport]") -> Iterator[str]:
    if batches:
        shown = sorted(batches, key=lambda batch: not (batch.is_late or batch.is_stalled))[:_BATCHES_SHOWN]
        more = f"\n{len(batches):,} batches are open. `forebay batch list` lists them." * (len(batches) > len(shown))
        yield batch_table(shown) + more


def _largest(counts: dict[str, int]) -> str:
    named = [f"{name or 'the default model'} {count:,}" for name, count in counts.items()]
    return ", ".join(named[:_NAMES_SHOWN] + [f"and {len(named) - _NAMES_SHOWN:,} more"] * (len(named) > _NAMES_SHOWN))


def _queues(state: "Status") -> Iterator[str]:
    yield table(
        ("QUEUE", "WAITING", "DELAYED", "RUNNING", "OLDEST WAIT", "STATE"),
        (
            (
                queue.name,
                queue.waiting + queue.inbox,
                queue.delayed,
                queue.running,
                duration(queue.oldest_wait_seconds) if queue.waiting else "",
                "paused" if queue.is_paused else "open",
            )
            for queue in state.queues
        ),
    )
    for queue in state.queues:
        if queue.waiting:
            lanes = ", ".join(f"{lane} {count:,}" for lane, count in queue.lanes.items() if count)
            yield f"Waiting in {queue.name}, by lane: {lanes}. By tenant: {_largest(queue.tenants)}"
            if queue.models:
                yield f"By model: {_largest(queue.models)}"
            if queue.held:
                yield f"Held, with their batch or their tenant: {queue.held:,}"


def _flow(state: "Status") -> Iterator[str]:
    if state.rates:
        yield "Jobs a second: " + ", ".join(f"{kind} {rate:,.1f}" for kind, rate in state.rates.items())
    yield "So far: " + ", ".join(f"{kind} {count:,}" for kind, count in state.totals.items())
    yield f"{counted(state.dead_letters, 'dead letter')}, {counted(state.suspects, 'suspect')}"


def _troubles(state: "Status") -> Iterator[str]:
    from forebay.queue.admin.health import problems_of

    for each in problems_of(state):
        if each.kind in ("server", "paused"):
            yield f"{each.what}: {each.advice}."
    if state.memory and state.memory.is_holding_jobs:
        yield f"{state.memory.in_words}, which is near its maxmemory, so jobs below the critical lane wait for room."
    yield from (f"{line}." for line in (*state.missing_models_in_words(), *state.differing_settings_in_words()))


def _workers(state: "Status") -> str:
    if not state.workers:
        return "No worker is running."
    return table(
        ("WORKER", "RUNNING", "CONCURRENCY", "QUEUES", "STATE"),
        (
            (
                worker.name,
                worker.jobs,
                worker.concurrency,
                ",".join(worker.queues),
                "alive" if worker.is_alive else "silent",
            )
            for worker in state.workers
        ),
    )


def _gateways(state: "Status") -> Iterator[str]:
    if state.gateways:
        yield table(
            ("GATEWAY", "STATE"), ((each.name, "alive" if each.is_alive else "silent") for each in state.gateways)
        )


def _servers(state: "Status") -> Iterator[str]:
    if state.servers:
        yield table(
            ("SERVER", "REQUESTS", "LIMIT", "USABLE BY", "BREAKERS", "MODELS", "PROBLEM"),
            (
                (
                    server.url,
                    server.in_flight,
                    server.limit,
                    counted(server.ready_for, "worker"),
                    ", ".join(f"{count} {breaker}" for breaker, count in server.breakers.items()),
                    ", ".join(server.models),
                    server.problem,
                )
                for server in state.servers
            ),
        )


def why(
    job_id: Annotated[str, typer.Argument(metavar="JOB", help="The job's id, or a batch's id or name.")],
    as_json: flags.Json = False,
    redis_url: flags.RedisUrl = None,
) -> None:
    """Say why a job is waiting, what is ahead of it, and about when it will start."""
    from forebay.queue.admin.explain import explain

    checked("id", job_id)
    with shared_redis(redis_url) as client:
        found = explain(client, job_id)
    if as_json:
        say_json(found.model_dump())
    else:
        say("\n".join(found.in_words()))
    raise typer.Exit(found.stage == "unknown")
