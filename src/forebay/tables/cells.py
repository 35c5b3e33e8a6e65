"""A cell's value as text and as JSON, and the apostrophe that keeps a spreadsheet from running it as a formula."""

import base64
import math
import re
from collections.abc import Collection
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Self

from forebay.strict_json import ExactNumber, dumps_as_written

# A cell that has apostrophes of its own there gets one more, so that reading can always take one off.
_FORMULA = re.compile(r"'*+([\t\r]|\s*+[=+\-@\uff1d\uff0b\uff0d\uff20])")
_NUMBER = re.compile(r"-\d++([.,]\d++)?")


class Typed(str):
    """A cell as it prints, from a file that also knows its type: a number in a sheet, or a date in Parquet."""

    __slots__ = ("value",)
    value: Any

    def __new__(cls, text: str, value: Any) -> Self:
        cell = super().__new__(cls, text)
        cell.value = value
        return cell

    def __getnewargs__(self) -> tuple[str, Any]:  # type: ignore[override]
        return str(self), self.value


class Vector(list[float]):
    """An embedding. It is stored with the precision of float32, which is all that a model gives."""

    def as_json(self) -> str:
        return f"[{(', %.9g' * len(self) % tuple(self))[2:]}]"


def cell_of(value: Any, *, keeps_nulls: bool = False) -> Any:
    """Return a value of Python's as one that JSON has. A struct has every field that any row has, so nulls go."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        # Which is how pandas stores an empty cell.
        return None if math.isnan(value) else value
    if isinstance(value, dict):
        items = ((key, item) for key, item in value.items() if keeps_nulls or item is not None)
        return {key: cell_of(item, keeps_nulls=keeps_nulls) for key, item in items}
    if isinstance(value, list | tuple):
        return [cell_of(item, keeps_nulls=keeps_nulls) for item in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return Typed(base64.b64encode(value).decode(), value)
    if isinstance(value, Decimal):
        return Typed(format(value, "f"), value)
    is_local_time = isinstance(value, datetime) and value.tzinfo is None
    return Typed(str(value), value) if type(value) is date or is_local_time else str(value)


def as_text(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool | list | dict):
        return dumps_as_written(value, ensure_ascii=False)
    return str(value)


def as_json(value: Any) -> Any:
    """Return the value with each typed cell as JSON's own number or boolean, where it is one."""
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_json(item) for item in value]
    if isinstance(value, Typed) and isinstance(value.value, Decimal):
        return ExactNumber(format(value.value, "f"))
    return value.value if isinstance(value, Typed) and isinstance(value.value, int) else value


def guarded(text: str) -> str:
    return f"'{text}" if _needs_guard(text) else text


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_guard(cell[1:]) else cell


def is_own_header(names: Collection[str]) -> bool:
    """Return whether these are the columns of a table that `forebay run` or `forebay extract` wrote."""
    stems = {name.partition(".")[0] for name in names}
    is_of_rows = {"custom_id", "error"} <= stems and not stems.isdisjoint(("answer", "completion_tokens"))
    return is_of_rows or {"file", "data", "error"} <= stems


def _needs_guard(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)
