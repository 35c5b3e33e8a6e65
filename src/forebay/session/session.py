"""The loop in which a worker or a gateway joins the queue, claims from it, and reports what has finished."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Collection, Coroutine
from contextlib import suppress
from typing import Any, NamedTuple

import redis

from forebay.errors import ScriptFailed
from forebay.queue import claiming, consumer, finishing
from forebay.queue.connection import RECONNECT_SECONDS, REDIS_ERRORS, SOCKET_TIMEOUT_SECONDS, AsyncRedis
from forebay.queue.outages import wait_for_redis
from forebay.queue.records import Claim, FreeSlots
from forebay.queue.scripts import ScriptCall
from forebay.queue.shared_servers import read_shared_async
from forebay.servers.pool import ServerPool
from forebay.session.heartbeat import MOST_SCRIPT_FAILURES, Heartbeat, hold_seconds
from forebay.session.limit_prober import LimitProber
from forebay.session.permits import PermitClient
from forebay.settings import Settings

BLOCK_SECONDS = SOCKET_TIMEOUT_SECONDS - 2
"""The longest that a blocking command waits, which has to be less than the connection's own timeout."""
_BACKSTOP_SECONDS = 1.0
"""A message from Redis says when there is something to claim. A session also looks this often, in case one was lost."""
_SERVERS_SECONDS = 1
_NO_SLOTS = FreeSlots(0, 0, 0, 0)


class Finish(NamedTuple):
    """A call of the finish script that is yet to be sent."""

    call: ScriptCall[set[str]]
    on_answer: Callable[[set[str]], None]
    """Takes the tokens of the leases that the fence turned away."""


