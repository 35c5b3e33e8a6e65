"""What the routes of one gateway share."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from forebay.gateway.auth import Authenticator
from forebay.gateway.body_budget import BodyBudget
from forebay.gateway.files.store import Store
from forebay.gateway.live.demand import LiveDemand
from forebay.gateway.live.health import SharedHealth
from forebay.gateway.live.permits import GatewaySession
from forebay.gateway.readings import Readings
from forebay.gateway.responses.keeping import Responses
from forebay.gateway.tables.processes import TableProcesses
from forebay.gateway.telemetry import GatewayMetrics
from forebay.messages.parse import EnqueueSettings
from forebay.queue.connection import connect, connect_async
from forebay.queue.watcher import ResultWatcher, StreamWatcher
from forebay.servers.attempts import Retrier
from forebay.settings import RetrySettings, Settings

logger = logging.getLogger(__name__)

_FLEX_SHARE = 0.5


class GatewayState:
    """Holds the connections, the store and the services of one gateway. It belongs to the gateway's loop."""

    def __init__(self, settings: Settings, store: Store, *, is_on_loopback: bool) -> None:
        self.settings = settings
        self.store = store
        self.enqueue_settings = EnqueueSettings.of(settings)
        self.client = connect_async(settings.shared_redis_url)
        self.blocking_client = connect(settings.shared_redis_url)
        """The client for code that runs in a thread."""
        self.auth = Authenticator(settings, self.client, is_on_loopback=is_on_loopback)
        self.metrics = GatewayMetrics()
        self.bodies = BodyBudget(settings)
        self.flex_bodies = BodyBudget(settings, _FLEX_SHARE)
        """Also counts the requests that may wait for hours, so that they leave room for the others."""
        # Someone waits for a live request. It moves on from a server that is away, and other retries are theirs.
        without_retries = settings.model_copy(update={"retry": RetrySettings(waits=())})
        self.session = GatewaySession(without_retries, self.client, self.metrics)
        self.retrier = Retrier(self.session.servers)
        self.demand = LiveDemand(self.session.name, self.client)
        self.watcher = ResultWatcher(self.client)
        self.cues = StreamWatcher(self.client)
        self.responses = Responses(self.client, store, settings.gateway)
        self.health = SharedHealth(self.session.servers)
        self.readings = Readings(self.blocking_client)
        self.tables = TableProcesses(settings)
        self.metrics.watch(self.session.servers, lambda: self.demand.count)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[list[asyncio.Task[None]]]:
        """Start the background services and yield their tasks, none of which ends unless it crashes."""
        parts = (
            self.session.serve(),
            self.demand.run(),
            self.watcher.run(),
            self.cues.run(),
            self.readings.keep_watch(),
        )
        services = list(map(asyncio.create_task, parts))
        try:
            yield services
        finally:
            for service in services:
                service.cancel()
            for result in await asyncio.gather(*services, return_exceptions=True):
                if isinstance(result, Exception):
                    logger.critical("A part of the gateway crashed, so the gateway exits", exc_info=result)
            self.tables.close()
            await self.session.leave()
            await self.retrier.close()
            await self.client.aclose()
            self.blocking_client.close()
