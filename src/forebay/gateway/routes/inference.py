"""The live routes, and the list of models."""

import asyncio

from fastapi import APIRouter, Request, Response

from forebay.client.order import Order
from forebay.gateway import shapes
from forebay.gateway.bodies import read_object, respond
from forebay.gateway.callers import Caller
from forebay.gateway.desk import Ticket
from forebay.gateway.live import LiveReply
from forebay.gateway.parts import Parts
from forebay.gateway.refusals import Refusal, missing
from forebay.gateway.requests import checked_body
from forebay.gateway.routes.common import Authorized, authorize, json_body, parts_of
from forebay.protocol.routes import CHAT, COMPLETE, EMBED, Route
from forebay.queue import calls
from forebay.settings import LANES

router = APIRouter(tags=["Live"])

LIVE_ROUTES = {route.path: route for route in (CHAT, COMPLETE, EMBED)}

_LANE_HEADER = "x-forebay-lane"
_LISTING_SECONDS = 1


async def live(request: Request) -> Response:
    parts, route, caller = parts_of(request), LIVE_ROUTES[request.scope["path"]], await authorize(request)
    given = await read_object(request, caller.tenant, parts.settings.gateway.max_body_bytes)
    body = caller.allowed_body(checked_body(route, given, is_live=True), parts.settings)
    usual = parts.intake.model_lanes.get(body.get("model") or "", "critical")
    lane = caller.lane(request.headers.get(_LANE_HEADER), usual, "critical")
    if not parts.settings.servers:
        raise Refusal(503, "no_server", "The gateway was started without --server, and so takes only batches and jobs")
    has_token_limit = caller.limits.tokens_per_minute is not None
    await parts.callers.admit(caller, lane, parts.intake.sizer.measure(route, body).tokens if has_token_limit else 0)
    deadline = asyncio.get_running_loop().time() + parts.settings.gateway.wait_seconds
    return LiveReply(parts.server_caller, parts.demand, Order(route, body), Ticket(caller.tenant, lane, deadline))


def _describe(route: Route, name: str, description: str) -> None:
    """For the OpenAPI document, and the answer to another method. The requests themselves get to `live` sooner."""
    lane = {"name": _LANE_HEADER, "in": "header", "required": False, "schema": {"type": "string", "enum": LANES}}
    kinds = ["application/json"] + ["text/event-stream"] * (route is not EMBED)
    router.post(
        route.path,
        name=name,
        description=description,
        openapi_extra=json_body(route.request) | {"parameters": [lane]},
        responses={200: {"description": "The server's reply", "content": {kind: {} for kind in kinds}}},
    )(live)


_describe(CHAT, "chat", "Answer a chat, whole or as a stream.")
_describe(COMPLETE, "complete", "Continue a text, whole or as a stream.")
_describe(EMBED, "embed", "Embed texts.")


@router.get("/v1/models", response_model=shapes.ModelList)
async def list_models(request: Request, caller: Authorized) -> Response:
    """List the models that the tenant may use, with those that are declared and have no server at the moment."""
    names = await _models(parts_of(request), caller)
    return respond(shapes.ModelList(data=[shapes.Model(id=name) for name in names]))


@router.get("/v1/models/{model:path}", response_model=shapes.Model)
async def retrieve_model(request: Request, caller: Authorized, model: str) -> Response:
    """Describe one of them."""
    if model not in await _models(parts_of(request), caller):
        raise missing("model", model)
    return respond(shapes.Model(id=model))


async def _models(parts: Parts, caller: Caller) -> list[str]:
    servers, settings = parts.desk.servers, parts.settings
    # Asking would wake a server that has scaled to zero.
    if not settings.probe_on_demand:
        await asyncio.wait([servers.in_background(servers.refresh())], timeout=_LISTING_SECONDS)
    offered = {model for server in servers.all for model in (server.catalog and server.catalog.models) or ()}
    names = {*(offered or await calls.models(()).send(parts.client)), *settings.models}
    return sorted(filter(caller.may_use, names))
