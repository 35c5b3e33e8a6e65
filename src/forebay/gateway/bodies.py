"""Reading a request's JSON within limits, and writing JSON back."""

import asyncio
import json
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel, ValidationError

from forebay import strict_json
from forebay.gateway.body_budget import stream_body
from forebay.gateway.errors import ApiError, invalid_value
from forebay.gateway.state import GatewayState
from forebay.tables.json_records import DEEPEST_NESTING, is_too_deep

M = TypeVar("M", bound=BaseModel)

MOST_VALUES = 1_000_000
"""The most values in a body. One of tiny values takes a hundred times its size in memory, and seconds to check."""
SMALL_BODY_BYTES = 2**16
"""This is enough for any body that has no prompt."""


async def read_object(request: Request, tenant: str, most_bytes: int) -> dict[str, Any]:
    return await read_with(_parsed, request, tenant, most_bytes)


async def read_with(
    parse: Callable[[bytearray], dict[str, Any]], request: Request, tenant: str, most_bytes: int
) -> dict[str, Any]:
    """Read a body within the gateway's budget and parse it. Its size is left in the scope, as `body_bytes`."""
    state: GatewayState = request.scope["gateway"]
    declared = request.headers.get("content-length", "")
    reserved = int(declared) if declared.isdecimal() else 0
    if reserved > most_bytes:
        raise too_large(most_bytes)
    if reserved > SMALL_BODY_BYTES:
        await state.bodies.reserve(request, tenant, reserved)
    content, reserved = bytearray(), max(reserved, SMALL_BODY_BYTES)
    async for piece in stream_body(request, state.settings.gateway.stall_seconds):
        content += piece
        if len(content) > most_bytes:
            raise too_large(most_bytes)
        if len(content) > reserved:
            # It has not said how long it is. Reserving bit by bit would let two such bodies block each other.
            await state.bodies.reserve(request, tenant, reserved := most_bytes)
    if SMALL_BODY_BYTES < len(content) < reserved:
        state.bodies.shrink(request, tenant, len(content))
    request.scope["body_bytes"] = len(content)
    return parse(content) if len(content) <= SMALL_BODY_BYTES else await asyncio.to_thread(parse, content)


async def count_as_body(request: Request, tenant: str, size: int) -> None:
    """Count a body at the size to which it is about to grow, and wait for that much room."""
    request.scope["body_bytes"] = size
    if size > SMALL_BODY_BYTES:
        # Holding one reservation while it waits for another would let two requests block each other.
        request.scope["cleanup"].close()
        await request.scope["gateway"].bodies.reserve(request, tenant, size)


def as_model(model: type[M], body: Any) -> M:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"]
        if first["type"] == "string_pattern_mismatch" and (field := model.model_fields.get(str(first["loc"][-1]))):
            # People read a description more easily than a regular expression.
            reason = field.description or reason
        raise bad_field(first["loc"], "It has to be an object" if first["type"] == "model_type" else reason) from None


def bad_field(place: tuple[int | str, ...], reason: str) -> ApiError:
    param = ".".join(map(str, place))[:200]
    return invalid_value(param, f"Bad field {param!r}: {reason}")


def too_large(most_bytes: int) -> ApiError:
    return ApiError(413, "too_large", f"The request is over the limit of {most_bytes:,} bytes")


def respond(body: BaseModel | dict[str, Any], status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Return a JSON response. It is written in ASCII, which can carry any text that a caller or a model has made."""
    content = strict_json.dumps(body.model_dump() if isinstance(body, BaseModel) else body, separators=(",", ":"))
    return Response(content, status, headers, "application/json")


def report(body: BaseModel) -> Response:
    """Return a model that has times or dates, with those in ISO 8601."""
    return respond(body.model_dump(mode="json"))


def _parsed(content: bytearray) -> dict[str, Any]:
    if sum(map(content.count, (b",", b"[", b"{"))) > MOST_VALUES:
        raise ApiError(413, "too_large", f"The body has more than {MOST_VALUES:,} commas and opening brackets")
    try:
        text = content.decode("utf-8-sig")
        if is_too_deep(text):
            raise invalid_value(None, f"The body is nested more than {DEEPEST_NESTING} levels deep")
        body = json.loads(text)
    except ValueError as error:
        raise ApiError(400, "invalid_json", f"The body is not JSON in UTF-8: {error}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "invalid_json", "The body has to be a JSON object")
    return body
