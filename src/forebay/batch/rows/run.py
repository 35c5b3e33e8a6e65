"""One run of a file of prompts, from what is left to do to the finished output."""

from collections.abc import Callable, Container, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, TypeVar

from forebay.admission.sizes import Sizer
from forebay.batch.items import Ended, Outcome, Request, failure
from forebay.batch.journal import SAVED_BY, Result
from forebay.batch.output import Output
from forebay.batch.rows.cache import ReplyCache
from forebay.batch.rows.columns import ResultColumns
from forebay.batch.rows.decoding import with_decoded_pictures
from forebay.batch.rows.item import TOO_LONG, RowItem, id_of_attempt
from forebay.batch.rows.known_answers import KnownAnswers
from forebay.batch.rows.options import RowOptions
from forebay.batch.rows.requests import Row, read_rows
from forebay.batch.rows.reruns import Carried, carry_over, earlier_path
from forebay.batch.rows.results import RowJournal, cut_off_at, has_failed, in_reply, result_of
from forebay.batch.rows.summary import InputSummary
from forebay.files.atomic import writing_errors
from forebay.tables.cells import as_text
from forebay.tables.records import Input, Record
from forebay.tables.results import ANSWER, ID, INPUT, NAMED_AS, KeptColumns, as_table_row, is_results

R = TypeVar("R", Record, Row)


@dataclass
class RowBatch:
    table: Input
    options: RowOptions
    summary: InputSummary
    journal: RowJournal
    sizer: Sizer
    forget: Callable[[Iterable[str]], None]
    """Takes the outcomes of these jobs out of a shared Redis."""

    def __post_init__(self) -> None:
        self._had_input = INPUT in self.journal.optional_fields
        self._earlier_name = self.journal.answer_name
        self._cache: ReplyCache | None = None

    @property
    def unrecorded(self) -> int:
        return self.summary.count - self.journal.count_up_to(self.summary.last_line)

    def take_up(self, *, retries_failed: bool) -> Carried | None:
        """Make the journal fit the input, and say what that took if the input has changed."""
        journal, earlier, carried = self.journal, earlier_path(self.journal), None
        if journal.has_other_digests:
            carried = carry_over(journal, self._rows(), may_keep_none=not journal.answered)
        elif journal.is_new:
            # Whoever deletes an output wants new answers.
            with writing_errors(earlier):
                earlier.unlink(missing_ok=True)
        journal.settle()
        if retries_failed:
            self._drop(has_failed)
        elif self.options.truncates and journal.failed:
            self._drop(lambda result: (result["error"] or {}).get("code") == TOO_LONG)
        self._reopen_outgrown()
        return carried

    @contextmanager
    def using(self, cache: ReplyCache) -> Iterator[None]:
        with closing(cache):
            cache.note_taken(in_reply(result) for result in self.journal.in_order())
            self._cache = cache
            yield

    def work(self) -> Generator[Ended, None, None]:
        with KnownAnswers.of(self.journal) as known:
            for row in rows_to_send(self.table.records(), self.options, self.summary, self.journal):
                if row.problem:
                    yield result_of(row, error=failure(*row.problem))
                else:
                    yield known.result_for(row) or self._from_the_cache(row) or self._item_of(row)

    def restore(self, label: list[Any], request: Request | None) -> RowItem:
        return self._item_of(Row.of_label(label, request))

    def _item_of(self, row: Row) -> RowItem:
        on_answer = self._cache.put if self._cache else lambda *_: None
        return RowItem(row, self.journal.job_id(row.line), self.sizer, self.options, on_answer)

    def _from_the_cache(self, row: Row) -> Result | None:
        if not (reply := self._cache and self._cache.get(Request(row.route, row.body or {}))):
            return None
        item = replace(self._item_of(row), on_answer=lambda *_: None)
        # It is judged again, since a schema's own checks may have changed.
        result = item.end(Outcome(item.job_id, reply))
        return result | {SAVED_BY: "cache"} if isinstance(result, dict) and not result["error"] else None

    def _drop(self, is_to_run_again: Callable[[Result], bool]) -> None:
        journal = self.journal

        def is_dropped(result: Result) -> bool:
            return is_to_run_again(result) and result["line"] <= self.summary.last_line

        if any(map(is_dropped, journal.in_order())):
            self._forget(result["line"] for result in journal.in_order() if is_dropped(result))
            journal.rewrite(result for result in journal.in_order() if not is_dropped(result))

    def _reopen_outgrown(self) -> None:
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

    def finish(self, output: Output, name: str | None, *, ordered: bool, keeps_columns: bool) -> None:
        """Write the output, with `name` for its answers. It keeps the columns that it had, whatever the flags are."""
        if output.is_table:
            self._write_table(output, name or ANSWER, keeps_columns)
            return
        keeps_columns, name = keeps_columns or self._had_input, name or self._earlier_name
        if keeps_columns or name or ordered or output.is_array:
            pairs = _paired(self.journal.in_order(), self.table.whole_records() if keeps_columns else iter(()))
            self.journal.rewrite(
                _named(result, name) | ({INPUT: record and self._kept_in_a_line(record)} if keeps_columns else {})
                for result, record in pairs
            )
        if output.is_array:
            output.write_array()

    def _rows(self) -> Iterator[Row]:
        return read_rows(self.table.records(), self.options, self.summary.types)

    def _forget(self, lines: Iterable[int]) -> None:
        attempts = range(self.options.attempts + 1)
        self.forget(id_of_attempt(self.journal.job_id(line), attempt) for line in lines for attempt in attempts)

    def _kept_in_a_line(self, record: Record) -> dict[str, Any]:
        fields = as_table_row(record.fields)
        if not is_results(fields):
            return fields
        kept = KeptColumns(fields, (), replaces_id=self._replaces_id)
        return dict(zip(kept.names, kept.cells(fields), strict=True))

    @property
    def _replaces_id(self) -> bool:
        """Whether the output's ids are those of an earlier step, which so need no second column."""
        return ID in self.options.id_columns

    def _write_table(self, output: Output, name: str, keeps_columns: bool) -> None:
        earlier = output.earlier_columns() or [ID]
        own = ResultColumns(name, self.options.schema, {*self.journal.optional_fields, *earlier[earlier.index(ID) :]})
        columns = self.summary.columns if keeps_columns or earlier[0] != ID else []
        kept = KeptColumns(columns, [ID, *own.names], replaces_id=self._replaces_id)
        for_parquet = output.suffix == ".parquet" and not self.summary.has_result_lines

        def rows() -> Iterator[list[Any]]:
            records = self.table.whole_records(for_parquet=for_parquet) if columns else iter(())
            for result, record in _paired(self.journal.in_order(), records):
                answer, *others = own.cells(result)
                whole = as_text(answer) if own.fields and answer is not None else answer
                yield [*kept.cells(as_table_row(record.fields) if record else {}), result[ID], whole, *others]

        metadata = self.table.parquet_metadata() if for_parquet and columns and kept.is_unchanged else {}
        output.write_table([*kept.names, ID, *own.names], rows, metadata)


