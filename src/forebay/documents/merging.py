"""One record from the answers for a document's pages."""

from dataclasses import dataclass, field
from typing import Any

from forebay.schemas.checking import Schema

_OF_THE_WHOLE = ("minItems", "contains")
"""What a list has to have in all, though not on each page."""


@dataclass
class Merged:
    data: Any = None
    conflicts: list[str] = field(default_factory=list)
    """The fields for which pages gave different values."""
    found_on: dict[str, list[int]] = field(default_factory=dict)
    """The page of each field's value, or of each item of its list."""


def for_one_page(schema: Schema) -> Schema:
    """Any field may be null, or the model would have to invent on each page what only one of them says."""
    if not schema.fields:
        return schema
    properties = {}
    for name, shape in schema.json["properties"].items():
        if isinstance(shape, dict):
            shape = {key: value for key, value in shape.items() if key not in _OF_THE_WHOLE}
        properties[name] = shape if schema.allows_null(name) else {"anyOf": [shape, {"type": "null"}]}
    return Schema(schema.name, schema.json | {"properties": properties})


def merge(schema: Schema, pages: list[Any]) -> Merged:
    """Lists are joined. Of other values the first wins, or the last where the schema says `"x-merge": "last"`."""
    merged = Merged()
    merged.data = _merged(list(enumerate(pages, 1)), schema.json, "", merged)
    if isinstance(merged.data, dict):
        for name in [name for name, value in merged.data.items() if value is None and not schema.allows_null(name)]:
            if _part(schema.json, name).get("type") == "array":
                merged.data[name] = []
            else:
                del merged.data[name]
    return merged


def _merged(values: list[tuple[int, Any]], shape: dict[str, Any], name: str, merged: Merged) -> Any:
    given = [(page, value) for page, value in values if value not in (None, "")]
    if not given:
        return next((value for _, value in values if value is not None), None)
    if all(isinstance(value, list) for _, value in given):
        merged.found_on[name] = [page for page, items in given for _ in items]
        return [item for _, items in given for item in items]
    if all(isinstance(value, dict) for _, value in given):
        return {
            key: _merged(
                [(page, each.get(key)) for page, each in given],
                _part(shape, key),
                f"{name}.{key}" if name else key,
                merged,
            )
            for key in {key: None for _, value in given for key in value}
        }
    page, chosen = given[-1 if shape.get("x-merge") == "last" else 0]
    merged.found_on[name] = [page]
    if any(value != chosen for _, value in given):
        merged.conflicts.append(name)
    return chosen


def _part(shape: dict[str, Any], key: str) -> dict[str, Any]:
    part = shape.get("properties", {}).get(key)
    return part if isinstance(part, dict) else {}
