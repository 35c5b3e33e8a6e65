"""One typed function for each small script that producers and workers run. Its header says what it does."""

import dataclasses
import hashlib
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from forebay.errors import InvalidJob, KilledWorker, QueueFull
from forebay.queue import outcomes
from forebay.queue.policy import policy_of
from forebay.queue.records import (
    DEFAULT_QUEUE,
    BadMessage,
    Cause,
    InboxEntry,
    Need,
    NewJob,
    Retention,
    decode_name,
    encode_name,
)
from forebay.queue.scripts import Blobs, ScriptCall
from forebay.settings import Settings

WAKE_CHANNEL = "forebay:v1:wake"
TALLY_STEP = 10
RESULTS_A_CALL = 1000
_RESULT_BYTES_A_CALL = 4 * 2**20

EnqueueResult = Literal["accepted", "duplicate", "conflict"] | QueueFull | InvalidJob
"""An error says that there was no room: for now, or for a job of this size ever."""


class QueueCounts(NamedTuple):
    backlog: int
    workers: int


class QueueState(NamedTuple):
    depth: int
    oldest_seconds: float


class Demand(NamedTuple):
    total: int
    queues: dict[str, QueueState]


class Renewal(NamedTuple):
    next_lapse_seconds: float | None
    killers: list[str]
    """The jobs that have just failed for killing their workers."""
    was_miscounted: bool = False
    """The stock did not match the permits, and has been counted again."""


def result_key(job_id: str) -> str:
    return f"celery-task-meta-{job_id}"


def segments_key(job_id: str) -> str:
    return f"forebay:v1:pieces:{job_id}"


def is_wake_for(worker: str, message: bytes) -> bool:
    """Read a message of the wake channel: for all, for one worker, or for all but its sender."""
    is_named = message[1:].decode() == worker
    return is_named if message.startswith(b"+") else not is_named


def enqueue(
    jobs: Iterable[NewJob],
    *,
    capacity: Mapping[str, int] | None = None,
    is_exempt: bool = False,
    is_resent: bool = False,
    stops_at_refusal: bool = False,
    fence: Mapping[str, str] | None = None,
    whole: Iterable[NewJob] = (),
) -> ScriptCall[list[EnqueueResult]]:
    """`capacity` has the producer's own limits, which win over those of the workers.

    `fence` has the `id` of a gateway's batch and its `owner`, whom another may have replaced.
    `whole` is the group that these jobs begin, which needs room for all of it.
    The rest of such a group `is_exempt` from limits, and so is what a running job sends.
    """
    blobs = Blobs()
    fields: dict[str, Any] = {"jobs": [job_fields(job, blobs) for job in jobs], "is_exempt": is_exempt}
    fields |= {"is_resent": is_resent, "whole": _arrivals(whole) or False}
    terms = {"capacity": capacity or False, "stops_at_refusal": stops_at_refusal, **(fence or {})}
    return ScriptCall("enqueue", fields | terms, _parse_verdicts, blobs, is_durable=True)


def _arrivals(jobs: Iterable[NewJob]) -> list[dict[str, Any]]:
    sizes: dict[tuple[str | None, str, Need], list[int]] = {}
    for job in jobs:
        sizes.setdefault((job.lane, job.tenant, job.need), []).append(len(job.message))
    return [
        {"lane": lane or False, "tenant": encode_name(tenant), "need": need.encode(), "jobs": len(of), "bytes": sum(of)}
        for (lane, tenant, need), of in sizes.items()
    ]


def read_results(job_ids: Sequence[str], *, tells_expiry: bool) -> ScriptCall[list[bytes | None]]:
    """Read the results of the first jobs, as many as come to some megabytes. An expired one reads as its failure."""

    def parse(found: list[bytes | int]) -> list[bytes | None]:
        pairs = zip(job_ids, found, strict=False)
        return [
            each if isinstance(each, bytes) else outcomes.expired_outcome(job_id) if each else None
            for job_id, each in pairs
        ]

    fields = {"ids": job_ids, "bytes": _RESULT_BYTES_A_CALL, "tells_expiry": tells_expiry}
    return ScriptCall("results", fields, parse, is_durable=True)


def peek_inbox(inbox: str, largest: int) -> ScriptCall[list[InboxEntry]]:
    return ScriptCall(
        "peek", {"inbox": inbox, "largest": largest}, lambda entries: list(map(InboxEntry._make, entries))
    )


def adopt(
    inbox: str, queue: str, entries: Iterable[tuple[InboxEntry, NewJob | BadMessage]], ttl: int
) -> ScriptCall[list[int]]:
    """`entries` pairs each entry, oldest first, with what it is to become."""
    blobs = Blobs()
    described: list[dict[str, Any]] = []
    for entry, end_reason in entries:
        fields: dict[str, Any] = {"size": entry.size}
        if isinstance(end_reason, NewJob):
            fields["job"] = job_fields(end_reason, blobs)
            fields["raw"] = fields["job"]["message"] if end_reason.message is entry.text else blobs.add(entry.text)
        else:
            fields["raw"] = blobs.add(entry.text)
            fields["name"] = f"message-{hashlib.sha256(entry.text).hexdigest()[:16]}"
            fields["error"] = blobs.add(Cause(InvalidJob.__name__, end_reason.reason).encode())
            if end_reason.id:
                fields |= {
                    "id": end_reason.id,
                    "outcome": blobs.add(outcomes.invalid_job_outcome(end_reason.id, end_reason.reason)),
                }
            if end_reason.to_followers:
                fields["to_followers"] = job_fields(end_reason.to_followers, blobs)
        described.append(fields)
    return ScriptCall(
        "adopt", {"inbox": inbox, "queue": encode_name(queue), "entries": described, "ttl": ttl}, list, blobs
    )


