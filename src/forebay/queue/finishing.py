"""The call of the script `finish`, by which a worker reports what became of its jobs and permits."""

from collections.abc import Collection, Iterable
from typing import Any

from forebay.admission.sizes import Use
from forebay.queue.calls import job_fields, parse_tokens, to_ms
from forebay.queue.records import LONGEST_NAME, ChordPart, Ending, Lease, Need, Piece, Release, encode_name
from forebay.queue.scripts import Blobs, Call


def finish(
    worker: str,
    step: int,
    *,
    endings: Collection[Ending] = (),
    releases: Collection[Release] = (),
    notes: Iterable[tuple[Lease, bytes]] = (),
    pieces: Iterable[Piece] = (),
    ttl: int,
) -> Call[set[str]]:
    """`notes` are states short of an outcome, such as STARTED."""
    blobs = Blobs()
    fields = {
        "worker": worker,
        "step": step,
        "ttl": ttl,
        "growth": _growth(endings),
        "releases": [release.permit for release in releases],
        "uses": {permit: _use(use) for permit, use in releases if use},
        "notes": [{"id": lease.id, "token": lease.token, "payload": blobs.add(payload)} for lease, payload in notes],
        "pieces": [
            {"id": lease.id, "token": lease.token, "number": number, "payload": blobs.add(payload)}
            for lease, number, payload in pieces
        ],
        "endings": [_ending(ending, blobs) for ending in endings],
    }
    return Call("finish", fields, parse_tokens, blobs)


def _growth(endings: Iterable[Ending]) -> dict[str, tuple[int, int]]:
    """Return by need the bytes that the jobs of the lower lanes add to Redis by ending, and how many they are."""
    added: dict[Need, list[int]] = {}
    for ending in endings:
        if ending.lease.lane != "critical" and ending.again_in_seconds is None:
            added.setdefault(ending.lease.need, []).append(ending.size - len(ending.lease.message))
    return {need.encode(): (sum(sizes), len(sizes)) for need, sizes in added.items()}


def _use(use: Use) -> dict[str, Any]:
    fields: dict[str, Any] = {"is_refused": True} if use.is_refused else {}
    if use.tokens:
        fields["prompt"], fields["output"] = use.tokens
        fields["model"] = encode_name(use.model[:LONGEST_NAME])
    if use.seconds is not None:
        fields["ms"] = round(use.seconds * 1000, 2)
    return fields


def _ending(ending: Ending, blobs: Blobs) -> dict[str, Any]:
    lease = ending.lease
    fields: dict[str, Any] = {"id": lease.id, "token": lease.token}
    if lease.need.is_task:
        fields["is_a_task"] = True
    if ending.again_in_seconds is not None:
        attempts = lease.attempts + ending.attempt_spent
        return fields | {
            "delay_ms": to_ms(ending.again_in_seconds),
            "attempts": attempts,
            "deaths": +ending.server_died,
        }
    results = {job_id: blobs.add(payload) for job_id, payload in ending.results.items()}
    if lease.id in results:
        fields["result"] = results.pop(lease.id)
    elif ending.is_a_child:
        fields["is_a_child"] = True
    if results:
        fields["others_results"] = results
    if ending.jobs:
        fields["jobs"] = [job_fields(job, blobs) for job in ending.jobs]
    if ending.chord_parts:
        fields["chord_parts"] = [_chord_part(part, blobs) for part in ending.chord_parts]
    if ending.outcome:
        fields["outcome"] = ending.outcome
    if ending.joined_chord:
        fields["joined_chord"] = ending.joined_chord
    if ending.chord_additions:
        fields["chord_additions"] = ending.chord_additions
    if ending.cause:
        fields |= {"error": blobs.add(ending.cause.encode()), "attempts": 1 + ending.retries + ending.moves}
        fields["deaths"] = +ending.server_died
    return fields


def _chord_part(part: ChordPart, blobs: Blobs) -> dict[str, Any]:
    return {
        "group": part.group,
        "member": part.member,
        "index": part.index,
        "payload": blobs.add(part.payload),
        "join": job_fields(part.join, blobs),
    }
