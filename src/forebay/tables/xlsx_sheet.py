"""Reads one sheet of an Excel workbook as a table: chooses the sheet, finds its header, and yields its records."""

import csv
import io
import logging
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import dropwhile, islice

from forebay.errors import InputError
from forebay.files.source import Source
from forebay.tables import headers, xlsx
from forebay.tables.cells import Typed
from forebay.tables.headers import Header, Line
from forebay.tables.records import Layout, Record, is_among, plain_name

logger = logging.getLogger(__name__)

Row = tuple[int, list[str | None]]


class Sheet:
    """Reads one sheet. Parsing is slow and merged cells are listed last, so the rows go once into a temporary file."""

    def __init__(self, source: Source, layout: Layout) -> None:
        self._layout = layout = replace(layout, format="xlsx", delimiter=",")
        self._merged: list[xlsx.Merged] = []
        self._copy = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._copy.close)
        with xlsx.opened(source) as book:
            name = _chosen(book, source.name, layout)
            place = f"{source.name}, sheet {name!r}"
            self._header = headers.find_header(place, _head(book, name, layout), layout)
            if next(book.rows(name))[0] < self._header.line:
                logger.warning(
                    "The header is on line %d of %s. What is above it is left out.", self._header.line, place
                )
            self._count = self._store(row for row in book.rows(name, self._merged) if row[0] > self._header.line)
        self._merged.sort(key=lambda each: each.first_row)
        self._needed = {plain_name(name) for name in (*layout.required, *layout.optional)}

    def __call__(self) -> Iterator[Record]:
        count = 0
        # Names that are merged downwards make the rows under them a part of the header.
        header_end = max((each.last_row for each in self._merged if each.first_row == self._header.line), default=0)
        for number, cells in dropwhile(lambda row: row[0] <= header_end, self._filled_down()):
            is_header = {plain_name(cell) for cell in cells if cell and len(cell) < 200} == self._header.plain_names
            if any(cell and cell.strip() for cell in cells) and not (is_header and len(self._header.plain_names) > 1):
                count += 1
                fields = _fields(self._header, cells)
                yield Record(number, f"line {number}", f"row-{count}", fields, self._problem(fields))

    def _problem(self, fields: dict[str, str | None]) -> str | None:
        for name, cell in fields.items():
            is_unknown = isinstance(cell, Typed) and isinstance(cell.value, xlsx.Unknown)
            if is_unknown and (self._layout.needs_all or self._layout.takes_any or is_among(name, self._needed)):
                return f"{name!r} holds {cell.value.reason}"  # type: ignore[union-attr]
        return None

    def _store(self, rows: Iterable[Row]) -> int:
        count = 0
        try:
            for row in rows:
                pickle.dump(row, self._copy)
                count += 1
            self._copy.flush()
        except OSError as error:
            raise InputError(f"Cannot write to the folder that TMPDIR names: {error.strerror}") from None
        return count

    def _filled_down(self) -> Iterator[Row]:
        """Yield the rows. A cell that is merged over several shows its value in each."""
        offset = 0
        ranges = iter(self._merged)
        coming = next(ranges, None)
        shown: dict[int, tuple[int, str | None]] = {}
        for _ in range(self._count):
            self._copy.seek(offset)
            number, cells = pickle.load(self._copy)
            offset = self._copy.tell()
            while coming and coming.first_row <= number:
                if coming.first_row == number and coming.column < len(cells):
                    shown[coming.column] = coming.last_row, cells[coming.column]
                coming = next(ranges, None)
            shown = {column: each for column, each in shown.items() if each[0] >= number}
            for column, (_, value) in shown.items():
                cells += [None] * (column + 1 - len(cells))
                cells[column] = value
            yield number, cells


def _chosen(book: xlsx.Book, place: str, layout: Layout) -> str:
    """Return the sheet that was named, or else the only one that has the columns needed."""
    if layout.sheet is not None:
        names = list(book.is_visible)
        by_number = {str(number): name for number, name in enumerate(names, 1)}
        by_name = {plain_name(name): name for name in names}
        if name := layout.sheet if layout.sheet in names else (by_number | by_name).get(plain_name(layout.sheet)):
            return name
        raise InputError(f"{place} has no sheet {layout.sheet!r}. It has {', '.join(map(repr, names))}.")
    heads = {name: _head(book, name, layout) for name, is_visible in book.is_visible.items() if is_visible}
    filled = [name for name, head in heads.items() if head]
    # A note on another sheet may well mention a column, but has no rows under that.
    fitting = [
        name for name in filled if any(each.line < heads[name][-1][0] for each in headers.fitting(heads[name], layout))
    ]
    if len(fitting) > 1:
        raise InputError(f"{place}: the sheets {', '.join(map(repr, fitting))} each have the columns. Pass --sheet.")
    if not filled:
        raise InputError(f"{place} has no rows")
    return (fitting or filled)[0]


def _head(book: xlsx.Book, sheet: str, layout: Layout) -> list[Line]:
    """Return the first rows as a spreadsheet saves them in CSV, so that a header is found as it is there."""
    first = layout.header_line or 1
    below = (row for row in book.rows(sheet) if row[0] >= first)
    rows = list(islice(below, headers.SEARCHED_LINES))
    width = max((len(cells) for _, cells in rows), default=0)
    return [(number, _as_csv(cells + [None] * (width - len(cells)))) for number, cells in rows]


def _as_csv(cells: list[str | None]) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(cell and cell[:1000] for cell in cells)
    return line.getvalue().removesuffix("\r\n") + "\n"


def _fields(header: Header, cells: list[str | None]) -> dict[str, str | None]:
    fields: dict[str, str | None] = {}
    last, part = "", 0
    for index in range(max(len(cells), len(header.cells))):
        cell = cells[index] if index < len(cells) else None
        name = header.names[index] if index < len(header.cells) else f"column_{index + 1}"
        if name == xlsx.continuation_of(last, part + 1):
            part += 1
            fields[last] = (fields.get(last) or "") + cell if cell else fields.get(last)
        elif cell or (index < len(header.cells) and header.cells[index]):
            last, part = name, 0
            fields[name] = cell
    return fields
