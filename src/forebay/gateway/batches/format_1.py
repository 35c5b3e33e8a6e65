"""Takes over the batches that were made under format 1, which had no record of a batch and guessed encodings."""

import asyncio
import json
import re
from collections.abc import Iterator
from itertools import islice

from forebay.batch.feeder import WINDOW_ROWS
from forebay.files.text import TextFile
from forebay.gateway.batches.lease import BatchLease
from forebay.gateway.files.records import Item, RecordedRows, batch_terms, read
from forebay.gateway.files.store import StoredFile
from forebay.queue.admin.tenants import read_tenants
from forebay.queue.connection import AsyncRedis
from forebay.queue.outages import wait_for_redis
from forebay.queue.records import encode_name
from forebay.queue.scripts import ScriptCall
from forebay.settings import Settings

_OLD_MEMBERS = "forebay:v1:workers"
_LOOK_SECONDS = 2
_ROWS_A_CALL = 250
_SURELY_UTF_8 = re.compile("[\xa0-\u017f\u1e00-\u2bff\ufeff\U00010000-\U0001ffff]|[^\x00-\x7f\udc80-\udcff]{2}")


def adopt_rows(lease: BatchLease, progress: RecordedRows, total: int) -> None:
    """Bring the rows that an old gateway had in Redis under the batch's controls. It may have had a whole window."""
    rows = islice((row for row in range(total) if not progress.has(row)), WINDOW_ROWS)
    while some := list(islice(rows, _ROWS_A_CALL)):
        lease.run(ScriptCall("adopt_rows", lease.fence._asdict() | {"rows": some}, lambda reply: reply))


async def keep_recording(client: AsyncRedis, settings: Settings) -> None:
    """Record the old batches now, and again for as long as an old gateway may be making or feeding some."""
    had_old_members = True
    while True:
        has_old_members = await wait_for_redis(lambda: client.execute_command("EXISTS", _OLD_MEMBERS))
        if has_old_members or had_old_members:
            await wait_for_redis(lambda: _record_batches(client, settings))
        had_old_members = has_old_members
        await asyncio.sleep(_LOOK_SECONDS)


async def _record_batches(client: AsyncRedis, settings: Settings) -> None:
    """Give each batch that has none its record. It can be cut off and run again at any point."""
    after = ""
    while True:
        last, found = await ScriptCall("list_unrecorded", {"after": after}, list).send(client)
        batches = {}
        for batch in map(Item.parse, found):
            (stored,) = await read_tenants(batch.tenant).send(client)
            highest = stored.max_lane or settings.limits_of(batch.tenant, {}).max_lane
            file = await read(None, batch.fields["input"]).send(client)
            lane = "sheddable" if highest == "sheddable" else "batch"
            terms = batch_terms(batch.tenant, lane, batch.request, file.as_file().filename if file else "")
            batches[batch.id] = terms | {"model": encode_name(json.loads(batch.fields.get("model", "null")) or "")}
        await ScriptCall("record_batches", {"batches": batches}, bool).send(client)
        if last is None:
            return
        after = last.decode()


def text_of(file: StoredFile, *, is_windows_1252: bool) -> TextFile:
    """Return a begun batch's text. Its rows are known by their numbers, so the rest are read as the first were."""
    if is_windows_1252:
        return _Windows1252(file)
    # The file has passed for JSON, so a zero byte near its start is half of a character.
    zero = file.start(4).find(0)
    return TextFile(file, None if zero < 0 else "utf-16-le" if zero % 2 else "utf-16-be")


class _Windows1252(TextFile):
    """Reads a file that format 1 took for Windows-1252, in which a line with clear signs of UTF-8 was read as that."""

    def __init__(self, file: StoredFile) -> None:
        super().__init__(file)
        self._encoding = "latin-1"

    def whole_lines(self, *, keeps_endings: bool = False) -> Iterator[tuple[int, str]]:
        for number, line in super().whole_lines(keeps_endings=keeps_endings):
            content = line.encode("latin-1")
            text = content.decode(errors="surrogateescape")
            yield number, text if _SURELY_UTF_8.search(text) else content.decode("cp1252")
