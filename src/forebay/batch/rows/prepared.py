"""An input after its rows have been chosen, and after a function has made a request of each."""

import io
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import IO, Any

from forebay.batch.openai_line import BadLine, route_of_line
from forebay.batch.rows.options import RowOptions
from forebay.batch.rows.pictures import stamps_of
from forebay.batch.templates.column_types import ColumnType
from forebay.batch.templates.condition import Condition
from forebay.batch.templates.template import TemplateFailed
from forebay.errors import InvalidParameters
from forebay.files.source import Copies
from forebay.protocol.requests import Request
from forebay.protocol.routes import CHAT, EMBED, ROUTES
from forebay.tables.records import Input, Record
from forebay.tables.results import EARLIER_ERROR, ERROR, FAILED_EARLIER, earlier_error, is_result_line, is_results

RowFunction = Callable[[dict[str, Any]], Any]


class PreparedInput(Input):
    """Asks the condition and the function once for each row, since a function need not give the same again."""

    def __init__(self, rows: Input, images: Sequence[str]) -> None:
        self._rows, self._images = rows, images
        self.name, self.has_types, self.delimiter, self.columns = (
            rows.name,
            rows.has_types,
            rows.delimiter,
            rows.columns,
        )
        self.suffix, self.may_be_empty = rows.suffix, rows.may_be_empty
        self._open_notes: Callable[[], io.RawIOBase] | None = None

    def prepare(
        self,
        where: Condition | RowFunction | None,
        function: RowFunction | None,
        options: RowOptions,
        types: Mapping[str, ColumnType],
        copies: Copies,
    ) -> None:
        """Note on disk which rows are chosen, and their requests. What a function raises is passed on."""

        def write(file: IO[bytes]) -> None:
            originals = self._rows.originals() if function or callable(where) else repeat({})
            for record, original in zip(self._rows.records(), originals, strict=False):
                if (note := _note_for(record, original, where, function, options, types)) is not None:
                    file.write(b"%d %b\n" % (record.line, note.encode()))

        try:
            self._open_notes = copies.add("the requests", write)
        except _FunctionFailed as failure:
            (error,) = failure.args
        else:
            return
        raise error

    def records(self) -> Iterator[Record]:
        for record in self._chosen() if self._open_notes else self._rows.records():
            if self._images:
                record.first_content = record.content + stamps_of(record, self._images)
            yield record

    def whole_records(self, *, for_parquet: bool = False) -> Iterator[Record]:
        return self._rows.whole_records(for_parquet=for_parquet)

    def parquet_metadata(self) -> dict[bytes, bytes]:
        return self._rows.parquet_metadata()

    def _chosen(self) -> Iterator[Record]:
        assert self._open_notes is not None
        records = self._rows.records()
        with io.BufferedReader(self._open_notes()) as notes:
            for line, note in (each.rstrip().partition(b" ")[::2] for each in notes):
                record = next(each for each in records if each.line == int(line))
                if note:
                    record.first_content = record.content + note
                    record.request, problem = json.loads(note)
                    record.code, record.problem = problem or (record.code, None)
                yield record


def _note_for(
    record: Record,
    original: dict[str, Any],
    where: Condition | RowFunction | None,
    function: RowFunction | None,
    options: RowOptions,
    types: Mapping[str, ColumnType],
) -> str | None:
    """Return a row's request and its problem in JSON, or an empty text if it has neither, or None to leave it out."""
    if record.problem:
        # Nothing says that it is not meant, so it stays and fails.
        return ""
    cause = earlier_error(record.fields) if is_results(record.fields) or is_result_line(record.fields) else None
    try:
        if isinstance(where, Condition):
            if not where.holds(record.fields, types):
                return None
        elif where and not _called(where, _FailedRow(original) if cause else original, record):
            return None
    except TemplateFailed as problem:
        return json.dumps([None, ["where_failed", str(problem)]])
    if function is None:
        return ""
    row = _FailedRow(original) if cause else original
    made = _called(function, row, record)
    if isinstance(row, _FailedRow) and row.has_lacked_an_answer:
        return json.dumps([None, ["invalid_request", f"{FAILED_EARLIER} {cause}"]])
    try:
        return json.dumps([_batch_line(made, embeds=options.embeds), None], default=_as_python)
    except (InvalidParameters, BadLine, TypeError, ValueError, RecursionError) as problem:
        return json.dumps([None, ["invalid_request", f"what the function gave is no request: {problem}"]])


def _called(function: RowFunction, original: dict[str, Any], record: Record) -> Any:
    try:
        return function(original)
    except Exception as error:
        if isinstance(original, _FailedRow) and original.has_lacked_an_answer:
            return None
        error.add_note(f"The function raised this at {record.place}. Nothing has been sent.")
        # Or it would be taken for a fault of the temporary file.
        raise _FunctionFailed(error) from None


class _FailedRow(dict[str, Any]):
    """A row that failed in an earlier step. It notes what a function reads, which a template's text would tell."""

    def __init__(self, row: dict[str, Any]) -> None:
        super().__init__(row)
        self._read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return super().get(name, default)

    @property
    def has_lacked_an_answer(self) -> bool:
        if not self._read.isdisjoint((ERROR, EARLIER_ERROR)):
            return False
        cells = [cell for name, cell in self.items() if name in self._read]
        # One that has read nothing by name has taken the whole row.
        return not self._read or any(cell is None or (isinstance(cell, str) and not cell) for cell in cells)


class _FunctionFailed(Exception):
    """Carries what a user's function has raised."""


def _batch_line(made: Any, *, embeds: bool) -> dict[str, Any]:
    """Return a line of OpenAI's batch format for a text, a list of messages, a body, a request model or such a line."""
    if isinstance(made, dict) and "body" in made:
        route, body = route_of_line(made.get("method"), made.get("url"), made["body"]), made["body"]
    elif isinstance(made, Request):
        route, body = next(each for each in ROUTES.values() if isinstance(made, each.request)), made
    elif isinstance(made, dict) and "prompt" not in made:
        route, body = EMBED if embeds else route_of_line(None, None, made), made
    else:
        fields = dict(made) if isinstance(made, dict) else {"prompt": made}
        prompt, route = fields.pop("prompt"), EMBED if embeds else CHAT
        if prompt is None or (isinstance(prompt, str) and not prompt.strip()):
            raise InvalidParameters("the prompt is empty")
        body = route.request.body_from(prompt, fields)
    return {"url": route.path, "body": route.request.body_from(body)}


def _as_python(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"JSON has no {type(value).__name__}")
