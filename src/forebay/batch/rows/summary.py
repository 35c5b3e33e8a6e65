"""The first reading of a file, which finds all that would stop the run before anything is sent."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from forebay.batch.rows.options import RowOptions
from forebay.batch.templates.column_types import ColumnType, ColumnTypes
from forebay.batch.templates.condition import Condition
from forebay.batch.templates.template import Template
from forebay.errors import InputError
from forebay.tables.records import Input, Record, find, missing_columns
from forebay.tables.results import as_table_row, is_result_line, readable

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
    """The columns that an output can keep."""
    types: dict[str, ColumnType]
    has_result_lines: bool = False


def summarize_input(
    table: Input, options: RowOptions, limit: int | None = None, also: Condition | None = None
) -> InputSummary:
    """Read the whole input once, and check it for the options and for the condition that it has to fit `also`."""
    templates = [*options.templates, *filter(None, [also])]
    columns = dict.fromkeys(table.columns)
    kept = dict(columns)
    types = _types_to_learn(table, templates)
    only: list[Record] = []
    has_field: dict[str, bool] = {}

    def checked() -> Iterator[Record]:
        for number, record in enumerate(table.records()):
            fields = readable(record.fields)
            if types and not record.problem:
                types.add(fields)
            for path, is_there in also.fields_in(fields) if also else ():
                has_field[path] = is_there or has_field.get(path, False)
            only[:] = [] if number else [record]
            if not columns.keys() >= fields.keys() or is_result_line(fields):
                columns.update(dict.fromkeys(fields))
                kept.update(dict.fromkeys(as_table_row(record.fields)))
                if len(columns) > MOST_COLUMNS:
                    raise InputError(f"{table.name}, {record.place}: the file has more than {MOST_COLUMNS:,} columns")
            yield record

    count, last_line, digest = _counted(checked(), options, limit)
    if not (count or table.may_be_empty):
        raise InputError(f"{table.name} has no rows")
    if only and _holds_a_table(only[0], options):
        raise InputError(
            f"{table.name} is one object with the rows inside it. Forebay reads an array of rows, "
            "as from pandas' to_json(orient='records') or from jq .KEY"
        )
    if columns:
        _check_columns(table, options, templates, columns)
    if absent := [path for path, is_there in has_field.items() if not is_there]:
        raise InputError(f"--where reads {absent[0]}, which no row of {table.name.replace('The ', 'the ', 1)} has")
    settled = types.settle() if types else {}
    return InputSummary(count, last_line, digest, list(kept), settled, kept.keys() != columns.keys())


def narrowed_to(chosen: Input, whole: InputSummary, options: RowOptions, limit: int | None) -> InputSummary:
    """Return the summary for some of the rows. The columns and their types stay those of all."""
    count, last_line, digest = _counted(chosen.records(), options, limit)
    return replace(whole, count=count, last_line=last_line, digest=digest)


def _counted(records: Iterable[Record], options: RowOptions, limit: int | None) -> tuple[int, int, str]:
    """Return the count, the last line and the digest. That ignores the limit, so a full run resumes a limited one."""
    digest = hashlib.sha256()
    count = last_line = 0
    for record in records:
        digest.update(record.content)
        if limit is None or count < limit:
            count, last_line = count + 1, record.line
    whole = hashlib.sha256(f"{digest.hexdigest()} {options.fingerprint}".encode(errors="surrogatepass"))
    return count, last_line, whole.hexdigest()


def _types_to_learn(table: Input, templates: list[Template]) -> ColumnTypes | None:
    if table.has_types or all(template.only_inserts for template in templates):
        return None
    names = [name for template in templates for name in (*template.required, *template.optional)]
    reads_all = any(template.reads_all for template in templates)
    return ColumnTypes(None if reads_all else names, prefers_comma=table.delimiter == ";")


def _check_columns(table: Input, options: RowOptions, templates: list[Template], columns: dict[str, None]) -> None:
    missing = [name for name in options.plain_columns if find(columns, name) is None]
    advice = ""
    if options.takes_short_rows and "prompt" in missing:
        if find(columns, "messages") or find(columns, "body"):
            missing.remove("prompt")
        else:
            advice = " Make the prompt with --template '{{ COLUMN }}'."
    missing += (name for template in templates for name in template.missing_from(columns))
    if missing:
        raise InputError(f"{table.name} {missing_columns(dict.fromkeys(missing), columns)}{advice}")
    flags = {"system": options.system, "model": options.model} | options.sampling | options.fields
    for name in flags if options.takes_short_rows else ():
        if flags.get(name) is not None and find(columns, name) and name not in options.required:
            logger.warning("Where a row has its own %r, that wins over the flag.", name)


def _holds_a_table(record: Record, options: RowOptions) -> bool:
    """Return whether the one record wraps a whole table, as pandas and many services write by default."""
    values = record.fields.values()
    if values and all(isinstance(value, dict) and "0" in value for value in values):
        return True
    is_a_row = any(find(readable(record.fields), name) for name in (*options.required, "messages", "body"))
    return not is_a_row and any(isinstance(value, list) for value in values) and bool(options.required)
