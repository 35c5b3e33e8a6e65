"""Taking batches, holding them while they run, and sweeping away what has lapsed."""

import asyncio
import logging
import threading
from contextlib import suppress

from forebay.errors import InputError
from forebay.gateway.batches.lease import BatchLease, Fenced
from forebay.gateway.batches.run import BatchRun
from forebay.gateway.files import records
from forebay.gateway.files.store import Store, StoreFailed, content_of
from forebay.queue.connection import REDIS_ERRORS, AsyncRedis, connect
from forebay.queue.outages import wait_for_redis
from forebay.session.heartbeat import hold_seconds
from forebay.settings import Settings

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_SWEEP_SECONDS = 2
_REST_SECONDS = 5
"""Before a batch that met trouble is taken up again."""
_RELEASE_SECONDS = 2


class BatchOwner:
    def __init__(self, settings: Settings, client: AsyncRedis, store: Store) -> None:
        self._settings = settings
        self._client = client
        self._blocking_client = connect(settings.shared_redis_url)
        self._store = store
        self._threads: dict[BatchLease, threading.Thread] = {}

    async def keep_batches(self) -> None:
        rest = min(_LOOK_SECONDS, self._settings.lease_seconds / 4)
        while True:
            has_taken = await wait_for_redis(self._hold, log_as=self._settings.shared_redis_url)
            await asyncio.sleep(0 if has_taken else rest)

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
        """So that another replica need not wait for the holds to lapse. The fence stops the threads' writes."""
        with suppress(*REDIS_ERRORS):
            async with asyncio.timeout(_RELEASE_SECONDS):
                for lease in self._threads:
                    await records.release_batch(lease.fence, 0).send(self._client)

    async def _hold(self) -> bool:
        """Says whether it has taken a new batch."""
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
