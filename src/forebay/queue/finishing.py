"""The call of the script `finish`, by which a worker reports what became of its jobs and permits."""

from collections.abc import Collection, Iterable
from typing import Any

from forebay.admission.sizes import RequestUsage
from forebay.humanize import snake_case
from forebay.queue.consumer import parse_tokens
from forebay.queue.producer import job_fields, to_ms
from forebay.queue.records import LONGEST_NAME, ChordPart, JobCommit, Lease, Need, Release, StreamSegment, encode_name
from forebay.queue.scripts import Blobs, ScriptCall


def finish(
    worker: str,
    step: int,
    *,
    commits: Collection[JobCommit] = (),
    releases: Collection[Release] = (),
    notes: Iterable[tuple[Lease, bytes]] = (),
    segments: Iterable[StreamSegment] = (),
    ttl: int,
) -> ScriptCall[set[str]]:
    """Build the call. `notes` are states that come before an outcome, such as STARTED."""
    blobs = Blobs()
    fields = {
        "worker": worker,
        "step": step,
        "ttl": ttl,
        "growth": _growth(commits),
        "releases": [release.permit for release in releases],
        "uses": [_use(use) if use else False for _, use in releases],
        "notes": [{"id": lease.id, "token": lease.token, "payload": blobs.add(payload)} for lease, payload in notes],
        "pieces": [
            {"id": lease.id, "token": lease.token, "number": number, "payload": blobs.add(payload)}
            for lease, number, payload in segments
        ],
        "commits": [_commit(commit, blobs) for commit in commits],
    }
    return ScriptCall("finish", fields, parse_tokens, blobs)


def _growth(commits: Iterable[JobCommit]) -> dict[str, tuple[int, int]]:
    """Return for each need the bytes that its finished jobs add to Redis, and their number, less critical ones."""
    added: dict[Need, list[int]] = {}
    for commit in commits:
        if commit.lease.lane != "critical" and commit.again_in_seconds is None:
            added.setdefault(commit.lease.need, []).append(commit.size - len(commit.lease.message))
    return {need.encode(): (sum(sizes), len(sizes)) for need, sizes in added.items()}


def _use(use: RequestUsage) -> dict[str, Any]:
    fields: dict[str, Any] = {"is_refused": True} if use.is_refused else {}
    if use.tokens:
        fields["prompt"], fields["output"] = use.tokens
        fields["model"] = encode_name(use.model[:LONGEST_NAME])
        fields["cached"] = use.cached_tokens
    if use.seconds is not None:
        fields["ms"] = round(use.seconds * 1000, 2)
    return fields


def _commit(commit: JobCommit, blobs: Blobs) -> dict[str, Any]:
    lease = commit.lease
    fields: dict[str, Any] = {"id": lease.id, "token": lease.token}
    if lease.need.is_task:
        fields["is_a_task"] = True
    if commit.again_in_seconds is not None:
        attempts = lease.attempts + commit.attempt_spent
        return fields | {
            "delay_ms": to_ms(commit.again_in_seconds),
            "attempts": attempts,
            "deaths": +commit.server_died,
        }
    results = {job_id: blobs.add(payload) for job_id, payload in commit.results.items()}
    if lease.id in results:
        fields["result"] = results.pop(lease.id)
    elif commit.is_a_child:
        fields["is_a_child"] = True
    if results:
        fields["others_results"] = results
    if commit.jobs:
        fields["jobs"] = [job_fields(job, blobs) for job in commit.jobs]
    if commit.chord_parts:
        fields["chord_parts"] = [_chord_part(part, blobs) for part in commit.chord_parts]
    if commit.outcome:
        fields["outcome"] = commit.outcome
    if commit.joined_chord:
        fields["joined_chord"] = commit.joined_chord
    if commit.chord_additions:
        fields["chord_additions"] = commit.chord_additions
    if commit.cause:
        fields |= {"error": blobs.add(commit.cause.encode()), "attempts": 1 + commit.retries + commit.moves}
        fields |= {"deaths": +commit.server_died, "cause": encode_name(snake_case(commit.cause.type))}
    return fields


def _chord_part(part: ChordPart, blobs: Blobs) -> dict[str, Any]:
    return {
        "group": part.group,
        "member": part.member,
        "index": part.index,
        "payload": blobs.add(part.payload),
        "join": job_fields(part.join, blobs),
    }
