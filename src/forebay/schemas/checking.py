"""Whether an answer fits its schema."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property
from typing import Any

import jsonschema
from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.exceptions import best_match
from jsonschema.validators import extend, validator_for
from pydantic import BaseModel, ValidationError
from referencing import Registry
from referencing.jsonschema import DRAFT202012

from forebay.system.limits import OutOfTime, cpu_time_limit

Json = dict[str, Any]

CHECK_SECONDS = 2
TOO_SLOW = "schema_too_slow"
_LONGEST_REASON = 300
_LONGEST_CHAIN = 16


class SchemaMismatch(Exception):
    """An answer that cannot be used. The message says why."""

    def __init__(self, reason: str, code: str = "invalid_output") -> None:
        super().__init__(reason if len(reason) <= _LONGEST_REASON else f"{reason[:150]} ... {reason[-100:]}")
        self.code = code


class Uncheckable(SchemaMismatch):
    """The fault is the schema's: it has a pattern that Python does not read, say, or a $ref to another file."""


@dataclass(frozen=True)
class Schema:
    name: str
    json: Json
    model: type[BaseModel] | None = None
    """The Pydantic model, if there is one. Its validators can check more than JSON Schema can."""
    first_json: Json | None = None
    """An older form of `json` to use in a journal's digest, so that earlier answers still count."""

    @property
    def fields(self) -> list[str]:
        return list(self.resolved(self.json).get("properties", ()))

    @cached_property
    def constraint(self) -> Json:
        """The schema to send to a server, without the keys that are for Forebay alone."""
        return {key: value for key, value in self.json.items() if not key.startswith("x-") and key != "$schema"}

    @property
    def response_format(self) -> Json:
        return {"type": "json_schema", "json_schema": {"name": "answer", "schema": self.constraint}}

    def read(self, text: str) -> Any:
        """Return the value in a usable answer to a request for JSON. Raises SchemaMismatch."""
        return self.checked(json.loads(text))

    def checked(self, value: Any) -> Any:
        """Return the value as the Pydantic model leaves it, if there is one. Raises SchemaMismatch."""
        try:
            with cpu_time_limit(CHECK_SECONDS):
                return _by_model(self.model, value) if self.model else self._by_json_schema(value)
        except OutOfTime:
            reason = f"it takes more than {CHECK_SECONDS} s to check. A pattern with nested repeats can do that"
            raise SchemaMismatch(reason, TOO_SLOW) from None

    def _by_json_schema(self, value: Any) -> Any:
        try:
            error = best_match(self._validator.iter_errors(value))
        except Exception:
            # A request's own schema has been checked by no one, and a bad one raises errors of every kind.
            raise Uncheckable("it cannot be checked against the schema") from None
        if error:
            raise SchemaMismatch(f"{_place(error.absolute_path)}: {error.message}")
        return value

    def allows_null(self, shape: Any) -> bool:
        """Return whether `shape`, which is a part of this schema, allows null."""
        return bool(self._validator.evolve(schema=shape).is_valid(None))

    def resolved(self, shape: Any) -> Json:
        """Return a part of this schema without the $ref or the choice of null that is wrapped around it."""
        for _ in range(_LONGEST_CHAIN):
            if not isinstance(shape, dict):
                return {}
            key = next((key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in shape), None)
            if key == "$ref":
                inner = [resolver_of(self.json).lookup(shape[key]).contents]
            else:
                inner = [each for each in shape.get(key, ()) if each != {"type": "null"}]
            if len(inner) != 1 or not isinstance(inner[0], dict):
                break
            shape = inner[0] | {name: value for name, value in shape.items() if name != key}
        return dict(shape)

    @cached_property
    def _validator(self) -> Any:
        # An empty registry, or a $ref could make a worker fetch a URL.
        validator = _validator_class(validator_for(self.json, Draft202012Validator))
        # A part that names its draft, as a "$ref" to the root does, would be checked without our multipleOf.
        schema = {key: value for key, value in self.json.items() if key != "$schema"}
        return validator(schema, format_checker=FormatChecker(["date"]), registry=Registry())


def mismatch_of(schema: Json, texts: list[str]) -> SchemaMismatch | None:
    """Return why answers do not fit a request's own schema. One that cannot be checked here is left to the server."""
    held = Schema("", schema)
    try:
        for text in texts:
            held.read(text)
    except SchemaMismatch as mismatch:
        return None if isinstance(mismatch, Uncheckable) else mismatch
    return None


def resolver_of(schema: Json) -> Any:
    return Registry[Any]().resolver_with_root(DRAFT202012.create_resource(schema))


def _by_model(model: type[BaseModel], value: Any) -> Any:
    try:
        return model.model_validate_json(json.dumps(value)).model_dump(mode="json", by_alias=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise SchemaMismatch(f"{_place(first['loc'])}: {first['msg']}") from None
    except Exception as error:
        # A validator is the user's code, and one answer that trips it must not end the run.
        raise SchemaMismatch(f"a validator of {model.__name__} raised {error!r}") from None


def _place(path: Any) -> str:
    return ".".join(map(str, path)) or "the whole"


def _multiple_of(validator: Any, step: Any, value: Any, _: Json) -> Iterator[jsonschema.ValidationError]:
    """Compare in decimal, since in binary 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield jsonschema.ValidationError(f"{value!r} is not a multiple of {step}")


@cache
def _validator_class(base: Any) -> Any:
    return extend(base, {"multipleOf": _multiple_of})  # type: ignore[no-untyped-call]
