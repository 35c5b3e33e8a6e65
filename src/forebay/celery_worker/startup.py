"""Loads a worker's app, and makes the checks that come before its first job."""

import asyncio
import logging
import os
import socket
import sys
import time
from typing import Any

from celery import bootsteps
from celery.app.utils import find_app

from forebay.celery_app.app import App, create_app
from forebay.celery_worker.observability import observe_worker
from forebay.celery_worker.pool import Pool
from forebay.errors import ConfigurationError, ForebayError, RedisUnreachable, ServerUnreachable, Unauthorized
from forebay.messages.parse import EnqueueSettings
from forebay.queue.admin.durability import warn_unless_durable
from forebay.queue.connection import check_redis, connect, translated_errors
from forebay.queue.shared_servers import read_shared, with_shared
from forebay.servers.http import check_tls_files
from forebay.servers.pool import probe_servers
from forebay.servers.recorder import open_recording
from forebay.settings import ServerSettings, Settings
from forebay.system.limits import raise_open_file_limit
from forebay.system.signals import exit_at_sigterm

logger = logging.getLogger(__name__)

_LOOK_AGAIN_SECONDS = 1


class Startup(bootsteps.Step):
    """Runs the checks. It is a bootstep of the worker, since Celery swallows an error that a signal's handler
    raises."""

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        # Celery sets its own handlers only later, and until then a container's first process would ignore the signal.
        exit_at_sigterm()
        raise_open_file_limit()
        try:
            _check_worker(worker)
            EnqueueSettings.of(worker.app.settings).sizer.check()
            observe_worker(worker)
            wait_until_reachable(worker.app.settings, needs_server=worker.options.get("needs_server", True))
            warn_unless_durable(worker.app.settings.shared_redis_url)
        except ForebayError as error:
            print(error, file=sys.stderr, flush=True)
            sys.exit(error.exit_code)


def wait_until_reachable(settings: Settings, *, needs_server: bool = True) -> None:
    deadline = time.monotonic() + settings.startup_wait_seconds
    reported = ""
    while True:
        try:
            servers = _servers_of(settings)
            if servers and not settings.probe_on_demand:
                asyncio.run(_check_servers(settings.model_copy(update={"servers": servers}), needs_server))
        except (RedisUnreachable, ServerUnreachable) as error:
            if time.monotonic() >= deadline:
                if isinstance(error, RedisUnreachable):
                    settings.require_servers()
                raise
            if str(error) != reported:
                reported = str(error)
                logger.warning("%s. Waiting for it.", reported.rstrip("."))
            time.sleep(max(min(_LOOK_AGAIN_SECONDS, deadline - time.monotonic()), 0))
        else:
            return


def _servers_of(settings: Settings) -> tuple[ServerSettings, ...]:
    """Check Redis, and return the worker's servers with the shared ones. There are none if all have been removed."""
    url = settings.shared_redis_url
    check_redis(url)
    with translated_errors(url), connect(url) as client:
        shared = read_shared(client)
    if not any(server.is_added for server in shared.values()):
        settings.require_servers()
    return with_shared(settings.servers, shared)


def _check_worker(worker: Any) -> None:
    if worker.app.settings.record.path:
        os.close(open_recording(worker.app.settings.record))
    check_tls_files(worker.app.settings.http)
    if not issubclass(worker.pool_cls, Pool):
        raise ConfigurationError("Forebay brings its own pool. Leave out --pool and worker_pool.")
    if worker.options.get("autoscale") or worker.concurrency < 1:
        raise ConfigurationError("Forebay's pool has a fixed size. Give it as --concurrency, of 1 or more.")


async def _check_servers(settings: Settings, needs_server: bool) -> None:
    servers, problems = await probe_servers(settings)
    # A server that is asleep has answered, and its jobs wait for it to be woken.
    has_one = any(server.catalog for server in servers.all)
    if not has_one and all(isinstance(problem, Unauthorized) for problem in problems):
        raise Unauthorized("\n".join(map(str, problems)))
    if not has_one and needs_server:
        raise ServerUnreachable("\n".join(map(str, problems)))
    for problem in problems:
        sequel = "Starting with the other servers" if has_one else "Jobs for a model wait until it answers"
        logger.warning("%s. %s.", str(problem).rstrip("."), sequel)


def load_app(name: str | None) -> App:
    """Return the app in the module that `--app` names, or with no name one for the built-in tasks."""
    if not name:
        return create_app()
    # As with Celery's own command, the app is looked for in the working folder.
    sys.path.insert(0, os.getcwd())  # noqa: PTH109
    try:
        found = find_app(name)
    except ModuleNotFoundError as error:
        if not error.name or not name.startswith(error.name):
            raise
        hint = "; leave out the .py" if name.endswith(".py") else " here or on the import path"
        raise ConfigurationError(f"--app {name}: no module named {error.name!r}{hint}") from None
    except AttributeError as error:
        if error.name not in ("app", "celery", name.rpartition(":")[2]):
            raise
        found = None
    if not isinstance(found, App):
        raise ConfigurationError(f"--app {name}: found no app there that forebay.create_app() made")
    return found


def worker_name() -> str:
    """Return a name with the process id in it. Celery's has only the host, and Flower would merge two workers."""
    return f"forebay-{os.getpid()}@{socket.gethostname()}"
