"""The routes that take a request for a model, and answer it while the caller waits."""

import asyncio
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from forebay.gateway.auth import Principal
from forebay.gateway.bodies import read_object, read_with
from forebay.gateway.dependencies import authorize, json_body, key_in, request_id_for, state_of
from forebay.gateway.errors import RETRY_SECONDS, ApiError
from forebay.gateway.live import audio_forms
from forebay.gateway.live.permits import LiveContext
from forebay.gateway.live.reply import Keeper, LiveReply
from forebay.gateway.validation import checked_body
from forebay.protocol.requests import Body
from forebay.protocol.routes import ROUTE_OF_PATH, Route
from forebay.servers.call import InferenceCall
from forebay.settings import LANES

router = APIRouter(tags=["Live"])

_QUESTION = {"messages": [{"role": "user", "content": "Name a river."}]}
_EXAMPLES: dict[str, dict[str, Any]] = {
    "/v1/chat/completions": _QUESTION | {"max_tokens": 50},
    "/v1/messages/count_tokens": _QUESTION,
    "/tokenize": {"prompt": "Name a river."},
    "/detokenize": {"tokens": [100, 101]},
}
"""The page of the API offers these, and for any other route the request that probes a server."""
_LANE_HEADER = "x-forebay-lane"
_OPEN_REQUEST_BYTES = 2**14
"""What a request that waits counts as beside its body, for its connection and its task."""


async def live(request: Request) -> Response:
    route, principal = ROUTE_OF_PATH[request.scope["path"]], await authorize(request)
    body = checked_body(route, await read_request(request, principal, route), is_live=True)
    return await admit(request, principal, route, body, Keeper())


async def read_request(request: Request, principal: Principal, route: Route) -> dict[str, Any]:
    most_bytes = state_of(request).settings.gateway.max_body_bytes
    if route.takes_audio:
        parse = partial(audio_forms.body_in, request.headers.get("content-type", ""))
        return await read_with(parse, request, principal.tenant, most_bytes)
    return await read_object(request, principal.tenant, most_bytes)


def lane_of(request: Request, principal: Principal, body: Body, highest: str) -> str:
    """Return the lane that the header asks for, or else `batch` for the flex tier, the model's own, or the highest."""
    usual = state_of(request).enqueue_settings.model_lanes.get(body.get("model") or "", highest)
    usual = max(usual, "batch", key=LANES.index) if _is_flex(body) else usual
    return principal.lane(request.headers.get(_LANE_HEADER), usual, highest)


async def admit(request: Request, principal: Principal, route: Route, checked: Body, keeper: Keeper) -> LiveReply:
    """Hold a checked request to its tenant's limits, and return the reply that will send it."""
    state = state_of(request)
    body = principal.allowed_body(route, checked, state.settings)
    lane = lane_of(request, principal, body, "critical")
    principal.check_not_paused()
    if state.session.servers.registry.is_empty:
        raise ApiError(503, "no_server", "The gateway has no server. Give it --server, or run `forebay server add`.")
    size = request.scope["body_bytes"] + _OPEN_REQUEST_BYTES
    if _is_flex(body) and not state.flex_bodies.reserve_now(request, principal.tenant, size):
        message = "The gateway holds as many flex requests as its memory allows. Send fewer at once, or make a batch"
        raise ApiError(429, "too_many_bodies", message, retry_after=RETRY_SECONDS)
    has_token_limit = route.needs_engine and principal.limits.tokens_per_minute is not None
    await state.auth.admit(
        principal, lane, state.enqueue_settings.sizer.prompt_size(route, body)[0] if has_token_limit else 0
    )
    context = LiveContext(
        principal.tenant, lane, asyncio.get_running_loop().time() + state.settings.gateway.wait_seconds
    )
    if _is_flex(body):
        context.deadline, context.check_again = None, partial(_check_again, request)
    call = InferenceCall(route, body, request_id=request_id_for(request, principal.tenant, route))
    return LiveReply(state.retrier, state.demand, call, context, keeper)


async def _check_again(request: Request) -> None:
    """Check what may have changed over the hours that a flex request can wait: its key, its budget and a pause."""
    principal = await state_of(request).auth.with_key(key_in(request))
    principal.check_not_paused()
    principal.check_budget()


def _is_flex(body: Body) -> bool:
    return body.get("service_tier") == "flex"


def _describe(path: str, route: Route) -> None:
    """Register a path for the OpenAPI document and for other methods. Its requests are taken by the fast path."""
    lane = {"name": _LANE_HEADER, "in": "header", "required": False, "schema": {"type": "string", "enum": LANES}}
    kinds = ["application/json"] + ["text/event-stream"] * route.can_stream
    form = {"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": audio_forms.SCHEMA}}}}
    body = form if route.takes_audio else json_body(route.request, _EXAMPLES.get(route.path, route.canary))
    router.post(
        path,
        name=route.name if path == route.path else path[1:].replace("/", "_") + "_alias",
        description=route.summary,
        openapi_extra=body | {"parameters": [lane]},
        responses={200: {"description": "The server's reply", "content": {kind: {} for kind in kinds}}},
    )(live)


for _path, _route in ROUTE_OF_PATH.items():
    _describe(_path, _route)
