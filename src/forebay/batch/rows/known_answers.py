"""Finds a row's answer in what its output has already, and so without a request."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from forebay.batch.items import Request
from forebay.batch.journal import SAVED_BY, Result
from forebay.batch.plan.twins import is_repeatable
from forebay.batch.rows.requests import Row
from forebay.batch.rows.results import RowJournal, cut_off_at, moved_to, usage_of
from forebay.files.atomic import writing_errors
from forebay.files.scratch import scratch_table


class KnownAnswers:
    """The answers that a journal had when a run started. It reads them only if a row may be the twin of one."""

    def __init__(self, journal: RowJournal, database: sqlite3.Connection, file: IO[bytes]) -> None:
        self._journal, self._database, self._file = journal, database, file
        self._is_indexed = self._is_empty = not journal.answered

    @classmethod
    @contextmanager
    def of(cls, journal: RowJournal) -> Iterator["KnownAnswers"]:
        with scratch_table() as database, writing_errors(journal.path), journal.path.open("rb") as file:
            yield cls(journal, database, file)

    def result_for(self, row: Row) -> Result | None:
        if self._is_empty or not is_repeatable(Request(row.route, row.body or {})):
            return None
        if not self._is_indexed:
            entries = (
                (str(result.get("request_digest")), at)
                for at, result in self._journal.with_offsets()
                if not result["error"]
            )
            self._database.executemany("INSERT OR IGNORE INTO scratch VALUES (?, ?)", entries)
            self._is_indexed = True
        found = self._database.execute("SELECT value FROM scratch WHERE key = ?", (row.request_digest,)).fetchone()
        if not found:
            return None
        self._file.seek(found[0])
        result = json.loads(self._file.readline())
        return moved_to(row, result) | {SAVED_BY: "twin"} if _fits_the_limit(result, row) else None


def _fits_the_limit(result: Result, row: Row) -> bool:
    """Return whether the row would get that answer under its own `max_tokens`, which may be another."""
    limit, tokens = row.route.max_tokens(row.body or {}), usage_of(result).output_tokens
    if cut_off_at(result) is not None:
        return cut_off_at(result) == limit
    return limit is None or 0 < tokens <= limit
