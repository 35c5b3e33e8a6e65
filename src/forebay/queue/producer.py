"""The scripts that add jobs to the queue and read or forget their results. Each Lua file's header says more."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from forebay.errors import InvalidJob, QueueFull, ResultExpired
from forebay.queue.records import Need, NewJob, encode_name
from forebay.queue.scripts import Blobs, ScriptCall

TALLY_STEP = 10
RESULTS_A_CALL = 1000
_RESULT_BYTES_A_CALL = 4 * 2**20

EnqueueResult = Literal["accepted", "duplicate", "conflict"] | QueueFull | InvalidJob
"""An error says that there was no room: QueueFull for now, or InvalidJob for a job that can never fit."""

KILLED_WORKER = "Workers kept dying while they ran this job, also when it was the only suspect"


class BatchPart(NamedTuple):
    """Says of which `delay_many` the jobs of one call are a part."""

    batch: str
    is_first: bool
    is_last: bool
    name: str
    seconds_to_deadline: float | None = None


def result_key(job_id: str) -> str:
    return f"celery-task-meta-{job_id}"


def segments_key(job_id: str) -> str:
    return f"forebay:v1:pieces:{job_id}"


def enqueue(
    jobs: Iterable[NewJob],
    *,
    capacity: Mapping[str, int] | None = None,
    is_exempt: bool = False,
    is_resent: bool = False,
    stops_at_refusal: bool = False,
    fence: Mapping[str, str] | None = None,
    whole: Iterable[NewJob] = (),
    sender: BatchPart | None = None,
) -> ScriptCall[list[EnqueueResult]]:
    """Add jobs to the queue. `capacity` has the producer's own limits, which win over those of the workers.

    `fence` has the `id` and the `owner` of a gateway's batch, and refuses an owner who has been replaced. `whole` is a
    group that these jobs begin, and all of it has to fit. `is_exempt` skips the limits, for the rest of such a group
    and for what a running job sends.
    """
    blobs = Blobs()
    fields: dict[str, Any] = {"jobs": [job_fields(job, blobs) for job in jobs], "is_exempt": is_exempt}
    fields |= {"is_resent": is_resent, "whole": _arrivals(whole) or False}
    if sender:
        fields["sender"] = {
            "batch": sender.batch,
            "is_first": sender.is_first,
            "is_last": sender.is_last,
            "facts": {"name": encode_name(sender.name), "source": "delay_many"},
            "deadline_ms": (sender.is_first and to_ms(sender.seconds_to_deadline or 0)) or False,
        }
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
            each if isinstance(each, bytes) else expired_outcome(job_id) if each else None for job_id, each in pairs
        ]

    fields = {"ids": job_ids, "bytes": _RESULT_BYTES_A_CALL, "tells_expiry": tells_expiry}
    return ScriptCall("read_results", fields, parse, is_durable=True)


def find_retries(job_ids: Sequence[str]) -> ScriptCall[list[str]]:
    """Read for each job the latest one that runs its dead letter again, or its own id if there is none."""
    return ScriptCall("find_retries", {"ids": job_ids}, parse_words)


def store_result(job_id: str, payload: bytes, ttl: int) -> ScriptCall[None]:
    blobs = Blobs()
    return ScriptCall("store_result", {"id": job_id, "payload": blobs.add(payload), "ttl": ttl}, lambda _: None, blobs)


def read_segments(job_id: str, run: str, start: int) -> ScriptCall[tuple[str, list[bytes]]]:
    """Read a job's stream: which run wrote it, and its segments from `start`, or from the first if `run` is stale."""
    fields = {"id": job_id, "run": run, "start": start}
    return ScriptCall("read_segments", fields, lambda reply: (reply[0].decode(), reply[1]))


def forget(job_ids: Iterable[str]) -> ScriptCall[None]:
    return ScriptCall("forget", {"ids": list(job_ids)}, lambda _: None)


def write_when_full(*command: str) -> ScriptCall[None]:
    return ScriptCall("write_when_full", {"command": command}, lambda _: None)


def to_ms(seconds: float) -> int:
    return math.ceil(seconds * 1000)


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
    if job.batch:
        fields["batch"] = job.batch
    if job.goes_first:
        fields["goes_first"] = True
    return fields


def parse_words(words: list[bytes]) -> list[Any]:
    return [word.decode() for word in words]


def _parse_verdicts(words: list[bytes]) -> list[EnqueueResult]:
    errors: dict[str, type[QueueFull | InvalidJob]] = {"full": QueueFull, "large": InvalidJob}
    verdicts = (word.partition(": ") for word in parse_words(words))
    return [errors[kind](reason) if reason else kind for kind, _, reason in verdicts]


def invalid_job_outcome(job_id: str, reason: str) -> bytes:
    return _failure(job_id, InvalidJob, reason)


def expired_outcome(job_id: str) -> bytes:
    reason = f"Job {job_id} has ended, and its outcome has expired. Celery's result_expires says how long one is kept."
    return _failure(job_id, ResultExpired, reason)


def _failure(job_id: str, kind: type[Exception], reason: str) -> bytes:
    result = {"exc_type": kind.__name__, "exc_message": [reason], "exc_module": kind.__module__}
    meta: dict[str, object] = {"status": "FAILURE", "result": result, "traceback": None, "children": []}
    return json.dumps(meta | {"date_done": datetime.now(UTC).isoformat(), "task_id": job_id}).encode()
