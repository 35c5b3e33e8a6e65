"""JSON that every parser reads, and numbers that keep their digits. Python's own writes NaN and Infinity bare."""

import json
import math
from typing import Any, Self

import msgspec


class ExactNumber(float):
    """A number that prints as it was written: as an id or a price, 1.10 is not 1.1."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def dumps(value: Any, **options: Any) -> str:
    """Return the value as JSON, with null for each number that is not finite."""
    try:
        return json.dumps(value, allow_nan=False, **options)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value, **options), parse_constant=lambda _: None), **options)


def dumps_as_written(value: Any, *, ensure_ascii: bool = True) -> str:
    """Return the same as `dumps`, more slowly, but with the digits of each `ExactNumber` as they were written."""
    if isinstance(value, ExactNumber):
        return value.text
    if isinstance(value, dict):
        pairs = (
            f"{json.dumps(str(key), ensure_ascii=ensure_ascii)}: {dumps_as_written(item, ensure_ascii=ensure_ascii)}"
            for key, item in value.items()
        )
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, list) and not set(map(type, value)) <= {int, float, str}:
        return f"[{', '.join(dumps_as_written(item, ensure_ascii=ensure_ascii) for item in value)}]"
    return dumps(value, ensure_ascii=ensure_ascii)


def parsed(content: bytes) -> Any:
    """Parse JSON several times as fast as Python does. Returns None if it is not what every parser reads."""
    try:
        return msgspec.json.decode(content)
    except (ValueError, RecursionError):
        return None


def finite(text: str) -> float:
    """Parse a number for `json.loads`, and raise ValueError for one that JSON does not have."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is no finite number")
    return number
