"""Helpers that the routes share: authorization, paging, and describing the bodies that they read themselves."""

import asyncio
import ipaddress
from collections.abc import Callable
from typing import Annotated, Any, TypeVar
from urllib.parse import urlsplit

from fastapi import Depends, Query, Request
from pydantic import BaseModel

from forebay.errors import ConfigurationError
from forebay.gateway.auth import Principal
from forebay.gateway.bodies import SMALL_BODY_BYTES, as_model, read_object
from forebay.gateway.errors import ApiError, invalid_value
from forebay.gateway.files import records
from forebay.gateway.files.records import Item
from forebay.gateway.state import GatewayState
from forebay.protocol.requests import scoped_to_tenant
from forebay.protocol.routes import Route
from forebay.queue.records import LONGEST_NAME

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

described: dict[str, type[BaseModel]] = {}
"""The models that `json_body` has referred to, which the OpenAPI document has to define."""


def state_of(request: Request) -> GatewayState:
    state: GatewayState = request.scope["gateway"]
    return state


def key_in(request: Request) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return (key if scheme.lower() == "bearer" else request.headers.get("x-api-key", "")).strip()


def request_id_for(request: Request, tenant: str, route: Route) -> str | None:
    """Return the caller's X-Request-Id as a server gets it."""
    given: str | None = request.scope["request_id"]
    # One tenant's hanging up must not end another's request that has the same id.
    return f"{given}-{scoped_to_tenant(tenant)[-8:]}" if given and route.is_aborted_by_id else given


async def authorize(request: Request) -> Principal:
    principal = await state_of(request).auth.with_key(key_in(request))
    if principal.is_keyless and not _is_from_this_machine(request):
        raise ApiError(
            403,
            "not_loopback",
            "With no API key configured, the gateway answers only requests for a loopback address, and none that a "
            "proxy or another site's page has sent. Make a key with `forebay tenant key NAME`.",
        )
    request.scope["principal"] = principal
    return principal


Authorized = Annotated[Principal, Depends(authorize)]


async def _operator(principal: Authorized) -> Principal:
    if not principal.is_operator:
        raise ApiError(403, "operator_only", "Only the operator can do this, with gateway.operator_key")
    return principal


Operator = Annotated[Principal, Depends(_operator)]
Name = Annotated[str, Query(min_length=1, max_length=LONGEST_NAME, pattern=r"^[^\x00-\x1f\x7f]*$")]
"""A tenant, a queue or a job's id. It goes in the query, since it may hold a slash."""


async def small_body(request: Request, principal: Principal, model: type[M]) -> M:
    return as_model(model, await read_object(request, principal.tenant, SMALL_BODY_BYTES))


async def acting(request: Request, action: Callable[[], T]) -> T:
    """Make a change to the queue from a thread, and have the next reading show it."""
    try:
        return await asyncio.to_thread(action)
    except ConfigurationError as error:
        raise invalid_value(None, str(error)) from None
    finally:
        state_of(request).readings.forget()


def _is_from_this_machine(request: Request) -> bool:
    """Return whether a request is really local. A page from any site can make a browser send to loopback."""
    headers = request.headers
    host = headers.get("host", "localhost")
    if "x-forwarded-for" in headers or "forwarded" in headers or headers.get("sec-fetch-site", "").endswith("-site"):
        return False
    try:
        name = urlsplit(f"//{host}").hostname or ""
        is_own_page = urlsplit(headers.get("origin", f"//{host}")).netloc == host
        return is_own_page and (name == "localhost" or ipaddress.ip_address(name).is_loopback)
    except ValueError:
        return False


def json_body(model: type[BaseModel], example: dict[str, Any]) -> dict[str, Any]:
    """Describe a body for OpenAPI only. FastAPI would read a declared body whole, before it had asked for the key."""
    described[model.__name__] = model
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema, "example": example}}}}


async def check_count(state: GatewayState, principal: Principal, kind: str, nouns: str) -> None:
    most = state.settings.gateway.max_items
    if await records.count(principal.tenant, kind).send(state.client) >= most:
        raise ApiError(429, "too_many_items", f"The tenant has {most:,} {nouns}, which is the most that it may keep")


def paging(found: list[Item], limit: int) -> dict[str, Any]:
    """Return the paging fields of a list. `found` has one more item than the limit if there are more."""
    ids: list[str | None] = [item.id for item in found[:limit]] or [None]
    return {"first_id": ids[0], "last_id": ids[-1], "has_more": len(found) > limit}
