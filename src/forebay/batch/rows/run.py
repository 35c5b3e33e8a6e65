"""One run of a file of prompts, from what is left to do to the finished output."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, TypeVar

from forebay.admission.sizes import Sizer
from forebay.batch.items import Ended, Outcome, Request, failure
from forebay.batch.journal import SAVED_BY, Result
from forebay.batch.output import Output, fields_of
from forebay.batch.rows.audio_folder import AudioFolder
from forebay.batch.rows.cache import ReplyCache
from forebay.batch.rows.item import TOO_LONG, RowItem, id_of_attempt
from forebay.batch.rows.known_answers import KnownAnswers
from forebay.batch.rows.options import RowOptions
from forebay.batch.rows.requests import Row, read_rows
from forebay.batch.rows.reruns import Carried, carry_over, earlier_path
from forebay.batch.rows.results import (
    RowJournal,
    answer_of,
    cut_off_at,
    finish_reasons,
    has_failed,
    in_reply,
    result_of,
    usage_of,
)
from forebay.batch.rows.summary import InputSummary
from forebay.files.atomic import writing_errors
from forebay.tables.cells import as_text
from forebay.tables.reading import Table
from forebay.tables.records import Record, plain_name

R = TypeVar("R", Record, Row)

_TOKENS = ("prompt_tokens", "completion_tokens")


@dataclass
class RowBatch:
    table: Table | AudioFolder
    options: RowOptions
    summary: InputSummary
    journal: RowJournal
    sizer: Sizer
    forget: Callable[[Iterable[str]], None]
    """Takes the outcomes of these jobs out of a shared Redis."""

    def __post_init__(self) -> None:
        self._had_input = "input" in self.journal.optional_fields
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

    def work(self) -> Iterator[Ended]:
        records = takewhile(lambda record: record.line <= self.summary.last_line, self.table.records())
        with KnownAnswers.of(self.journal) as known:
            for row in read_rows(records, self.options, self.summary.types, self.journal):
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
                answer, error = answer_of(result), result["error"]
                whole = as_text(answer) if fields and answer is not None else answer
                yield [
                    *(record and record.fields.get(name) for name in kept),
                    *(result["custom_id"], whole, *_spread(answer, fields), error and error["message"]),
                    "length" if cut_off_at(result) is not None else next(iter(finish_reasons(result)), None),
                    *(used[:2] if any(used := usage_of(result)) else (None, None)),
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
