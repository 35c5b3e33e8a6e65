"""Puts constraints on an answer in the form that today's vLLM obeys. It silently ignores the `guided_*` fields."""

import json
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeGuard

from pydantic import BaseModel, PydanticUserError

from forebay.errors import InvalidParameters

_CONSTRAINTS = ("json", "regex", "choice", "grammar")
_OLD_NAMES = {f"guided_{name}": name for name in (*_CONSTRAINTS, "whitespace_pattern")}
_FIELDS = frozenset((*_OLD_NAMES, "structured_outputs", "response_format"))
_RETRY_TEMPERATURE = 0.4
"""At 0 a model would give the same answer again."""


def translate(body: dict[str, Any]) -> tuple[dict[str, Any], type[BaseModel] | None]:
    """Return the body with its constraints in today's form, and the Pydantic model if one was given as a schema."""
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


def asked_again(request: dict[str, Any], complaint: str) -> dict[str, Any]:
    """Return the request with the reason why its last answer could not be used, where it has messages to take that."""
    if isinstance(temperature := request.get("temperature"), int | float):
        request = request | {"temperature": max(temperature, _RETRY_TEMPERATURE)}
    *earlier, last = request.get("messages") or [{}]
    if last.get("role") != "user":
        return request
    note, content = f"An earlier answer could not be used: {complaint}", last.get("content") or ""
    content = [*content, {"type": "text", "text": note}] if isinstance(content, list) else f"{content}\n{note}"
    return request | {"messages": [*earlier, last | {"content": content}]}


def without_constraints(body: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in body.items() if name not in _FIELDS}


def has_constraint(body: dict[str, Any]) -> bool:
    """Return whether the body has a constraint that only vLLM's own field carries."""
    outputs = body.get("structured_outputs")
    return isinstance(outputs, dict) and any(outputs.get(name) is not None for name in (*_CONSTRAINTS, "json_object"))


def asks_for_json(body: dict[str, Any]) -> bool:
    outputs = _part(body, "structured_outputs")
    kind = _part(body, "response_format").get("type")
    return kind in ("json_schema", "json_object") or outputs.get("json") is not None or bool(outputs.get("json_object"))


def json_schema_of(body: dict[str, Any]) -> dict[str, Any] | None:
    """Return the JSON Schema that the body holds its answer to."""
    schema = _part(_part(body, "response_format"), "json_schema").get("schema")
    schema = schema or _part(body, "structured_outputs").get("json")
    with suppress(ValueError, RecursionError):
        schema = json.loads(schema) if isinstance(schema, str) else schema
    return schema if isinstance(schema, dict) and asks_for_json(body) else None


def allowed_texts(body: dict[str, Any]) -> list[Any]:
    """Return the texts of which the answer has to be one, or none if it is free."""
    texts = _part(body, "structured_outputs").get("choice")
    return list(texts) if isinstance(texts, list | tuple) else []


def _part(value: dict[str, Any], name: str) -> dict[str, Any]:
    part = value.get(name)
    return part if isinstance(part, dict) else {}


def is_model(value: Any) -> TypeGuard[type[BaseModel]]:
    return isinstance(value, type) and issubclass(value, BaseModel)


@lru_cache(maxsize=256)
def _json_schema(model: type[BaseModel]) -> dict[str, Any]:
    try:
        return model.model_json_schema()
    except PydanticUserError as error:
        raise InvalidParameters(f"{model.__name__} has no JSON schema: {error.message}") from None
