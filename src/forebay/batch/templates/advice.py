"""Works out whether moving a column in the template would let many more prompt tokens come from a cache."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from forebay.batch.templates.column_types import ColumnType
from forebay.batch.templates.template import Template, TemplateFailed
from forebay.protocol.prefixes import BLOCK
from forebay.tables.records import Record

_MOST_COLUMNS = 8
_MOST_KEPT = 4096
_WORTH_SAYING = 0.15
"""A move has to save this share of the bytes that the servers have to read now."""


class Advice(NamedTuple):
    column: str
    where: str
    share_now: float
    share_then: float


class _DistinctBytes:
    """Sums the sizes of distinct things in flat memory. Past a limit it keeps only a sample, chosen by their hashes."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}
        self._one_in = 1

    def add(self, key: int, size: int) -> None:
        if not key % self._one_in:
            self._sizes[key] = size
            while len(self._sizes) > _MOST_KEPT:
                self._one_in *= 2
                self._sizes = {key: size for key, size in self._sizes.items() if not key % self._one_in}

    @property
    def total(self) -> int:
        return sum(self._sizes.values()) * self._one_in


class TemplateAdvisor:
    def __init__(self, template: Template | None, types: Mapping[str, ColumnType]) -> None:
        parts = template.parts() if template else []
        self._parts = parts if len(parts) // 2 <= _MOST_COLUMNS else []
        self._types = types
        self._layouts = {move: (order, [_DistinctBytes() for _ in order]) for move, order in _moves(len(self._parts))}
        self._rows = self._bytes = 0

    def watch(self, records: Iterable[Record], last_line: int) -> Iterator[Record]:
        for record in records:
            if record.line <= last_line:
                self.add(record.fields)
            yield record

    def add(self, fields: dict[str, Any]) -> None:
        with suppress(TemplateFailed):
            texts = [part if isinstance(part, str) else part.render(fields, self._types) for part in self._parts]
            self._rows, self._bytes = self._rows + 1, self._bytes + sum(map(len, texts))
            for order, levels in self._layouts.values():
                key = 0
                for index, level in zip(order, levels, strict=True):
                    # A text's hash is well mixed, which the sampling needs and that of a tuple is not.
                    key = hash(str(hash((key, texts[index]))))
                    level.add(key, len(texts[index]))

    def advice(self) -> Advice | None:
        if not self._bytes:
            return None
        unshared = {
            move: min(sum(each.total for each in levels), self._bytes) for move, (_, levels) in self._layouts.items()
        }
        best, now = min(unshared, key=unshared.__getitem__), unshared[None]
        # A cache has only whole blocks.
        if best is None or now - unshared[best] < max(_WORTH_SAYING * now, self._rows * BLOCK / 2):
            return None
        column, where = self._parts[best[0]], best[1]
        assert isinstance(column, Template)
        return Advice(column.text, where, 1 - now / self._bytes, 1 - unshared[best] / self._bytes)


def _moves(parts: int) -> Iterator[tuple[tuple[int, str] | None, list[int]]]:
    """Yield the order of the parts as it is, and with each column at the end or before the other columns."""
    order = list(range(parts))
    yield None, order
    for column in order[1::2]:
        rest = [index for index in order if index != column]
        yield (column, "to the end"), [*rest, column]
        yield (column, "before the other columns"), [rest[0], column, *rest[1:]]
