"""Hands a command's batch to the gateways' feeder, and later collects what that has stored.

The gateway gets finished jobs and keeps their outcomes as they came. Only the command can judge those, since it has the
schema and the input, so a row that has to be asked again is asked when the command collects it.
"""

import json
import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from forebay.admission.sizes import Size
from forebay.batch.downloads import ERROR, OUTPUT, lines_in, stored_results
from forebay.batch.feeder import outcome_of_unfit
from forebay.batch.items import Ended, Outcome, WorkItem
from forebay.batch.journal import SAVED_BY, Journal, Result
from forebay.batch.remote_store import PART_BYTES, RemoteStore
from forebay.errors import InvalidJob, QueueError
from forebay.files.scratch import scratch_table
from forebay.queue.connection import Redis
from forebay.queue.records import DEFAULT_QUEUE, DEFAULT_TENANT, NewJob, decode_need
from forebay.queue.scripts import ScriptCall

Items = Iterator[Ended]

_RESULTS_A_WRITE = 256
_ALIVE_SECONDS = 1


def part_name(batch_id: str, upload: str, number: int) -> str:
    return f"journals/{batch_id}/input-{upload}-{number}"


def hand_over(client: Redis, batch_id: str, work: Items, journal: Journal, tell_counts: Callable[[], object]) -> int:
    """Store the jobs of the work at a gateway, which feeds them from then on. Return how many they are."""
    upload, store = secrets.token_hex(8), RemoteStore(client)
    ended: list[Result] = []
    ScriptCall("begin_handover", {"id": batch_id}, bool).run(client)
    rows = parts = size = 0
    unsent, told_at = bytearray(), time.monotonic()
    for item in work:
        if isinstance(line := _line_of(item), bytes):
            rows, size = rows + 1, size + len(line)
            unsent += line
        else:
            ended.append(line)
        while len(unsent) >= PART_BYTES:
            store.put(part_name(batch_id, upload, parts), bytes(unsent[:PART_BYTES]))
            del unsent[:PART_BYTES]
            parts += 1
        if len(ended) == _RESULTS_A_WRITE or time.monotonic() > told_at + _ALIVE_SECONDS:
            journal.append(ended)
            tell_counts()
            ended, told_at = [], time.monotonic()
    store.put(part_name(batch_id, upload, parts), bytes(unsent))
    journal.append(ended)
    tell_counts()
    fields = {"id": batch_id, "upload": upload, "rows": rows, "bytes": str(size)}
    if rows and not ScriptCall("hand_over", fields, bool, is_durable=True).run(client):
        raise QueueError(f"The batch {batch_id} was cancelled while it was being handed over")
    return rows


def job_in(fields: dict[str, Any]) -> NewJob:
    """Return the job of a line that was handed over."""
    size = fields["size"] and Size(*fields["size"])
    message, need = fields["message"].encode(), decode_need(fields["need"])
    return NewJob(fields["job_id"], message, DEFAULT_QUEUE, "batch", DEFAULT_TENANT, need, size)


def response_of(outcome: Outcome) -> dict[str, Any]:
    """Return an outcome in the shape of a batch's result, from which `collecting` can make it again."""
    # The job of a document succeeds with its failure inside.
    is_of_a_document = outcome.job_id.startswith("doc-") and not outcome.error
    error = outcome.value.get("error") if is_of_a_document else outcome.error
    response = {"status_code": outcome.status or (None if outcome.error else 200), "request_id": outcome.job_id}
    return {"response": response | {"body": outcome.value}, "error": error, "job_succeeded": not outcome.error}


def has_results(client: Redis, batch_id: str) -> bool:
    """Return whether a gateway has a batch that was handed over and has not been collected."""
    return ScriptCall("find_handover", {"id": batch_id}, bool).run(client)


def take_back(client: Redis, batch_id: str) -> None:
    """Let the gateway remove what it has of the batch, now that the journal has it all."""
    ScriptCall("end_handover", {"id": batch_id}, bool).run(client)


@contextmanager
def collecting(client: Redis, batch_id: str, work: Items) -> Iterator[Items]:
    """Fetch the stored outcomes, and yield the work with each item that has one ended by it."""
    with scratch_table() as outcomes:
        outcomes.execute("CREATE TABLE lines (line)")
        for line in lines_in(stored_results(client, batch_id, RemoteStore(client).read, (OUTPUT, ERROR))):
            if response := json.loads(line)["response"]:
                # As values of the indexed table, long lines would make each search slow.
                number = outcomes.execute("INSERT INTO lines VALUES (?)", (line,)).lastrowid
                outcomes.execute("INSERT OR REPLACE INTO scratch VALUES (?, ?)", (response["request_id"], number))

        def ended(items: Iterable[Ended]) -> Items:
            query = "SELECT line FROM scratch JOIN lines ON lines.rowid = value WHERE key = ?"
            for item in items:
                found = None if isinstance(item, dict) else outcomes.execute(query, (item.job_id,)).fetchone()
                yield _ended_by(item, json.loads(found[0])) if found and not isinstance(item, dict) else item

        yield ended(work)


def _ended_by(item: WorkItem, stored: Result) -> Ended:
    ended = item.end(_outcome_in(stored))
    return ended | {SAVED_BY: stored[SAVED_BY]} if isinstance(ended, dict) and SAVED_BY in stored else ended


def _outcome_in(result: Result) -> Outcome:
    job_id, status, value = (result["response"][name] for name in ("request_id", "status_code", "body"))
    error, status = (None, None) if result["job_succeeded"] else (result["error"], status)
    return Outcome(job_id, value, error, status, is_inherited=True)


def _line_of(item: Ended) -> bytes | Result:
    while not isinstance(item, dict):
        try:
            job = item.job()
        except InvalidJob as error:
            item = item.end(outcome_of_unfit(error))
        else:
            fields = {"job_id": job.id, "need": job.need.encode(), "size": job.size, "message": job.message.decode()}
            return json.dumps({"custom_id": item.name} | fields).encode() + b"\n"
    return item
