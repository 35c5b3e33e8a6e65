"""The gateway's second process, which takes batches, runs each in a thread, and sweeps away what has lapsed.

It is a process of its own since reading a large file would hold the interpreter's lock against live requests.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from multiprocessing.process import BaseProcess

import uvloop

from forebay.errors import ConfigurationError, InputError
from forebay.gateway.batches.lease import BatchLease, Fenced
from forebay.gateway.batches.run import BatchRun
from forebay.gateway.files import records
from forebay.gateway.files.store import Store, StoreFailed, content_of
from forebay.gateway.webhooks import WebhookSender
from forebay.queue.connection import REDIS_ERRORS, AsyncRedis, connect, connect_async
from forebay.queue.outages import wait_for_redis
from forebay.session.heartbeat import hold_seconds
from forebay.settings import Settings

logger = logging.getLogger(__name__)

_CHECK_SECONDS = 0.25
_SWEEP_SECONDS = 2
_REST_SECONDS = 5
"""The pause before a batch that met an error is taken up again."""
_RELEASE_SECONDS = 2


class BatchOwner:
    def __init__(self, settings: Settings, client: AsyncRedis, store: Store) -> None:
        self._settings = settings
        self._client = client
        self._blocking_client = connect(settings.shared_redis_url)
        self._store = store
        self._threads: dict[BatchLease, threading.Thread] = {}

    async def keep_batches(self) -> None:
        interval = min(_CHECK_SECONDS, self._settings.lease_seconds / 4)
        while True:
            has_taken = await wait_for_redis(self._hold, log_as=self._settings.shared_redis_url)
            await asyncio.sleep(0 if has_taken else interval)

    async def sweep(self) -> None:
        while True:
            lapsed = []
            with suppress(*REDIS_ERRORS):
                for item_id in (lapsed := await records.lapsed().send(self._client)):
                    try:
                        await asyncio.to_thread(self._store.remove, content_of(item_id))
                    except StoreFailed as error:
                        logger.warning("Cannot remove %s from gateway.files_url yet: %s", item_id, error)
                    else:
                        await records.drop(item_id).send(self._client)
            await asyncio.sleep(0 if lapsed else _SWEEP_SECONDS)

    async def let_go(self) -> None:
        """Release all batches, so another replica need not wait for the leases. The fence stops the threads' writes."""
        with suppress(*REDIS_ERRORS):
            async with asyncio.timeout(_RELEASE_SECONDS):
                for lease in self._threads:
                    await records.release_batch(lease.fence, 0).send(self._client)

    async def _hold(self) -> bool:
        """Renew the leases and perhaps take one more batch. Return whether it took one."""
        self._threads = {lease: thread for lease, thread in self._threads.items() if thread.is_alive()}
        leases = {lease.fence: lease for lease in self._threads if not lease.is_lost}
        most = self._settings.gateway.max_batches
        call = records.hold_batches(list(leases), hold_seconds(self._settings), running=len(self._threads), most=most)
        has_taken = False
        for held in await call.send(self._client):
            if known := leases.pop(records.Fence(held.batch.id, held.batch.fields["owner"]), None):
                known.renew(held)
            else:
                lease, has_taken = BatchLease(held, self._settings, self._blocking_client), True
                self._threads[lease] = threading.Thread(target=self._run, args=[lease], daemon=True)
                self._threads[lease].start()
        for lease in leases.values():
            lease.is_lost = True
        return has_taken

    def _run(self, lease: BatchLease) -> None:
        batch_id = lease.batch.id
        logger.info("Batch %s is taken, as %s", batch_id, lease.batch.fields["status"])
        try:
            BatchRun(lease, self._store).run()
        except Fenced:
            logger.info("Batch %s is no longer this gateway's", batch_id)
        except Exception as error:
            is_expected = isinstance(error, (StoreFailed, InputError, *REDIS_ERRORS))
            logger.error(
                "Batch %s stops, and goes on in %d s: %s", batch_id, _REST_SECONDS, error, exc_info=not is_expected
            )
            with suppress(*REDIS_ERRORS):
                records.release_batch(lease.fence, _REST_SECONDS).run(lease.client)


def start_feeding(settings: Settings) -> BaseProcess:
    """Start the process. It forks, so call it before there is a thread, a connection or a listening socket."""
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
