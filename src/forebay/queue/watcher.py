"""Hears of results as they are stored, for any number of jobs over one connection."""

import asyncio
from collections.abc import Callable, Iterable

import redis.asyncio

from forebay.queue.connection import AsyncRedis
from forebay.queue.outages import wait_for_redis
from forebay.queue.producer import RESULTS_A_CALL, read_results, result_key, segments_key

Listener = Callable[[str, bytes], None]
"""Takes a job's id and its stored result. It may be called twice for one result."""

_QUIET_SECONDS = 5


class ResultWatcher:
    """Calls listeners when their jobs' results are stored. `run` has to be running on the loop that uses it."""

    _prefix = result_key("")

    def __init__(self, client: AsyncRedis, *, tells_expiry: bool = False) -> None:
        """With `tells_expiry`, a job whose result has expired is reported as failed with ResultExpired."""
        self.client = client
        self.has_room = asyncio.Event()
        """A listener clears this to hear no more until it has dealt with what it has."""
        self.has_room.set()
        self._tells_expiry = tells_expiry
        self._listeners: dict[str, list[Listener]] = {}
        self._changed: set[str] = set()
        """Jobs whose subscription may not match their listeners."""
        self._confirmed: list[str] = []
        """Jobs whose stored result is yet to be read."""
        self._has_work = asyncio.Event()

    def watch(self, job_ids: Iterable[str], listener: Listener) -> None:
        for job_id in job_ids:
            self._listeners.setdefault(job_id, []).append(listener)
            self._changed.add(job_id)
        self._has_work.set()

    def unwatch(self, job_ids: Iterable[str], listener: Listener) -> None:
        for job_id in job_ids:
            listeners = self._listeners.get(job_id, [])
            if listener in listeners:
                listeners.remove(listener)
                if not listeners:
                    del self._listeners[job_id]
                    self._changed.add(job_id)
        self._has_work.set()

    async def run(self) -> None:
        await wait_for_redis(self._connect_and_serve)

    async def _connect_and_serve(self) -> None:
        await self._has_work.wait()
        try:
            async with self.client.pubsub() as pubsub:
                async with asyncio.timeout(_QUIET_SECONDS):
                    await pubsub.connect()
                assert pubsub.connection is not None
                await self._serve(pubsub.connection)
        finally:
            self._changed, self._confirmed = set(self._listeners), []
            if self._changed:
                self._has_work.set()

    async def _serve(self, connection: redis.asyncio.Connection) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._read(connection))
            while True:
                await self._has_work.wait()
                self._has_work.clear()
                await self._update_subscriptions(connection)
                await self._read_stored()

    async def _update_subscriptions(self, connection: redis.asyncio.Connection) -> None:
        changed, self._changed = self._changed, set()
        wanted = [self._prefix + job_id for job_id in changed if job_id in self._listeners]
        unwanted = [self._prefix + job_id for job_id in changed if job_id not in self._listeners]
        for command, channels in (("SUBSCRIBE", wanted), ("UNSUBSCRIBE", unwanted)):
            if channels:
                await connection.send_command(command, *channels)

    async def _read_stored(self) -> None:
        while self._confirmed:
            await self.has_room.wait()
            job_ids = self._confirmed[:RESULTS_A_CALL]
            stored = await read_results(job_ids, tells_expiry=self._tells_expiry).send(self.client)
            del self._confirmed[: len(stored)]
            for job_id, payload in zip(job_ids, stored, strict=False):
                if payload:
                    self._tell(job_id, payload)

    async def _read(self, connection: redis.asyncio.Connection) -> None:
        is_pinged = False
        while True:
            reply = await connection.read_response(timeout=_QUIET_SECONDS)
            if reply is None:
                # A connection that died without a word would leave its callers waiting for ever.
                if is_pinged:
                    raise redis.TimeoutError("No answer to a ping")
                await connection.send_command("PING")
            elif reply[0] == b"message" and self.has_room.is_set() and not self.client.wait_replicas:
                self._tell(reply[1][len(self._prefix) :].decode(), reply[2])
            elif reply[0] in (b"subscribe", b"message"):
                # Read only once the subscription stands: a result is then either stored already or will be heard.
                # With replicas to wait for, a message is only a cue, since the replicas may not have the result yet.
                # So it is while the listener has no room.
                self._confirmed.append(reply[1][len(self._prefix) :].decode())
                self._has_work.set()
            is_pinged = reply is None

    def _tell(self, job_id: str, payload: bytes) -> None:
        for listener in tuple(self._listeners.get(job_id, ())):
            listener(job_id, payload)


class StreamWatcher(ResultWatcher):
    """Tells a listener that a job's stream may have grown. The listener then reads it for itself."""

    _prefix = segments_key("")

    async def _read_stored(self) -> None:
        job_ids, self._confirmed = self._confirmed, []
        for job_id in job_ids:
            self._tell(job_id, b"")
