"""What Redis knows of files and batches, and one typed function for each script that changes it."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from forebay.gateway import models
from forebay.queue.batches.failures import FailureTally
from forebay.queue.batches.records import as_name
from forebay.queue.records import decode_name, encode_name
from forebay.queue.scripts import Blobs, ScriptCall

_UPLOAD_HOLD_SECONDS = 300
"""How long a reservation lasts, which is longer than the slowest allowed sender takes between two writes."""
EVERYONE = "*"
BATCH_KIND = "batch_job"
_WHOLE_FILE = "the file"
"""Stands for a row's id in the failures of a batch whose file was refused."""
FILE_ID = re.compile(r"file-[0-9a-f]{28}")
BATCH_ID = re.compile(r"batch_[0-9a-f]{28}")


@dataclass(frozen=True)
class Item:
    id: str
    fields: dict[str, str]
    """The item's hash in Redis, as `records.lua` describes it."""

    @classmethod
    def parse(cls, reply: list[Any]) -> "Item":
        words = [word.decode() for word in reply[1]]
        return cls(reply[0].decode(), dict(zip(words[::2], words[1::2], strict=True)))

    @property
    def tenant(self) -> str:
        return decode_name(self.fields["tenant"])

    @property
    def is_handed(self) -> bool:
        """Whether it is a batch that a command has handed over, and so is no part of OpenAI's API."""
        return self.fields["kind"] == "handed"

    @property
    def request(self) -> models.NewBatch:
        return models.NewBatch.model_validate(json.loads(self.fields["facts"]))

    def as_file(self) -> models.File:
        fields = self.fields
        named = {"id": self.id, "purpose": fields["kind"], "expires_at": fields["lapses_at"]}
        return models.File.model_validate(fields | named | json.loads(fields["facts"]))

    def as_batch(self) -> models.Batch:
        fields = self.fields
        tokens = sum(int(fields.get(name, 0)) for name in ("input_tokens", "output_tokens"))
        # Each of these models takes the fields that it has.
        usage = fields | {"input_tokens_details": fields, "output_tokens_details": fields, "total_tokens": tokens}
        nested = {"id": self.id, "request_counts": fields, "usage": usage}
        decoded = {name: json.loads(fields[name]) for name in ("errors", "model") if name in fields}
        return models.Batch.model_validate(fields | nested | decoded | json.loads(fields["facts"]))


class BatchState(NamedTuple):
    """What a feeder has to know of its batch's record."""

    stop: str | None
    is_held: bool
    jobs: int
    queued: int
    delayed: int
    ended: int
    withdrawn: int


class HeldBatches(NamedTuple):
    states: dict[str, BatchState]
    taken: list[Item]
    terms: dict[str, dict[str, Any]]
    """What `forebay tenant` has set for each of their tenants."""

    @classmethod
    def parse(cls, reply: list[Any]) -> "HeldBatches":
        states, taken, terms = reply
        return cls(
            {name.decode(): BatchState(stop.decode() or None, bool(held), *rest) for name, stop, held, *rest in states},
            list(map(Item.parse, taken)),
            {decode_name(tenant): json.loads(text) for tenant, text in json.loads(terms).items()},
        )


class RecordedRows(NamedTuple):
    done: bytes
    """One bit for each row, from the high bit of the first byte on."""
    segments: list[str]

    def has(self, row: int) -> bool:
        return row >> 3 < len(self.done) and bool(self.done[row >> 3] & 128 >> (row & 7))


class WrittenFile(NamedTuple):
    """A file whose content is in the store."""

    id: str
    size: int
    filename: str
    keep_seconds: int
    charset: str | None = None
    recipe: dict[str, Any] | None = None
    """How the gateway has made it from a table, if it has."""

    def encode(self) -> dict[str, Any]:
        facts = json.dumps(
            {"filename": self.filename, "charset": self.charset} | ({"recipe": self.recipe} if self.recipe else {})
        )
        return {"id": self.id, "bytes": self.size, "facts": facts, "keep_seconds": self.keep_seconds}


class Fence(NamedTuple):
    id: str
    owner: str


def scope_of(tenant: str | None) -> str:
    return EVERYONE if tenant is None else encode_name(tenant)


def begin_file(tenant: str, purpose: str) -> ScriptCall[tuple[str, int]]:
    fields = {"tenant": encode_name(tenant), "kind": purpose, "salt": secrets.token_hex(6)}
    return ScriptCall("begin_file", fields, lambda reply: (reply[0].decode(), reply[1]))


def reserve_upload(tenant: str, file_id: str, size: int, most_bytes: int) -> ScriptCall[bool]:
    """Count an upload against the quota while it is under way. A size of 0 ends that."""
    fields = {"tenant": encode_name(tenant), "id": file_id, "bytes": size, "most_bytes": most_bytes}
    return ScriptCall("reserve_upload", fields | {"hold_seconds": _UPLOAD_HOLD_SECONDS}, bool)


def publish_file(file: WrittenFile, most_bytes: int | None) -> ScriptCall[Item | None]:
    return ScriptCall("publish_file", file.encode() | {"most_bytes": most_bytes or False}, _item, is_durable=True)


def read(tenant: str | None, item_id: str) -> ScriptCall[Item | None]:
    return ScriptCall("read_item", {"tenant": scope_of(tenant), "id": item_id}, _item)


def page(
    tenant: str | None, kind: str, after: str | None, limit: int, *, newest_first: bool = True
) -> ScriptCall[list[Item]]:
    fields = {"tenant": scope_of(tenant), "kind": kind, "after": after or False, "limit": limit}
    return ScriptCall(
        "list_items", fields | {"is_newest_first": newest_first}, lambda all_: list(map(Item.parse, all_))
    )


