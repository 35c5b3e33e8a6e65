"""The checks that a worker makes before it takes any job."""

import asyncio
import logging
import os
import signal
import sys
import time
from typing import Any

from celery import bootsteps

from forebay.client.http import tls_context
from forebay.client.recorder import open_recording
from forebay.client.servers import probe_servers
from forebay.errors import ConfigurationError, ForebayError, RedisUnreachable, ServerUnreachable, Unauthorized
from forebay.open_files import raise_open_file_limit
from forebay.queue.connection import check_redis
from forebay.queue.durability import warn_unless_durable
from forebay.runtime.intake import EnqueueSettings
from forebay.runtime.observability import observe_worker
from forebay.runtime.pool import Pool
from forebay.settings import Settings

logger = logging.getLogger(__name__)

_LOOK_AGAIN_SECONDS = 1


class Startup(bootsteps.Step):
    """A worker bootstep, because Celery swallows an error in a signal and repeats a consumer's step for ever."""

    def __init__(self, worker: Any, **options: Any) -> None:
        super().__init__(worker, **options)
        # Celery sets its own handlers only later, and until then a container's first process would ignore the signal.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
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
            check_redis(settings.shared_redis_url)
            if not settings.probe_on_demand:
                asyncio.run(_check_servers(settings, needs_server))
        except (RedisUnreachable, ServerUnreachable) as error:
            if time.monotonic() >= deadline:
                raise
            if str(error) != reported:
                reported = str(error)
                logger.warning("%s. Waiting for it.", reported.rstrip("."))
            time.sleep(max(min(_LOOK_AGAIN_SECONDS, deadline - time.monotonic()), 0))
        else:
            return


def _check_worker(worker: Any) -> None:
    worker.app.settings.require_servers()
    if worker.app.settings.record.path:
        os.close(open_recording(worker.app.settings.record))
    tls_context(worker.app.settings.http)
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
