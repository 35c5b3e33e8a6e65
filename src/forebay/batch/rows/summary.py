"""The first reading of a file, which finds all that would stop the run before anything is sent."""

import hashlib
import logging
from dataclasses import dataclass

from forebay.batch.rows.audio_folder import AudioFolder
from forebay.batch.rows.column_types import ColumnType, ColumnTypes
from forebay.batch.rows.options import RowOptions
from forebay.errors import InputError
from forebay.tables.reading import Table
from forebay.tables.records import Record, find, missing_columns

logger = logging.getLogger(__name__)

MOST_COLUMNS = 16_384
"""This is as many columns as a spreadsheet has."""


@dataclass(frozen=True)
class InputSummary:
    count: int
    last_line: int
    """This and `count` cover only the rows within `--limit`."""
    digest: str
    columns: list[str]
    types: dict[str, ColumnType]


def summarize_input(table: Table | AudioFolder, options: RowOptions, limit: int | None = None) -> InputSummary:
    """Read the whole file once and check it. The digest ignores the limit, so a full run resumes a limited one."""
    digest = hashlib.sha256()
    count = last_line = 0
    columns: dict[str, None] = {}
    only: Record | None = None
    types = _types_to_learn(table, options)
    for record in table.records():
        if types and not record.problem:
            types.add(record.fields)
        digest.update(record.content)
        only = None if count else record
        if limit is None or count < limit:
            count, last_line = count + 1, record.line
        if not columns.keys() >= record.fields.keys():
            columns |= dict.fromkeys(record.fields)
            if len(columns) > MOST_COLUMNS:
                raise InputError(f"{table.name}, {record.place}: the file has more than {MOST_COLUMNS:,} columns")
    if not count:
        raise InputError(f"{table.name} has no rows")
    if only and _holds_a_table(only, options):
        raise InputError(
            f"{table.name} is one object with the rows inside it. Forebay reads an array of rows, "
            "as from pandas' to_json(orient='records') or from jq .KEY"
        )
    if columns:
        _check_columns(table, options, columns)
    whole = hashlib.sha256(f"{digest.hexdigest()} {options.fingerprint}".encode(errors="surrogatepass"))
    return InputSummary(count, last_line, whole.hexdigest(), list(columns), types.settle() if types else {})


def _types_to_learn(table: Table | AudioFolder, options: RowOptions) -> ColumnTypes | None:
    if table.has_types or all(template.only_inserts for template in options.templates):
        return None
    names = None if options.reads_all else (*options.required, *options.optional)
    return ColumnTypes(names, prefers_comma=table.delimiter == ";")


def _check_columns(table: Table | AudioFolder, options: RowOptions, columns: dict[str, None]) -> None:
    missing = [name for name in options.required if find(columns, name) is None]
    advice = ""
    if not options.template and "prompt" in missing:
        if find(columns, "messages") or find(columns, "body"):
            missing.remove("prompt")
        else:
            advice = " Make the prompt with --template '{{ COLUMN }}'."
    if missing:
        raise InputError(f"{table.name} {missing_columns(missing, columns)}{advice}")
    flags = {"system": options.system, "model": options.model} | options.sampling
    for name in () if options.template else flags:
        if flags.get(name) is not None and find(columns, name) and name not in options.required:
            logger.warning("Where a row has its own %r, that wins over the flag.", name)


def _holds_a_table(record: Record, options: RowOptions) -> bool:
    """Return whether the one record wraps a whole table, as pandas and many services write by default."""
    values = record.fields.values()
    if values and all(isinstance(value, dict) and "0" in value for value in values):
        return True
    is_a_row = any(find(record.fields, name) for name in (*options.required, "messages", "body"))
    return not is_a_row and any(isinstance(value, list) for value in values) and bool(options.required)
