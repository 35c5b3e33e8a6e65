"""What every reader gives, and how a column is found by its name."""

import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from forebay.tables.cells import as_json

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
    folder: str = ""
    """Where its file is, which is where a relative path in one of its cells starts."""
    is_of_a_shard: bool = False
    request: dict[str, Any] | None = None
    """What a function has made of it, as a line of OpenAI's batch format."""

    @property
    def content(self) -> bytes:
        """Return what a journal's digest is made of. It is the same whatever the encoding and the line endings."""
        if self.first_content:
            return self.first_content
        return f"{self.line}:{self.text or (self.problem, self.fields)}\n".encode(errors="surrogatepass")

    def revised(self, **changes: Any) -> "Record":
        """Return the record as it was meant. Its `content` stays that of its plain reading, so journals go on."""
        return replace(self, first_content=self.content, **changes)


class Input(ABC):
    """Rows that can be read again and again, with one of them in memory at a time."""

    name: str
    has_types: bool = True
    """Whether a number in it is known to be one. In a sheet, many a number is stored as text."""
    delimiter: str | None = None
    may_be_empty = False
    """Whether having no rows is no mistake, as after a filter in a pipeline."""
    suffix = "jsonl"
    """The ending of an output of the same kind."""
    columns: Sequence[str] = ()
    """All its columns, where `records` gives only those that a request needs."""

    @abstractmethod
    def records(self) -> Iterator[Record]: ...

    def whole_records(self, *, for_parquet: bool = False) -> Iterator[Record]:
        """Yield the records with every column. For Parquet the cells are in the form that loses least."""
        return self.records()

    def originals(self) -> Iterator[dict[str, Any]]:
        """Yield for each record the row as a function in Python would expect it."""
        return (as_json(record.fields) for record in self.records())

    def parquet_metadata(self) -> dict[bytes, bytes]:
        """Return what a library has noted of the columns, such as which of them are a pandas index."""
        return {}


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
    takes_any: bool = False
    """Whether a function reads the rows, which may so be plain lines though no column is required."""


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """Return a column's name in a form for comparing, such as `customer_name` for `Customer Name `."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", name).replace("\ufeff", "").strip().casefold())


def find(fields: Mapping[str, Any], name: str) -> str | None:
    """Return the key that stands for `name`. An exact match wins."""
    return name if name in fields else _plain_names(tuple(fields)).get(plain_name(name))


def stem_of(name: str) -> str:
    """Return a column's plain name up to its first dot, such as `answer` for `answer.score`."""
    return plain_name(name).partition(".")[0]


def is_among(name: str, plain_names: Container[str]) -> bool:
    """Return whether a column is one of those, or a field of one."""
    return plain_name(name) in plain_names or stem_of(name) in plain_names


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
