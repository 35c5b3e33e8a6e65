"""A cell in a template. It prints as it was written, and counts as a number or a boolean where it is one."""

import numbers
import operator
import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Any, Self

from forebay.batch.templates.column_types import ColumnType, is_missing, value_of
from forebay.files.source import names_a_file
from forebay.tables.cells import Typed

_NUMBER_LIKE = re.compile(r"\W{0,3}([A-Z]{3} ?)?\d[\d\s.,']{0,40}\W{0,2}([^\W\d]{1,8}\W?)?")
"""This also matches a number with a currency or a unit."""
_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)

_ENDING = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|heic|heif|avif)([?#]\S*)?$", re.IGNORECASE)
# One word, or from a root, or in a folder and too short for a sentence.
_PLACE = re.compile(r"\S+$|(~|\.\.?|[A-Za-z]:)?[/\\]|[^\s/\\]+[/\\][^\s,:?]*( [^\s,:?]+){0,3}$")
# A data URL, PNG, JPEG, GIF or WebP in base64, or bytes as Python prints them.
_CONTENT = re.compile(
    r"data:image/|(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/]{32}|(\{'bytes': )?b['\"](\\x89PNG|\\xff\\xd8)"
)
_LONGEST_PATH = 2048


class NotANumber(Exception):
    pass


def _arithmetic(operation: Callable[[Any, Any], Any], *, is_reflected: bool = False) -> Callable[["Cell", Any], Any]:
    def apply(cell: "Cell", other: Any) -> Any:
        if isinstance(other, Empty):
            return NotImplemented
        operands = cell.operands(other, operation)
        return operation(*(reversed(operands) if is_reflected else operands))

    return apply


class Cell(str):
    """A cell's text. Used as a number when it is none, it fails its row instead of giving a wrong result."""

    column: str
    value: int | float | bool | None
    column_type: ColumnType | None
    is_binary: bool

    def __new__(cls, text: str, column: str, column_type: ColumnType | None) -> Self:
        stored = text.value if isinstance(text, Typed) else None
        value = value_of(text, column_type) if column_type else None
        if isinstance(stored, int | Decimal):
            value = stored if isinstance(stored, int) else float(stored)
        cell: Self = str.__new__(cls if value is None or isinstance(value, bool) else Number, text)  # type: ignore[assignment]
        cell.column, cell.value, cell.column_type, cell.is_binary = (
            column,
            value,
            column_type,
            isinstance(stored, bytes),
        )
        return cell

    @property
    def number(self) -> int | float:
        if self.value is None:
            raise self._not_a_number()
        return self.value

    def operands(self, other: Any, operation: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
        """Return this cell and the other value, as numbers or else as the texts that they are."""
        if isinstance(other, Cell) and self._is_number_like and other._is_number_like:
            return self.number, other.number
        if operation in _ORDERS and isinstance(other, str) and isinstance(self, Number):
            # As in share > "6%".
            number = value_of(other, self.column_type or "point")
            return (str(self), str(other)) if number is None else (self.number, number)
        if isinstance(other, str | list) and operation is operator.mul:
            return self.number, str(other) if isinstance(other, str) else other
        if isinstance(other, str) or (operation is operator.mul and self.strip() and not self._is_number_like):
            return str(self), str(other) if isinstance(other, str) else other
        return self.number, other

    def converted(self, kind: type[int] | type[float], default: Any = None, base: int = 10) -> Any:
        """Return what the filters `int` and `float` give. Jinja's own give 0 for what they cannot read."""
        if self.value is not None and not (kind is int and self.endswith("%")):
            return kind(self.value)
        with suppress(ValueError):
            if not is_missing(self):
                return int(str(self), base) if kind is int and "." not in self else kind(float(str(self)))
        if _NUMBER_LIKE.fullmatch(self):
            # A default here would stand in for every row.
            raise NotANumber(f"{self._described}. Take out all but digits and a decimal point with | replace")
        if default is None:
            raise NotANumber(f"{self._described}, which is no number. With | {kind.__name__}(0) it counts as 0")
        return default

    @property
    def _is_number_like(self) -> bool:
        return self.value is not None or self.column_type is not None or bool(_NUMBER_LIKE.fullmatch(self))

    @property
    def _described(self) -> str:
        return f"{self.column!r} holds {self[:40]!r}" if self.strip() else f"{self.column!r} is empty"

    def _not_a_number(self) -> NotANumber:
        if not _NUMBER_LIKE.fullmatch(self):
            return NotANumber(f"{self._described}, which is no number")
        advice = "| float takes a point for that. Or compare it with a text in quotes, or join texts with ~"
        fault = "is stored as text, or is not all numbers with one decimal mark"
        return NotANumber(f"{self._described}, and that column {fault}. {advice}")

    def __bool__(self) -> bool:
        if self.value is not None:
            return bool(self.value)
        if self.column_type == "boolean" and not is_missing(self):
            raise self._not_a_boolean()
        if self.column_type == "mixed" and any(value_of(self, kind) == 0 for kind in ("point", "comma", "boolean")):
            raise self._not_a_boolean()
        return len(self) > 0 and not (self.column_type and is_missing(self))

    def _not_a_boolean(self) -> NotANumber:
        advice = "Compare it with a text in quotes"
        return NotANumber(f"{self._described}, and that column is not all booleans or all numbers. {advice}")

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Cell) and None not in (self.value, other.value):
            return self.value == other.value
        if not isinstance(other, int | float):
            return str(self) == (str(other) if isinstance(other, str) else other)
        if self.value is None and any(value_of(self, kind) == other for kind in ("point", "comma", "boolean")):
            raise self._not_a_boolean()
        return self.value == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __format__(self, spec: str) -> str:
        return format(self.number if spec[-1:] in tuple("deEfFgG%,") else str(self), spec)

    def __int__(self) -> int:
        return int(self.number)

    def __float__(self) -> float:
        return float(self.number)

    def __index__(self) -> int:
        return operator.index(self.number)  # type: ignore[arg-type]

    def __round__(self, digits: int | None = None) -> int | float:
        return round(self.number, digits)

    def __abs__(self) -> int | float:
        return abs(self.number)

    def __neg__(self) -> int | float:
        return -self.number

    def __pos__(self) -> int | float:
        return self.number

    __hash__ = str.__hash__
    __lt__, __le__, __gt__, __ge__ = map(_arithmetic, _ORDERS)
    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, is_reflected=True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, is_reflected=True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, is_reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, is_reflected=True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, is_reflected=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, is_reflected=True)
    __mod__ = _arithmetic(operator.mod)

    def __rmod__(self, other: Any) -> Any:
        return NotImplemented if isinstance(other, str) else other % self.number


@numbers.Number.register
class Number(Cell):
    def lower(self) -> str:
        """Keep the cell a number. Jinja's `max`, `min` and `sort` compare what this returns."""
        return self


def _never(cell: "Empty", other: Any) -> bool:
    return False


def _still_empty(cell: "Empty", *_: Any) -> Any:
    return cell


class Empty(Cell):
    """A cell with no value, in a condition. As in SQL and pandas, it is neither less nor more than anything."""

    def __bool__(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return other is None or (isinstance(other, str) and str(self) == str(other))

    def converted(self, kind: type[int] | type[float], default: Any = None, base: int = 10) -> Any:
        return self if default is None else default

    __hash__ = str.__hash__
    __lt__ = __le__ = __gt__ = __ge__ = _never
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __mod__ = __pow__ = __rpow__ = _still_empty
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __neg__ = __abs__ = _still_empty

    def __round__(self, digits: int | None = None) -> Any:
        return self


class Lookup(dict[Any, Any]):
    """A template's own dict, in which a cell finds its number or its text as a key."""

    def _key(self, key: Any) -> Any:
        is_by_value = isinstance(key, Cell) and key.value is not None and not super().__contains__(key)
        return key.value if is_by_value else key

    def __contains__(self, key: object) -> bool:
        return super().__contains__(self._key(key))

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(self._key(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(self._key(key), default)


def picture_in(value: Any) -> str | None:
    """Return words for the picture that the value is or holds. Sent its name or bytes, a model would make things up."""
    if isinstance(value, dict) and "bytes" in value and value.keys() <= {"bytes", "path"}:
        return "a dataset's image"
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return next(filter(None, map(picture_in, parts)), None)
    if not isinstance(value, str):
        return None
    if getattr(value, "is_binary", False) or (isinstance(value, Typed) and isinstance(value.value, bytes)):
        return "binary data"
    if _CONTENT.match(value):
        return "the bytes of an image"
    if len(value) > _LONGEST_PATH or "." not in value or not _ENDING.search(path := value.strip()):
        return None
    is_path = "\n" not in path and (_PLACE.match(path) or names_a_file(path))
    return "the path or address of an image" if is_path else None
