"""One typed function for each Lua script. The script's header says what it does."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from forebay.queue.records import (
    Ask,
    ChordPart,
    Claim,
    Ending,
    Lease,
    Need,
    NewJob,
    Refusal,
    Rule,
    decode_name,
    encode_name,
)
from forebay.queue.scripts import Blobs, Call

WAKE_CHANNEL = "forebay:v1:wake"
TALLY_STEP = 10

Verdict = Literal["accepted", "duplicate", "conflict"]


class Census(NamedTuple):
    backlog: int
    workers: int


class QueueState(NamedTuple):
    depth: int
    oldest_seconds: float


class Demand(NamedTuple):
    total: int
    queues: dict[str, QueueState]


def result_key(job_id: str) -> str:
    return f"celery-task-meta-{job_id}"


def is_wake_for(worker: str, message: bytes) -> bool:
    """Read a message of the wake channel: for all, for one worker, or for all but its sender."""
    is_named = message[1:].decode() == worker
    return is_named if message.startswith(b"+") else not is_named


def enqueue(jobs: Iterable[NewJob]) -> Call[list[Verdict]]:
    blobs = Blobs()
    fields = {"jobs": [_new_job(job, blobs) for job in jobs]}
    return Call("enqueue", fields, lambda verdicts: [verdict.decode() for verdict in verdicts], blobs)


def adopt(inbox: str, entries: Iterable[tuple[bytes, NewJob | Refusal]], ttl: int) -> Call[int]:
    """`entries` pairs each raw entry, oldest first, with what it is to become."""
    blobs = Blobs()
    described: list[dict[str, Any]] = []
    for raw, fate in entries:
        if isinstance(fate, NewJob):
            job = _new_job(fate, blobs)
            described.append({"job": job, "raw": job["message"] if fate.message is raw else blobs.add(raw)})
        elif fate.id is None:
            described.append({"raw": blobs.add(raw)})
        else:
            described.append({"raw": blobs.add(raw), "id": fate.id, "outcome": blobs.add(fate.outcome)})
    return Call("adopt", {"inbox": inbox, "entries": described, "ttl": ttl}, int, blobs)


def claim(
    worker: str,
    step: int,
    *,
    queues: Iterable[str],
    slots: int,
    critical_slots: int,
    rules: Mapping[Need, Rule],
    asks: Iterable[Ask] = (),
    cap: int | None = None,
    weights: Mapping[str, float] | None = None,
) -> Call[Claim | None]:
    fields = {
        "worker": worker,
        "step": step,
        "queues": [encode_name(queue) for queue in queues],
        "slots": slots,
        "critical_slots": critical_slots,
        "cap": cap or 0,
        "weights": {encode_name(tenant): weight for tenant, weight in (weights or {}).items()},
        "rules": {
            need.encode(): rule if isinstance(rule, bool) else [encode_name(server) for server in rule]
            for need, rule in rules.items()
        },
        "asks": [
            {
                "permit": ask.permit,
                "lane": ask.lane,
                "tenant": encode_name(ask.tenant),
                "need": f"permit:{cap or 0}:{','.join(map(encode_name, ask.servers))}",
            }
            for ask in asks
        ],
    }
    return Call("claim", fields, _parse_claim)


def finish(
    worker: str,
    step: int,
    *,
    endings: Iterable[Ending] = (),
    releases: Sequence[str] = (),
    notes: Iterable[tuple[Lease, bytes]] = (),
    ttl: int,
) -> Call[set[str]]:
    """`notes` are states short of an outcome, such as STARTED."""
    blobs = Blobs()
    fields = {
        "worker": worker,
        "step": step,
        "ttl": ttl,
        "releases": releases,
        "notes": [{"id": lease.id, "token": lease.token, "payload": blobs.add(payload)} for lease, payload in notes],
        "endings": [_ending(ending, blobs) for ending in endings],
    }
    return Call("finish", fields, _parse_tokens, blobs)


def join(
    worker: str, step: int, *, hold_seconds: float, leases: Collection[str] = (), permits: Collection[str] = ()
) -> Call[set[str]]:
    fields = {
        "worker": worker,
        "step": step,
        "hold_ms": _ms(hold_seconds),
        "leases": list(leases),
        "permits": list(permits),
    }
    return Call("join", fields, _parse_tokens)


def renew(worker: str, hold_seconds: float) -> Call[float | None]:
    return Call("renew", {"worker": worker, "hold_ms": _ms(hold_seconds)}, _seconds)


def leave(worker: str) -> Call[None]:
    return Call("leave", {"worker": worker}, lambda _: None)


def store(job_id: str, payload: bytes, ttl: int) -> Call[None]:
    blobs = Blobs()
    return Call("store", {"id": job_id, "payload": blobs.add(payload), "ttl": ttl}, lambda _: None, blobs)


def forget(job_id: str) -> Call[None]:
    return Call("forget", {"id": job_id}, lambda _: None)


def purge(queue: str, cursor: str, outcome_head: bytes, ttl: int) -> Call[tuple[int, str]]:
    """`outcome_head` is the JSON of the outcome to store, up to the value of its last field, the job's id."""
    blobs = Blobs()
    fields = {"queue": encode_name(queue), "cursor": cursor, "outcome_head": blobs.add(outcome_head), "ttl": ttl}
    return Call("purge", fields, lambda reply: (reply[0], reply[1].decode()), blobs)


