"""Asks a server what it offers, and from that chooses a request's model and servers."""

import asyncio
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from pydantic import ValidationError

from forebay.errors import AmbiguousModel, InferenceError, InvalidModel, ServerUnreachable, Unauthorized
from forebay.protocol.replies import ModelCard, ModelList
from forebay.protocol.routes import COMPLETE, ROUTES, Route
from forebay.servers.http import HttpReply, ServerConnection, unreachable
from forebay.settings import Settings

_TIMEOUT_SECONDS = 4


@dataclass(frozen=True)
class Catalog:
    routes: tuple[Route, ...]
    models: Mapping[str, str] | None
    """Each model's base model, which is itself unless it is an adapter. None if the server has no /v1/models."""
    cards: tuple[ModelCard, ...] = field(default=(), compare=False)

    @cached_property
    def first_base(self) -> str:
        return min((self.models or {}).values(), default="")

    def offers(self, model: str) -> bool:
        return self.models is None or model in self.models

    def base_of(self, model: str) -> str:
        return (self.models or {}).get(model, model)


class Placement(NamedTuple):
    model: str
    servers: tuple[str, ...]
    """The servers that offer the model, healthy or not. With none, the request waits for one to appear."""


def place(
    route: Route,
    requested: str | None,
    catalogs: Mapping[str, Catalog | None],
    settings: Settings,
    once_seen: Collection[str],
    *,
    is_any_away: bool = False,
) -> Placement:
    """Resolve a request's model, or raise if waiting would not help.

    A catalog is None until its server first answers. It outlives an outage, so that the outage of one
    server does not hand its jobs to another model. `is_any_away` says that such a server may come back with a new one.
    """
    known = {url: catalog for url, catalog in catalogs.items() if catalog}
    on_route = {url: catalog for url, catalog in known.items() if route in catalog.routes}
    if not route.needs_engine:
        # Every model has a tokenizer. Where none is named, that of the model which generates is meant.
        generating = {url: catalog for url, catalog in known.items() if COMPLETE in catalog.routes}
        on_route = known if requested or settings.model else generating or known
    may_appear = len(known) < len(catalogs)

    name = requested or settings.model or _only_base_model(route, on_route.values())
    if name is None:
        if may_appear:
            return Placement("", ())
        if on_route:
            raise InvalidModel("The request names no model and the servers list none. Name one, or set `model`.")
        raise InvalidModel(f"No server serves {route.path}")

    model = settings.target_of(name)
    # Ollama lists a name that has no tag with this one.
    tagged = f"{model}:latest"
    if tagged in once_seen and not any(catalog.offers(model) for catalog in known.values()):
        model = tagged
    servers = tuple(url for url, catalog in on_route.items() if catalog.offers(model))
    if servers:
        return Placement(model, servers)
    if any(model in (catalog.models or ()) for catalog in known.values()):
        raise InvalidModel(f"The model {model!r} does not serve {route.path}")
    is_declared = name in settings.models or any(entry.target == model for entry in settings.models.values())
    if may_appear or is_any_away or is_declared or model in once_seen:
        return Placement(model, ())
    offered = sorted({other for catalog in known.values() for other in catalog.models or ()})
    raise InvalidModel(f"No server offers the model {model!r}. They offer: {', '.join(offered) or 'none'}")


def _only_base_model(route: Route, catalogs: Collection[Catalog]) -> str | None:
    bases = sorted({model for catalog in catalogs for model, base in (catalog.models or {}).items() if model == base})
    if len(bases) > 1:
        raise AmbiguousModel(
            f"The request names no model, and several serve {route.path}: {', '.join(bases)}. Name one, or set `model`."
        )
    return bases[0] if bases else None


async def discover(connection: ServerConnection) -> Catalog:
    """Return the server's routes and models. It raises ServerUnreachable, or Unauthorized for a wrong key."""
    url = connection.url
    paths = ["/v1/models", *(route.path for route in ROUTES.values())]
    asked = [connection.send(path, None, _TIMEOUT_SECONDS) for path in paths]
    replies = []
    for path, reply in zip(paths, await asyncio.gather(*asked, return_exceptions=True), strict=True):
        if isinstance(reply, InferenceError) and not path.startswith("/v1/"):
            # A proxy may drop all else. That says nothing of the route, and the server can be well.
            reply = HttpReply(502, {}, b"")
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
