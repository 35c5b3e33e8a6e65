"""Serves the simulator's routes over HTTP."""

import asyncio
import socket
import sys
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from forebay.protocol.routes import ROUTE_OF_PATH, Route
from forebay.simulator import metrics, replies, requests
from forebay.simulator.engine import SimulatedEngine
from forebay.simulator.options import Options
from forebay.simulator.responder import Responder
from forebay.simulator.script import Script, is_canary

_KEPT_REQUESTS = 10_000
_LARGEST_BODY = 2**27
_MOST_SEQUENCES = 4096
_IDLE_SECONDS = 5
_CONTROL_PATH = "/simulator"
_TOKENIZER = {
    "/tokenize": requests.tokenize,
    "/detokenize": requests.detokenize,
    "/v1/messages/count_tokens": requests.count_tokens,
}
_ADAPTERS = {"/v1/load_lora_adapter": requests.with_adapter, "/v1/unload_lora_adapter": requests.without_adapter}


def _kind_for(route: Route) -> str:
    return "generate" if route.generates else "transcribe" if route.takes_audio else "embed"


async def _parsed(route: Route, request: web.BaseRequest) -> requests.ParsedRequest:
    if not route.takes_audio:
        return requests.read(route, await request.read())
    form = await request.post()
    fields = {name: form.getall(name) if name.endswith("[]") else form[name] for name in form if name != "file"}
    if not isinstance(file := form.get("file"), web.FileField):
        return requests.read_form(fields, None)
    with file.file:
        return requests.read_form(fields, file.file.read())


@dataclass
class Received:
    """One inference request, as the server saw it."""

    path: str
    prompt: str
    """The last message or input."""
    body: dict[str, Any]
    headers: dict[str, str]
    """The headers, with their names in lower case."""
    at: float
    """When it arrived, on the clock of `time.monotonic`."""
    status: int | None = None
    """This is None until it is answered, and for good if the caller hung up."""


