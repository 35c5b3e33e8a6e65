"""Pauses, resumes and cancels batches, and changes their terms. Each control is in force when it returns."""

from typing import Any, Literal

from forebay.errors import ConfigurationError, QueueError
from forebay.queue.batches.deadlines import NO_DEADLINE, Deadline, seconds_until
from forebay.queue.connection import Redis
from forebay.queue.producer import to_ms
from forebay.queue.records import encode_name
from forebay.queue.scripts import ScriptCall
from forebay.settings import LANES

Action = Literal["pause", "resume", "cancel", "set"]

_REFUSALS = {
    b"unknown": "is not known to this Redis",
    b"ended": "has ended already",
    b"stopping": "has been cancelled or has expired",
    b"operators": "was paused or moved by the operator, who alone can change that",
    b"needs_deadline": "is of the Batch API, and so has to have a deadline within 30 days",
}


class Refused(QueueError):
    """The batch is in a state in which the control makes no sense."""


def control(
    client: Redis,
    batch_id: str,
    action: Action,
    *,
    lane: str | None = None,
    deadline: Deadline | None = None,
    by_operator: bool = True,
) -> None:
    fields: dict[str, Any] = {"id": batch_id, "action": action, "by": "operator" if by_operator else "tenant"}
    if lane is not None:
        fields["lane"] = checked_lane(lane)
    if deadline is not None:
        fields["deadline"] = str(deadline).lower() != NO_DEADLINE and to_ms(seconds_until(deadline))
    if refusal := ScriptCall("control_batch", fields, _REFUSALS.get, is_durable=True).run(client):
        raise Refused(f"The batch {batch_id} {refusal}")
    if action == "cancel":
        stop_jobs(client)


def cancel_all_of(client: Redis, tenant: str, queue: str | None) -> tuple[int, int]:
    """Cancel a tenant's batches but for their running jobs. Return how many batches and how many rows that was."""
    fields = {"tenant": encode_name(tenant), "queue": queue is not None and encode_name(queue)}
    batches, rows = ScriptCall("cancel_batches", fields, list, is_durable=True).run(client)
    stop_jobs(client)
    return batches, rows


def checked_lane(lane: str) -> str:
    if lane not in LANES:
        raise ConfigurationError(f"Unknown lane {lane[:80]!r}. The lanes are {', '.join(LANES)}.")
    return lane


def tend(planner: str | None = None, hold_seconds: float = 0) -> ScriptCall[tuple[bool, bool]]:
    """Do one step of the batches' upkeep. Return whether there is more, and whether `planner` has the forecasts."""
    fields = {"planner": planner or False, "hold_ms": to_ms(hold_seconds)}
    return ScriptCall("tend_batches", fields, lambda reply: (bool(reply[0]), bool(reply[1])))


def stop_jobs(client: Redis) -> None:
    """Take the jobs of cancelled batches out. If this is cut off, any worker or gateway does the rest."""
    while tend().run(client)[0]:
        pass
