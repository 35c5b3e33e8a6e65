"""Makes an answer that fits the request's JSON Schema, as a real server's would. It cannot match a pattern."""

import json
from typing import Any

from forebay.protocol.structured import allowed_texts, asks_for_json, json_schema_of

_DEEPEST = 8
_MOST_ITEMS = 16
_OF_FORMAT = {"date": "2000-01-01", "date-time": "2000-01-01T00:00:00Z", "time": "00:00:00Z"}


def constrained_answer(body: dict[str, Any]) -> str | None:
    """Return the answer's text, or None if the request has no constraint or one that makes no sense."""
    if texts := allowed_texts(body):
        return str(texts[0])
    try:
        schema = json_schema_of(body) or {}
        return json.dumps(_instance(schema, schema, 0)) if asks_for_json(body) else None
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return None


def _instance(shape: Any, root: Any, depth: int) -> Any:
    if not isinstance(shape, dict) or depth > _DEEPEST:
        return None
    if "$ref" in shape:
        target = root
        for step in shape["$ref"].split("/")[1:]:
            target = target[step]
        return _instance(target, root, depth + 1)
    if "const" in shape or "enum" in shape:
        return shape["const"] if "const" in shape else shape["enum"][0]
    if choices := shape.get("anyOf") or shape.get("oneOf") or shape.get("allOf"):
        return _instance(choices[0], root, depth + 1)
    kind = shape.get("type", "object")
    kind = kind[0] if isinstance(kind, list) else kind
    if kind == "object":
        return {name: _instance(part, root, depth + 1) for name, part in shape.get("properties", {}).items()}
    if kind == "array":
        count = min(max(shape.get("minItems", 0), depth < 2), shape.get("maxItems", _MOST_ITEMS), _MOST_ITEMS)
        return [_instance(shape.get("items"), root, depth + 1) for _ in range(count)]
    if kind == "string":
        return _OF_FORMAT.get(shape.get("format", ""), "[simulated]"[: shape.get("maxLength")])
    number = min(shape.get("minimum", shape.get("exclusiveMinimum", -1) + 1), shape.get("maximum", float("inf")))
    return {"number": number, "integer": number, "boolean": False}.get(kind)