def rows_to_send(
    records: Iterable[Record], options: RowOptions, summary: InputSummary, done: Container[int] = ()
) -> Iterator[Row]:
    """Yield the rows within the limit that are not done, each with its whole request or with its problem."""
    within = takewhile(lambda record: record.line <= summary.last_line, records)
    rows = read_rows(within, options, summary.types, done)
    return with_decoded_pictures(rows, options.max_pixels) if options.images else rows


def _named(result: Result, name: str | None) -> Result:
    """Return a line with its answer under that name too. It keeps `answer`, by which a run resumes."""
    line = {field: value for field, value in result.items() if field not in (NAMED_AS, result.get(NAMED_AS))}
    return line if name in (None, ANSWER) else line | {NAMED_AS: name, str(name): result.get(ANSWER)}


def _has_more_room(result: Result, row: Row) -> bool:
    if (limit := row.route.max_tokens(row.body or {})) is None:
        # A line of format 1 does not say whether it was a limit of the user's that cut it off.
        return "cut_off_at" in result
    return limit > (cut_off_at(result) or 0)


def _paired(results: Iterable[Result], rows: Iterator[R]) -> Iterator[tuple[Result, R | None]]:
    """Pair each result with its record. Both come in the order of their lines."""
    row = next(rows, None)
    for result in results:
        while row and row.line < result["line"]:
            row = next(rows, None)
        yield result, row if row and row.line == result["line"] else None
