"""Serves OpenAI's routes for reading, cancelling and deleting responses."""

import asyncio
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from forebay.gateway.bodies import respond
from forebay.gateway.dependencies import Authorized, state_of
from forebay.gateway.errors import ApiError, invalid_value, not_found
from forebay.gateway.files.routes import remove_item
from forebay.gateway.jobs import revoke_job
from forebay.gateway.live.reply import STREAM_HEADERS
from forebay.gateway.responses import items
from forebay.gateway.responses.following import as_it_is, own_response, read_part, stream_of
from forebay.protocol.routes import RESPOND
from forebay.queue import producer

router = APIRouter(prefix=RESPOND.path, tags=["Responses"])


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True


class ItemList(BaseModel):
    object: Literal["list"] = "list"
    data: list[dict[str, Any]]
    first_id: str | None
    last_id: str | None
    has_more: bool


@router.get("/{response_id}", responses={200: {"content": {"application/json": {}, "text/event-stream": {}}}})
async def retrieve_response(
    request: Request, principal: Authorized, response_id: str, stream: bool = False, starting_after: int = -1
) -> Response:
    """Get a stored response, or with `stream` its events whose numbers are above `starting_after`."""
    state = state_of(request)
    if not stream:
        return respond(await as_it_is(request, principal.tenant, response_id))
    kept = await own_response(state, principal.tenant, response_id, ())
    if starting_after >= 0 and not kept.has("queued"):
        raise invalid_value("starting_after", "Only a background response keeps the numbers of its events")
    return StreamingResponse(stream_of(request, principal.tenant, response_id, starting_after), headers=STREAM_HEADERS)


@router.post("/{response_id}/cancel")
async def cancel_response(request: Request, principal: Authorized, response_id: str) -> Response:
    """Stop a background response that waits or runs."""
    state = state_of(request)
    if not (await own_response(state, principal.tenant, response_id, ())).has("response"):
        await revoke_job(state, response_id)
    response = await as_it_is(request, principal.tenant, response_id)
    if response["status"] != "cancelled":
        raise ApiError(
            400, "response_not_cancellable", f"The response is {response['status']}, and cannot be cancelled"
        )
    return respond(response)


@router.delete("/{response_id}", response_model=DeletedResponse)
async def delete_response(request: Request, principal: Authorized, response_id: str) -> Response:
    """Delete a stored response, and stop it if it runs. Those that have gone on from it keep their conversation."""
    state = state_of(request)
    if not (kept := await state.responses.find(principal.tenant, response_id, ())):
        raise not_found("response", response_id)
    if not kept.has("response"):
        await revoke_job(state, response_id)
    await remove_item(state, response_id)
    await producer.forget([response_id]).send(state.client)
    return respond(DeletedResponse(id=response_id))


@router.get("/{response_id}/input_items", response_model=ItemList)
async def list_input_items(
    request: Request,
    principal: Authorized,
    response_id: str,
    after: str = "",
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """List all that the model was given for a response, earlier turns included."""
    state = state_of(request)
    kept = await own_response(state, principal.tenant, response_id, ["input"])
    listed = await asyncio.to_thread(items.as_listed, response_id, await read_part(request, kept, "input"))
    listed = listed if order == "asc" else listed[::-1]
    ids = [item["id"] for item in listed]
    if after and after not in ids:
        raise not_found("item", after, "after")
    start = ids.index(after) + 1 if after else 0
    page = ids[start : start + limit] or [None]
    paging = {"first_id": page[0], "last_id": page[-1], "has_more": start + limit < len(ids)}
    return respond({"object": "list", "data": listed[start : start + limit]} | paging)