class Session:
    """Gets permits from the queue and returns them. Whatever has piled up meanwhile goes to Redis in one call.

    A gateway uses it as it is. A worker's `Dispatcher` overrides `_join`, `_claim` and `_next_finish` to carry jobs
    too. It belongs to one event loop.
    """

    def __init__(
        self,
        name: str,
        settings: Settings,
        client: AsyncRedis,
        permits: PermitClient,
        on_crash: Callable[[BaseException], None],
        *,
        is_direct: bool = False,
    ) -> None:
        """`is_direct` says that a caller waits for each request, which so cannot be put back in the queue."""
        self.name = name
        self.permits = permits
        self.servers = permits.servers = ServerPool(
            settings,
            permits,
            is_direct=is_direct,
            share_models=self._share_models,
            metrics=permits.metrics,
            on_change=self._on_servers_change,
            on_crash=on_crash,
        )
        self.report_is_stale = threading.Event()
        """Setting it makes the heartbeat send this process's report at once."""
        self.timed_out_at = -math.inf
        """When Redis last left a call unanswered, on the monotonic clock."""
        self._settings = settings
        self._client = client
        self._on_crash = on_crash
        self._prober = LimitProber(self.servers, client)
        self._has_news = permits.has_news
        self._loop = asyncio.get_running_loop()
        self._step = 0
        self._has_joined = False
        self._should_share = False
        self._timer: asyncio.TimerHandle | None = None

    def services(self) -> list[Coroutine[Any, Any, None]]:
        """Return the coroutines that have to run for as long as the session lasts. One that ends has crashed."""
        return [
            self.run(),
            wait_for_redis(self._listen_for_wakes),
            self.servers.keep_fresh(),
            self._keep_following_servers(),
        ]

    def start_heartbeat(self, report: Callable[[], bytes]) -> Heartbeat:
        heartbeat = Heartbeat(self._settings, self.name, report, self.report_is_stale, self._on_crash)
        heartbeat.start()
        return heartbeat

    def look_for_work(self) -> None:
        self._has_news.set()

    async def run(self) -> None:
        script_failures = 0
        while True:
            try:
                await wait_for_redis(self._exchange, log_as=self._settings.shared_redis_url)
            except ScriptFailed:
                # It has been logged. Waiting does not mend one that comes again, and a supervisor notices an exit.
                self._has_joined, script_failures = False, script_failures + 1
                if script_failures == MOST_SCRIPT_FAILURES:
                    raise
                await asyncio.sleep(RECONNECT_SECONDS)
            else:
                script_failures = 0
                await self._has_news.wait()

    async def leave(self) -> None:
        """Report what has finished, and give back all that is still held. Call it once `run` has stopped."""
        with suppress(ScriptFailed):
            while self._has_finished_work():
                await self._send(self._next_finish())
        await consumer.leave(self.name).send(self._client)

    def _has_finished_work(self) -> bool:
        return bool(self.permits.to_release)

    def _wants_to_claim(self) -> bool:
        return bool(self.permits.to_ask or self.permits.waiting)

    async def _exchange(self) -> None:
        self._has_news.clear()
        try:
            finish = self._next_finish() if self._has_finished_work() else None
            if finish and (self._should_share or not (self._has_joined and self._wants_to_claim())):
                await self._send(finish)
                finish, self._should_share = None, False
            if not self._has_joined:
                await self._join()
            if self._wants_to_claim():
                await self._claim(finish)
        except REDIS_ERRORS as error:
            # The script may or may not have run. Joining again brings both sides into agreement.
            self._has_joined = False
            if isinstance(error, redis.TimeoutError):
                self.timed_out_at = time.monotonic()
            raise

    async def _join(self) -> None:
        await self._send_join()

    async def _claim(self, finish: Finish | None) -> None:
        await self._send_claim(finish, _NO_SLOTS)

    def _next_finish(self) -> Finish:
        return self._finish_with(ttl=0)

    async def _send(self, finish: Finish) -> None:
        finish.on_answer(await finish.call.send(self._client))

    async def _send_join(self, **about_jobs: Any) -> set[str]:
        """Tell Redis what this process holds, and return the tokens of the leases that Redis confirms."""
        # First, so that no request goes to a server that has been removed.
        await self._follow_servers()
        hold = hold_seconds(self._settings)
        call = consumer.join(self.name, self._next_step(), hold_seconds=hold, permits=self.permits.held, **about_jobs)
        confirmed = await call.send(self._client)
        self._has_joined = True
        self.report_is_stale.set()
        self.permits.ask_again()
        return confirmed

    async def _send_claim(self, finish: Finish | None, slots: FreeSlots, **about_jobs: Any) -> Claim | None:
        """Send the new requests for permits, and hand out those that are granted. None means that it has to join."""
        asks, self.permits.to_ask = self.permits.to_ask, {}
        options: dict[str, Any] = about_jobs | {
            "slots": slots,
            "asks": asks.values(),
            "server_weights": self.permits.router.weights,
        }
        options |= {"admission": self._settings.admission, "routing": self._settings.routing}
        if finish:
            fenced, claim, self._should_share = await claiming.finish_and_claim(finish.call, **options).send(
                self._client
            )
            finish.on_answer(fenced)
        else:
            claim = await claiming.claim(self.name, self._next_step(), **options).send(self._client)
        if claim is None:
            self._has_joined = False
            self.look_for_work()
            return None
        self.permits.granted(claim.grants)
        self._prober.is_starved = claim.starved
        for grant in claim.grants.values():
            self._prober.notice(grant.server)
        if claim.starved:
            self.servers.want_room()
        if self._timer:
            self._timer.cancel()
        wait = _BACKSTOP_SECONDS if claim.next_due_seconds is None else min(claim.next_due_seconds, _BACKSTOP_SECONDS)
        self._timer = self._loop.call_later(wait, self.look_for_work)
        return claim

    def _finish_with(self, ttl: int, **about_jobs: Any) -> Finish:
        """Return a call that has the released permits too."""
        releases = self.permits.to_release[:]

        def on_answer(_: set[str]) -> None:
            # They stay on the list until Redis has answered, so a call that fails is sent again.
            del self.permits.to_release[: len(releases)]

        return Finish(
            finishing.finish(self.name, self._next_step(), releases=releases, ttl=ttl, **about_jobs), on_answer
        )

    def _next_step(self) -> int:
        """Return the number of the next call, by which Redis ignores one that arrives late."""
        self._step += 1
        return self._step

    def _on_servers_change(self) -> None:
        self.look_for_work()
        self.report_is_stale.set()

    async def _follow_servers(self) -> None:
        has_changed = self.servers.registry.follow_shared(await read_shared_async(self._client))
        if has_changed and not self._settings.probe_on_demand:
            self.servers.in_background(self.servers.refresh())

    async def _keep_following_servers(self) -> None:
        while True:
            await asyncio.sleep(_SERVERS_SECONDS)
            await wait_for_redis(self._follow_servers)

    async def _share_models(self, seen: Collection[str]) -> Collection[str]:
        call = consumer.share_models(seen)
        if not self.servers.is_direct:
            # A job must not fail for an unknown model on a guess.
            return await wait_for_redis(lambda: call.send(self._client))
        with suppress(*REDIS_ERRORS):
            return await call.send(self._client)
        return seen

    async def _listen_for_wakes(self) -> None:
        """Look for work at each message on the wake channel. It ends only by raising."""
        async with self._client.pubsub() as pubsub:
            async with asyncio.timeout(SOCKET_TIMEOUT_SECONDS):
                await pubsub.subscribe(consumer.WAKE_CHANNEL)
            is_pinged = False
            while (heard := await pubsub.get_message(timeout=BLOCK_SECONDS)) or not is_pinged:
                is_pinged = heard is None
                if heard is None:
                    await pubsub.ping()
                # The confirmation counts too, for whatever was missed while there was no subscription.
                elif heard["type"] == "subscribe" or (
                    heard["type"] == "message" and consumer.is_wake_for(self.name, heard["data"])
                ):
                    self.look_for_work()
        # The connection has died without being closed, as one to a master that was cut off does.
        raise redis.TimeoutError("No answer to a ping")
