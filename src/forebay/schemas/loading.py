"""Loads the schema that --schema gives: a file, a Pydantic model, a shipped name or a list of fields."""

import copy
import difflib
import importlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from referencing.exceptions import Unresolvable

from forebay.errors import InputError
from forebay.files.source import names_a_file
from forebay.files.text import read_text
from forebay.humanize import snake_case
from forebay.protocol.structured import is_model
from forebay.schemas.checking import Json, Schema, resolver_of

SHIPPED = {path.stem: path for path in sorted(Path(__file__).with_name("shipped").glob("*.json"))}

_SHAPING_KEYS = {"type", "properties", "$ref", "anyOf", "oneOf", "allOf", "enum", "const", "items"}
_FENCED = re.compile(r"^[ \t]*```.*\n((?:(?![ \t]*```).*\n?)*+)", re.MULTILINE)
_NAMED = re.compile(r"([\w-]+)=(.+)", re.DOTALL)
_MODEL = re.compile(r"(.+\.py|[\w.]+(?=:_*[A-Z])):(\w+)")
_PATH = re.compile(r"[^,]*(/[^,]*|\.(json|txt|py|ya?ml|csv))", re.IGNORECASE)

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


def load_schema(given: str) -> Schema:
    """Return the schema, or raise InputError."""
    name, given = named.groups() if (named := _NAMED.fullmatch(given)) and not names_a_file(given) else (None, given)
    if given.lstrip().startswith(("{", "[")):
        return Schema(name or "document", _of_text(given, "--schema"))
    if model := _MODEL.fullmatch(given):
        return _of_model(name, *model.groups())
    if given in SHIPPED or _PATH.fullmatch(given) or names_a_file(given):
        path = SHIPPED.get(given, Path(given))
        if path.suffix in (".py", ".yaml", ".yml"):
            raise InputError(f"--schema {given}: write a schema as JSON, or name a Pydantic model as FILE.py:CLASS")
        schema = _of_text(read_text(path), given)
        return Schema(name or path.name.partition(".")[0], schema, first_json=_as_first_shipped(given, schema))
    if {part.strip() for part in given.split(",")} <= SHIPPED.keys():
        raise InputError(f"--schema {given}: give each schema a --schema of its own")
    if close := difflib.get_close_matches(given.lower(), SHIPPED, 1, 0.85):
        raise InputError(f"--schema {given}: did you mean {close[0]}? For one field of that name, write {given}:string")
    return Schema(name or "document", _of_text(given, "--schema"))


def schema_in_text(text: str, place: str) -> Schema:
    """Return the schema that a text is: JSON, or fields. Unlike `load_schema`, it opens no file and runs no code."""
    return Schema("document", _of_text(text, place))


def schema_of(given: Any) -> Schema:
    """Return the schema for a Pydantic model, a JSON Schema, a list of fields, or what --schema takes."""
    if is_model(given):
        return Schema(snake_case(given.__name__), given.model_json_schema(), given)
    if isinstance(given, str | os.PathLike):
        return load_schema(os.fspath(given))
    with suppress(TypeError, ValueError):
        if isinstance(given, dict | list | tuple):
            return load_schema(json.dumps(given))
    raise InputError("--schema is a Pydantic model's class, a JSON Schema as a dict, or fields such as 'a,b:number'")


def _as_first_shipped(name: str, schema: Json) -> Json | None:
    """Return a shipped schema with the rules for merging that it had under format 1, whose digests are made of it."""
    if name not in SHIPPED:
        return None
    first = copy.deepcopy(schema)
    if name == "receipt":
        first["properties"]["total"]["x-merge"] = "last"
    elif name == "invoice":
        del first["x-merge-key"]
    elif name == "bank_statement":
        del first["properties"]["opening_balance"]["x-merge"]
    return first


def _of_text(text: str, place: str) -> Json:
    if fenced := _FENCED.search(text):
        # As a chat gives it. The line breaks keep a message's line number right.
        text = "\n" * text.count("\n", 0, fenced.start(1)) + fenced[1]
    if not text.lstrip().startswith(("{", "[")):
        return schema_of_fields(fields_in(text), place)
    try:
        value = json.loads(text)
        if isinstance(value, list):
            return schema_of_fields(value, place)
        # As it stands in a request to OpenAI.
        value = value.get("json_schema", value)
        return _checked(value.get("schema", value) if isinstance(value, dict) else value, place)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}, line {error.lineno}: not valid JSON: {error.msg} (column {error.colno})") from None
    except (RecursionError, ValueError):
        raise InputError(f"{place}: the schema is nested too deeply, or holds a number that JSON has not") from None


def _checked(schema: Any, place: str) -> Json:
    if not isinstance(schema, dict) or _SHAPING_KEYS.isdisjoint(schema):
        raise InputError(
            f'{place} is no JSON Schema: it has no "type" or "properties". A list of fields is ["a", "b:number"].'
        )
    # As in {"vendor": "string", "type": "string"}.
    if schema.get("type") == "string" and any(schema[key] in list(FIELD_TYPES) for key in schema.keys() - {"type"}):
        raise InputError(
            f'{place} is no JSON Schema, but fields with their types. Write those as ["a:string", "b:number"].'
        )
    json.dumps(schema, allow_nan=False)
    try:
        is_versioned = isinstance(schema.get("$schema"), str)
        (validator_for(schema, Draft202012Validator) if is_versioned else Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise InputError(f"{place} is no valid JSON Schema, at {error.json_path}: {error.message[:200]}") from None
    resolver = resolver_of(schema)
    for reference in _references(schema):
        try:
            resolver.lookup(reference)
        except (Unresolvable, ValueError, TypeError):
            raise InputError(f"{place}: the $ref {reference!r} points to nothing inside the schema") from None
    return {"type": "object"} | schema if "properties" in schema else schema


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"]
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _references(item)


def _of_model(name: str | None, module: str, attribute: str) -> Schema:
    place = f"--schema {module}:{attribute}"
    path = Path(module) if module.endswith(".py") else None
    sys.path.append(str(path.parent if path else Path.cwd()))
    try:
        model = getattr(_module_at(path) if path else importlib.import_module(module), attribute)
        if is_model(model):
            return Schema(name or snake_case(attribute), model.model_json_schema(), model)
    except Exception as error:
        # Importing runs the user's code.
        raise InputError(f"{place}: {type(error).__name__}: {error}") from None
    raise InputError(f"{place} is not a Pydantic model")


def _module_at(path: Path) -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"_forebay_schema_{path.stem}", path)
    # Pydantic looks there for the names in annotations.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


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
