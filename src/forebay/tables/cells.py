"""A cell's value, as text and as JSON."""

from decimal import Decimal
from typing import Any, Self

from forebay.strict_json import ExactNumber, dumps_as_written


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
