"""Makes requests of an uploaded table, by the code of `forebay run`. No text here is ever taken for a file's name."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from forebay.batch.rows.options import RowOptions
from forebay.batch.rows.requests import Row, read_rows
from forebay.batch.rows.summary import summarize_input
from forebay.batch.templates.template import OVER_BOUNDS, Template
from forebay.errors import InputError
from forebay.files.source import Source
from forebay.gateway.batches.validation import LONGEST_CUSTOM_ID
from forebay.gateway.files.store import BLOCK_BYTES, Writer
from forebay.gateway.tables.orders import PROBLEM, Converted, Preview, Reading, Recipe, ShownRequest
from forebay.messages.parse import EnqueueSettings
from forebay.protocol.routes import CHAT, Route
from forebay.protocol.routes.base import LARGEST_SIZE
from forebay.schemas.loading import schema_in_text
from forebay.settings import Settings
from forebay.strict_json import dumps, dumps_as_written
from forebay.tables.cells import as_json, as_text
from forebay.tables.reading import Table
from forebay.tables.records import Input, Layout, Record, value_of
from forebay.tables.results import INPUT

_SHOWN_ROWS, _SHOWN_FAILURES, _SHOWN_COLUMNS = 3, 5, 100
_LONGEST_CELL, _LONGEST_PROMPT = 200, 4000
_READING_SECONDS, _RENDERING_SECONDS = 0.5, 3
"""A preview takes the rows that can be read, and then made into requests, in these times."""
_MOST_RUNAWAYS = 5


class TooLarge(Exception):
    pass


class _FirstRows(Input):
    def __init__(self, table: Table) -> None:
        self.name, self.has_types, self.delimiter = table.name, table.has_types, table.delimiter
        self._table, stop_at = table, time.monotonic() + _READING_SECONDS
        self._count, self.is_whole = 0, True
        for _ in table.records():
            if self._count >= _SHOWN_ROWS and time.monotonic() > stop_at:
                self.is_whole = False
                break
            self._count += 1

    def records(self) -> Iterator[Record]:
        return islice(self._table.records(), self._count)


def preview(source: Source, recipe: Recipe, reading: Reading, settings: Settings) -> Preview:
    """Return the first prompts and an estimate. A mistake in the recipe is in the preview, beside the columns."""
    try:
        options = _options_of(recipe, reading)
        rows = _FirstRows(_table_in(source, recipe, _layout_of(options, reading)))
        types = summarize_input(rows, options).types
    except InputError as problem:
        first = Table(source, replace(_layout_of(RowOptions(), reading), required=(), takes_any=True))
        return _with_cells(first).model_copy(update={"problem": str(problem)})
    shown, sizer = _with_cells(rows), EnqueueSettings.of(settings).sizer
    most_output, models, stop_at = 0, set(), time.monotonic() + _RENDERING_SECONDS
    needed = options.template.required if options.template else ()
    for row, record in zip(_checked(read_rows(rows.records(), options, types)), rows.records(), strict=True):
        if time.monotonic() > stop_at:
            rows.is_whole = False
            break
        shown.rows += 1
        if row.problem or row.body is None:
            shown.failing_rows += 1
            shown.failures += [str(row.problem and row.problem[1])] * (len(shown.failures) < _SHOWN_FAILURES)
            continue
        if len(shown.requests) < _SHOWN_ROWS:
            shown.requests.append(ShownRequest(id=row.custom_id[:_LONGEST_CELL], prompt=prompt_in(row.route, row.body)))
        shown.prompt_tokens += (tokens := sizer.prompt_size(row.route, row.body)[0])
        if tokens > shown.longest_prompt_tokens:
            shown.longest_prompt_tokens, shown.longest_column = tokens, _longest_column_of(record)
        shown.rows_with_gaps += any(not as_text(value_of(record.fields, name)).strip() for name in needed)
        most_output += row.route.max_output(row.body)
        models.add(row.body.get("model") or settings.model or "")
    shown.is_whole, shown.most_output_tokens = rows.is_whole, most_output if most_output < LARGEST_SIZE else None
    if len(models) == 1:
        priced = [name for name in settings.models if settings.cost_of(name, 0, 0) is not None]
        model = models.pop() or (priced[0] if len(priced) == 1 else "")
        shown.cost = settings.cost_of(settings.target_of(model), shown.prompt_tokens, shown.most_output_tokens or 0)
    return shown


def convert(
    source: Source, recipe: Recipe, reading: Reading, writer: Writer, most_rows: int, most_bytes: int
) -> Converted:
    """Write a line for each row. One of which no request can be made has its problem there, and so fails alone."""
    options = _options_of(recipe, reading)
    table = _table_in(source, recipe, _layout_of(options, reading))
    summary = summarize_input(table, options)
    if summary.count > most_rows:
        raise TooLarge(f"A batch has at most {most_rows:,} rows, and {table.name} has {summary.count:,}")
    route: Route = CHAT
    model, unwritten, has_one = recipe.model, bytearray(), False
    for row, record in zip(_checked(read_rows(table.records(), options, summary.types)), table.records(), strict=True):
        line: dict[str, Any] = {"custom_id": row.custom_id, "body": row.body}
        if row.problem:
            # Its own id may be the very thing that is wrong.
            is_named = row.problem[0] not in ("duplicate_custom_id", "id_too_long")
            name = (
                row.custom_id if is_named else f"{row.custom_id[:_LONGEST_CELL]} ({row.place}, row {row.position + 1})"
            )
            line = {"custom_id": name, "body": {"model": model}, PROBLEM: row.problem}
        else:
            route, model, has_one = row.route, (row.body or {}).get("model"), True
        cells = f', "{INPUT}": {dumps_as_written(as_json(record.fields))}' * (not _is_a_request(record))
        unwritten += f"{dumps(line)[:-1]}{cells}}}\n".encode()
        if writer.size + len(unwritten) > most_bytes:
            raise TooLarge(f"Its requests come to over {most_bytes:,} bytes, which is all that there is room for")
        if len(unwritten) >= BLOCK_BYTES:
            writer.write(unwritten)
            unwritten.clear()
    if not has_one:
        raise InputError(f"No row of {table.name} gives a request. The last: {row.problem and row.problem[1]}")
    writer.write(unwritten)
    return Converted(size=writer.size, endpoint=route.path, has_types=table.has_types)


def prompt_in(route: Route, body: dict[str, Any]) -> str:
    """Return a request as a person reads it: a chat's messages as text, and any other as JSON."""
    messages = body.get("messages") if route.takes_messages else None
    if isinstance(messages, list) and all(isinstance(each, dict) for each in messages):
        texts = (f"{each.get('role')}: " * (len(messages) > 1) + as_text(each.get("content")) for each in messages)
        text = "\n\n".join(texts)
    else:
        text = as_text(body.get(route.request.content_field, body))
    return cut_short(text, _LONGEST_PROMPT)


