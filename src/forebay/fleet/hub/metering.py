"""Charges for GPU-hours, from when a replica has a node up to its agent's last heartbeat, and sends the bills."""

import asyncio
import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, date, datetime, time, timedelta

from pydantic import SecretStr

from forebay.fleet.hub.ledger import Account, BillingEvent, Charge, Ledger
from forebay.fleet.hub.snapshot import Snapshot
from forebay.settings import signing_key
from forebay.webhooks import send_webhook

logger = logging.getLogger(__name__)

STATEMENT = "usage.statement"
_LONG_AGO = datetime.min.replace(tzinfo=UTC)

_LONGEST_WAIT_SECONDS = 600


def meter(snapshot: Snapshot, ledger: Ledger, now: datetime, *, is_billed: bool) -> Ledger:
    """Add the new charges. They are committed with the times that they reach to, so no hour is counted twice."""
    until = {
        cluster.name: max(min(cluster.report.time, now), ledger.metered_until.get(cluster.name, _LONG_AGO))
        for cluster in snapshot.clusters
        if cluster.report
    }
    charges = [
        Charge(day, entry.account, pod.gpus * hours, pod.gpus * hours * entry.price)
        for key, entry in ledger.entries.items()
        for cluster, share in entry.shares.items()
        if cluster in until and cluster in ledger.metered_until
        for pod in snapshot.sighting(key, cluster).pods[: share.ceiling]
        for day, hours in _hours_by_day(max(pod.since, ledger.metered_until[cluster]), until[cluster])
    ]
    first_kept = (now.date().replace(day=1) - timedelta(1)).replace(day=1)
    days = _summed([*(each for each in ledger.days if each.day >= first_kept), *charges])
    unbilled = _summed([*ledger.unbilled, *charges]) if is_billed else ledger.unbilled
    return ledger.model_copy(update={"metered_until": until, "days": days, "unbilled": unbilled})


def this_month(ledger: Ledger, now: datetime) -> list[Charge]:
    first = now.date().replace(day=1)
    return _summed(each._replace(day=first) for each in ledger.days if each.day >= first)


def spend_by_tenant(ledger: Ledger, now: datetime) -> defaultdict[str, float]:
    spend: defaultdict[str, float] = defaultdict(float)
    for charge in this_month(ledger, now):
        spend[charge.account.tenant] += charge.cost
    return spend


def projected_by_tenant(snapshot: Snapshot, ledger: Ledger, now: datetime) -> defaultdict[str, float]:
    end = datetime.combine((now.date().replace(day=28) + timedelta(4)).replace(day=1), time(), UTC)
    spend = spend_by_tenant(ledger, now)
    for key, entry in ledger.entries.items():
        gpus = sum(pod.gpus for cluster in entry.shares for pod in snapshot.sighting(key, cluster).pods)
        spend[entry.tenant] += gpus * entry.price * ((end - now) / timedelta(hours=1))
    return spend


def over_budget(snapshot: Snapshot, ledger: Ledger, now: datetime) -> set[str]:
    spend = spend_by_tenant(ledger, now)
    return {
        name
        for name, quota in snapshot.tenant.items()
        if quota.budget and any(each.action == "block" for each in quota.budget.passed_at(spend[name]))
    }


def write_billing_events(snapshot: Snapshot, ledger: Ledger, now: datetime, period: timedelta) -> Ledger:
    """Add the statements and alerts that are due. Only one statement is out at a time, so an outage grows no list."""
    letters, alerts, spend = list(ledger.letters), {}, spend_by_tenant(ledger, now)
    for name, quota in snapshot.tenant.items():
        key = f"{now:%Y-%m}/{name}"
        if quota.budget and (passed := quota.budget.passed_at(spend[name])):
            alerts[key] = [each.percent for each in passed]
            facts = {"tenant": name, "spend": f"{spend[name]:.2f}", "maxMonthlySpend": quota.budget.max_monthly_spend}
            fresh = [each for each in passed if each.percent not in ledger.alerts.get(key, ())]
            letters += [_event("budget.threshold", now, facts | each.wire()) for each in fresh]
    changes = {"alerts": alerts, "letters": letters, "billed_at": ledger.billed_at or now}
    is_due = now - (ledger.billed_at or now) >= period and all(event.type != STATEMENT for event in letters)
    if is_due and ledger.unbilled:
        rows = [
            {"day": str(day), **account._asdict(), "gpuHours": f"{hours:.9f}", "cost": f"{cost:.9f}"}
            for day, account, hours, cost in ledger.unbilled
        ]
        letters.append(_event(STATEMENT, now, {"usage": rows}))
        changes |= {"unbilled": [], "billed_at": now}
    return ledger.model_copy(update=changes)


def _event(kind: str, now: datetime, data: dict[str, object]) -> BillingEvent:
    digest = hashlib.sha256(f"{now} {data}".encode()).hexdigest()
    return BillingEvent(id=f"evt_{digest[:32]}", type=kind, created_at=int(now.timestamp()), data=data)


def _hours_by_day(start: datetime, end: datetime) -> Iterator[tuple[date, float]]:
    while start < end:
        day = start.astimezone(UTC).date()
        stop = min(end, datetime.combine(day + timedelta(1), time(), UTC))
        yield day, (stop - start) / timedelta(hours=1)
        start = stop


def _summed(charges: Iterable[Charge]) -> list[Charge]:
    sums: dict[tuple[date, Account], tuple[float, float]] = {}
    for day, account, hours, cost in charges:
        before = sums.get((day, account), (0, 0))
        sums[day, account] = before[0] + hours, before[1] + cost
    return [Charge(*key, *amounts) for key, amounts in sums.items()]


class BillingSender:
    """Sends each event until it is taken. It leaves the ledger at the next pass, so a crash may send it again."""

    def __init__(self, url: str, secret: SecretStr) -> None:
        self._url = url
        self._key = signing_key(secret)
        self._sending: dict[str, asyncio.Task[None]] = {}

    def has_delivered(self, event: BillingEvent) -> bool:
        sending = self._sending.get(event.id)
        return bool(sending and sending.done() and not sending.cancelled() and not sending.exception())

    def carry(self, letters: list[BillingEvent]) -> None:
        """Start sending the events of a ledger that has been committed, and stop sending those that have left it."""
        for gone in self._sending.keys() - {event.id for event in letters}:
            self._sending.pop(gone).cancel()
        for event in letters:
            if event.id not in self._sending:
                self._sending[event.id] = asyncio.create_task(self._send(event))

    async def _send(self, event: BillingEvent) -> None:
        body, wait = {"object": "event"} | event.model_dump(), 1
        while problem := await send_webhook(self._url, self._key, body):
            logger.warning("The billing webhook %s. %s is sent again in %s s.", problem, event.id, wait)
            await asyncio.sleep(wait)
            wait = min(2 * wait, _LONGEST_WAIT_SECONDS)
