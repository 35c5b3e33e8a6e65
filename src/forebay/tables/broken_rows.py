"""Telling a row that a line break without quotes has cut in two from rows that only leave out their last cells."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from forebay.tables.records import Record

_KEY = re.compile(r"\S*\d\S*( [\d:.]+)?")
"""This matches an id, a number or a time, which starts many a row and hardly any line of prose."""
_LETTER = re.compile(r"[^\W\d]")
_LONGEST_KEY = 200


class Split(NamedTuple):
    record: Record
    cells: list[str]
    width: int
    """The number of cells in its header."""
    starts_quoted: bool
    ends_quoted: bool


def starts_alike(first_cell: str, other: str) -> bool:
    is_counted = first_cell.strip().isdecimal()
    return (
        _is_key(first_cell)
        and _is_key(other)
        and not (is_counted and other.strip()[0].isdecimal() and _LETTER.search(other))
    )


def with_halves_failed(rows: Iterable[Split], advice: str) -> Iterator[Record]:
    """Yield each row's record. Both fail where two may be the halves of one, since either would be sent as whole."""
    last: Split | None = None
    start: Split | None = None
    ends_in_text = False
    for row in rows:
        if last and len(last.cells) >= last.width > 1:
            ends_in_text = ends_in_text or bool(_LETTER.search(last.cells[last.width - 1]))
        if last and start and _may_go_on(start, last, row, ends_in_text=ends_in_text):
            problem = (
                f"may be part of a row that a line break cuts in two, at lines {last.record.line} and "
                f"{row.record.line}. A cell with a line break in it needs quotes around it{advice}"
            )
            last, row = _failed(last, problem), _failed(row, problem)
            if not _is_key(start.cells[0]):
                start = row
        else:
            start = row
        if last:
            yield last.record
        last = row
    if last:
        yield last.record


def _may_go_on(start: Split, last: Split, row: Split, *, ends_in_text: bool) -> bool:
    """Return whether `row` may be the rest of `last`, which belongs to the row that began with `start`.

    `ends_in_text` says whether the last column has held any words so far.
    """
    if row.width == 1 or last.ends_quoted or row.starts_quoted:
        return False
    is_full = len(row.cells) >= row.width and not any(map(str.strip, row.cells[row.width :]))
    # Where a line of prose has the right number of commas, a space follows them.
    is_prose = is_full and row.cells[1].startswith(" ") and not any(cell.startswith(" ") for cell in start.cells[1:2])
    if is_full and not is_prose and len(last.cells) > 1:
        return False
    if len(last.cells) >= last.width and last.cells[-1].strip() and not ends_in_text:
        return False
    if _is_key(start.cells[0]):
        return bool(row.cells[0].strip()) and not starts_alike(start.cells[0], row.cells[0])
    if len(last.cells) == len(row.cells) > 1 and _is_named(last) and _is_named(row):
        return False
    return len(last.cells) + len(row.cells) - 1 <= row.width


def _is_named(row: Split) -> bool:
    """Return whether it has one word, and then some text. The rest of a cell seldom looks so, with no space between."""
    return len(row.cells[0].split()) == 1 and not row.cells[1].startswith(" ") and bool(_LETTER.search(row.cells[1]))


def _is_key(cell: str) -> bool:
    return len(cell) <= _LONGEST_KEY and bool(_KEY.fullmatch(cell.strip()))


def _failed(row: Split, problem: str) -> Split:
    return row if row.record.problem else row._replace(record=row.record.revised(problem=problem))
