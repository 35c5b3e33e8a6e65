"""Writes the results that a batch has so far as a table, in the order of its input and with that one's columns."""

import json
import pickle
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import IO, Any

from forebay.batch.output import fields_of
from forebay.batch.remote_store import PART_BYTES, ContentGone, Range, RemoteStore
from forebay.batch.result_rows import ResultRow, result_row
from forebay.batch.rows.summary import MOST_COLUMNS
from forebay.errors import InputError
from forebay.files.scratch import scratch_table
from forebay.files.source import Copies, Source
from forebay.files.text import TextFile
from forebay.protocol.structured import json_schema_of
from forebay.queue.batches.records import BatchRecord
from forebay.queue.connection import Redis
from forebay.queue.scripts import ScriptCall
from forebay.schemas.checking import Schema
from forebay.strict_json import dumps
from forebay.tables.cells import as_text
from forebay.tables.json_records import read_lines
from forebay.tables.results import ANSWER, ERROR, FACTS, ID, INPUT, KeptColumns
from forebay.tables.writing import write_table


def export(
    file: IO[bytes],
    suffix: str,
    results: Iterable[bytes],
    requests: Iterable[dict[str, Any]] = (),
    mended: Iterable[bytes] = (),
    *,
    only_failed: bool = False,
    only_input: bool = False,
) -> int:
    """Write a table of the results' lines, and return its rows. `requests` are the lines of the batch's input.

    A failed row takes the answer in `mended` that has its id. With `only_input` the table has just the ids and the
    input's columns, so that it can be run again. JSON lines keep each cell as it was.
    """
    with scratch_table() as database:
        database.execute("CREATE TABLE rows (number INTEGER PRIMARY KEY, result, input, failed_id)")
        database.execute("CREATE INDEX failed ON rows (failed_id) WHERE failed_id IS NOT NULL")
        for count, line in enumerate(results):
            row = result_row(json.loads(line))
            entry = count if row.row is None else row.row, pickle.dumps(dict(row)), ascii(row.id) if row.cause else None
            database.execute("INSERT OR REPLACE INTO rows VALUES (?, ?, NULL, ?)", entry)
        for row in (result_row(json.loads(line)) for line in mended):
            if only_failed:
                database.execute("DELETE FROM rows WHERE failed_id = ?", [ascii(row.id)])
            else:
                answered = pickle.dumps(dict(row)), ascii(row.id)
                database.execute("UPDATE rows SET result = ? WHERE failed_id = ?", answered)
        total, last = database.execute("SELECT count(*), ifnull(max(number), -1) FROM rows").fetchone()
        if suffix == ".xlsx":
            _check_fits_a_sheet(total)
        columns: dict[str, None] = {}
        fields: list[str] = []
        for number, request in zip(range(last + 1), requests, strict=False):
            cells = request[INPUT] if isinstance(request.get(INPUT), dict) else {"body": request.get("body")}
            if database.execute("UPDATE rows SET input = ? WHERE number = ?", (pickle.dumps(cells), number)).rowcount:
                columns |= dict.fromkeys(cells) if len(columns) < MOST_COLUMNS // 2 else {}
            fields = fields or _fields_asked_by(request.get("body"))
        own = [] if only_input else [ANSWER, *(f"{ANSWER}.{name}" for name in fields), ERROR, *FACTS]
        kept = KeptColumns([name for name in columns if name != ID], [ID, *own], replaces_id=True)

        def rows() -> Iterator[list[Any]]:
            for result, cells in database.execute("SELECT result, input FROM rows ORDER BY number"):
                row = ResultRow.model_construct(**pickle.loads(result))
                yield [*kept.cells(pickle.loads(cells) if cells else {}), row.id, *(_cells(row, fields) if own else ())]

        names = [*kept.names, ID, *own]
        if suffix == ".jsonl":
            file.writelines(f"{dumps(dict(zip(names, row, strict=True)))}\n".encode() for row in rows())
        else:
            write_table(file, suffix, names, rows)
    return int(total)


def requests_of(client: Redis, batch: BatchRecord) -> Iterator[dict[str, Any]]:
    """Yield the lines of a gateway's batch's input, fetched through Redis. A batch of another kind has none."""
    item = ScriptCall("read_item", {"tenant": "*", "id": batch.id}, lambda reply: reply).run(client)
    stored = dict(zip(item[1][::2], item[1][1::2], strict=True)) if item else {}
    if b"input" not in stored:
        return
    name, size, store = f"files/{stored[b'input'].decode()}", int(stored[b"input_bytes"]), RemoteStore(client)

    def fetch(file: IO[bytes]) -> None:
        for start in range(0, size, PART_BYTES):
            file.write(store.read([Range(name, start, min(start + PART_BYTES, size))]))

    with closing(Copies()) as copies, suppress(ContentGone):
        source = Source(Path(name), copies.add("the batch's input", fetch), "the batch's input")
        charset = json.loads(stored.get(b"input_facts", "{}")).get("charset")
        yield from (record.fields for record in read_lines(TextFile(source, charset)))


def _check_fits_a_sheet(rows: int) -> None:
    # Imported here, since openpyxl is slow to import.
    from forebay.tables.xlsx import MOST_ROWS

    if rows >= MOST_ROWS:
        raise InputError(f"A sheet holds {MOST_ROWS - 1:,} rows, and the batch has {rows:,}. Choose CSV or Parquet.")


def _fields_asked_by(body: Any) -> list[str]:
    # Nothing has checked a request's own schema.
    with suppress(Exception):
        return Schema("", json_schema_of(body) or {}).fields
    return []


def _cells(row: ResultRow, fields: list[str]) -> list[Any]:
    value, error = row.answer, row.message
    if fields and isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            error = "The answer is no JSON" + ", since it was cut off at its limit" * (row.finish_reason == "length")
    whole = as_text(row.answer) if fields and row.answer is not None else row.answer
    return [whole, *fields_of(value, fields), error, row.finish_reason, row.input_tokens, row.output_tokens]