def count(tenant: str, kind: str) -> ScriptCall[int]:
    return ScriptCall("count_items", {"tenant": encode_name(tenant), "kind": kind}, int)


def stored_bytes(tenant: str) -> ScriptCall[int]:
    return ScriptCall("read_stored_bytes", {"tenant": encode_name(tenant)}, int)


def delete_file(file_id: str) -> ScriptCall[bool]:
    return ScriptCall("delete_file", {"id": file_id}, bool, is_durable=True)


def lapsed() -> ScriptCall[list[str]]:
    return ScriptCall("take_lapsed", {}, lambda ids: [each.decode() for each in ids])


def drop(item_id: str) -> ScriptCall[None]:
    return ScriptCall("drop_item", {"id": item_id}, lambda _: None)


def batch_terms(tenant: str, lane: str, asked: models.NewBatch, filename: str) -> dict[str, Any]:
    """Return the terms of a batch's record. Its name is that in its metadata, or else its file's."""
    name = as_name((asked.metadata or {}).get("name") or filename or asked.input_file_id)
    return {"lane": lane, "facts": {"name": encode_name(name), "tenant": encode_name(tenant), "source": "gateway"}}


def create_batch(
    sender: str,
    asked: models.NewBatch,
    terms: dict[str, Any],
    digest: str,
    *,
    may_be_made: bool,
    remember_seconds: int,
    messages: Mapping[str, Any] | None = None,
    mends: str | None = None,
) -> ScriptCall[Item | None]:
    """Make a batch. One of Anthropic's API has been checked already, and has its `total` and `model` in `messages`."""
    fields = {
        "messages": messages or False,
        "mends": mends or False,
        "tenant": terms["facts"]["tenant"],
        "terms": terms,
        "sender": sender,
        "input": asked.input_file_id,
        "facts": json.dumps(asked.model_dump()),
        "window_seconds": asked.window_seconds,
        "digest": digest,
        "may_be_made": may_be_made,
        "remember_seconds": remember_seconds,
        "salt": secrets.token_hex(6),
    }
    return ScriptCall("create_batch", fields, _item, is_durable=True)


def made_batch(tenant: str, digest: str) -> ScriptCall[Item | None]:
    return ScriptCall("find_batch", {"tenant": encode_name(tenant), "digest": digest}, _item, is_durable=True)


def cancel_batch(tenant: str | None, batch_id: str) -> ScriptCall[Item | None]:
    return ScriptCall("cancel_batch", {"tenant": scope_of(tenant), "id": batch_id}, _item, is_durable=True)


def hold_batches(held: Sequence[Fence], hold_seconds: float, budgets: Mapping[str, int]) -> ScriptCall[HeldBatches]:
    fields = {
        "held": dict(held),
        "hold_ms": round(hold_seconds * 1000),
        "owner": secrets.token_hex(8),
        "budgets": {encode_name(tenant): budget for tenant, budget in budgets.items()},
    }
    return ScriptCall("hold_batches", fields, HeldBatches.parse)


def release_batch(fence: Fence, delay_seconds: float) -> ScriptCall[None]:
    return ScriptCall("release_batch", fence._asdict() | {"delay_ms": round(delay_seconds * 1000)}, lambda _: None)


def advance_batch(fence: Fence, status: models.BatchStatus, **fields: Any) -> ScriptCall[RecordedRows | None]:
    return ScriptCall(
        "advance_batch",
        fence._asdict() | {"status": status, "fields": fields},
        lambda reply: reply and RecordedRows(reply[0], [name.decode() for name in reply[1]]),
    )


def commit_rows(
    fence: Fence,
    number: int,
    rows: Sequence[int],
    segments: Sequence[str],
    counts: Mapping[str, int],
    failures: FailureTally,
    jobs_a_row: float = 1,
) -> ScriptCall[int | None]:
    # As text, since Lua would write a large number with an exponent.
    amounts = {name: str(amount) for name, amount in counts.items() if amount}
    fields = {"number": number, "rows": rows, "segments": segments, "counts": amounts, "failures": failures.encode()}
    return ScriptCall(
        "commit_rows", fence._asdict() | fields | {"jobs_a_row": jobs_a_row}, lambda reply: reply, is_durable=True
    )


def reopen_rows(fence: Fence, done: bytes, segments: Sequence[str]) -> ScriptCall[int | None]:
    blobs = Blobs()
    fields = fence._asdict() | {"done": blobs.add(done), "segments": segments}
    return ScriptCall("reopen_rows", fields, lambda reply: reply, blobs, is_durable=True)


def end_batch(
    fence: Fence,
    files: Mapping[str, WrittenFile],
    errors: models.LineErrors | None,
    keep_seconds: int,
    notice: str | None,
) -> ScriptCall[int | None]:
    failures = FailureTally()
    for error in errors.data if errors else ():
        failures.add(error.code, _WHOLE_FILE, error.message)
    fields = {
        "failures": failures.encode(),
        "files": {field: file.encode() for field, file in files.items()},
        "errors": json.dumps(errors.model_dump()) if errors else False,
        "keep_seconds": keep_seconds,
        "notice": notice or False,
    }
    return ScriptCall("end_batch", fence._asdict() | fields, lambda reply: reply, is_durable=True)


def _item(reply: list[Any] | None) -> Item | None:
    return Item.parse(reply) if reply else None
