"""The expression of --where, which chooses rows."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from jinja2 import Environment, TemplateSyntaxError, Undefined
from jinja2.parser import Parser

from forebay.batch.templates.cells import Cell, Empty
from forebay.batch.templates.column_types import ColumnType, is_missing
from forebay.batch.templates.template import Sandbox, Template, TemplateFailed, TemplateRow
from forebay.batch.templates.times import or_time
from forebay.errors import InputError
from forebay.tables.records import find, value_of
from forebay.tables.results import readable

_IN_BRACES = re.compile(r"\s*\{\{(.*)\}\}\s*", re.DOTALL)
_EXAMPLE = """It is written as in Jinja: score > 3 and language == "en" and not error"""


class Condition(Template):
    """Reads cells as a template does, except that an empty or absent one is no mistake."""

    def __init__(self, expression: str) -> None:
        expression = found[1] if (found := _IN_BRACES.fullmatch(expression)) else expression
        try:
            parser = Parser(Environment(), expression, state="variable")
            parser.parse_expression()
            if not parser.stream.eos:
                parser.fail(f"unexpected {parser.stream.current.value!r}")
        except TemplateSyntaxError as error:
            raise InputError(f"--where: {str(error.message).rstrip('.')}. {_EXAMPLE}") from None
        except RecursionError:
            raise InputError("--where is nested too deeply") from None
        super().__init__(f"{{% if ({expression}) %}}yes{{% endif %}}", "--where")

    @property
    def _row_class(self) -> type[TemplateRow]:
        return _Row

    @property
    def _sandbox_class(self) -> type[Sandbox]:
        return _Sandbox

    def fields_in(self, columns: Mapping[str, Any]) -> Iterator[tuple[str, bool]]:
        """Yield each `a.b` that it reads of an object in the row, and whether the row has that."""
        for path in self._dotted:
            whole = value_of(columns, path[0])
            for name in path[1:-1]:
                whole = whole.get(name) if isinstance(whole, dict) else None
            if isinstance(whole, dict) and not hasattr(dict, path[-1]):
                yield ".".join(path), path[-1] in whole or find(columns, ".".join(path)) is not None

    def holds(self, fields: dict[str, Any], types: Mapping[str, ColumnType]) -> bool:
        """Return whether the row is chosen, or raise TemplateFailed."""
        absent = [name for name, columns in self.columns_read(readable(fields)).items() if not columns]
        try:
            return bool(self.render(fields | dict.fromkeys(absent), types))
        except TemplateFailed as failure:
            raise TemplateFailed(str(failure).replace("the template", "--where", 1)) from None


class _Row(TemplateRow):
    def __getitem__(self, name: str) -> Any:
        cell = super().__getitem__(name)
        is_empty = isinstance(cell, Cell) and (not cell.strip() or (cell.column_type and is_missing(cell)))
        return Empty(str(cell), name, None) if is_empty else or_time(cell, name)


class _Sandbox(Sandbox):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        tests: dict[str, Any] = self.tests
        tests["none"] = lambda value: value is None or isinstance(value, Empty)
        default = self.filters["default"]
        self.filters["default"] = self.filters["d"] = lambda value, *more, **named: default(
            Undefined() if isinstance(value, Empty) else value, *more, **named
        )

    def getattr(self, obj: Any, attribute: str) -> Any:
        return _or_empty(obj, super().getattr(obj, attribute), attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        return _or_empty(obj, super().getitem(obj, argument), str(argument))


def _or_empty(whole: Any, part: Any, name: str) -> Any:
    is_absent = isinstance(part, Undefined) and isinstance(whole, Empty | dict | list)
    return Empty("", name, None) if part is None or is_absent else or_time(part, name)
