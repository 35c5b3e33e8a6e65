"""The gateway's second process, which takes batches, feeds them all on one loop, and sweeps away what has lapsed.

It is a process of its own since reading a large file would hold the interpreter's lock against live requests.
"""

import asyncio
import logging
import multiprocessing
import os
import signal
from contextlib import suppress
from multiprocessing.process import BaseProcess

import uvloop

from forebay.batch.link import QueueLink
from forebay.errors import ConfigurationError, InputError
from forebay.gateway.batches import format_1
from forebay.gateway.batches.lease import BatchLease, Fenced
from forebay.gateway.batches.run import BatchRun
from forebay.gateway.batches.sharing import Shares
from forebay.gateway.files import records
from forebay.gateway.files.store import Store, StoreFailed, content_of
from forebay.gateway.files.store_requests import serve_store_requests
from forebay.gateway.responses.background import keep_settling
from forebay.gateway.responses.keeping import Responses
from forebay.gateway.webhooks import WebhookSender
from forebay.messages.parse import EnqueueSettings
from forebay.queue.batches import controls
from forebay.queue.connection import REDIS_ERRORS, connect
from forebay.queue.outages import wait_for_redis
from forebay.session.heartbeat import hold_seconds
from forebay.settings import Settings

logger = logging.getLogger(__name__)

_CHECK_SECONDS, _CHECK_SECONDS_A_BATCH = 0.25, 0.0005
_SWEEP_SECONDS = 2
_REST_SECONDS = 5
"""The pause before a batch that met an error is taken up again."""
_RELEASE_SECONDS = 2


class BatchOwner:
    def __init__(self, settings: Settings, link: QueueLink, store: Store) -> None:
        self._settings = settings
        self._link = link
        self._client = link.client
        self._blocking_client = connect(settings.shared_redis_url)
        self._store = store
        self._shares = Shares(settings.gateway.max_batches, settings.gateway.plan_bytes)
        self._budgets = {name: own.token_budget for name, own in settings.tenants.items() if own.token_budget}
        self._runs: dict[BatchLease, asyncio.Task[None]] = {}

    async def keep_batches(self) -> None:
        url = self._settings.shared_redis_url
        while True:
            has_more = await wait_for_redis(self._hold, log_as=url)
            interval = _CHECK_SECONDS + _CHECK_SECONDS_A_BATCH * len(self._runs)
            await asyncio.sleep(0 if has_more else min(interval, self._settings.lease_seconds / 4))

    async def sweep(self) -> None:
        while True:
            lapsed = []
            with suppress(*REDIS_ERRORS):
                lapsed = await records.lapsed().send(self._client)
            await asyncio.gather(*map(self._remove, lapsed))
            await asyncio.sleep(0 if lapsed else _SWEEP_SECONDS)

    async def _remove(self, item_id: str) -> None:
        try:
            await asyncio.to_thread(self._store.remove, content_of(item_id))
        except StoreFailed as error:
            logger.warning("Cannot remove %s from gateway.files_url yet: %s", item_id, error)
        else:
            with suppress(*REDIS_ERRORS):
                await records.drop(item_id).send(self._client)

    async def let_go(self) -> None:
        """Release all batches, so another replica need not wait for the leases. The fence stops any later write."""
        with suppress(*REDIS_ERRORS):
            async with asyncio.timeout(_RELEASE_SECONDS):
                for lease in self._runs:
                    await records.release_batch(lease.fence, 0).send(self._client)

    async def _hold(self) -> bool:
        """Renew the leases and take some more batches. Return whether there may be more to do at once."""
        has_more, _ = await controls.tend().send(self._client)
        leases = [lease for lease in self._runs if not lease.is_lost]
        call = records.hold_batches([lease.fence for lease in leases], hold_seconds(self._settings), self._budgets)
        states, taken, terms = await call.send(self._client)
        self._shares.batches = len(states)
        for lease in leases:
            lease.renew(states.get(lease.batch.id), terms.get(lease.batch.tenant, {}))
        for batch in taken:
            lease = BatchLease(batch, states[batch.id], terms[batch.tenant], self._settings, self._blocking_client)
            self._runs[lease] = asyncio.create_task(self._run(lease))
        return has_more or bool(taken)

    async def _run(self, lease: BatchLease) -> None:
        batch_id = lease.batch.id
        logger.info("Batch %s is taken, as %s", batch_id, lease.batch.fields["status"])
        try:
            await BatchRun(lease, self._store, self._link, self._shares).run()
        except Fenced:
            logger.info("Batch %s is no longer this gateway's", batch_id)
        except Exception as error:
            is_expected = isinstance(error, (StoreFailed, InputError, *REDIS_ERRORS))
            logger.error(
                "Batch %s stops, and goes on in %d s: %s", batch_id, _REST_SECONDS, error, exc_info=not is_expected
            )
            with suppress(*REDIS_ERRORS):
                await records.release_batch(lease.fence, _REST_SECONDS).send(self._client)
        finally:
            del self._runs[lease]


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
    link = QueueLink(settings.shared_redis_url, EnqueueSettings.of(settings).capacity, logs_outages=False)
    client, store = link.client, Store(settings.gateway.files_url)
    batch_owner = BatchOwner(settings, link, store)
    async with asyncio.TaskGroup() as group:
        keeping = group.create_task(batch_owner.keep_batches())
        group.create_task(batch_owner.sweep())
        group.create_task(link.watcher.run())
        group.create_task(format_1.keep_recording(client, settings))
        group.create_task(serve_store_requests(client, store))
        group.create_task(keep_settling(Responses(client, store, settings.gateway)))
        group.create_task(WebhookSender(settings, client).run())
        await is_stopping.wait()
        loop.remove_reader(parent.sentinel)
        keeping.cancel()
        await batch_owner.let_go()
        # Nothing here needs an orderly end, since it all has to outlive a kill.
        os._exit(0)
