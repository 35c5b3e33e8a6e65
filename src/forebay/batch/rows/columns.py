"""A row's result as the cells of a table."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from forebay.batch.journal import Result
from forebay.batch.output import fields_of
from forebay.batch.rows.results import answer_of, cut_off_at, finish_reasons, usage_of
from forebay.schemas.checking import Schema
from forebay.tables.results import ERROR, EXTRAS, FACTS


@dataclass(frozen=True)
class ResultColumns:
    name: str
    """The name of the answer's column, and the stem of those of its fields."""
    schema: Schema | None
    present: Collection[str]
    """The fields that at least one result has."""

    @cached_property
    def fields(self) -> list[str]:
        return self.schema.fields if self.schema else []

    @cached_property
    def names(self) -> list[str]:
        return [self.name, *(f"{self.name}.{field}" for field in self.fields), ERROR, *FACTS, *self._extras]

    def cells(self, result: Result) -> list[Any]:
        answer, error = answer_of(result), result["error"]
        return [
            answer,
            *_spread(answer, self.fields),
            error and error["message"],
            "length" if cut_off_at(result) is not None else next(iter(finish_reasons(result)), None),
            *(used[:2] if any(used := usage_of(result)) else (None, None)),
            *map(result.get, self._extras),
        ]

    @cached_property
    def _extras(self) -> list[str]:
        return [name for name in EXTRAS if name in self.present]


def _spread(answer: Any, fields: list[str]) -> list[Any]:
    """Return a value for each field's column. With several choices it is a list, with an item for each."""
    if fields and answer and isinstance(answer, list):
        return [list(values) for values in zip(*(fields_of(each, fields) for each in answer), strict=True)]
    return fields_of(answer, fields)
