"""Asking a server what it offers. Nothing here makes the engine work."""

import asyncio

from pydantic import ValidationError

from forebay.client.catalog import Catalog
from forebay.client.http import ServerConnection, unreachable
from forebay.errors import InferenceError, ServerUnreachable, Unauthorized
from forebay.protocol.replies import ModelList
from forebay.protocol.routes import ROUTES

_TIMEOUT_SECONDS = 4


async def discover(connection: ServerConnection) -> Catalog:
    """Raises ServerUnreachable, or Unauthorized for a wrong key."""
    url = connection.url
    paths = ["/v1/models", *(route.path for route in ROUTES.values())]
    asked = [connection.send(path, None, _TIMEOUT_SECONDS) for path in paths]
    replies = []
    for reply in await asyncio.gather(*asked, return_exceptions=True):
        if isinstance(reply, InferenceError) and not isinstance(reply, ServerUnreachable):
            raise unreachable(url, reply.message)
        if isinstance(reply, BaseException):
            raise reply
        replies.append(reply)
    listing, *probes = replies

    if listing.status_code in (401, 403):
        raise Unauthorized(f"Inference server at {url} refused the key. Check server_api_key.", listing.status_code)
    # No reply lists the routes, but a GET draws 405 from one that exists and 404 from one that does not.
    # A server that makes no such difference is taken to have them all.
    statuses = {route: probe.status_code for route, probe in zip(ROUTES.values(), probes, strict=True)}
    is_telling = 405 in statuses.values()
    routes = tuple(route for route, status in statuses.items() if status != 404 or not is_telling)
    if listing.status_code == 404 and is_telling:
        return Catalog(routes, None)
    if listing.status_code != 200:
        raise unreachable(url, f"/v1/models answered {listing.status_code}")
    try:
        cards = ModelList.model_validate_json(listing.content).data
    except ValidationError:
        raise unreachable(url, "/v1/models did not answer with a list of models") from None
    if not cards:
        # As a router does while it has no server behind it.
        raise unreachable(url, "/v1/models lists no model")
    return Catalog(routes, {card.id: card.parent or card.id for card in cards}, tuple(cards))