def join(
    worker: str,
    step: int,
    *,
    hold_seconds: float,
    leases: Collection[str] = (),
    permits: Collection[str] = (),
    retention: Retention | None = None,
    settings: Settings | None = None,
) -> ScriptCall[set[str]]:
    fields = {
        "worker": worker,
        "step": step,
        "hold_ms": to_ms(hold_seconds),
        "leases": list(leases),
        "permits": list(permits),
        "keeping": dataclasses.asdict(retention) if retention else False,
    }
    return ScriptCall("join", fields | (policy_of(settings) if settings else {}), parse_tokens)


def renew(worker: str, hold_seconds: float, *, was_away: bool = False, report: bytes = b"") -> ScriptCall[Renewal]:
    """`was_away` says that Redis has only just come back."""
    blobs = Blobs()
    fields = {
        "worker": worker,
        "hold_ms": to_ms(hold_seconds),
        "was_away": was_away,
        "report": blobs.add(report),
        "reason": outcomes.KILLED_WORKER,
        "error": blobs.add(Cause(KilledWorker.__name__, outcomes.KILLED_WORKER).encode()),
    }
    return ScriptCall(
        "renew", fields, lambda reply: Renewal(seconds_or_none(reply[0]), parse_words(reply[1]), bool(reply[2])), blobs
    )


def leave(worker: str) -> ScriptCall[None]:
    return ScriptCall("leave", {"worker": worker}, lambda _: None)


def store_result(job_id: str, payload: bytes, ttl: int) -> ScriptCall[None]:
    blobs = Blobs()
    return ScriptCall("store", {"id": job_id, "payload": blobs.add(payload), "ttl": ttl}, lambda _: None, blobs)


def read_segments(job_id: str, run: str, start: int) -> ScriptCall[tuple[str, list[bytes]]]:
    """The run that the stored pieces are of, and some of them: from `start` if it is `run`, and else from the first."""
    fields = {"id": job_id, "run": run, "start": start}
    return ScriptCall("pieces", fields, lambda reply: (reply[0].decode(), reply[1]))


def forget(job_ids: Iterable[str]) -> ScriptCall[None]:
    return ScriptCall("forget", {"ids": list(job_ids)}, lambda _: None)


def write_when_full(*command: str) -> ScriptCall[None]:
    return ScriptCall("write", {"command": command}, lambda _: None)


def count_jobs(queue: str) -> ScriptCall[QueueCounts]:
    return ScriptCall("census", {"queue": encode_name(queue)}, QueueCounts._make)


def read_demand(queues: Sequence[str]) -> ScriptCall[Demand]:
    def parse(reply: list[Any]) -> Demand:
        states = (QueueState(depth, oldest_ms / 1000) for depth, oldest_ms in reply[1])
        return Demand(reply[0], dict(zip(queues, states, strict=True)))

    return ScriptCall(
        "demand", {"queues": [encode_name(queue) for queue in queues], "batch_queue": DEFAULT_QUEUE}, parse
    )


def note_unread_rows(batch: str, rows: int, hold_seconds: float) -> ScriptCall[None]:
    return ScriptCall("unread", {"batch": batch, "rows": rows, "hold_ms": to_ms(hold_seconds)}, lambda _: None)


def share_models(seen: Iterable[str]) -> ScriptCall[set[str]]:
    return ScriptCall(
        "models", {"models": [encode_name(model) for model in seen]}, lambda all_: set(map(decode_name, all_))
    )


def to_ms(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def seconds_or_none(ms: int) -> float | None:
    return None if ms < 0 else ms / 1000


def job_fields(job: NewJob, blobs: Blobs) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "id": job.id,
        "message": blobs.add(job.message),
        "queue": encode_name(job.queue),
        "lane": job.lane or False,
        "tenant": encode_name(job.tenant),
        "need": job.need.encode(),
        "delay_ms": to_ms(job.delay_seconds),
    }
    if job.size:
        fields["size"] = job.size.encode()
    if job.expires_in_seconds is not None:
        fields["expires_ms"] = to_ms(job.expires_in_seconds)
    if job.digest:
        fields["digest"] = job.digest
    if job.notice:
        fields["notice"] = job.notice
    if job.followers:
        fields["followers"] = ",".join(job.followers)
    if job.chords:
        fields["chords"] = job.chords
    if job.groups:
        fields["groups"] = job.groups
    if job.origin:
        fields["origin"] = job.origin._asdict()
    if job.is_resent:
        fields["is_resent"] = True
    return fields


def parse_words(words: list[bytes]) -> list[Any]:
    return [word.decode() for word in words]


def _parse_verdicts(words: list[bytes]) -> list[EnqueueResult]:
    errors: dict[str, type[QueueFull | InvalidJob]] = {"full": QueueFull, "large": InvalidJob}
    verdicts = (word.partition(": ") for word in parse_words(words))
    return [errors[kind](reason) if reason else kind for kind, _, reason in verdicts]


def parse_tokens(tokens: list[bytes]) -> set[str]:
    return set(parse_words(tokens))
