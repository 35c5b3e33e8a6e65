"""What the model is told. A constraint only shapes its answer: it sees no schema unless the prompt shows it one."""

import json
from collections.abc import Sequence
from typing import Any

from forebay.schemas.checking import Schema

OTHER = "other"

_UNSHOWN = ("title", "additionalProperties", "required", "$schema")


def which_type(schemas: Sequence[Schema]) -> tuple[str, Schema]:
    """The question, and the schema of its answer."""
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
    shown = json.dumps(_bare(schema.constraint), ensure_ascii=False, separators=(",", ":"))
    return (
        f"{instruction}{part} Answer in JSON that fits this schema. Guess nothing: use null where it allows.\n{shown}"
    )


def once_more(question: str, complaint: str | None) -> str:
    return f"{question}\nAn earlier answer could not be used: {complaint}" if complaint else question


def _bare(shape: Any) -> Any:
    """Without what the constraint sees to anyway, since every page pays for these tokens."""
    if isinstance(shape, list):
        return [_bare(item) for item in shape]
    if not isinstance(shape, dict):
        return shape
    return {
        key: {name: _bare(part) for name, part in value.items()} if _holds_names(key, value) else _bare(value)
        for key, value in shape.items()
        if key not in _UNSHOWN and not key.startswith("x-")
    }


def _holds_names(key: str, value: Any) -> bool:
    return key in ("properties", "$defs", "definitions") and isinstance(value, dict)
