"""Reads batches' records, as `batches.lua` describes them."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from forebay.errors import InputError
from forebay.queue.connection import Redis
from forebay.queue.records import LONGEST_NAME, Need, decode_name, decode_need, encode_name
from forebay.queue.scripts import ScriptCall

KEPT_SECONDS = 30 * 86_400
"""How long the record of a command's batch is kept after its end."""
USAGE_KINDS = ("requests", "input", "output", "cached")
_A_CALL = 200


class TokenCount(NamedTuple):
    day: str
    """This is empty for what a batch had used under format 1."""
    model: str
    requests: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int


@dataclass(frozen=True)
class BatchRecord:
    id: str
    fields: dict[str, str]
    now: float
    """When it was read, by Redis's clock."""
    is_tenant_paused: bool
    report: dict[str, str]
    """Its usage and its failures, if they were asked for."""

    @classmethod
    def parse(cls, now_ms: int, reply: list[Any]) -> "BatchRecord":
        batch_id, fields, is_tenant_paused, report = reply
        return cls(batch_id.decode(), _as_dict(fields), now_ms / 1000, bool(is_tenant_paused), _as_dict(report))

    def __getitem__(self, counter: str) -> int:
        return int(float(self.fields.get(counter, 0)))

    def __contains__(self, flag: str) -> bool:
        return flag in self.fields

    def fact(self, name: str) -> str:
        return decode_name(self._facts.get(name, ""))

    def time(self, name: str) -> float | None:
        return self[name] / 1000 if name in self else None

    @cached_property
    def _facts(self) -> dict[str, Any]:
        facts: dict[str, Any] = json.loads(self.fields["facts"])
        return facts

    @property
    def tenant(self) -> str:
        return self.fact("tenant")

    @property
    def feeder(self) -> str | None:
        return self.fields.get("feeder")

    @property
    def stop(self) -> str | None:
        return self.fields.get("stop")

    @property
    def mended_by(self) -> list[str]:
        """The batches that run its failed rows with another prompt, oldest first."""
        return self.fields["mended_by"].split(",") if "mended_by" in self else []

    @property
    def has_ended(self) -> bool:
        return "ended_at" in self

    @property
    def undone(self) -> int:
        return max(self["total"] - self["completed"] - self["failed"], 0)

    @property
    def running(self) -> int:
        return self["jobs"] - self["queued"] - self["delayed"]

    @property
    def queue_and_need(self) -> tuple[str, Need] | None:
        """The queue and the need of its first job, once it has had one."""
        queue, _, need = self.fields.get("label", "").partition(":")
        return (decode_name(queue), decode_need(need)) if need else None

    @property
    def tokens(self) -> list[TokenCount]:
        amounts: dict[tuple[str, str], Counter[str]] = {}
        for field, amount in self.report.items():
            if field.startswith("use:"):
                _, day, model, kind = field.split(":")
                amounts.setdefault((day, decode_name(model)), Counter())[kind] = int(amount)
        return [TokenCount(*of, *(each[kind] for kind in USAGE_KINDS)) for of, each in amounts.items()]


class Page(NamedTuple):
    batches: list[BatchRecord]
    goes_on_at: int | None


def read_batches(ids: Sequence[str], *, with_report: bool = False) -> ScriptCall[Page]:
    return ScriptCall("read_batches", {"ids": ids, "with_report": with_report}, _parse)


def read_batch(client: Redis, batch_id: str) -> BatchRecord | None:
    return next(iter(read_batches([batch_id], with_report=True).run(client).batches), None)


def all_batches(
    client: Redis,
    *,
    tenant: str | None = None,
    name: str | None = None,
    search: str = "",
    only_open: bool = False,
    only_failed: bool = False,
    with_report: bool = False,
    after: str | None = None,
    a_call: int = _A_CALL,
) -> Iterator[BatchRecord]:
    """Yield the batches that match, newest first. `search` is a part of a name or an id."""
    wanted = {
        "tenant": tenant is not None and encode_name(tenant),
        "name": name is not None and encode_name(name),
        "search": encode_name(search).lower() or False,
        "only_open": only_open,
        "only_failed": only_failed,
        "with_report": with_report,
        "count": a_call,
    }
    seen: set[str] = set()
    start: int | None = 0
    while start is not None:
        where = {"start": start, "after": (not start and after) or False}
        batches, start = ScriptCall("read_batches", wanted | where, _parse).run(client)
        # A batch that is made meanwhile pushes the rest along.
        yield from (batch for batch in batches if batch.id not in seen)
        seen = {batch.id for batch in batches}


def find_batch(
    client: Redis, id_or_name: str, tenant: str | None = None, *, only_open: bool = False
) -> BatchRecord | None:
    """Return the batch with this id or name. Of several with a name it is the one that is open, or else the newest."""
    if not 0 < len(id_or_name) <= LONGEST_NAME or not id_or_name.isprintable():
        return None
    if (found := read_batch(client, id_or_name)) and tenant in (None, found.tenant):
        return found
    still_open = list(all_batches(client, tenant=tenant, name=id_or_name, only_open=True, with_report=True))
    if len(still_open) > 1:
        ids = ", ".join(batch.id for batch in still_open[:10])
        raise InputError(f"{len(still_open):,} open batches have the name {id_or_name!r}. Give an id, such as: {ids}")
    if still_open or only_open:
        return next(iter(still_open), None)
    return next(all_batches(client, tenant=tenant, name=id_or_name, with_report=True), None)


def as_name(text: str) -> str:
    """Return a file's name or a user's note as a batch's name, which is printable and of bounded length."""
    return "".join(char if char.isprintable() else "?" for char in text[:LONGEST_NAME])


def _parse(reply: list[Any]) -> Page:
    now_ms, goes_on_at, found = reply
    return Page([BatchRecord.parse(now_ms, each) for each in found], goes_on_at)


def _as_dict(flat: list[bytes]) -> dict[str, str]:
    words = [word.decode() for word in flat]
    return dict(zip(words[::2], words[1::2], strict=True))
