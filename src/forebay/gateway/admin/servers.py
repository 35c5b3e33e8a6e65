"""Shows and steers the servers, the workers and the queues. All of it is for the operator."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from forebay.gateway.bodies import report
from forebay.gateway.dependencies import Name, Operator, acting, json_body, small_body, state_of
from forebay.gateway.errors import not_found
from forebay.queue.admin import controls
from forebay.queue.admin.history import History, Span
from forebay.queue.admin.servers import Server, add_server, list_servers, take_out
from forebay.queue.records import DEFAULT_QUEUE
from forebay.settings.values import Weight

router = APIRouter(tags=["Servers and queues"])

_EXAMPLE = {"url": "http://gpu-2:8000"}


class Worker(BaseModel):
    name: str
    queues: list[str]
    jobs: int
    concurrency: int
    is_heard: bool
    """Whether it has missed no heartbeat."""
    silent_seconds: float


class Queue(BaseModel):
    name: str
    is_paused: bool
    waiting: int
    delayed: int
    running: int


class Machines(BaseModel):
    servers: list[Server]
    workers: list[Worker]
    queues: list[Queue]
    remarks: list[str]
    """The settings in which workers differ."""


class ServerAddress(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    url: str = Field(max_length=2000)


class NewServer(ServerAddress):
    weight: Weight | None = None
    api_key: str | None = Field(default=None, min_length=1, max_length=4000, description="Redis keeps it.")


class QueueState(BaseModel):
    name: str
    is_paused: bool


@router.get("/servers", response_model=Machines)
def list_machines(request: Request, principal: Operator) -> Response:
    """List the servers, the workers and the queues, as `forebay status` and `forebay server list` do."""
    state = state_of(request)
    status = state.readings.snapshot().status
    return report(
        Machines(
            servers=list_servers(state.blocking_client, status),
            workers=[Worker.model_validate(worker, from_attributes=True) for worker in status.workers],
            queues=[
                Queue.model_validate(dict(queue) | {"waiting": queue.waiting + queue.inbox}) for queue in status.queues
            ],
            remarks=list(status.differing_settings_in_words()),
        )
    )


@router.get("/servers/history", response_model=History)
def server_history(
    request: Request, principal: Operator, span: Span = "30m", url: Annotated[list[str] | None, Query()] = None
) -> Response:
    """Give each server's requests, limit, health, tokens and cache hits over time, or those of the servers named."""
    history = state_of(request).readings.history[span]()
    servers = {name: own for name, own in history.servers.items() if url is None or name in url}
    return report(history.model_copy(update={"servers": servers}))


@router.post("/servers", response_model=Server, openapi_extra=json_body(NewServer, _EXAMPLE))
async def add_a_server(request: Request, principal: Operator) -> Response:
    """Add a server, or put one back that was drained or removed, as `forebay server add` does."""
    new, client = await small_body(request, principal, NewServer), state_of(request).blocking_client
    return report(await acting(request, lambda: add_server(client, **dict(new))))


@router.post("/servers/drain", response_model=Server, openapi_extra=json_body(ServerAddress, _EXAMPLE))
async def drain_a_server(request: Request, principal: Operator) -> Response:
    """Send a server no new request, as `forebay server drain` does."""
    url, client = (await small_body(request, principal, ServerAddress)).url, state_of(request).blocking_client
    return report(await acting(request, lambda: take_out(client, url, "draining")))


@router.post("/servers/remove", response_model=Server, openapi_extra=json_body(ServerAddress, _EXAMPLE))
async def remove_a_server(request: Request, principal: Operator) -> Response:
    """Take a server from every worker and gateway, as `forebay server remove` does."""
    url, client = (await small_body(request, principal, ServerAddress)).url, state_of(request).blocking_client
    return report(await acting(request, lambda: take_out(client, url, "removed")))


@router.post("/queue/pause", response_model=QueueState)
async def pause_queue(request: Request, principal: Operator, name: Name = DEFAULT_QUEUE) -> Response:
    """Start no more of a queue's jobs, as `forebay pause` does. Those that run go on, and new ones are accepted."""
    return await _set_paused(request, name, is_paused=True)


@router.post("/queue/resume", response_model=QueueState)
async def resume_queue(request: Request, principal: Operator, name: Name = DEFAULT_QUEUE) -> Response:
    """End a queue's pause, as `forebay resume` does."""
    return await _set_paused(request, name, is_paused=False)


async def _set_paused(request: Request, name: str, *, is_paused: bool) -> Response:
    state = state_of(request)

    def change() -> None:
        if name not in (queue.name for queue in state.readings.snapshot().status.queues):
            raise not_found("queue", name)
        controls.pause(name, is_paused=is_paused).run(state.blocking_client)

    await acting(request, change)
    return report(QueueState(name=name, is_paused=is_paused))
