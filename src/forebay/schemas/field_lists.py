"""A schema from a list of fields, as people type one: `vendor, total:number`, or with bullets, one on each line."""

import json
import re
from typing import Any

from forebay.errors import InputError
from forebay.schemas.checking import Json

FIELD_TYPES: dict[str, Json] = {
    "string": {"type": ["string", "null"]},
    "number": {"type": ["number", "null"]},
    "integer": {"type": ["integer", "null"]},
    "boolean": {"type": ["boolean", "null"]},
    "date": {"anyOf": [{"type": "string", "format": "date"}, {"type": "null"}]},
    "list": {"type": "array", "items": {"type": "string"}},
}
_MERGE_RULES = ("first", "last")
_BULLET = re.compile(r"([-*+\u2013\u2014]\s|[\u2022\u00b7\u25e6\u25aa\uf0b7]|\d{1,3}[.)]\s)\s*(\[[ xX]\]\s)?")
_COMMENT = re.compile(r"^(#|//)|\s(#|//)\s+\w")
_TYPE_AFTER_A_NAME = re.compile(rf"(?: ?\(| - )({'|'.join(FIELD_TYPES)})\)?$", re.IGNORECASE)
_AROUND_A_NAME = " \t\u00a0\ufeff\"'`*\u2018\u2019\u201c\u201d\u201e"


def fields_in(text: str) -> list[str]:
    """Return each field as `name` or `name:type`."""
    lines = [_COMMENT.split(line.strip(" \t\ufeff"), 1)[0].strip() for line in text.splitlines()]
    lines = [line[bullet.end() :] if (bullet := _BULLET.match(line)) else line for line in lines if line.strip("-=_ ")]
    if len(lines) > 1 and lines[0].strip(_AROUND_A_NAME).endswith(":") and not lines[1].endswith(":"):
        del lines[0]
    rows = [[part for each in re.split(r"[,;\t]", line) if (part := each.strip(_AROUND_A_NAME))] for line in lines]
    rows = list(filter(None, rows))
    if len(rows) > 1 and all(len(row) == 2 and row[1].lower() in (*FIELD_TYPES, "type") for row in rows):
        # Two columns of a spreadsheet, perhaps under a header.
        return [f"{name}:{kind}" for name, kind in rows if kind.lower() != "type"]
    return [_TYPE_AFTER_A_NAME.sub(r":\1", field) for row in rows for field in row]


def schema_of_fields(fields: list[Any], place: str) -> Json:
    """Return a schema in which each may be null, or the model would have to invent what a document does not say."""
    properties = {}
    for field in fields:
        if not isinstance(field, str):
            raise InputError(f"{place}: a list of fields holds names, and {json.dumps(field)[:60]} is none")
        name, kind, rule = (part.strip(_AROUND_A_NAME) for part in [*field.split(":", 2), "", ""][:3])
        if re.search(r"[{}|]|```", field):
            raise InputError(f"{place} is neither JSON from its start nor a list of fields: {field[:60]!r} is no name")
        if (kind := kind.lower() or "string") not in FIELD_TYPES:
            raise InputError(
                f"{place}: the field {name!r} has the type {kind!r}. Choose from {', '.join(FIELD_TYPES)}."
            )
        if rule and rule not in _MERGE_RULES:
            raise InputError(f"{place}: the field {name!r} has {rule!r} after its type, where first or last may stand")
        if name:
            properties[name] = FIELD_TYPES[kind] | ({"x-merge": rule} if rule else {})
    if not properties:
        raise InputError(f"{place} names no field")
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