class SimulatorServer:
    """Serves the simulator's routes. It belongs to one event loop."""

    def __init__(self, options: Options, host: str, port: int, *, keeps_requests: bool = False) -> None:
        self.engine = SimulatedEngine(options)
        self.host = host
        self.port = port
        self.requests: deque[Received] = deque(maxlen=_KEPT_REQUESTS if keeps_requests else 0)
        self.script: Script | None = None
        self._adapter_paths: dict[str, str] = {}
        self.hits = 0
        self.total = 0
        self.in_flight = 0
        self.peak_in_flight = 0
        self.on_activity: Callable[[], None] = lambda: None
        self._listener: asyncio.Server | None = None
        self._kept_port = ExitStack()
        self._undo: asyncio.Task[None] | None = None
        self._handler = web.Server(
            self._handle,
            request_factory=self._make_request,
            handler_cancellation=True,
            keepalive_timeout=_IDLE_SECONDS,
            access_log=None,
        )
        self._pages: dict[str, Callable[[], web.Response]] = {
            "/health": self._health,
            "/ping": self._health,
            "/version": lambda: web.json_response({"version": "simulator"}),
            "/load": lambda: web.json_response({"server_load": self.in_flight}),
            "/metrics": lambda: web.Response(text=metrics.render(self.engine)),
            "/v1/models": self._models,
        }

    async def configure(self, **changes: Any) -> None:
        """Apply the options, and open the port unless the fault is `closed`."""
        options = Options.model_validate(self.engine.options.model_dump() | changes)
        # First, or a request that hung would be answered while the port closes.
        if options.fault == "closed":
            await self._close_port()
        self.engine.configure(options)
        if options.fault != "closed" and self._listener is None:
            loop = asyncio.get_running_loop()
            self._listener = await loop.create_server(self._handler, self.host, self.port, backlog=4096)
            self.port = self._listener.sockets[0].getsockname()[1]
            self._kept_port.close()

    async def stop(self) -> None:
        if self._undo:
            self._undo.cancel()
        await self._close_port()
        self._kept_port.close()
        await self._handler.shutdown(1)

    async def _close_port(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            # asyncio leaks a connection that it has accepted and not yet set up, which takes it three turns.
            for each in listener.sockets:
                asyncio.get_running_loop().remove_reader(each.fileno())
            for _ in range(3):
                await asyncio.sleep(0)
            addresses = [(each.family, each.getsockname()) for each in listener.sockets]
            listener.close()
            self._keep_port(addresses)
        for connection in self._handler.connections:
            if connection.transport:
                connection.transport.abort()

    def _keep_port(self, addresses: list[tuple[socket.AddressFamily, Any]]) -> None:
        """Keep the port bound while it is closed, or the kernel may give it to another test's server."""
        # Linux refuses a connection to a bound port where nothing listens. The BSDs leave it waiting.
        if sys.platform == "linux":
            for family, address in addresses:
                keeper = self._kept_port.enter_context(socket.socket(family))
                keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                with suppress(OSError):
                    keeper.bind(address)

    @staticmethod
    def _make_request(*parts: Any) -> web.BaseRequest:
        message, payload, protocol, writer, task = parts
        loop = asyncio.get_running_loop()
        return web.BaseRequest(message, payload, protocol, writer, task, loop, client_max_size=_LARGEST_BODY)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        options = self.engine.options
        path = request.path
        if path == _CONTROL_PATH:
            return await self._control(request)
        self.hits += 1
        has_key = not options.api_key or request.headers.get("Authorization") == f"Bearer {options.api_key}"
        if path.startswith(("/v1", "/v2")) and not has_key:
            return web.json_response({"error": "Unauthorized"}, status=401)
        route = ROUTE_OF_PATH.get(path)
        if route and route.needs_engine and options.kind in ("both", _kind_for(route)):
            if request.method == "POST":
                return await self._count(self._infer(route, request))
        elif path in _TOKENIZER or path in _ADAPTERS:
            if request.method == "POST":
                return await self._chore(request)
        elif path not in self._pages or (path == "/metrics" and not options.metrics):
            return web.json_response({"detail": "Not Found"}, status=404)
        elif request.method == "GET":
            return self._pages[path]()
        return web.json_response({"detail": "Method Not Allowed"}, status=405)

    def _health(self) -> web.Response:
        return web.Response(status=503 if self.engine.options.fault == "dead" else 200)

    async def _count(self, work: Awaitable[web.StreamResponse]) -> web.StreamResponse:
        self.total += 1
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        try:
            return await work
        finally:
            self.in_flight -= 1
            self.on_activity()

    async def _infer(self, route: Route, request: web.BaseRequest) -> web.StreamResponse:
        received = Received(route.path, "", {}, {}, time.monotonic())
        try:
            parsed = await _parsed(route, request)
            received.prompt, received.body = parsed.prompt, parsed.body
            if self.requests.maxlen:
                received.headers = {name.lower(): value for name, value in request.headers.items()}
                self.requests.append(received)
            self.on_activity()
            generation = requests.plan(route, parsed, self.engine.options)
            requests.check_faults(parsed, self.engine.options, is_full=self.engine.is_refusing)
            if self.engine.options.fault == "lie" and not is_canary(route, parsed.body):
                raise requests.ErrorReply(500, "The simulated engine has failed.", "InternalServerError")
            answer = Responder(
                self.engine,
                route,
                request,
                parsed,
                generation,
                self.script.take(route, parsed) if self.script else None,
            )
            async with self.engine.slots(generation, min(route.count_sequences(parsed.body), _MOST_SEQUENCES)):
                response = await answer.send()
        except requests.ErrorReply as refusal:
            response = web.json_response(refusal.body_on(route), status=refusal.status, headers=refusal.headers)
        received.status = response.status
        return response

    async def _chore(self, request: web.BaseRequest) -> web.Response:
        try:
            body = await request.json()
            if tokenizer := _TOKENIZER.get(request.path):
                return web.json_response(tokenizer(body, self.engine.options))
            await self.configure(adapters=_ADAPTERS[request.path](body, self.engine.options))
            self._adapter_paths[body["lora_name"]] = body.get("lora_path", "")
        except requests.ErrorReply as refusal:
            return web.json_response(refusal.body, status=refusal.status)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            return web.json_response(replies.error(400, "The body is not valid.", "BadRequestError"), status=400)
        return web.Response(text="Success")

    def _models(self) -> web.Response:
        if self.engine.options.any_model:
            return web.json_response({"detail": "Not Found"}, status=404)
        return web.json_response(replies.model_list(self.engine.options, self._adapter_paths))

    async def _control(self, request: web.BaseRequest) -> web.Response:
        """GET shows the options and counters. POST changes options, and with `seconds` changes them back after."""
        if request.method == "POST":
            try:
                await self._change(dict(await request.json()))
            except ValidationError as error:
                problem = error.errors()[0]
                return web.json_response({"error": f"{problem['loc'][0]}: {problem['msg']}"}, status=400)
            except (ValueError, TypeError) as error:
                return web.json_response({"error": str(error)}, status=400)
        state = {"requests": self.total, "in_flight": self.in_flight, "peak_in_flight": self.peak_in_flight}
        engine = self.engine
        work = {"running": engine.running, "prompt_tokens": engine.prompt_tokens, "cached_tokens": engine.cache_hits}
        busy = {"busy_seconds": engine.stepper.busy_seconds}
        return web.json_response(state | work | busy | engine.options.model_dump(exclude={"api_key"}))

    async def _change(self, changes: dict[str, Any]) -> None:
        seconds = float(changes.pop("seconds", 0))
        before = self.engine.options.model_dump()
        closes = Options.model_validate(before | changes).fault == "closed"
        if closes and not seconds > 0:
            raise ValueError('The fault "closed" needs "seconds", since nothing could reach the port to end it')
        if not closes:
            await self.configure(**changes)

        async def later() -> None:
            if closes:
                # This request's own reply has to get out first.
                await asyncio.sleep(0.01)
                await self.configure(**changes)
            await asyncio.sleep(seconds)
            await self.configure(**{name: before[name] for name in changes})

        if seconds > 0:
            self._undo = asyncio.create_task(later())
