"""The routes by which vLLM tells of itself, answered for all the servers together."""

import asyncio

from fastapi import APIRouter, Request, Response

from forebay.client.admin import read_versions
from forebay.errors import InferenceError
from forebay.gateway import models
from forebay.gateway.auth import Principal
from forebay.gateway.bodies import respond
from forebay.gateway.dependencies import Authorized, state_of
from forebay.gateway.errors import no_server, not_found, unavailable
from forebay.gateway.state import GatewayState
from forebay.queue import consumer

router = APIRouter(tags=["Servers"])

_LISTING_SECONDS = 1


@router.get("/v1/models", response_model=models.ModelList)
async def list_models(request: Request, principal: Authorized) -> Response:
    """List the models that the tenant may use, with those that are declared and have no server at the moment."""
    return respond(models.ModelList(data=await _models(state_of(request), principal)))


@router.get("/v1/models/{model:path}", response_model=models.Model)
async def retrieve_model(request: Request, principal: Authorized, model: str) -> Response:
    """Describe one model."""
    for found in await _models(state_of(request), principal):
        if found.id == model:
            return respond(found)
    raise not_found("model", model)


@router.get("/health", response_class=Response, openapi_extra={"security": []})
async def server_health(request: Request) -> Response:
    """Answer 200 if any server's own /health does, and 503 if none does."""
    if not await state_of(request).health.any_is_alive():
        raise unavailable("no_server", "No server is alive")
    return Response()


@router.get("/version", response_model=models.Version)
async def server_version(request: Request, principal: Authorized) -> Response:
    """Give the version of the first server that answers."""
    try:
        versions = await read_versions(state_of(request).session.servers, None)
    except InferenceError:
        raise no_server() from None
    return respond(models.Version(version=next(iter(versions.values()))))


async def _models(state: GatewayState, principal: Principal) -> list[models.Model]:
    servers, settings = state.session.servers, state.settings
    # Asking would wake a server that has scaled to zero.
    if not settings.probe_on_demand:
        await asyncio.wait([servers.in_background(servers.refresh())], timeout=_LISTING_SECONDS)
    lengths: dict[str, list[int]] = {}
    for catalog in filter(None, (server.catalog for server in servers.all)):
        own = {card.id: card.max_model_len for card in catalog.cards}
        for model in own:
            lengths.setdefault(model, []).extend(filter(None, [own[model] or own.get(catalog.base_of(model))]))
    names = {*(lengths or await consumer.share_models(()).send(state.client)), *settings.models}
    # A request can go to any of a model's servers, so it has to fit the smallest.
    return [
        models.Model(id=name, max_model_len=min(lengths.get(settings.target_of(name), ()), default=None))
        for name in sorted(filter(principal.may_use, names))
    ]
