"""One record from the answers for a document's pages."""

import json
from dataclasses import dataclass, field
from typing import Any

from forebay.schemas.checking import Json, Schema

_OF_THE_WHOLE = ("minItems", "contains")
"""What a list has to have in all, though not on each page."""
_DEEPEST = 6
"""A schema may hold itself."""
_NULL = {"type": "null"}


def for_one_page(schema: Schema) -> Schema:
    """Any field may be null, or the model would have to invent on each page what only one of them says."""
    relaxed = _relaxed(schema, schema.json, 0)
    if '"#/properties/' in (text := json.dumps(relaxed)):
        # What such a $ref points to has moved.
        relaxed = json.loads(text.replace('"#/properties/', '"#/$defs/whole/properties/'))
        whole = json.loads(json.dumps(schema.json).replace('"#/properties/', '"#/$defs/whole/properties/'))
        relaxed["$defs"] = relaxed.get("$defs", {}) | {"whole": {"properties": whole["properties"]}}
    return Schema(schema.name, relaxed)


def _relaxed(schema: Schema, given: Any, depth: int) -> Json:
    shape = {key: value for key, value in schema.resolved(given).items() if key not in _OF_THE_WHOLE}
    if "properties" in shape and depth < _DEEPEST:
        parts = shape["properties"].items()
        shape["properties"] = {name: _or_null(_relaxed(schema, part, depth + 1)) for name, part in parts}
    return shape


def _or_null(shape: Json) -> Json:
    return shape if "null" in shape.get("type", ()) and "enum" not in shape else {"anyOf": [shape, _NULL]}


@dataclass
class Merger:
    """Lists are joined. Of other values the first wins, or the last where the schema says `"x-merge": "last"`."""

    schema: Schema
    conflicts: list[str] = field(default_factory=list)
    """The fields for which pages gave different values."""
    found_on: dict[str, list[int]] = field(default_factory=dict)
    """The page of each field's value, or of each item of its list."""

    def merge(self, pages: list[Any]) -> Any:
        return self._merged(list(enumerate(pages, 1)), self.schema.json, "", "first")

    def _merged(self, values: list[tuple[int, Any]], shape: Any, name: str, rule: str) -> Any:
        shape = self.schema.resolved(shape)
        rule = shape.get("x-merge", rule)
        given = [(page, value) for page, value in values if value not in (None, "")]
        if not given:
            return next((value for _, value in values if value is not None), None)
        if all(isinstance(value, list) for _, value in given):
            items = [(page, item) for page, value in given for item in value]
            if shape.get("uniqueItems"):
                items = list({json.dumps(item, sort_keys=True): (page, item) for page, item in items}.values())
            self.found_on[name] = [page for page, _ in items]
            return [item for _, item in items]
        if all(isinstance(value, dict) for _, value in given):
            return self._merged_object(given, shape, name, rule)
        page, chosen = given[-1 if rule == "last" else 0]
        self.found_on[name] = [page]
        if any(value != chosen for _, value in given):
            self.conflicts.append(name)
        return chosen

    def _merged_object(self, values: list[tuple[int, Json]], shape: Json, name: str, rule: str) -> Json | None:
        """A null that only a page was allowed is taken out again."""
        merged = {}
        for key in {key: None for _, value in values for key in value}:
            part = shape.get("properties", {}).get(key, {})
            value = self._merged(
                [(page, each.get(key)) for page, each in values], part, f"{name}.{key}" if name else key, rule
            )
            if value is not None or self.schema.allows_null(part):
                merged[key] = value
            elif self.schema.resolved(part).get("type") == "array":
                merged[key] = []
        is_absent = name and not any(merged.values()) and not merged.keys() >= set(shape.get("required", ()))
        return None if is_absent else merged
