"""What the model is told. A constraint only shapes its answer: it sees no schema unless the prompt shows it one."""

from collections.abc import Iterator, Sequence

from forebay.schemas.checking import Json, Schema
from forebay.tables.cells import as_text

OTHER = "other"

_DEEPEST = 4
"""The depth at which to stop, since a schema may refer to itself."""


def which_type(schemas: Sequence[Schema]) -> tuple[str, Schema]:
    """Return the question about a document's type, and the schema of its answer."""
    kinds = {schema.name: schema.json.get("description") or f"It has {', '.join(schema.fields)}" for schema in schemas}
    kinds |= {OTHER: "None of these"}
    listed = "\n".join(f"- {name}: {description}" for name, description in kinds.items())
    shape = {"type": "object", "properties": {"type": {"enum": list(kinds)}}, "required": ["type"]}
    question = f'Which type of document is this?\n{listed}\nAnswer in JSON, as {{"type": ...}}.'
    return question, Schema("type", shape | {"additionalProperties": False})


def which_values(schema: Schema, prompt: str | None, page: int, pages: int) -> str:
    instruction = (
        " ".join(filter(None, [schema.json.get("x-prompt"), prompt])) or "Extract the fields of this document."
    )
    part = f" This is page {page + 1} of {pages}: give only what is on this page." if pages > 1 else ""
    fields = "".join(f"\n{line}" for line in _outline(schema, schema.resolved(schema.json), 0))
    return f"{instruction}{part} Answer in JSON. Guess nothing: use null for what is not there.{fields}"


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
