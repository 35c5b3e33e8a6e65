"""Writing an Excel workbook. Text is stored as text, so no cell can become a formula."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from typing import IO, Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from forebay.errors import InputError
from forebay.strict_json import ExactNumber
from forebay.tables.cells import Typed, as_json, as_text
from forebay.tables.xlsx import MOST_COLUMNS, MOST_ROWS, continuation_of

_LONGEST_CELL = 32_767
"""The limit on a cell in UTF-16 units. Excel takes a file with a longer one for damaged."""
_MOST_DIGITS = 15
_FIRST_DAY = "1900-03-01"
_NOT_FOR_XML = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")


def write_xlsx(file: IO[bytes], columns: Sequence[str], rows: Callable[[], Iterator[Sequence[Any]]]) -> None:
    """Write the rows. A text that is too long for a cell goes on in further columns."""
    widths, count = [1] * len(columns), 0
    for row in rows():
        widths = [max(width, len(_parts(_text(value)))) for width, value in zip(widths, row, strict=True)]
        count += 1
    if count >= MOST_ROWS or sum(widths) > MOST_COLUMNS:
        raise InputError(f"A sheet holds {MOST_ROWS - 1:,} rows of {MOST_COLUMNS:,} cells, and the results are more")
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("Results")
    sheet.freeze_panes = "A2"
    named = zip(columns, widths, strict=True)
    sheet.append([_text_cell(sheet, continuation_of(name, part)) for name, width in named for part in range(width)])
    for row in rows():
        sheet.append([cell for value, width in zip(row, widths, strict=True) for cell in _cells(sheet, value, width)])
    workbook.save(file)


def _cells(sheet: Any, value: Any, width: int) -> list[Any]:
    if (cell := _typed_cell(sheet, value)) is not None:
        cells = [cell]
    else:
        cells = [_text_cell(sheet, part) for part in _parts(_text(value))]
    return cells + [None] * (width - len(cells))


def _typed_cell(sheet: Any, given: Any) -> Any:
    """Return a value as a number or a date, or None if Excel would change it: it has 15 digits, and no day before
    1900."""
    value = given.value if isinstance(given, Typed) else given
    if isinstance(value, bool | time | timedelta) or (isinstance(value, date) and str(value) >= _FIRST_DAY):
        return value
    if not isinstance(value, int | float | Decimal):
        return None
    if type(value) is float:
        return value if math.isfinite(value) else None
    exact = Decimal(str(value))
    if len(exact.as_tuple().digits) > _MOST_DIGITS or abs(exact.adjusted()) > 300:
        return None
    cell = WriteOnlyCell(sheet, value if isinstance(value, int) else float(value))
    whole, point, fraction = str(given).removeprefix("-").removesuffix("%").partition(".")
    if (whole + fraction).isdecimal() and (isinstance(given, Typed | ExactNumber) or len(whole) > 11):
        # General would show 19.90 as 19.9, 007 as 7, and a long id with an exponent.
        padding = "0" * (len(whole) if whole.startswith("0") else 1)
        cell.number_format = padding + point + "0" * len(fraction) + "%" * str(given).endswith("%")
    return cell


def _text(value: Any) -> str:
    return as_text(as_json(value) if isinstance(value, list | dict) else value)


def _parts(text: str) -> list[str]:
    # An escape takes seven characters, and a character may take two units.
    if len(text) <= _LONGEST_CELL // 7 or _units(_escaped(text)) <= _LONGEST_CELL:
        return [text] if text else []
    parts, start = [], 0
    while start < len(text):
        size = _LONGEST_CELL
        while (units := _units(_escaped(text[start : start + size]))) > _LONGEST_CELL:
            size = size * _LONGEST_CELL // units
        parts.append(text[start : start + size])
        start += size
    return parts


def _units(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2


def _escaped(text: str) -> str:
    return _NOT_FOR_XML.sub(lambda found: f"_x{ord(found[0]):04X}_", text)


def _text_cell(sheet: Any, text: str) -> Any:
    cell = WriteOnlyCell(sheet, _escaped(text))
    cell.data_type = "s"
    return cell
