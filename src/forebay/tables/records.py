"""What every reader gives, and how a column is found by its name."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

_LISTED_COLUMNS = 12


@dataclass(slots=True)
class Record:
    line: int
    """The line on which the record starts, or its number in a format without lines. It rises through the file."""
    place: str
    """Its place in the file, in the words that a message uses."""
    default_id: str
    fields: dict[str, Any] = field(default_factory=dict)
    problem: str | None = None
    code: str = "invalid_row"
    text: str | None = None
    """The record as it was written, if it is JSON."""

    first_content: bytes | None = None

    @property
    def content(self) -> bytes:
        """Return what a journal's digest is made of. It is the same whatever the encoding and the line endings."""
        if self.first_content:
            return self.first_content
        return f"{self.line}:{self.text or (self.problem, self.fields)}\n".encode(errors="surrogatepass")

    def revised(self, **changes: Any) -> "Record":
        """Return the record as it was meant. Its `content` stays that of its plain reading, so journals go on."""
        return replace(self, first_content=self.content, **changes)


@dataclass(frozen=True)
class Layout:
    """What is known of a file beforehand. Whatever is None is found from the file."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    """Columns that may be there. With the required ones, they tell a header from a title."""
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header_line: int | None = None
    quotes: bool | None = None
    sheet: str | None = None
    takes_short_rows: bool = False
    needs_all: bool = False
    """Whether every column is read, and not only those that are named here."""
    has_flags: bool = True
    """Whether the command has flags for a CSV file's layout, which a message can then name."""


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Return a column's name in a form for comparing, such as `customer_name` for `Customer Name `."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", name).replace("\ufeff", "").strip().casefold())


def find(fields: Mapping[str, Any], name: str) -> str | None:
    """Return the key that stands for `name`. An exact match wins."""
    return name if name in fields else _plain_names(tuple(fields)).get(plain_name(name))


def value_of(fields: Mapping[str, Any], name: str) -> Any:
    key = find(fields, name)
    return None if key is None else fields[key]


def missing_columns(missing: Iterable[str], present: Iterable[str]) -> str:
    names = [repr(name[:40]) for name in present]
    more = ", ..." if len(names) > _LISTED_COLUMNS else ""
    has = f" It has {', '.join(names[:_LISTED_COLUMNS])}{more}." if names else ""
    return f"has no column {' or '.join(map(repr, missing))}.{has}"


def is_fence(line: str) -> bool:
    """Return whether the line opens or closes a block of code, as around a table that was copied from a chat."""
    return line.startswith("```") and re.fullmatch(r"```\w*\s*", line) is not None


def damage_in(text: str) -> str | None:
    return "holds a zero byte, so it is damaged or in another encoding than the rest" if "\0" in text else None


@lru_cache(maxsize=8)
def _plain_names(keys: tuple[str, ...]) -> dict[str, str]:
    return {plain_name(key): key for key in reversed(keys)}
