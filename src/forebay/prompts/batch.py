"""One run of a file of prompts, from what is left to do to the finished output."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, TypeVar

from forebay.admission.sizes import Sizer
from forebay.batches.errands import Errand, failure
from forebay.batches.journal import Result
from forebay.batches.output import Output, fields_of
from forebay.errors import InputError
from forebay.prompts.recipe import Recipe
from forebay.prompts.results import RowErrand, RowJournal, in_reply, result_of
from forebay.prompts.rows import Row, read_rows
from forebay.prompts.survey import Survey
from forebay.tables.reading import Table
from forebay.tables.records import Record, plain_name

R = TypeVar("R", Record, Row)

_OF_THE_REPLY: dict[str, tuple[str | int, ...]] = {
    "finish_reason": ("choices", 0, "finish_reason"),
    "prompt_tokens": ("usage", "prompt_tokens"),
    "completion_tokens": ("usage", "completion_tokens"),
}


@dataclass
class RowBatch:
    table: Table
    recipe: Recipe
    survey: Survey
    journal: RowJournal
    sizer: Sizer

    @property
    def remaining(self) -> int:
        return self.survey.count - self.journal.count_up_to(self.survey.last_line)

    def work(self) -> Iterator[Errand | Result]:
        records = takewhile(lambda record: record.line <= self.survey.last_line, self.table.records())
        for row in read_rows(records, self.recipe, self.journal):
            if row.problem:
                yield result_of(row, error=failure(*row.problem))
            else:
                yield RowErrand(row, self.journal.job_id(row.line), self.sizer, self.recipe.schema)

    def drop_failed(self, forget: Callable[[Iterable[str]], None]) -> None:
        """The input may have been mended since, as long as every row that has an answer is as it was."""
        journal, is_mended = self.journal, self.journal.has_other_digests

        def is_dropped(result: Result) -> bool:
            return result["error"] is not None and (is_mended or result["line"] <= self.survey.last_line)

        def kept() -> Iterator[Result]:
            rows = read_rows(self.table.records(), self.recipe) if is_mended else iter(())
            for result, row in _paired((each for each in journal.in_order() if not is_dropped(each)), rows):
                if row and row.problem and result.get("row_digest") == row.digest:
                    raise InputError(f"{self.table.name}, {row.problem[1]}")
                if is_mended and (row is None or result.get("row_digest") != row.digest):
                    raise InputError(
                        f"{journal.path} has an answer for the row {result['custom_id'][:80]!r}, and that row has "
                        "moved or changed since, or the flags have. Mend only failed rows, each on the line that it "
                        "had, or choose another output."
                    )
                yield result

        if journal.failed or is_mended:
            forget(journal.job_id(result["line"]) for result in journal.in_order() if is_dropped(result))
            journal.rewrite(kept())

    def finish(self, output: Output, *, ordered: bool, keeps_columns: bool) -> None:
        if output.is_table:
            self._write_table(output, self.survey.columns if keeps_columns else [])
        elif keeps_columns:
            pairs = _paired(self.journal.in_order(), self.table.records())
            self.journal.rewrite(result | {"input": record and record.fields} for result, record in pairs)
        elif ordered:
            self.journal.rewrite(self.journal.in_order())

    def _write_table(self, output: Output, kept: list[str]) -> None:
        fields = self.recipe.schema.fields if self.recipe.schema else []
        own = ["custom_id", "answer", *(f"answer.{name}" for name in fields), "error", *_OF_THE_REPLY]

        def rows() -> Iterator[list[Any]]:
            for result, record in _paired(self.journal.in_order(), self.table.records() if kept else iter(())):
                answer, error = result.get("answer"), result["error"]
                yield [
                    *(record and record.fields.get(name) for name in kept),
                    *(result["custom_id"], answer, *fields_of(answer, fields), error and error["message"]),
                    *(in_reply(result, *path) for path in _OF_THE_REPLY.values()),
                ]

        output.write_table([*_apart_from(own, kept), *own], rows)


def _paired(results: Iterable[Result], rows: Iterator[R]) -> Iterator[tuple[Result, R | None]]:
    """Both come in the order of their lines."""
    row = next(rows, None)
    for result in results:
        while row and row.line < result["line"]:
            row = next(rows, None)
        yield result, row if row and row.line == result["line"] else None


def _apart_from(own: list[str], kept: list[str]) -> Iterator[str]:
    """An input often has a column `answer` of its own."""
    ours = set(map(plain_name, own))
    taken = ours | set(map(plain_name, kept))
    for name in kept:
        if plain_name(name) in ours:
            while plain_name(name) in taken:
                name = f"input.{name}"
        yield name