def census(queue: str) -> Call[Census]:
    return Call("census", {"queue": encode_name(queue)}, Census._make)


def demand(queues: Sequence[str]) -> Call[Demand]:
    def parse(reply: list[Any]) -> Demand:
        states = (QueueState(depth, oldest_ms / 1000) for depth, oldest_ms in reply[1])
        return Demand(reply[0], dict(zip(queues, states, strict=True)))

    return Call("demand", {"queues": [encode_name(queue) for queue in queues]}, parse)


def unread(batch: str, rows: int, hold_seconds: float) -> Call[None]:
    return Call("unread", {"batch": batch, "rows": rows, "hold_ms": _ms(hold_seconds)}, lambda _: None)


def models(seen: Iterable[str]) -> Call[set[str]]:
    return Call("models", {"models": [encode_name(model) for model in seen]}, lambda all_: set(map(decode_name, all_)))


def _ms(seconds: float) -> int:
    return math.ceil(seconds * 1000)


def _seconds(ms: int) -> float | None:
    return None if ms < 0 else ms / 1000


def _new_job(job: NewJob, blobs: Blobs) -> dict[str, Any]:
    fields = {
        "id": job.id,
        "message": blobs.add(job.message),
        "queue": encode_name(job.queue),
        "lane": job.lane,
        "tenant": encode_name(job.tenant),
        "need": job.need.encode(),
        "delay_ms": _ms(job.delay_seconds),
    }
    if job.digest:
        fields["digest"] = job.digest
    return fields


def _ending(ending: Ending, blobs: Blobs) -> dict[str, Any]:
    lease = ending.lease
    if ending.again_in_seconds is not None:
        attempts = lease.attempts + ending.attempt_spent
        return {"id": lease.id, "token": lease.token, "delay_ms": _ms(ending.again_in_seconds), "attempts": attempts}
    return {
        "id": lease.id,
        "token": lease.token,
        "queue": encode_name(lease.queue),
        "results": [{"id": job_id, "payload": blobs.add(payload)} for job_id, payload in ending.results.items()],
        "jobs": [_new_job(job, blobs) for job in ending.jobs],
        "chord_parts": [_chord_part(part, blobs) for part in ending.chord_parts],
    }


def _chord_part(part: ChordPart, blobs: Blobs) -> dict[str, Any]:
    return {
        "key": part.key,
        "member": part.member,
        "index": part.index,
        "payload": blobs.add(part.payload),
        "ttl": part.ttl,
        "join": _new_job(part.join, blobs),
    }


def _parse_tokens(tokens: list[bytes]) -> set[str]:
    return {token.decode() for token in tokens}


def _parse_claim(reply: list[Any] | None) -> Claim | None:
    if reply is None:
        return None
    leased, grants, needs, next_due_ms, starved, stranded = reply
    return Claim(
        leases=[
            Lease(
                job_id.decode(),
                token.decode(),
                decode_name(queue),
                lane.decode(),
                decode_name(tenant),
                decode_name(server) or None,
                int(attempts),
                waited_ms / 1000,
                message,
            )
            for job_id, token, queue, lane, tenant, server, attempts, waited_ms, message in leased
        ],
        grants={permit.decode(): decode_name(server) for permit, server in zip(grants[::2], grants[1::2], strict=True)},
        needs=[Need.decode(need.decode()) for need in needs],
        next_due_seconds=_seconds(next_due_ms),
        starved=bool(starved),
        stranded=[Need.decode(need.decode()) for need in stranded],
    )
