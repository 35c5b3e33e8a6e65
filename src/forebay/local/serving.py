"""A durable Redis, a worker and a gateway that start and stop together."""

import asyncio
import errno
import fcntl
import json
import logging
import os
import shutil
import socket
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from forebay.errors import ConfigurationError, RedisUnreachable
from forebay.local import redis
from forebay.local.process import Child, child
from forebay.local.service import Service, running
from forebay.queue.connection import check_redis
from forebay.redis_url import public_url
from forebay.settings import Settings
from forebay.settings.schema import LOCAL_REDIS

logger = logging.getLogger(__name__)

READY_MARK = "forebay: this part is ready"
_STOP_SECONDS = 5
"""What a part has to end in, beyond `drain_seconds`."""
_LOOK_AGAIN_SECONDS = 0.05


@dataclass(frozen=True)
class Plan:
    settings: Settings
    flags: dict[str, str | None]
    """The settings that came from flags, which win over those in the worker's app."""
    folder: Path
    redis_port: int | None
    """That of the Redis to start, or None to use the one at `redis_url`."""
    host: str
    port: int
    app: str | None
    log_level: str


async def serve(plan: Plan) -> None:
    """Run until cancelled. Redis starts first and stops last, so that the others can record what they finish."""
    async with AsyncExitStack() as stack:
        stack.enter_context(_locked(plan.folder))
        if plan.redis_port:
            await stack.enter_async_context(_own_redis(plan.folder / "redis", plan.redis_port))
        else:
            _check_given(plan.settings.shared_redis_url)
        await stack.enter_async_context(running(_part("worker", plan), _part("gateway", plan)))
        print(_addresses(plan), flush=True)
        try:
            await asyncio.Future()
        finally:
            _relay(f"Stopping. Running jobs have up to {plan.settings.drain_seconds:g} s, and the rest wait in Redis.")


def _check_given(url: str) -> None:
    try:
        check_redis(url)
    except RedisUnreachable as error:
        advice = "With redis_url set, no Redis is started. For one on that port of this machine, pass --redis-port."
        raise RedisUnreachable(f"{error}\n{advice}") from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with _lock_file(folder) as file:
        if not _take(file):
            holder = Path(file.name).read_text().strip()
            raise ConfigurationError(
                f"Another `forebay serve` (process {holder}) is using {folder}. Stop it, or pass --data FOLDER."
            )
        file.truncate(0)
        print(os.getpid(), file=file, flush=True)
        yield


def _lock_file(folder: Path) -> IO[str]:
    try:
        # The folder holds every prompt and answer.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return (folder / "forebay.lock").open("a")
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise ConfigurationError(f"Cannot keep data in {folder}: {reason}") from None


def _take(lock: IO[str]) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


@asynccontextmanager
async def _own_redis(folder: Path, port: int) -> AsyncIterator[None]:
    program = await redis.find_redis()
    with _lock_file(folder) as lock:
        # Redis inherits this lock, and that of a command which was just killed may not have ended yet.
        if not _take(lock):
            logger.warning("Waiting for the last Redis in %s to end.", folder)
        while not _take(lock):  # noqa: ASYNC110 (a lock that blocks could not be cancelled)
            await asyncio.sleep(_LOOK_AGAIN_SECONDS)
        command = redis.durable_command(program, folder, port)

        @asynccontextmanager
        async def start() -> AsyncIterator[Child]:
            _check_free(port)
            async with child(command, ready_mark=redis.READY_MARK, locks=[lock.fileno()], on_line=hear) as server:
                if not await server.until_ready():
                    _relay(server.last_words)
                is_up.set()
                yield server
            is_up.clear()

        def hear(line: str) -> None:
            # Redis marks its warnings so. Those of its start and its stop are routine.
            if is_up.is_set() and " # " in line:
                logger.warning("Redis: %s", line.partition(" # ")[2])
                if "AOF write error" in line:
                    free = shutil.disk_usage(folder).free / 2**20
                    logger.error("Redis cannot write to %s. Its disk may be full: %.0f MiB are free.", folder, free)

        is_up = asyncio.Event()
        async with running(Service("Redis server", start, _STOP_SECONDS)):
            try:
                yield
            finally:
                is_up.clear()


def _check_free(port: int) -> None:
    for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        try:
            socket.create_server((address, port), family=family).close()
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise ConfigurationError(
                    f"Port {port} belongs to another program, such as the system's Redis or another `forebay "
                    f"serve`. Stop it, or pass --redis-port N for another port. To use that Redis, check it with "
                    f"`forebay doctor` and pass --redis-url redis://localhost:{port}/0."
                ) from None


def _part(name: str, plan: Plan) -> Service:
    order: dict[str, Any] = {"app": plan.app, "host": plan.host, "port": plan.port, "log_level": plan.log_level}
    order |= {"settings": plan.settings.with_secrets(), "flags": plan.flags, "has_own_redis": bool(plan.redis_port)}

    command = [sys.executable, "-P", "-u", "-m", "forebay.local.part_main", name]
    start = partial(child, command, ready_mark=READY_MARK, secret_input=json.dumps(order), on_line=_relay, cwd=None)
    return Service(name, start, plan.settings.drain_seconds + _STOP_SECONDS)


def _relay(text: str) -> None:
    # The parts go on when nobody reads the log any more.
    with suppress(OSError):
        if text:
            print(text, file=sys.stderr, flush=True)


def _addresses(plan: Plan) -> str:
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
