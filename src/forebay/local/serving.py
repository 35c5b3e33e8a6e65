"""A durable Redis, a worker and a gateway that start and stop together."""

import asyncio
import json
import sys
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from forebay.errors import RedisUnreachable
from forebay.local.durable_redis import durable_redis
from forebay.local.locks import locked
from forebay.local.process import child
from forebay.local.service import STOP_SECONDS, Service, relay, running
from forebay.queue.connection import check_redis
from forebay.settings import Settings
from forebay.settings.redis_url import public_url
from forebay.settings.schema import LOCAL_REDIS

READY_MARK = "forebay: this part is ready"


@dataclass(frozen=True)
class ServeOptions:
    settings: Settings
    flags: dict[str, str | None]
    """The settings that came from flags, which win over those in the worker's app."""
    folder: Path
    redis_port: int | None
    """The port of the Redis to start, or None to use the one at `redis_url`."""
    host: str
    port: int
    app: str | None
    log_level: str


async def serve(plan: ServeOptions) -> None:
    """Run until cancelled. Redis starts first and stops last, so that the others can record what they finish."""
    async with AsyncExitStack() as stack:
        stack.enter_context(locked(plan.folder))
        if plan.redis_port:
            await stack.enter_async_context(durable_redis(plan.folder / "redis", plan.redis_port))
        else:
            _check_given(plan.settings.shared_redis_url)
        await stack.enter_async_context(running(_part("worker", plan), _part("gateway", plan)))
        print(_addresses(plan), flush=True)
        try:
            await asyncio.Future()
        finally:
            relay(f"Stopping. Running jobs have up to {plan.settings.drain_seconds:g} s, and the rest wait in Redis.")


def _check_given(url: str) -> None:
    try:
        check_redis(url)
    except RedisUnreachable as error:
        advice = "With redis_url set, no Redis is started. For one on that port of this machine, pass --redis-port."
        raise RedisUnreachable(f"{error}\n{advice}") from None


def _part(name: str, plan: ServeOptions) -> Service:
    order: dict[str, Any] = {"app": plan.app, "host": plan.host, "port": plan.port, "log_level": plan.log_level}
    order |= {"settings": plan.settings.with_secrets(), "flags": plan.flags, "has_own_redis": bool(plan.redis_port)}

    command = [sys.executable, "-P", "-u", "-m", "forebay.local.service_main", name]
    start = partial(child, command, ready_mark=READY_MARK, secret_input=json.dumps(order), on_line=relay, cwd=None)
    return Service(name, start, plan.settings.drain_seconds + STOP_SECONDS)


def _addresses(plan: ServeOptions) -> str:
    url = public_url(plan.settings.shared_redis_url)
    gateway = f"http://{f'[{plan.host}]' if ':' in plan.host else plan.host}:{plan.port}"
    is_set_here = plan.redis_port and url != LOCAL_REDIS
    return "\n".join(
        [
            f"Data     {plan.folder}",
            f"Redis    {url}" + (" (set FOREBAY_REDIS_URL to this for your programs)" if is_set_here else ""),
            f"Servers  {', '.join(server.url for server in plan.settings.servers)}",
            f"Gateway  {gateway}/v1 for OpenAI's SDK, and {gateway}/ for a browser",
            "Forebay is ready.",
        ]
    )
