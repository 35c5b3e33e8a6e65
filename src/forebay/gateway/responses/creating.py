"""Making a response: going on from an earlier one, keeping it, and queueing one that is to run in the background."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict

from forebay.errors import InvalidJob, InvalidModel, QueueFull
from forebay.gateway import jobs
from forebay.gateway.auth import Principal
from forebay.gateway.bodies import SMALL_BODY_BYTES, as_model, count_as_body, respond
from forebay.gateway.dependencies import authorize, state_of
from forebay.gateway.errors import ApiError, invalid_value, over_quota, unavailable
from forebay.gateway.files import records
from forebay.gateway.files.routes import remove_item
from forebay.gateway.files.store import StoreFailed
from forebay.gateway.live import routes as live
from forebay.gateway.live.reply import STREAM_HEADERS, Keeper
from forebay.gateway.responses import items
from forebay.gateway.responses.background import queued_response
from forebay.gateway.responses.following import own_response, stream_of
from forebay.gateway.responses.keeping import new_id
from forebay.gateway.state import GatewayState
from forebay.gateway.validation import checked_body
from forebay.protocol.chunks import Event
from forebay.protocol.requests import Body, with_extra_body
from forebay.protocol.routes import RESPOND
from forebay.protocol.routes.base import Json
from forebay.queue.connection import REDIS_ERRORS

_LARGEST_ECHO = 2**21
"""The limit on what a background response repeats of its request, which its stream in Redis has several times."""


class _State(BaseModel):
    """The fields of a request that are for the gateway, and that no server gets."""

    model_config = ConfigDict(strict=True)

    store: bool | None = None
    background: bool | None = None
    previous_response_id: str | None = None


@dataclass
class _ResponseKeeper(Keeper):
    state: GatewayState
    tenant: str
    named: Json
    conversation: list[Json] | None
    """The input to keep, or None if the response is not to be stored."""
    is_small: bool

    def shown(self, event: Event) -> Event:
        response = event.get("response")
        return event | {"response": response | self.named} if isinstance(response, dict) else event

    async def kept(self, reply: Json) -> Json:
        response = reply | self.named
        try:
            if self.conversation is not None:
                parts: Any = {"response": response, "input": self.conversation}
                await self.state.responses.keep(response["id"], parts, tenant=self.tenant, is_small=self.is_small)
        except (StoreFailed, *REDIS_ERRORS):
            raise unavailable("store_unavailable", "The gateway cannot store the response at the moment") from None
        return response

    async def kept_in(self, last: Event) -> Event:
        return last | {"response": await self.kept(last["response"])}


async def create_response(request: Request) -> Response:
    """Make a response. Its requests come by the fast path."""
    state, principal = state_of(request), await authorize(request)
    given = with_extra_body(await live.read_request(request, principal, RESPOND))
    asked = as_model(_State, given)
    given = {name: value for name, value in given.items() if name not in _State.model_fields}
    if asked.background and asked.store is False:
        raise invalid_value("background", "A background response has to be stored")
    if asked.previous_response_id:
        given["input"] = await _continued(request, principal, asked.previous_response_id, given.get("input"))
    body = checked_body(RESPOND, given, is_live=True)
    if asked.store is not False:
        await _check_room(state, principal)
    named = {"id": new_id(), "previous_response_id": asked.previous_response_id or None}
    if asked.background:
        return await _start(request, principal, body, named)
    conversation = None if asked.store is False else items.as_items(body["input"])
    keeper = _ResponseKeeper(state, principal.tenant, named, conversation, _is_small(request))
    return await live.admit(request, principal, RESPOND, body, keeper)


async def _continued(request: Request, principal: Principal, earlier_id: str, given: Any) -> Any:
    """Return the input with the conversation so far before it."""
    state, param = state_of(request), "previous_response_id"
    kept = await own_response(state, principal.tenant, earlier_id, ["input", "response"], param)
    if not kept.has("response"):
        raise invalid_value(param, "The previous response has not ended, so there is nothing to go on from")
    size = request.scope["body_bytes"] + kept.size_of("input") + kept.size_of("response")
    if size > (most := state.settings.gateway.max_body_bytes):
        raise ApiError(413, "too_large", f"The conversation is over the limit of {most:,} bytes", param=param)
    await count_as_body(request, principal.tenant, size)
    if (earlier := await state.responses.read(kept, "response")).get("status") in ("failed", "cancelled"):
        raise invalid_value(param, f"The previous response is {earlier['status']}, so there is nothing to go on from")
    if not isinstance(given, str | list | None):
        return given
    return [*items.history_after(await state.responses.read(kept, "input"), earlier), *items.as_items(given or [])]


async def _check_room(state: GatewayState, principal: Principal) -> None:
    """Refuse before any work is done. A response that has been made is always kept."""
    quota = principal.limits.max_stored_bytes
    if quota is not None and await records.stored_bytes(principal.tenant).send(state.client) >= quota:
        raise over_quota(quota, "Delete some responses or files, or send store: false.", "store")


async def _start(request: Request, principal: Principal, checked: Body, named: Json) -> Response:
    """Queue a background response."""
    state, response_id = state_of(request), named["id"]
    body = principal.allowed_body(RESPOND, checked_body(RESPOND, checked | {"stream": None}), state.settings)
    lane = live.lane_of(request, principal, body, "default")
    job = jobs.new_job(request, principal.tenant, RESPOND, RESPOND.stream.request(body), response_id, lane)
    job.notice = json.dumps({"id": response_id})
    queued = queued_response(named, checked, body.get("model") or _default_model(state))
    if not _is_small(request) and len(json.dumps(queued)) > _LARGEST_ECHO:
        raise ApiError(
            413, "too_large", f"In the background, instructions and tools can be up to {_LARGEST_ECHO:,} bytes"
        )
    await jobs.admit_job(state, principal, job)
    parts: Any = {"queued": queued, "input": items.as_items(checked["input"])}
    await state.responses.keep(response_id, parts, tenant=principal.tenant, is_small=_is_small(request))
    try:
        await jobs.enqueue_job(state, job)
    except (QueueFull, InvalidJob):
        await remove_item(state, response_id)
        raise
    if checked.get("stream"):
        return StreamingResponse(stream_of(request, principal.tenant, response_id, -1), headers=STREAM_HEADERS)
    return respond(queued)


def _default_model(state: GatewayState) -> str:
    with suppress(InvalidModel):
        return state.session.servers.place(RESPOND, None).model
    return ""


def _is_small(request: Request) -> bool:
    return bool(request.scope["body_bytes"] <= SMALL_BODY_BYTES)
