"""A prompt from a row's columns. Only the template is Jinja: a cell is never more than a value."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from forebay.bounds import OutOfTime, cpu_time_limit, memory_growth_limit
from forebay.errors import InputError
from forebay.source import names_a_file
from forebay.tables.records import find
from forebay.tables.writing import as_text
from forebay.text_file import read_text

_WHOLE_ROW = "row"
_MOST_SECONDS = 1
_MOST_BYTES = 256 * 2**20
_OVER_BOUNDS = f"needs more than {_MOST_SECONDS} s or {_MOST_BYTES // 2**20} MiB"
_INSERTING = (nodes.Output, nodes.TemplateData, nodes.Name, nodes.Getattr, nodes.Getitem, nodes.Const)
"""A template of only these cannot run away, and the bounds would double the time that it takes."""


class TemplateFailed(Exception):
    pass


class Template:
    def __init__(self, given: str) -> None:
        """`given` is a template, or the name of a file that holds one."""
        is_file = "{{" not in given and "{%" not in given and names_a_file(given)
        self.text = read_text(Path(given)) if is_file else given
        place = given if is_file else "--template"
        sandbox = _Sandbox(undefined=StrictUndefined, finalize=_shown)
        # A column may be called `range`.
        sandbox.globals.clear()
        try:
            tree = sandbox.parse(self.text)
            # Jinja works constants out as it compiles.
            with _bounded():
                self._variables = sorted(meta.find_undeclared_variables(tree))
                self._template = sandbox.from_string(self.text)
        except TemplateSyntaxError as error:
            hint = ' A name with spaces is written {{ row["A name"] }}.' if "end of print" in str(error) else ""
            raise InputError(f"{place}, line {error.lineno}: {str(error.message).rstrip('.')}.{hint}") from None
        except (OutOfTime, MemoryError):
            raise InputError(f"{place} {_OVER_BOUNDS}") from None
        except (RecursionError, SyntaxError):
            raise InputError(f"{place} is nested too deeply") from None
        if not self._variables:
            fault = "names no column" if is_file else "is no file, and names no column"
            raise InputError(
                f"{place} {fault}, so every row would get the same prompt. A column is written {{{{ name }}}}."
            )
        self._only_inserts = all(isinstance(node, _INSERTING) for node in tree.find_all(nodes.Node))
        used = tree.find_all((nodes.Name, nodes.Getattr, nodes.Getitem))
        lookups = tree.find_all((nodes.Getattr, nodes.Getitem))
        self._reads_whole_row = any(map(self._column_of, lookups))
        if any(node.name == "self" for node in tree.find_all(nodes.Name)):
            raise InputError(f'{place}: Jinja keeps the name self for itself. Write {{{{ row["self"] }}}}.')
        columns = [name for node in used if (name := self._column_of(node))]
        guarded = {self._column_of(node) for node in _guarded(tree)}
        self.required = tuple(dict.fromkeys(name for name in columns if name not in guarded))
        self.optional = tuple(dict.fromkeys(name for name in columns if name in guarded))

    def render(self, fields: dict[str, Any]) -> str:
        """Raises TemplateFailed."""
        row = _Row(fields)
        values = {name: row[name] for name in self._variables if name in row}
        # A column may be called `row` too.
        if self._reads_whole_row or _WHOLE_ROW not in values:
            values[_WHOLE_ROW] = row
        try:
            with nullcontext() if self._only_inserts else _bounded():
                return self._template.render(values)
        except (OutOfTime, MemoryError):
            raise TemplateFailed(f"the template {_OVER_BOUNDS}") from None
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


class _Row(Mapping[str, Any]):
    """A null is an empty cell, as it would be in CSV."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields

    def __getitem__(self, name: str) -> Any:
        if (key := find(self._fields, str(name))) is None:
            raise KeyError(name)
        return "" if self._fields[key] is None else self._fields[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


class _Sandbox(ImmutableSandboxedEnvironment):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.filters["tojson"] = _as_json

    def getattr(self, obj: Any, attribute: str) -> Any:
        """`order.items` means the value, and not the method."""
        return obj[attribute] if isinstance(obj, Mapping) and attribute in obj else super().getattr(obj, attribute)


@contextmanager
def _bounded() -> Iterator[None]:
    with memory_growth_limit(_MOST_BYTES), cpu_time_limit(_MOST_SECONDS):
        yield


def _guarded(tree: nodes.Template) -> Iterator[nodes.Node | None]:
    for node in tree.find_all((nodes.Filter, nodes.Test)):
        if isinstance(node, nodes.Filter | nodes.Test) and node.name in ("default", "d", "defined", "undefined"):
            yield node.node


def _shown(value: Any) -> Any:
    return value if isinstance(value, Undefined) else as_text(dict(value) if isinstance(value, _Row) else value)


def _as_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own escapes for HTML, and takes no row."""
    return json.dumps(value, ensure_ascii=False, indent=indent, default=dict)
