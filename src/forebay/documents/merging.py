"""One record from the answers for a document's pages."""

import json
from dataclasses import dataclass, field
from typing import Any

from forebay.schemas.checking import Json, Schema

_OF_THE_WHOLE = ("minItems", "contains")
"""The keywords of a list that hold for the whole document, but not for each page."""
_DEEPEST = 6
"""The depth at which to stop, since a schema may refer to itself."""
_NULL = {"type": "null"}


def for_one_page(schema: Schema) -> Schema:
    """Return the schema with every field nullable, or the model would invent on each page what only one has."""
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
    """Joins lists. Other values have to agree, unless the schema's `x-merge` says that the first or the last wins."""

    schema: Schema
    conflicts: list[str] = field(default_factory=list)
    """The fields for which pages gave different values."""
    contradictions: list[str] = field(default_factory=list)
    """In words, the conflicts that no rule settles. With any, the merged value is that of no one document."""
    found_on: dict[str, list[int]] = field(default_factory=dict)
    """The page of each field's value, or of each item of its list."""
    _is_one: bool = True
    """Whether the pages may be taken for one document. If the field that would tell is missing, no rule applies."""

    def merge(self, pages: list[Any]) -> Any:
        key = self.schema.json.get("x-merge-key")
        self._is_one = not isinstance(key, str) or any(isinstance(page, dict) and page.get(key) for page in pages)
        return self._merged(list(enumerate(pages, 1)), self.schema.json, "", None)

    def _merged(self, values: list[tuple[int, Any]], shape: Any, name: str, rule: str | None) -> Any:
        shape = self.schema.resolved(shape)
        rule = shape.get("x-merge", rule)
        given = [(page, value) for page, value in values if _plain(value) not in (None, "")]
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
        if other := next(((page, value) for page, value in given if _plain(value) != _plain(chosen)), None):
            self.conflicts.append(name)
            if rule not in ("first", "last") or not self._is_one:
                self.contradictions.append(
                    f"{name or 'the answer'} is {str(chosen)[:60]!r} on page {page} "
                    f"and {str(other[1])[:60]!r} on page {other[0]}"
                )
        return chosen

    def _merged_object(self, values: list[tuple[int, Json]], shape: Json, name: str, rule: str | None) -> Json | None:
        """Merge the pages' objects, and take out the nulls that only a single page was allowed."""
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


def has_rule(schema: Schema, name: str) -> bool:
    """Return whether the schema says which page wins for the field, such as `address.city`."""
    shape = schema.resolved(schema.json)
    for key in [name] if name in shape.get("properties", ()) else name.split("."):
        if "x-merge" not in shape:
            shape = schema.resolved(shape.get("properties", {}).get(key))
    return "x-merge" in shape


def has_no_value(answer: Any) -> bool:
    if isinstance(answer, dict | list):
        return all(map(has_no_value, answer.values() if isinstance(answer, dict) else answer))
    return _plain(answer) in (None, "")


def without_rules(schema: Any) -> Any:
    """Return the schema with no `x-merge`, which has no say in what the model is asked."""
    if isinstance(schema, dict):
        return {key: without_rules(part) for key, part in schema.items() if not key.startswith("x-merge")}
    return list(map(without_rules, schema)) if isinstance(schema, list) else schema


def _plain(value: Any) -> Any:
    """Return a value in a form for comparing. A letterhead has ACME LTD. where a footer has Acme Ltd."""
    plain = "".join(value.casefold().split()).rstrip(".") if isinstance(value, str) else value
    return "" if plain in ("n/a", "-", "null") else plain
