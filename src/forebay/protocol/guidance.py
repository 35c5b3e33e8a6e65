"""Constraints on an answer, in the form that today's vLLM obeys. It ignores the `guided_*` fields without a word."""

from functools import lru_cache
from typing import Any, TypeGuard

from pydantic import BaseModel, PydanticUserError

from forebay.errors import InvalidParameters

_CONSTRAINTS = ("json", "regex", "choice", "grammar")
_OLD_NAMES = {f"guided_{name}": name for name in (*_CONSTRAINTS, "whitespace_pattern")}
_FIELDS = frozenset((*_OLD_NAMES, "structured_outputs", "response_format"))


def translate(body: dict[str, Any]) -> tuple[dict[str, Any], type[BaseModel] | None]:
    """The body to send, and the Pydantic model if one was given as a schema."""
    if _FIELDS.isdisjoint(body):
        return body, None
    outputs = body.get("structured_outputs") or {}
    if not isinstance(outputs, dict):
        raise InvalidParameters("Bad request field 'structured_outputs': Input should be a valid dictionary")
    old = {name: body[name] for name in _OLD_NAMES if body.get(name) is not None}
    given = [name for name in old if _OLD_NAMES[name] in _CONSTRAINTS]
    given += [f"structured_outputs.{name}" for name in _CONSTRAINTS if outputs.get(name) is not None]
    outputs = outputs | {_OLD_NAMES[name]: value for name, value in old.items()}
    body = {name: value for name, value in body.items() if name not in _OLD_NAMES}

    schema = None
    response_format = body.get("response_format")
    if is_model(response_format):
        schema = response_format
        named = {"name": schema.__name__, "schema": _json_schema(schema)}
        body["response_format"] = {"type": "json_schema", "json_schema": named}
        given.append("response_format")
    elif old and isinstance(response_format, dict) and response_format.get("type") != "text":
        given.append("response_format")
    if len(given) > 1:
        raise InvalidParameters(f"A request takes one constraint, and this has {' and '.join(given)}")
    if is_model(outputs.get("json")):
        schema = outputs["json"]
        outputs["json"] = _json_schema(schema)
    return body | ({"structured_outputs": outputs} if outputs else {}), schema


def has_constraint(body: dict[str, Any]) -> bool:
    """Return whether the body has a constraint that only vLLM's own field carries."""
    outputs = body.get("structured_outputs")
    return isinstance(outputs, dict) and any(outputs.get(name) is not None for name in (*_CONSTRAINTS, "json_object"))


def is_model(value: Any) -> TypeGuard[type[BaseModel]]:
    return isinstance(value, type) and issubclass(value, BaseModel)


@lru_cache(maxsize=256)
def _json_schema(model: type[BaseModel]) -> dict[str, Any]:
    try:
        return model.model_json_schema()
    except PydanticUserError as error:
        raise InvalidParameters(f"{model.__name__} has no JSON schema: {error.message}") from None
