"""What the model is told. A constraint only shapes its answer: it sees no schema unless the prompt shows it one."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from forebay.schemas.checking import Json, Schema
from forebay.tables.cells import as_text

OTHER = "other"

_DEEPEST = 4
"""The depth at which to stop, since a schema may refer to itself."""


class Question(NamedTuple):
    """The text before a page and that after it. What comes before is the same for every page, to be cached."""

    before: str
    after: str


class Prompts:
    """All questions of a run start alike, so a page that is asked about twice comes from the cache the second time."""

    def __init__(self, schemas: Sequence[Schema], prompt: str | None) -> None:
        self._instructions = {schema.name: _instructions(schema, prompt) for schema in schemas}
        self._names = {schema.name: "".join(f"\n- {field}" for field in schema.fields) for schema in schemas}
        self._kinds = {
            schema.name: schema.json.get("description") or f"It has {', '.join(schema.fields)}" for schema in schemas
        } | {OTHER: "None of these"}
        self._listed = "".join(f"\n- {name}: {description}" for name, description in self._kinds.items())

    def which_type(self) -> tuple[Question, Schema]:
        """Return the question about a document's type, and the schema of its answer."""
        shape = {"type": "object", "properties": {"type": {"enum": list(self._kinds)}}, "required": ["type"]}
        after = f'Which type of document is this?{self._listed}\nAnswer in JSON, as {{"type": ...}}.'
        return Question(self._before, after), Schema("type", shape | {"additionalProperties": False})

    def which_values(self, name: str, page: int, pages: int) -> Question:
        kind = f"This document is of the type {name}. " if len(self._instructions) > 1 else ""
        part = f"This is page {page + 1} of {pages}: give only what is on this page. " if pages > 1 else ""
        # A small model reads better when it is reminded of the names.
        reminder = f"Extract the fields of this document, in JSON.{self._names[name]}"
        rest = reminder if len(self._instructions) == 1 else self._instructions[name]
        return Question(self._before, f"{kind}{part}{rest}")

    @cached_property
    def _before(self) -> str:
        if len(self._instructions) == 1:
            return next(iter(self._instructions.values()))
        # With every type's fields before the page, a small model names the first type for every document.
        return f"A document is of one of these types:{self._listed}"


def _instructions(schema: Schema, prompt: str | None) -> str:
    instruction = (
        " ".join(filter(None, [schema.json.get("x-prompt"), prompt])) or "Extract the fields of this document."
    )
    fields = "".join(f"\n{line}" for line in _outline(schema, schema.resolved(schema.json), 0))
    return f"{instruction} Answer in JSON. Guess nothing: use null for what is not there.{fields}"


def _outline(schema: Schema, shape: Json, depth: int) -> Iterator[str]:
    """Describe the schema with a line for each field. The schema itself would take three times the tokens."""
    for name, given in schema.resolved(shape.get("items", shape)).get("properties", {}).items():
        part = schema.resolved(given)
        notes = [part.get("description"), f"One of {as_text(part['enum'])}" if "enum" in part else None]
        kind = " (list)" if part.get("type") == "array" else ""
        described = ". ".join(filter(None, notes))
        yield f"{'  ' * depth}- {name}{kind}{described and f': {described}'}"
        if depth < _DEEPEST:
            yield from _outline(schema, part, depth + 1)
