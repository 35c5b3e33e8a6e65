"""A batch's failed rows by cause: counting them for its record, and reading them from it."""

import json
from typing import Any

from pydantic import BaseModel

from forebay.queue.admin.dead_letters import read_dead_letters
from forebay.queue.batches.records import BatchRecord
from forebay.queue.connection import Redis
from forebay.queue.records import decode_name, encode_name

_ROWS_KEPT = 3
_MOST_CAUSES = 50
_LONGEST_ID, _LONGEST_MESSAGE = 200, 300
_OTHER = "other"


class FailedRow(BaseModel):
    id: str
    message: str


class Failures(BaseModel):
    cause: str
    count: int
    rows: list[FailedRow]
    """A few of the rows."""


class FailureTally:
    """Counts failed rows by cause, and keeps the first few of each."""

    def __init__(self) -> None:
        self._by_cause: dict[str, dict[str, Any]] = {}

    def add(self, cause: object, row: str, message: str) -> None:
        name = encode_name(str(cause)[:_LONGEST_ID])
        name = name if name in self._by_cause or len(self._by_cause) < _MOST_CAUSES else _OTHER
        found = self._by_cause.setdefault(name, {"count": 0, "rows": []})
        found["count"] += 1
        if len(found["rows"]) < _ROWS_KEPT:
            found["rows"].append(json.dumps([row[:_LONGEST_ID], message[:_LONGEST_MESSAGE]]))

    def encode(self) -> dict[str, dict[str, Any]]:
        return self._by_cause


def failed_count(batch: BatchRecord) -> int:
    """Return the rows that have no answer and will get none, which includes those that a cancel has left."""
    return batch["failed"] + batch.undone * batch.has_ended


def failures_of(client: Redis, batch: BatchRecord) -> list[Failures]:
    """Return the batch's failures, with the most common cause first."""
    causes = {field.removeprefix("failed:"): int(n) for field, n in batch.report.items() if field.startswith("failed:")}
    found = [
        Failures(cause=decode_name(cause), count=count, rows=_rows(client, batch, cause, count))
        for cause, count in causes.items()
    ]
    if (rest := failed_count(batch) - sum(causes.values())) > 0:
        found.append(Failures(cause=batch.stop or _OTHER, count=rest, rows=[]))
    return sorted(found, key=lambda failures: (-failures.count, failures.cause))


def _rows(client: Redis, batch: BatchRecord, cause: str, count: int) -> list[FailedRow]:
    numbers = range(1, min(count, _ROWS_KEPT) + 1)
    kept = list(filter(None, (batch.report.get(f"row:{cause}:{number}") for number in numbers)))
    if batch.feeder:
        return [FailedRow(id=row, message=message) for row, message in map(json.loads, kept)]
    messages = {letter.id: letter.cause.message for letter in read_dead_letters(client, kept)}
    return [FailedRow(id=job_id, message=messages.get(job_id, "")[:_LONGEST_MESSAGE]) for job_id in kept]
