"""A prompt from a row's columns. Only the template is Jinja: a cell is never more than a value."""

import json
import math
import re
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from forebay import strict_json
from forebay.batch.templates.cells import Cell, Lookup, picture_in
from forebay.batch.templates.column_types import NO_TYPES, ColumnType
from forebay.errors import InputError
from forebay.files.source import names_a_file
from forebay.files.text import read_text, text_or_file
from forebay.strict_json import ExactNumber
from forebay.system.limits import OutOfTime, cpu_time_limit, memory_growth_limit
from forebay.tables.cells import as_text, is_own_header
from forebay.tables.records import find, plain_name, stem_of, value_of
from forebay.tables.results import is_results, readable

_WHOLE_ROW = "row"
_PICTURE_ADVICE = "Pass --image COLUMN to send a picture. If text is meant, add | string"
_INSERTION = re.compile(r"(\{\{.*?\}\})", re.DOTALL)
_MOST_SECONDS = 1
_MOST_BYTES = 256 * 2**20
OVER_BOUNDS = f"needs more than {_MOST_SECONDS} s or {_MOST_BYTES // 2**20} MiB"
_INSERTING = (nodes.Output, nodes.TemplateData, nodes.Name, nodes.Getattr, nodes.Getitem, nodes.Const)
"""A template of only these nodes cannot run away, so it skips the limits, which would double its time."""
_TEXT_FILTERS = (
    "trim",
    "lower",
    "upper",
    "title",
    "capitalize",
    "replace",
    "truncate",
    "format",
    "join",
    "tojson",
    "indent",
)
_TEXT_METHODS = ("strip", "lstrip", "rstrip", "lower", "upper", "replace", "format", "join")


class TemplateFailed(Exception):
    pass


class Template:
    @property
    def _row_class(self) -> "type[TemplateRow]":
        return TemplateRow

    @property
    def _sandbox_class(self) -> "type[Sandbox]":
        return Sandbox

    def __init__(self, text: str, place: str = "--template") -> None:
        """`place` is the flag or the file that the text comes from."""
        self.text = text
        sandbox = self._sandbox_class(undefined=StrictUndefined, finalize=_shown)
        # A column may be called `range`.
        sandbox.globals.clear()
        try:
            tree = sandbox.parse(self.text)
            # Jinja works constants out as it compiles.
            with _bounded():
                self._variables = sorted(meta.find_undeclared_variables(tree))
                rewriter = _Rewriter({*self._variables} - _assigned(tree) - {_WHOLE_ROW})
                self._template = sandbox.from_string(rewriter.visit(sandbox.parse(text)).set_environment(sandbox))
                self._dotted = rewriter.dotted
        except TemplateSyntaxError as error:
            hint = ' A name with spaces is written {{ row["A name"] }}.' if "end of print" in str(error) else ""
            raise InputError(f"{place}, line {error.lineno}: {str(error.message).rstrip('.')}.{hint}") from None
        except (OutOfTime, MemoryError):
            raise InputError(f"{place} {OVER_BOUNDS}") from None
        except (RecursionError, SyntaxError):
            raise InputError(f"{place} is nested too deeply") from None
        self.only_inserts = all(isinstance(node, _INSERTING) for node in tree.find_all(nodes.Node))
        used = tree.find_all((nodes.Name, nodes.Getattr, nodes.Getitem))
        lookups = tree.find_all((nodes.Getattr, nodes.Getitem))
        self._reads_whole_row = any(map(self._column_of, lookups))
        if any(node.name == "self" for node in tree.find_all(nodes.Name)):
            raise InputError(f'{place}: Jinja keeps the name self for itself. Write {{{{ row["self"] }}}}.')
        columns = [name for node in used if (name := self._column_of(node))]
        guarded = {self._column_of(node) for node in _guarded(tree)}
        self.required = tuple(dict.fromkeys(name for name in columns if name not in guarded))
        self.optional = tuple(dict.fromkeys(name for name in columns if name in guarded))
        self.reads_all = sum(node.name == _WHOLE_ROW for node in tree.find_all(nodes.Name)) > sum(
            bool(self._column_of(node)) for node in tree.find_all((nodes.Getattr, nodes.Getitem))
        )
        """Whether it may read columns that it does not name."""

    def parts(self) -> "list[str | Template]":
        """Return the template's own texts and its `{{ }}` in order, or nothing if it has more than those."""
        pieces = _INSERTION.split(self.text)
        if "{%" in self.text or "{#" in self.text:
            return []
        with suppress(InputError):
            return [Template(piece) if number % 2 else piece for number, piece in enumerate(pieces)]
        return []

    @classmethod
    def of_prompt(cls, given: str, *, needs_a_column: bool = True) -> "Template":
        """Return the template that --template gives, as a text or as the name of a file."""
        is_file = not has_placeholders(given) and names_a_file(given)
        if is_file:
            template = cls(read_text(Path(given)), given)
        else:
            template = cls(given if needs_a_column or has_placeholders(given) else text_or_file(given, "--template"))
        if needs_a_column and not template._variables:
            fault = f"{given} names no column" if is_file else "--template is no file, and names no column"
            raise InputError(f"{fault}, so every row would get the same prompt. A column is written {{{{ name }}}}.")
        return template

    def columns_read(self, fields: Mapping[str, Any]) -> dict[str, list[str]]:
        """Return for each required name the columns that stand for it: its own, and those such as `answer.score`."""
        columns = {name: [key] if (key := find(fields, name)) is not None else [] for name in self.required}
        for path in self._dotted:
            if path[0] in columns and (key := find(fields, ".".join(path))):
                columns[path[0]].append(key)
        return columns

    def missing_from(self, fields: Mapping[str, Any]) -> list[str]:
        """Return the columns that it needs, and that the row does not have."""
        absent = [name for name, columns in self.columns_read(fields).items() if not columns]
        stems = absent and set(map(stem_of, fields))
        return [
            next((".".join(path) for path in self._dotted if path[0] == name and plain_name(name) in stems), name)
            for name in absent
        ]

    def render(self, fields: dict[str, Any], types: Mapping[str, ColumnType] = NO_TYPES) -> str:
        """Return the text for a row, or raise TemplateFailed."""
        row = self._row_class(fields, types)
        values = {name: row[name] for name in self._variables if name in row}
        values |= {variable: row.part(key) for path, variable in self._dotted.items() if (key := row.dotted(path))}
        # A column may be called `row` too.
        if self._reads_whole_row or _WHOLE_ROW not in values:
            values[_WHOLE_ROW] = row
        try:
            with nullcontext() if self.only_inserts else _bounded():
                return self._template.render(values)
        except (OutOfTime, MemoryError):
            raise TemplateFailed(f"the template {OVER_BOUNDS}") from None
        except Exception as error:
            # A template can divide by zero, or add a number to a text.
            raise TemplateFailed(f"the template failed: {error or type(error).__name__}") from None

    def _column_of(self, node: nodes.Node | None) -> str | None:
        if isinstance(node, nodes.Name):
            return node.name if node.name in self._variables and node.name != _WHOLE_ROW else None
        if not isinstance(node, nodes.Getattr | nodes.Getitem) or _WHOLE_ROW not in self._variables:
            return None
        if not (isinstance(node.node, nodes.Name) and node.node.name == _WHOLE_ROW):
            return None
        if isinstance(node, nodes.Getattr):
            return None if hasattr(Mapping, node.attr) else node.attr
        return str(node.arg.value) if isinstance(node.arg, nodes.Const) else None


