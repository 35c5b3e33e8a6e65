"""The gateway's second process. Reading a large file would hold the interpreter's lock against live requests."""

import asyncio
import logging
import multiprocessing
import os
import signal
from multiprocessing.process import BaseProcess

import uvloop

from forebay.errors import ConfigurationError
from forebay.gateway.batches.owner import BatchOwner
from forebay.gateway.files.store import Store
from forebay.gateway.webhooks import WebhookSender
from forebay.queue.connection import connect_async
from forebay.settings import Settings

logger = logging.getLogger(__name__)


def start_feeding(settings: Settings) -> BaseProcess:
    """It forks, so call it before there is a thread, a connection or a listening socket."""
    process = multiprocessing.get_context("fork").Process(target=_main, args=[settings], daemon=True)
    process.start()
    return process


def _main(settings: Settings) -> None:
    # Ctrl-C reaches the whole group, and the gateway says when to stop.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        uvloop.run(_serve(settings))
    except ConfigurationError:
        """The gateway meets the same error, and reports it."""
    except BaseException:
        logger.critical("The feeding of batches crashed, so the gateway exits", exc_info=True)
    os._exit(1)


async def _serve(settings: Settings) -> None:
    loop, is_stopping = asyncio.get_running_loop(), asyncio.Event()
    parent = multiprocessing.parent_process()
    assert parent is not None
    loop.add_signal_handler(signal.SIGTERM, is_stopping.set)
    loop.add_reader(parent.sentinel, is_stopping.set)
    client = connect_async(settings.shared_redis_url)
    batch_owner = BatchOwner(settings, client, Store(settings.gateway.files_url))
    async with asyncio.TaskGroup() as group:
        keeping = group.create_task(batch_owner.keep_batches())
        group.create_task(batch_owner.sweep())
        group.create_task(WebhookSender(settings, client).run())
        await is_stopping.wait()
        loop.remove_reader(parent.sentinel)
        keeping.cancel()
        await batch_owner.let_go()
        # Nothing here needs an orderly end, since it all has to outlive a kill.
        os._exit(0)
