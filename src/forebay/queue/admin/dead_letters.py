"""The scripts that read, revive and discard dead letters."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from forebay.protocol.routes import ROUTES
from forebay.queue.connection import Redis
from forebay.queue.producer import job_fields
from forebay.queue.records import Cause, NewJob, decode_name, decode_need
from forebay.queue.scripts import Blobs, ScriptCall

_LETTERS_A_CALL, _LETTERS_A_READ = 1000, 250
_LONGEST_MESSAGE = 300


@dataclass(frozen=True)
class DeadLetter:
    id: str
    failed_at: datetime
    task: str | None
    """This, the tenant and the lane are None for a message that never became a job."""
    queue: str
    tenant: str | None
    lane: str | None
    attempts: int
    deaths: int
    cause: Cause
    size: int
    message: bytes
    """This is empty unless it was asked for, and also if the message was too large to keep."""
    batch: str | None = None
    notice: str | None = None
    """The webhook of a gateway's job."""


def all_dead_letters(client: Redis) -> Iterator[DeadLetter]:
    """Yield every dead letter without its message, newest first."""
    seen: set[str] = set()
    start = 0
    while letters := ScriptCall("read_dead_letters", {"start": start, "count": _LETTERS_A_CALL}, _parse).run(client):
        # A job that fails meanwhile pushes the rest along.
        yield from (letter for letter in letters if letter.id not in seen)
        seen.update(letter.id for letter in letters)
        start += _LETTERS_A_CALL


def matching(
    letters: Iterable[DeadLetter], tenant: str | None, task: str | None, error: str | None
) -> list[DeadLetter]:
    """Return the letters that have this tenant, task and class of error, with None for any."""
    return [
        letter
        for letter in letters
        if tenant in (None, letter.tenant) and task in (None, letter.task) and error in (None, letter.cause.type)
    ]


class LetterIndex:
    """Has every dead letter, for a process that lists them often. It reads only those that are new."""

    def __init__(self) -> None:
        self._letters: dict[tuple[bytes, float], DeadLetter] = {}
        self._mark: Any = None

    def read(self, client: Redis) -> list[DeadLetter]:
        """Return them newest first, without their tracebacks."""
        mark, stamps = ScriptCall("list_dead_letters", {"mark": self._mark or False}, list).run(client)
        if stamps is not None:
            wanted = list(zip(stamps[::2], map(float, stamps[1::2]), strict=True))
            new = [stamp for stamp in wanted if stamp not in self._letters]
            for start in range(0, len(new), _LETTERS_A_READ):
                some = {stamp[0].decode(): stamp for stamp in new[start : start + _LETTERS_A_READ]}
                for letter in read_dead_letters(client, list(some)):
                    cause = Cause(letter.cause.type, letter.cause.message[:_LONGEST_MESSAGE])
                    self._letters[some[letter.id]] = replace(letter, cause=cause, notice=None)
            self._letters = {stamp: self._letters[stamp] for stamp in wanted if stamp in self._letters}
        self._mark = mark.decode()
        return list(self._letters.values())


def read_dead_letters(client: Redis, letter_ids: Sequence[str]) -> list[DeadLetter]:
    """Return those of these dead letters that are kept, without their messages."""
    return ScriptCall("read_dead_letters", {"ids": letter_ids}, _parse).run(client)


def read_dead_letter(client: Redis, letter_id: str) -> DeadLetter | None:
    return next(
        iter(ScriptCall("read_dead_letters", {"ids": [letter_id], "with_message": True}, _parse).run(client)), None
    )


def revive(letter_id: str, job: NewJob) -> ScriptCall[bool]:
    blobs = Blobs()
    return ScriptCall(
        "retry_dead_letter", {"id": letter_id, "job": job_fields(job, blobs)}, bool, blobs, is_durable=True
    )


def discard(client: Redis, letter_ids: Sequence[str]) -> int:
    starts = range(0, len(letter_ids), _LETTERS_A_CALL)
    return sum(
        ScriptCall("discard_dead_letters", {"ids": letter_ids[at : at + _LETTERS_A_CALL]}, int).run(client)
        for at in starts
    )


def _parse(letters: list[list[Any]]) -> list[DeadLetter]:
    return [_letter(*letter) for letter in letters]


def _letter(letter_id: bytes, failed_ms: bytes, encoded: bytes, message: bytes) -> DeadLetter:
    facts = json.loads(encoded)
    need = decode_need(facts["need"]) if "need" in facts else None
    return DeadLetter(
        id=letter_id.decode(),
        failed_at=datetime.fromtimestamp(float(failed_ms) / 1000, UTC),
        task=(ROUTES[need.kind].task_name if need.kind in ROUTES else need.name) if need else None,
        queue=decode_name(facts["queue"]),
        tenant=facts.get("tenant") and decode_name(facts["tenant"]),
        lane=facts.get("lane"),
        attempts=facts["attempts"],
        deaths=facts["deaths"],
        cause=Cause.decode(facts["error"]),
        size=facts["size"],
        message=message,
        batch=facts.get("batch"),
        notice=facts.get("notice"),
    )
