"""The scripts with which callers and operators find, revoke and hold back jobs."""

from collections.abc import Sequence
from typing import Any, Literal

from forebay.queue.connection import Redis
from forebay.queue.producer import parse_words
from forebay.queue.records import encode_name
from forebay.queue.scripts import ScriptCall

Stage = Literal["waiting", "delayed", "running", "ended", "unknown"]

_IDS_A_CALL = 1000


def locate(job_id: str) -> ScriptCall[tuple[Stage, str | None]]:
    return ScriptCall("locate", {"id": job_id}, lambda reply: (reply[0].decode(), reply[1].decode() or None))


def pause(queue: str, *, is_paused: bool) -> ScriptCall[bool]:
    return ScriptCall("pause", {"queue": encode_name(queue), "is_paused": is_paused}, bool, is_durable=True)


def revoke(client: Redis, job_ids: Sequence[str], *, reason: str = "revoked") -> list[Stage]:
    """Revoke the jobs, and return the stage that each was in."""
    stages: list[Stage] = []
    for start in range(0, len(job_ids), _IDS_A_CALL):
        fields = {"ids": job_ids[start : start + _IDS_A_CALL], "reason": reason}
        stages += ScriptCall("revoke", fields, parse_words, is_durable=True).run(client)
    return stages


def purge(client: Redis, queue: str, *, tenant: str | None = None, reason: str = "purged") -> int:
    """Revoke the waiting and delayed jobs of a queue, or one tenant's, and say how many there were."""
    total, cursor = 0, b"0"
    while cursor:
        fields: dict[str, Any] = {
            "queue": encode_name(queue),
            "tenant": tenant is not None and encode_name(tenant),
            "cursor": cursor.decode(),
            "reason": reason,
        }
        purged, cursor = ScriptCall("purge", fields, list, is_durable=True).run(client)
        total += purged
    return total
