"""Checks a request for a model, whether it is live, a job or a row."""

import re
from typing import Any

from pydantic import TypeAdapter

from forebay.errors import InvalidParameters
from forebay.gateway.errors import invalid_value
from forebay.messages.parse import check_values
from forebay.protocol.requests import Body
from forebay.protocol.routes import Route
from forebay.queue.records import LONGEST_NAME

_WHOLE = TypeAdapter(int)
MOST_MODELS = 256
"""Each claim looks at every model that jobs wait for, so one tenant's made-up names would slow all tenants down."""


def checked_body(route: Route, given: dict[str, Any], *, is_live: bool = False) -> Body:
    """Return the checked body, or raise an ApiError. Check the model only after this, which lifts `extra_body`."""
    try:
        body = route.request.body_from(given, may_stream=is_live and route.can_stream)
    except InvalidParameters as error:
        named = re.match(r"Bad request field '(\w+)'", error.message)
        raise invalid_value(named and named[1], error.message) from None
    if "extra_body" in body:
        # A worker would lift this one too, and its model has not been checked.
        raise invalid_value("extra_body", "Bad request field 'extra_body': it has to be an object, and hold no other")
    if route.needs_engine and not route.has_prompt(body):
        raise invalid_value(route.request.content_field, "The prompt is empty")
    if len(body.get("model") or "") > LONGEST_NAME:
        raise invalid_value("model", f"A model's name has at most {LONGEST_NAME} characters")
    if not isinstance(body.get("stream"), bool | None):
        raise invalid_value("stream", "Bad request field 'stream': it has to be true or false")
    if not isinstance(body.get("stream_options"), dict | None):
        raise invalid_value("stream_options", "Bad request field 'stream_options': it has to be an object")
    if route.can_store:
        # What a server stores has no owner.
        body = body | {"store": False}
    if not isinstance(body.get("n"), int | None) and "n" in route.request.__pydantic_fields__:
        # A server reads "64" and 64.0 as numbers, and so they have to count in the stock.
        body = body | {"n": _WHOLE.validate_python(body["n"])}
    try:
        if not is_live:
            check_values(body)
    except InvalidParameters as error:
        raise invalid_value(None, f"The request {error.message}") from None
    return body
