"""One run of a file of prompts, from what is left to do to the finished output."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, TypeVar

from forebay.admission.sizes import Sizer
from forebay.batch.items import WorkItem, failure
from forebay.batch.journal import Result
from forebay.batch.output import Output, fields_of
from forebay.batch.rows.item import RowItem, id_of_attempt
from forebay.batch.rows.options import RowOptions
from forebay.batch.rows.requests import Row, read_rows
from forebay.batch.rows.results import RowJournal, cut_off_at, finish_reasons, has_failed, in_reply, result_of
from forebay.batch.rows.summary import InputSummary
from forebay.errors import InputError
from forebay.tables.cells import as_text
from forebay.tables.reading import Table
from forebay.tables.records import Record, plain_name

R = TypeVar("R", Record, Row)

_TOKENS = ("prompt_tokens", "completion_tokens")


@dataclass
class RowBatch:
    table: Table
    options: RowOptions
    summary: InputSummary
    journal: RowJournal
    sizer: Sizer
    forget: Callable[[Iterable[str]], None]
    """Takes the outcomes of these jobs out of a shared Redis."""

    def __post_init__(self) -> None:
        self.journal.settle()
        self._had_input = "input" in self.journal.optional_fields

    @property
    def unrecorded(self) -> int:
        return self.summary.count - self.journal.count_up_to(self.summary.last_line)

    def work(self) -> Iterator[WorkItem | Result]:
        records = takewhile(lambda record: record.line <= self.summary.last_line, self.table.records())
        for row in read_rows(records, self.options, self.summary.types, self.journal):
            if row.problem:
                yield result_of(row, error=failure(*row.problem))
            else:
                yield RowItem(row, self.journal.job_id(row.line), self.sizer, self.options)

    def drop_failed(self) -> None:
        """Take out the failed rows. The input may have been mended, as long as every answered row is as it was."""
        journal, is_mended = self.journal, self.journal.has_other_digests

        def is_dropped(result: Result) -> bool:
            return has_failed(result) and (is_mended or result["line"] <= self.summary.last_line)

        def kept() -> Iterator[Result]:
            rows = self._rows() if is_mended else iter(())
            for result, row in _paired((each for each in journal.in_order() if not is_dropped(each)), rows):
                if is_mended and (row is None or result.get("row_digest") != row.digest):
                    raise InputError(
                        f"{journal.path} has an answer for the row {result['custom_id'][:80]!r}, and that row has "
                        "moved or changed since, or the flags have. Mend only failed rows, each on the line that it "
                        "had, or choose another output."
                    )
                if row and row.problem and row.problem[0] == "duplicate_custom_id":
                    raise InputError(f"{self.table.name}, {row.problem[1]}")
                yield result

        if is_mended or any(map(is_dropped, journal.in_order())):
            self._forget(result["line"] for result in journal.in_order() if is_dropped(result))
            journal.rewrite(kept())

    def reopen_outgrown(self) -> None:
        """Ask again for the answers that were cut off at a lower limit than their rows have now."""
        if self.journal.cut_off:
            cut = (result for result in self.journal.in_order() if cut_off_at(result) is not None)
            pairs = _paired(cut, self._rows())
            last = self.summary.last_line
            self.journal.reopen(
                row.line
                for result, row in pairs
                if row and row.body and row.line <= last and _has_more_room(result, row)
            )

    def finish(self, output: Output, *, ordered: bool, keeps_columns: bool) -> None:
        """Write the output. It keeps the columns that it had, whatever the flags are this time."""
        self.journal.settle()
        if output.is_table:
            self._write_table(output, keeps_columns)
            return
        if keeps_columns or self._had_input:
            pairs = _paired(self.journal.in_order(), self.table.records())
            self.journal.rewrite(result | {"input": record and record.fields} for result, record in pairs)
        elif ordered or output.is_array:
            self.journal.rewrite(self.journal.in_order())
        if output.is_array:
            output.write_array()

    def _rows(self) -> Iterator[Row]:
        return read_rows(self.table.records(), self.options, self.summary.types)

    def _forget(self, lines: Iterable[int]) -> None:
        attempts = range(self.options.attempts + 1)
        self.forget(id_of_attempt(self.journal.job_id(line), attempt) for line in lines for attempt in attempts)

    def _write_table(self, output: Output, keeps_columns: bool) -> None:
        earlier = output.earlier_columns() or ["custom_id"]
        kept = self.summary.columns if keeps_columns or earlier[0] != "custom_id" else []
        present = {*self.journal.optional_fields, *earlier[earlier.index("custom_id") :]}
        extras = [name for name in ("reasoning", "tool_calls") if name in present]
        fields = self.options.schema.fields if self.options.schema else []
        own = [
            "custom_id",
            "answer",
            *(f"answer.{name}" for name in fields),
            "error",
            "finish_reason",
            *_TOKENS,
            *extras,
        ]
        records = self.table.records_for_parquet if output.suffix == ".parquet" else self.table.records

        def rows() -> Iterator[list[Any]]:
            for result, record in _paired(self.journal.in_order(), records() if kept else iter(())):
                answer, error = result.get("answer"), result["error"]
                whole = as_text(answer) if fields and answer is not None else answer
                yield [
                    *(record and record.fields.get(name) for name in kept),
                    *(result["custom_id"], whole, *_spread(answer, fields), error and error["message"]),
                    "length" if cut_off_at(result) is not None else next(iter(finish_reasons(result)), None),
                    *(in_reply(result, "usage", name) for name in _TOKENS),
                    *map(result.get, extras),
                ]

        output.write_table([*_apart_from(own, kept), *own], rows)


def _has_more_room(result: Result, row: Row) -> bool:
    if (limit := row.route.max_tokens(row.body or {})) is None:
        # A line of format 1 does not say whether it was a limit of the user's that cut it off.
        return "cut_off_at" in result
    return limit > (cut_off_at(result) or 0)


def _spread(answer: Any, fields: list[str]) -> list[Any]:
    """Return a value for each field's column. With several choices it is a list, with an item for each."""
    if isinstance(answer, list):
        return [list(values) for values in zip(*(fields_of(each, fields) for each in answer), strict=True)] or [
            None
        ] * len(fields)
    return fields_of(answer, fields)


def _paired(results: Iterable[Result], rows: Iterator[R]) -> Iterator[tuple[Result, R | None]]:
    """Pair each result with its record. Both come in the order of their lines."""
    row = next(rows, None)
    for result in results:
        while row and row.line < result["line"]:
            row = next(rows, None)
        yield result, row if row and row.line == result["line"] else None


def _apart_from(own: list[str], kept: list[str]) -> Iterator[str]:
    """Return the input's column names, renamed where they clash with ours. An input often has its own `answer`."""
    ours = set(map(plain_name, own))
    taken = ours | set(map(plain_name, kept))
    for name in kept:
        if plain_name(name) in ours:
            while plain_name(name) in taken:
                name = f"input.{name}"
        yield name
