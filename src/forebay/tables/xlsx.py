"""The rows of an Excel workbook, in flat memory.

openpyxl's own read-only mode keeps every shared string, and a little of every row. So its parsers are called on one
element at a time, and the strings wait on disk.
"""

import re
import sqlite3
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, NamedTuple
from xml.etree.ElementTree import Element, XMLPullParser

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils import range_boundaries
from openpyxl.worksheet._reader import WorkSheetParser
from openpyxl.xml.constants import ARC_STYLE, SHARED_STRINGS, SHEET_MAIN_NS

from forebay.errors import InputError
from forebay.files.scratch import scratch_table
from forebay.files.source import Source
from forebay.files.text import LONGEST_LINE
from forebay.tables.cells import Typed

MOST_ROWS = 1_048_576
MOST_COLUMNS = 16_384

_ROW, _MERGED, _STRING, _TEXT, _RUN, _FORMULA = (
    f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("row", "mergeCell", "si", "t", "r", "f")
)
_PIECE = 2**16
_ESCAPE = re.compile(r"_x([0-9A-Fa-f]{4})_")
_LITERALS = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].')
_DIGITS = re.compile(r"([0#,]*)(?:\.(0*)#*)?(%?)")
_DIGIT_GROUPS = re.compile(r"0+([- ]0+)+")


class Unknown(NamedTuple):
    """Stands for the value of a cell that has none to give."""

    reason: str


class Merged(NamedTuple):
    column: int
    """The column's number, counted from 0."""
    first_row: int
    last_row: int


class Book:
    """An open workbook. Rows count from 1, and an empty cell is None."""

    def __init__(self, name: str, file: IO[bytes], strings: sqlite3.Connection) -> None:
        self._name, self._strings = name, strings
        reader = ExcelReader(file, read_only=True, keep_links=False)
        self._archive = reader.archive
        for part in self._archive.infolist():
            is_read_whole = part.filename.endswith((ARC_STYLE, "workbook.xml", ".rels", "[Content_Types].xml"))
            if is_read_whole and part.file_size > LONGEST_LINE:
                raise self._too_large(part.filename)
        reader.read_manifest()
        reader.read_workbook()
        self._workbook = reader.wb
        apply_stylesheet(self._archive, self._workbook)
        sheets = [(sheet, link) for sheet, link in reader.parser.find_sheets() if link.Type.endswith("/worksheet")]
        self._parts = {sheet.name: link.target for sheet, link in sheets}
        self.is_visible: dict[str, bool] = {sheet.name: sheet.state == "visible" for sheet, _ in sheets}
        if shared := reader.package.find(SHARED_STRINGS):
            texts = map(_text_in, self._elements(shared.PartName[1:], _STRING))
            strings.executemany("INSERT INTO scratch VALUES (?, ?)", enumerate(texts))

    def __getitem__(self, index: int) -> str:
        """Return a shared string. This is how openpyxl's parser asks for one."""
        text: str = self._strings.execute("SELECT value FROM scratch WHERE key = ?", (index,)).fetchone()[0]
        return text

    def rows(self, sheet: str, merged: list[Merged] | None = None) -> Iterator[tuple[int, list[str | None]]]:
        """Yield the rows that hold something. `merged` is filled after the last, where the file lists those ranges."""
        book = self._workbook
        parser = WorkSheetParser(None, self, True, book.epoch, book._date_formats, book._timedelta_formats)
        last = 0
        for element in self._elements(self._parts[sheet], _ROW, _MERGED):
            if element.tag == _MERGED:
                left, top, _, bottom = range_boundaries(element.get("ref"))
                if merged is not None and bottom > top:
                    merged.append(Merged(left - 1, top, bottom))
                continue
            # It warns of a date that is out of range, which it also makes an error cell.
            with warnings.catch_warnings(action="ignore"):
                number, cells = parser.parse_row(element)
            parser.row_dimensions.clear()
            if not last < number <= MOST_ROWS:
                raise ValueError(f"row {number} is out of order")
            last = number
            values = {
                cell["column"]: value
                for cell, raw in zip(cells, element, strict=True)
                if (value := self._value(cell, raw))
            }
            if max(values, default=0) > MOST_COLUMNS:
                raise ValueError(f"row {number} has over {MOST_COLUMNS:,} columns")
            if values:
                yield number, [values.get(column) for column in range(1, max(values) + 1)]

    def _value(self, cell: dict[str, Any], raw: Element) -> str | None:
        value = cell["value"]
        if value is None:
            if (formula := raw.find(_FORMULA)) is None or (raw.get("t") == "str" and len(raw) > 1):
                return None
            return Typed(f"={formula.text or ''}", Unknown("a formula with no value. Open and save the workbook"))
        if cell["data_type"] == "e":
            return Typed(value, Unknown(f"the error {value[:20]}"))
        if isinstance(value, str):
            return _unescaped(value)
        if isinstance(value, bool):
            return Typed(str(value).upper(), value)
        number_format = self._format_of(cell["style_id"] or 0)
        if isinstance(value, int | float):
            return _number(value, number_format)
        if (
            isinstance(value, datetime)
            and value.time() == time()
            and "h" not in _LITERALS.sub("", number_format.lower())
        ):
            value = value.date()
        return Typed(_duration(value) if isinstance(value, timedelta) else str(value), value)

    def _format_of(self, style: int) -> str:
        styles = self._workbook._cell_styles
        number = styles[style].numFmtId if style < len(styles) else 0
        if number < BUILTIN_FORMATS_MAX_SIZE:
            return str(BUILTIN_FORMATS.get(number, "General"))
        return str(self._workbook._number_formats[number - BUILTIN_FORMATS_MAX_SIZE])

    def _elements(self, part: str, *tags: str) -> Iterator[Element]:
        """Yield each element with one of the tags, and keep none that has ended."""
        parser: Any = XMLPullParser(("start", "end"))
        parents: list[Element] = []
        inside = size = 0
        with self._archive.open(part) as file:
            while piece := file.read(_PIECE):
                if (size := size + len(piece)) > LONGEST_LINE + _PIECE:
                    raise self._too_large(f"a row in {part}")
                parser.feed(piece)
                for event, element in parser.read_events():
                    if event == "start":
                        parents.append(element)
                        inside += element.tag in tags
                        continue
                    parents.pop()
                    if element.tag in tags:
                        inside -= 1
                        yield element
                    if parents and not inside:
                        parents[-1].remove(element)
                        size = 0
        parser.close()

    def _too_large(self, what: str) -> InputError:
        return InputError(f"{self._name}: {what} is larger than {LONGEST_LINE:,} bytes")


