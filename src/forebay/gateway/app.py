"""Puts the routes together as one application, in which every error has the shape of its route's API."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

import redis
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from forebay.errors import ForebayError
from forebay.gateway import dependencies, jobs, models
from forebay.gateway.admin import dead_letters, servers, tenants
from forebay.gateway.admin import jobs as job_controls
from forebay.gateway.batches import control_routes, message_routes, row_routes
from forebay.gateway.batches import routes as batches
from forebay.gateway.bodies import bad_field, respond
from forebay.gateway.console import pages
from forebay.gateway.errors import RETRY_SECONDS, ApiError, api_error_of, shutting_down, store_unavailable, unavailable
from forebay.gateway.files import routes as files
from forebay.gateway.files.store import Gone, StoreFailed
from forebay.gateway.live import routes as live
from forebay.gateway.live import server_routes
from forebay.gateway.responses import routes as responses
from forebay.gateway.responses.creating import create_response
from forebay.gateway.state import GatewayState
from forebay.gateway.status import routes as status
from forebay.gateway.tables import routes as tables
from forebay.gateway.telemetry import HUNG_UP, ObservingMiddleware
from forebay.protocol.routes import CHAT, MESSAGE, ROUTE_OF_PATH
from forebay.queue.connection import is_full
from forebay.telemetry.logs import ThrottledLog

_EXPECTED = (ApiError, ForebayError, StoreFailed, redis.RedisError, ClientDisconnect)
_AFTER_WORK = (502, 504)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        api = super().openapi()
        components = api["components"]
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        api["security"] = [{"key": []}]
        for name, model in dependencies.described.items():
            schema = model.model_json_schema(ref_template="#/components/schemas/{model}")
            components["schemas"] |= schema.pop("$defs", {}) | {name: schema}
        return api


class _LiveFastPath:
    """Takes live requests past FastAPI, whose layers would be a tenth of all that the gateway adds to one."""

    def __init__(self, state: GatewayState) -> None:
        self._state = state
        self._throttled_log = ThrottledLog()
        self._app = fastapi_app(self._refuse)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with ExitStack() as scope["cleanup"]:
                await self._route(scope, receive, send)
        except asyncio.CancelledError:
            # Only the end of the drain cancels a request. Uvicorn would answer 500, and log a traceback.
            if "status" not in scope:
                await (await self._refuse(Request(scope), shutting_down()))(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["gateway"] = self._state
        if scope["method"] != "POST" or scope["path"] not in ROUTE_OF_PATH:
            return await self._app(scope, receive, send)
        scope["route"], request = ROUTE_OF_PATH[scope["path"]], Request(scope, receive)
        try:
            reply = await (create_response if scope["route"].can_store else live.live)(request)
            await reply(scope, receive, send)
        except Exception as error:
            if "status" not in scope:
                await (await self._refuse(request, error))(scope, receive, send)
            if not isinstance(error, _EXPECTED):
                raise

    async def _refuse(self, request: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            return Response(status_code=HUNG_UP)
        if isinstance(error, StoreFailed | redis.RedisError):
            self._throttled_log.warn(f"Requests are refused, for {type(error).__name__}: {error}")
        api_error = _as_api_error(request, error)
        if "principal" in request.scope and api_error.status not in _AFTER_WORK:
            await self._state.auth.refund(request.scope["principal"])
        api = MESSAGE if request.scope["path"].startswith(MESSAGE.path) else CHAT
        return respond(api_error.body_for(api), api_error.status, api_error.headers)


def make_app(state: GatewayState) -> ASGIApp:
    return ObservingMiddleware(_LiveFastPath(state), state.metrics)


def fastapi_app(refuse: Callable[[Request, Exception], Awaitable[Response]]) -> FastAPI:
    app = _App(
        title="Forebay",
        summary="vLLM's routes, OpenAI's and Anthropic's batches, and single jobs, on your own GPUs.",
        version=version("forebay"),
        # FastAPI's own pages load their scripts from elsewhere.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        # Its spans would stand beside ours, with what callers have put in a path or a query.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        responses={kind: {"model": models.Error, "description": "An error"} for kind in ("4XX", "5XX")},
        generate_unique_id_function=lambda route: route.name,
    )
    controls = (control_routes, tables, row_routes, job_controls, dead_letters, servers, tenants, status)
    for group in (live, server_routes, responses, files, batches, message_routes, jobs, *controls, pages):
        app.include_router(group.router)
    for kind in (*_EXPECTED, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


def _as_api_error(request: Request, error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ForebayError():
            return api_error_of(error)
        case RequestValidationError():
            return bad_field(error.errors()[0]["loc"][1:], error.errors()[0]["msg"])
        case HTTPException():
            api_error = ApiError(
                error.status_code, "unknown_url", f"No route for {request.method} {request.scope['path'][:200]}"
            )
            api_error.headers |= error.headers or {}
            return api_error
        case Gone():
            return ApiError(404, "file_not_found", "The file's content is not in the gateway's store")
        case StoreFailed():
            return store_unavailable()
        case redis.RedisError() if is_full(error):
            return ApiError(429, "queue_full", "The queue has no room at the moment", retry_after=RETRY_SECONDS)
        case redis.RedisError():
            return unavailable("queue_unavailable", "The gateway cannot reach its queue at the moment")
    return ApiError(500, "internal_error", "The gateway has met an error of its own. Its log has the cause.")