def cut_short(text: str, length: int = _LONGEST_CELL) -> str:
    whole = text if len(text) <= length else f"{text[:length]}… ({len(text):,} characters)"
    return whole.encode(errors="backslashreplace").decode()


def _options_of(recipe: Recipe, reading: Reading) -> RowOptions:
    template = Template(recipe.template, "The prompt") if recipe.template else None
    if template and not (template.required or template.optional or template.reads_all):
        raise InputError("The prompt names no column, so every row would get the same. A column is written {{ name }}.")
    sampling = recipe.model_dump(include={"max_tokens", "temperature"}, exclude_none=True)
    schema = schema_in_text(recipe.answer_schema, "The answer's fields") if recipe.answer_schema else None
    return RowOptions(recipe.model, template, recipe.system or None, sampling, schema, id_column=reading.id_column)


def _table_in(source: Source, recipe: Recipe, layout: Layout) -> Table:
    table = Table(source, layout)
    table.has_types = table.has_types and recipe.has_types
    return table


def _layout_of(options: RowOptions, reading: Reading) -> Layout:
    given = reading.model_dump(include={"encoding", "sheet", "delimiter", "header_line", "quotes"})
    return Layout(
        options.required, options.optional, takes_short_rows=reading.short_rows, needs_all=options.reads_all, **given
    )


def _checked(rows: Iterator[Row]) -> Iterator[Row]:
    """Fail the rows that the Batch API would refuse the whole file for, and give up on a template that runs away."""
    route, runaways = None, 0
    for row in rows:
        if (runaways := runaways + bool(row.problem and row.problem[1].endswith(OVER_BOUNDS))) == _MOST_RUNAWAYS:
            raise InputError(f"The prompt {OVER_BOUNDS} for {runaways} rows, such as {row.place}. Make it simpler.")
        if len(row.custom_id) > LONGEST_CUSTOM_ID:
            row.problem = "id_too_long", f"{row.place}: its id has more than {LONGEST_CUSTOM_ID} characters"
        elif not row.problem and not route:
            route = row.route
        elif not row.problem and route and row.route is not route:
            row.problem = "url_mismatch", f"{row.place}: it is for {row.route.path}, and the batch is for {route.path}"
        yield row


def _is_a_request(record: Record) -> bool:
    return isinstance(value_of(record.fields, "body"), dict)


def _with_cells(table: Input) -> Preview:
    first = list(islice(table.records(), _SHOWN_ROWS))
    columns = list(dict.fromkeys(name for record in first for name in record.fields))[:_SHOWN_COLUMNS]
    cells = [[cut_short(as_text(record.fields.get(name))) for name in columns] for record in first]
    return Preview(
        columns=list(map(cut_short, columns)),
        cells=cells,
        are_requests=any(map(_is_a_request, first)),
        longest_column=_longest_column_of(first[0]) if first else None,
    )


def _longest_column_of(record: Record) -> str | None:
    name = max(record.fields, key=lambda name: len(as_text(record.fields[name])), default=None)
    return name and cut_short(name)