@contextmanager
def opened(source: Source) -> Iterator[Book]:
    """Open a workbook. It raises InputError, also for damage that shows only while the rows are read."""
    with source.opened() as file, scratch_table() as strings:
        try:
            with warnings.catch_warnings(action="ignore"):
                book = Book(source.name, file, strings)
            yield book
        except (InputError, sqlite3.OperationalError):
            raise
        except Exception as error:
            # Damaged XML in a damaged archive raises errors of every kind.
            reason = str(error).partition("\n")[0][:200] or type(error).__name__
            raise InputError(
                f"{source.name} is not an Excel workbook that can be read, or is cut short: {reason}"
            ) from None


def first_row_of(path: Path) -> list[str]:
    with opened(Source(path)) as book, closing(book.rows(next(iter(book.is_visible)))) as rows:  # type: ignore[type-var]
        return [cell or "" for cell in next(rows)[1]]


def continuation_of(name: str, part: int) -> str:
    """Return the name of the column that holds that part, from 0, of texts that are too long for one cell."""
    return f"{name} (continued {part + 1})" if part else name


def _text_in(string: Element) -> str:
    """Leave out the phonetic guides that Japanese text has beside its runs."""
    return "".join(
        (part.text if part.tag == _TEXT else part.findtext(_TEXT)) or "" for part in string if part.tag in (_TEXT, _RUN)
    )


def _unescaped(text: str) -> str:
    if "_x" not in text:
        return text
    units = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), text)
    return units.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")


def _duration(span: timedelta) -> str:
    minutes, seconds = divmod(round(abs(span.total_seconds())), 60)
    return f"{'-' * (span < timedelta())}{minutes // 60}:{minutes % 60:02}:{seconds:02}"


@lru_cache(maxsize=256)
def _words_around(number_format: str) -> tuple[str, str]:
    """Return the texts that the format shows before and after the digits, as in INV-0007 and 12 kg."""
    sides, side = ["", ""], 0
    for quoted, escaped, other in re.findall(r'"([^"]*)"|\\(.)|\[[^\]]*\]|[_*].|(.)', number_format.partition(";")[0]):
        side |= other in ("0", "#", "G")
        sides[side] += quoted + escaped + other * (other in " -")
    before, after = (words if re.search(r"[^\W\d]|%", words) else "" for words in sides)
    return before.lstrip(), after.rstrip()


def _number(value: float, number_format: str) -> str:
    """Return the number with the zeros that its format shows, and never rounded to it."""
    exact = Decimal(value if isinstance(value, int) else f"{value:.15g}")
    least_whole, least_fraction, percent, groups = _digits_of(number_format)
    whole, _, fraction = format(abs(exact.scaleb(2) if percent else exact), "f").partition(".")
    whole, fraction = whole.zfill(least_whole), fraction.rstrip("0").ljust(least_fraction, "0")
    text = "-" * (exact < 0) + whole + (fraction and f".{fraction}")
    if groups and len(text) == least_whole and text.isdecimal():
        digits = iter(text)
        return "".join(next(digits) if mark == "0" else mark for mark in groups)
    before, after = _words_around(number_format)
    return Typed(before + text + percent + after, exact if percent else Decimal(text) if fraction else int(exact))


@lru_cache(maxsize=256)
def _digits_of(number_format: str) -> tuple[int, int, str, str]:
    """Return the least digits before and after the point, the percent sign, and a pattern such as 000-00-0000."""
    first = number_format.partition(";")[0]
    if _DIGIT_GROUPS.fullmatch(groups := first.replace("\\", "").replace('"', "")):
        return groups.count("0"), 0, "", groups
    found = _DIGITS.fullmatch(re.sub(r"[^\w#,.%]", "", _LITERALS.sub("", first)))
    return (found[1].count("0"), len(found[2] or ""), found[3], "") if found else (0, 0, "", "")
