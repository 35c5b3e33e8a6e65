"""A Redis that keeps its data in a folder, and is started again if it dies."""

import asyncio
import errno
import logging
import os
import shutil
import socket
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from forebay.errors import ConfigurationError
from forebay.local.locks import lock_file, take
from forebay.local.process import Child, child
from forebay.local.redis import READY_MARK, find_redis
from forebay.local.service import STOP_SECONDS, Service, relay, running
from forebay.system.limits import memory_limit

logger = logging.getLogger(__name__)

_LOOK_AGAIN_SECONDS = 0.05


@asynccontextmanager
async def durable_redis(folder: Path, port: int) -> AsyncIterator[None]:
    program = await find_redis()
    with lock_file(folder) as lock:
        # Redis inherits this lock, and that of a command which was just killed may not have ended yet.
        if not take(lock):
            logger.warning("Waiting for the last Redis in %s to end.", folder)
        while not take(lock):  # noqa: ASYNC110 (a lock that blocks could not be cancelled)
            await asyncio.sleep(_LOOK_AGAIN_SECONDS)
        command = _command(program, folder, port)

        @asynccontextmanager
        async def start() -> AsyncIterator[Child]:
            _check_free(port)
            async with child(command, ready_mark=READY_MARK, locks=[lock.fileno()], on_line=hear) as server:
                if not await server.until_ready():
                    relay(server.last_words)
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
        async with running(Service("Redis server", start, STOP_SECONDS)):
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


def _command(program: str, folder: Path, port: int) -> list[str]:
    """Return the command of a Redis that has every write on disk before it answers."""
    # Redis 6.2 would not look into the folder in which later ones keep their data, and would start empty.
    if (folder / "appendonlydir").exists() and b" v=6." in subprocess.check_output([program, "--version"]):
        raise ConfigurationError(f"The jobs in {folder} were stored by Redis 7 or later, and {program} is Redis 6.")
    memory = memory_limit() or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    options = {
        "port": port,
        "dir": folder,
        "appendonly": "yes",
        "appendfsync": "always",
        "save": "",
        # Redis and Valkey cannot read each other's snapshots, and both read plain commands.
        "aof-use-rdb-preamble": "no",
        "maxmemory": memory // 2,
        "maxmemory-policy": "noeviction",
    }
    # `localhost` is both addresses. The dash lets Redis start on a machine that has no IPv6.
    command = [program, "--bind", "127.0.0.1", "-::1"]
    return command + [word for name, value in options.items() for word in (f"--{name}", str(value))]
