"""Whether all is well for one caller, which is what the top of every page of the console says."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import takewhile
from typing import Literal

from pydantic import BaseModel

from forebay.gateway.auth import Principal
from forebay.gateway.readings import Readings
from forebay.humanize import counted
from forebay.queue.admin.health import Kind, Problem, problems_of, with_starts
from forebay.queue.admin.status_models import Backlog

_RECENT_MINUTES = 5
_STANDSTILLS = {
    "is_unfed": ("The command that fed the batch {} has stopped", "run that command again, or cancel the batch"),
    "is_over_budget": ("A spent budget holds the batches of {}", "raise the budget under Tenants, or cancel them"),
    "tenant_paused": ("The work of {} is on hold", "resume it under Tenants when you are ready"),
    "is_quiet": ("No row ends in the batch {}", "its page says what it waits for"),
}


class Caller(BaseModel):
    tenant: str
    """Whose work the caller's own is. The operator's is the tenant `default`'s."""
    is_operator: bool
    is_keyless: bool
    lanes: list[str]
    """The lanes that its batches may have."""


class Health(BaseModel):
    state: Literal["well", "warning", "stopped"]
    """`stopped` says that some work stands still."""
    problems: list[Problem]
    backlog: Backlog
    read_at: datetime
    caller: Caller


def read_health(readings: Readings, principal: Principal) -> Health:
    (status, starts), tenant = readings.snapshot(), principal.scope
    problems = with_starts(problems_of(status, tenant), starts)
    own = _of_the_tenant(principal) if tenant is not None else []
    if not any(each.stops_work for each in [*problems, *own]):
        own += _standstills(readings, tenant)
    if failures := _recent_failures(readings, tenant, status.now):
        own.append(Problem(kind="failures", stops_work=False, what=failures, advice="look up the cause under Failures"))
    problems = sorted([*problems, *own], key=lambda problem: not problem.stops_work)
    return Health(
        state="well" if not problems else "stopped" if problems[0].stops_work else "warning",
        problems=problems,
        backlog=status.backlog_of(tenant),
        read_at=datetime.fromtimestamp(status.now, UTC),
        caller=Caller(
            tenant=principal.tenant,
            is_operator=principal.is_operator,
            is_keyless=principal.is_keyless,
            lanes=principal.batch_lanes,
        ),
    )


def _standstills(readings: Readings, tenant: str | None) -> Iterator[Problem]:
    """Yield what holds some work up while the workers and the servers are well. A batch's own pause is no problem."""
    found = [each for each in readings.standstills() if tenant in (None, each.tenant)]
    for cause, (words, advice) in _STANDSTILLS.items():
        if same := [each for each in found if each.cause == cause]:
            names = list(dict.fromkeys(each.name for each in same))
            named = f"{names[0][:80]!r}" + f" and {len(names) - 1:,} more" * (len(names) > 1)
            start = min((each.since for each in same if each.since), default=None)
            since = datetime.fromtimestamp(int(start), UTC) if start else None
            kind: Kind = "tenant_paused" if cause == "tenant_paused" else "batches"
            yield Problem(kind=kind, stops_work=True, what=words.format(named), advice=advice, since=since)


def _recent_failures(readings: Readings, tenant: str | None, now: float) -> str:
    """Return words for the jobs that have just failed, and for open or just ended batches with failures."""
    start = now - _RECENT_MINUTES * 60
    letters = takewhile(lambda letter: letter.failed_at.timestamp() > start, readings.letters())
    jobs = sum(tenant in (None, letter.tenant) and not letter.batch for letter in letters)
    own = (each for each in readings.failed_batches() if tenant in (None, each.tenant) and not each.is_seen_to)
    batches = sum((each.ended_at or now) > start for each in own)
    of_jobs = f"{counted(jobs, 'job')} failed in the last {_RECENT_MINUTES} minutes" * bool(jobs)
    of_batches = (
        "1 recent batch has failures" if batches == 1 else f"{batches:,} recent batches have failures" * bool(batches)
    )
    return ", and ".join(filter(None, [of_batches, of_jobs]))


def _of_the_tenant(principal: Principal) -> list[Problem]:
    found = []
    if principal.is_paused:
        what, advice = "The operator is holding your work", "it goes on once the operator resumes it"
        found.append(
            Problem(kind="tenant_paused", stops_work=True, what=what, advice=advice, since=principal.paused_at)
        )
    if principal.budget_warning:
        is_over = principal.is_over_budget
        what = f"Your budget is {'spent' if is_over else 'nearly spent'}: {principal.budget_warning}"
        advice = "ask the operator to raise it" + ", or wait for the next month" * is_over
        found.append(Problem(kind="budget", stops_work=is_over, what=what, advice=advice))
    return found
