"""Whether an answer fits its schema."""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from pydantic import BaseModel, ValidationError
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from forebay.bounds import OutOfTime, cpu_time_limit

Json = dict[str, Any]

CHECK_SECONDS = 2
TOO_SLOW = "schema_too_slow"
_LONGEST_REASON = 300
_LONGEST_CHAIN = 16


class Misfit(Exception):
    """An answer that cannot be used. The message says why."""

    def __init__(self, reason: str, code: str = "invalid_output") -> None:
        super().__init__(reason if len(reason) <= _LONGEST_REASON else f"{reason[:150]} ... {reason[-100:]}")
        self.code = code


@dataclass(frozen=True)
class Schema:
    name: str
    json: Json
    model: type[BaseModel] | None = None
    """Its validators can say more than JSON Schema can."""

    @property
    def fields(self) -> list[str]:
        return list(self.resolved(self.json).get("properties", ()))

    @cached_property
    def constraint(self) -> Json:
        """Without the keys that are for Forebay alone."""
        return {key: value for key, value in self.json.items() if not key.startswith("x-") and key != "$schema"}

    @property
    def response_format(self) -> Json:
        return {"type": "json_schema", "json_schema": {"name": "answer", "schema": self.constraint}}

    def read(self, text: str, finish_reason: str | None) -> Any:
        """The value in a model's answer. Raises Misfit."""
        try:
            value = json.loads(_unfenced(text), parse_float=_finite, parse_constant=_finite)
        except (ValueError, RecursionError) as error:
            if finish_reason == "length":
                raise Misfit("it was cut off at max_tokens, or at the end of the context", "truncated_output") from None
            raise Misfit(f"it is not JSON: {error}") from None
        return self.checked(value)

    def checked(self, value: Any) -> Any:
        """The value, as the Pydantic model leaves it if there is one. Raises Misfit."""
        try:
            with cpu_time_limit(CHECK_SECONDS):
                return _by_model(self.model, value) if self.model else self._by_json_schema(value)
        except OutOfTime:
            reason = f"it takes more than {CHECK_SECONDS} s to check. A pattern with nested repeats can do that"
            raise Misfit(reason, TOO_SLOW) from None

    def _by_json_schema(self, value: Any) -> Any:
        try:
            error = best_match(self._validator.iter_errors(value))
        except (RecursionError, Unresolvable, OverflowError):
            raise Misfit("it cannot be checked against the schema") from None
        if error:
            raise Misfit(f"{_place(error.absolute_path)}: {error.message}")
        return value

    def allows_null(self, shape: Any) -> bool:
        """`shape` is a part of this schema."""
        return bool(self._validator.evolve(schema=shape).is_valid(None))

    def resolved(self, shape: Any) -> Json:
        """A part of this schema, without the $ref or the choice of null that is wrapped around it."""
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
        validator = validator_for(self.json, Draft202012Validator)
        return validator(self.json, format_checker=FormatChecker(["date"]), registry=Registry())


def resolver_of(schema: Json) -> Any:
    return Registry[Any]().resolver_with_root(DRAFT202012.create_resource(schema))


def _by_model(model: type[BaseModel], value: Any) -> Any:
    try:
        return model.model_validate_json(json.dumps(value)).model_dump(mode="json", by_alias=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise Misfit(f"{_place(first['loc'])}: {first['msg']}") from None
    except Exception as error:
        # A validator is the user's code, and one answer that trips it must not end the run.
        raise Misfit(f"a validator of {model.__name__} raised {error!r}") from None


def _place(path: Any) -> str:
    return ".".join(map(str, path)) or "the whole"


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is no finite number")
    return number


def _unfenced(text: str) -> str:
    """A server that ignores the constraint lets the model put its JSON in a Markdown block."""
    text = text.strip()
    return text[3:-3].removeprefix("json") if text.startswith("```") and text.endswith("```") else text
