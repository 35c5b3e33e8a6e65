"""Taking batches, holding them while they run, and sweeping away what has lapsed."""

import asyncio
import logging
import threading
from contextlib import suppress

from forebay.errors import InputError
from forebay.gateway import items
from forebay.gateway.feeding.run import BatchRun
from forebay.gateway.feeding.tenure import Fenced, Tenure
from forebay.gateway.store import Store, StoreFailed, content_of
from forebay.queue.connection import TROUBLE, AsyncRedis, OutageLog, connect
from forebay.runtime.heartbeat import hold_seconds
from forebay.settings import Settings

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 0.25
_SWEEP_SECONDS = 2
_REST_SECONDS = 5
"""Before a batch that met trouble is taken up again."""
_RELEASE_SECONDS = 2


class Keeper:
    def __init__(self, settings: Settings, client: AsyncRedis, store: Store) -> None:
        self._settings = settings
        self._client = client
        self._blocking_client = connect(settings.shared_redis_url)
        self._store = store
        self._threads: dict[Tenure, threading.Thread] = {}

    async def keep_batches(self) -> None:
        outage = OutageLog(self._settings.shared_redis_url)
        rest = min(_LOOK_SECONDS, self._settings.lease_seconds / 4)
        while True:
            has_taken = False
            try:
                has_taken = await self._hold()
                outage.succeeded()
            except TROUBLE as error:
                outage.failed(error)
            await asyncio.sleep(0 if has_taken else rest)

    async def sweep(self) -> None:
        while True:
            lapsed = []
            with suppress(*TROUBLE):
                for item_id in (lapsed := await items.lapsed().send(self._client)):
                    try:
                        await asyncio.to_thread(self._store.remove, content_of(item_id))
                    except StoreFailed as error:
                        logger.warning("Cannot remove %s from gateway.files_url yet: %s", item_id, error)
                    else:
                        await items.drop(item_id).send(self._client)
            await asyncio.sleep(0 if lapsed else _SWEEP_SECONDS)

    async def let_go(self) -> None:
        """So that another replica need not wait for the holds to lapse. The fence stops the threads' writes."""
        with suppress(*TROUBLE):
            async with asyncio.timeout(_RELEASE_SECONDS):
                for tenure in self._threads:
                    await items.release_batch(tenure.fence, 0).send(self._client)

    async def _hold(self) -> bool:
        """Says whether it has taken a new batch."""
        self._threads = {tenure: thread for tenure, thread in self._threads.items() if thread.is_alive()}
        tenures = {tenure.fence: tenure for tenure in self._threads if not tenure.is_lost}
        most = self._settings.gateway.max_batches
        call = items.hold_batches(list(tenures), hold_seconds(self._settings), running=len(self._threads), most=most)
        has_taken = False
        for held in await call.send(self._client):
            if known := tenures.pop(items.Fence(held.batch.id, held.batch.fields["owner"]), None):
                known.renew(held)
            else:
                tenure, has_taken = Tenure(held, self._settings, self._blocking_client), True
                self._threads[tenure] = threading.Thread(target=self._run, args=[tenure], daemon=True)
                self._threads[tenure].start()
        for tenure in tenures.values():
            tenure.is_lost = True
        return has_taken

    def _run(self, tenure: Tenure) -> None:
        batch_id = tenure.batch.id
        logger.info("Batch %s is taken, as %s", batch_id, tenure.batch.fields["status"])
        try:
            BatchRun(tenure, self._store).run()
        except Fenced:
            logger.info("Batch %s is no longer this gateway's", batch_id)
        except Exception as error:
            is_expected = isinstance(error, (StoreFailed, InputError, *TROUBLE))
            logger.error(
                "Batch %s stops, and goes on in %d s: %s", batch_id, _REST_SECONDS, error, exc_info=not is_expected
            )
            with suppress(*TROUBLE):
                items.release_batch(tenure.fence, _REST_SECONDS).run(tenure.client)