class TemplateRow(Mapping[str, Any]):
    """A row as a template sees it. A null is an empty cell, as it would be in CSV."""

    def __init__(self, fields: dict[str, Any], types: Mapping[str, ColumnType]) -> None:
        self._fields, self._readable, self._types = fields, readable(fields), types

    def dotted(self, path: tuple[str, ...]) -> str | None:
        """Return the column that stands for `a.b`. A field of an object `a` goes first, except in a run's results."""
        if (key := find(self._readable, ".".join(path))) is None:
            return None
        whole = value_of(self._readable, path[0])
        return None if isinstance(whole, dict) and path[1] in whole and not is_results(self._fields) else key

    def part(self, key: str) -> Any:
        """Return the cell of such a column. In a spreadsheet of results, a list or an object is written as JSON."""
        cell = self[key]
        if isinstance(cell, str) and cell.startswith(("[", "{")) and is_own_header(self._fields):
            with suppress(ValueError, RecursionError):
                if as_text(value := json.loads(cell)) == cell:
                    return value
        return cell

    def __getitem__(self, name: str) -> Any:
        if (key := find(self._readable, str(name))) is None:
            raise KeyError(name)
        value = "" if self._readable[key] is None else self._readable[key]
        if type(value) is float and math.isfinite(value):
            return ExactNumber(repr(value))
        return Cell(value, key, self._types.get(plain_name(key))) if isinstance(value, str) else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


class Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.filters |= {"tojson": _as_json, "string": _as_string, "lookup": Lookup, "no_picture": _no_picture}
        for kind in (int, float):
            self.filters[kind.__name__] = partial(_converted, kind, self.filters[kind.__name__])
        tests: dict[str, Any] = self.tests
        for name in ("true", "false", "boolean", "integer", "float"):
            tests[name] = partial(_tested, tests[name])

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up a key before an attribute, so that `order.items` is the value and not the method."""
        if isinstance(obj, Cell) and not hasattr(obj, attribute):
            column = f"{obj.column}.{attribute}"
            return self.undefined(f"{obj.column!r} is text, and has no {attribute!r}. Nor is there a column {column!r}")
        return obj[attribute] if isinstance(obj, Mapping) and attribute in obj else super().getattr(obj, attribute)


class _Rewriter(NodeTransformer):
    """Has `a.b` read a column of that name, and dicts take cells as keys. It looks for pictures in what makes text."""

    def __init__(self, columns: Container[str]) -> None:
        self._columns = columns
        self.dotted: dict[tuple[str, ...], str] = {}
        """For each `a.b` in the template, the variable that holds such a column if the row has one."""

    def visit_Getattr(self, node: nodes.Getattr | nodes.Getitem) -> nodes.Node:
        path = _path_of(node)
        variable = path and path[0] in self._columns and self.dotted.setdefault(path, f"_dotted_{len(self.dotted)}")
        self.generic_visit(node)
        if not variable:
            return node
        is_there = nodes.Test(nodes.Name(variable, "load"), "defined", [], [], None, None)
        return nodes.CondExpr(is_there, nodes.Name(variable, "load"), node).set_lineno(node.lineno)

    def visit_Getitem(self, node: nodes.Getitem) -> nodes.Node:
        return self.visit_Getattr(node)

    def visit_Dict(self, node: nodes.Dict) -> Any:
        return _filtered(self.generic_visit(node), "lookup")

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Concat([_filtered(self.visit(part), "no_picture") for part in node.nodes], lineno=node.lineno)

    def visit_Add(self, node: nodes.Add) -> nodes.Node:
        return nodes.Add(
            *(_filtered(self.visit(part), "no_picture") for part in (node.left, node.right)), lineno=node.lineno
        )

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        if node.node and node.name in _TEXT_FILTERS:
            node.node, *node.args = (_filtered(each, "no_picture") for each in (node.node, *node.args))
        return node

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        method = node.node
        self.generic_visit(node)
        if isinstance(method, nodes.Getattr):
            # `answer.title()` is a method, though there may be a column `answer.title`.
            node.node = method
        if isinstance(node.node, nodes.Getattr) and node.node.attr in _TEXT_METHODS:
            node.node.node, *node.args = (_filtered(each, "no_picture") for each in (node.node.node, *node.args))
        return node


def _path_of(node: nodes.Node) -> tuple[str, ...]:
    """Return the names in an expression such as `a.b["c"]`, or none if it is of another kind."""
    if isinstance(node, nodes.Name):
        return (node.name,)
    if isinstance(node, nodes.Getattr | nodes.Getitem) and (start := _path_of(node.node)):
        name = node.attr if isinstance(node, nodes.Getattr) else getattr(node.arg, "value", None)
        return (*start, name) if isinstance(name, str) else ()
    return ()


def _assigned(tree: nodes.Template) -> set[str]:
    return {node.name for node in tree.find_all(nodes.Name) if node.ctx != "load"}


def _filtered(node: Any, name: str) -> Any:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


def has_placeholders(text: str) -> bool:
    return "{{" in text or "{%" in text


@contextmanager
def _bounded() -> Iterator[None]:
    with memory_growth_limit(_MOST_BYTES), cpu_time_limit(_MOST_SECONDS):
        yield


def _guarded(tree: nodes.Template) -> Iterator[nodes.Node | None]:
    for node in tree.find_all((nodes.Filter, nodes.Test)):
        if isinstance(node, nodes.Filter | nodes.Test) and node.name in ("default", "d", "defined", "undefined"):
            yield node.node


def _shown(value: Any) -> Any:
    if type(value) is float:
        # The digits after these are the error of the arithmetic, as in 19.9 * 3.
        return repr(float(f"{value:.15g}"))
    return value if isinstance(value, Undefined) else _as_string(_no_picture(value))


def _no_picture(value: Any) -> Any:
    # A plain text is the template's own, or has been through `string`.
    if type(value) is not str and (picture := picture_in(dict(value) if isinstance(value, TemplateRow) else value)):
        name = repr(value.column) if isinstance(value, Cell) else "a cell"
        raise ValueError(f"{name} holds {picture}, which the model would get as text. {_PICTURE_ADVICE}")
    return value


def _as_string(value: Any) -> str:
    return as_text(dict(value) if isinstance(value, TemplateRow) else value)


def _converted(kind: type[int] | type[float], jinjas: Callable[..., Any], value: Any, *more: Any, **named: Any) -> Any:
    if isinstance(value, str):
        return (value if isinstance(value, Cell) else Cell(value, "a text", None)).converted(kind, *more, **named)
    return jinjas(value, *more, **named)


def _tested(test: Callable[[Any], bool], value: Any) -> bool:
    return test(value.value if isinstance(value, Cell) and value.value is not None else value)


def _as_json(value: Any, indent: int | None = None) -> str:
    """Return a value as JSON. Jinja's own filter escapes for HTML, and cannot take a row."""
    return strict_json.dumps(value, ensure_ascii=False, indent=indent, default=dict)
