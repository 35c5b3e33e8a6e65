"""Runs the failed rows of a batch again, where Redis or a gateway has what that takes."""

from forebay.messages.parse import EnqueueSettings
from forebay.messages.retries import retry_jobs_of
from forebay.queue.batches.controls import Refused
from forebay.queue.batches.failures import failed_count
from forebay.queue.batches.records import BatchRecord
from forebay.queue.connection import Redis
from forebay.queue.scripts import ScriptCall
from forebay.settings import Settings

_OPEN = "has not ended. Its failed rows can run again once it has"
_REFUSALS = {
    b"open": _OPEN,
    b"over_quota": "would write new files, and its tenant is over its max_stored_bytes. Delete some",
    b"no_input": "cannot run again, since its input has been deleted or has lapsed",
    b"no_output": "cannot run again, since its output file has been deleted or has lapsed",
}


class NeedsItsCommand(Refused):
    """Only the command that made the batch has its input."""


def retry_batch(client: Redis, batch: BatchRecord, settings: Settings, most_stored_bytes: int | None = None) -> int:
    """Have the failed rows run again as part of the same batch, and return how many they are."""
    if batch.feeder is None and (batch.has_ended or not batch.stop):
        return retry_jobs_of(client, batch.id, EnqueueSettings.of(settings))
    if not batch.has_ended:
        raise Refused(f"The batch {batch.id} {_OPEN}")
    if batch.feeder == "gateway" and not batch["total"]:
        raise Refused(f"The batch {batch.id} ended before its file had passed the check. Make a new batch")
    if batch.feeder == "command" and failed_count(batch):
        command = f"forebay {batch.fact('source')}"
        raise NeedsItsCommand(f"Only its `{command}` has the input of {batch.id}. Run that again with --retry-failed")
    if batch.feeder == "command":
        return 0
    fields = {"id": batch.id, "most_bytes": most_stored_bytes or False}
    retried = ScriptCall("retry_batch", fields, lambda reply: reply, is_durable=True).run(client)
    if retried in _REFUSALS:
        raise Refused(f"The batch {batch.id} {_REFUSALS[retried]}")
    return int(retried)
