"""A job's streamed answer on its way through Redis: lists of chunks in JSON, and an empty piece after the last."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from typing import Any

from forebay import strict_json
from forebay.protocol.chunks import Event, as_event
from forebay.protocol.gathering import Gatherer
from forebay.protocol.thoughts import StreamSplitter
from forebay.queue import calls
from forebay.queue.connection import RECONNECT_SECONDS, REDIS_ERRORS
from forebay.queue.records import Lease, StreamSegment
from forebay.queue.watcher import StreamWatcher

RESTARTED: Event = {"restarted": True, "choices": []}
REPEATED = ("id", "object", "created", "model")


class SegmentWriter:
    """It never holds the server up, since the job's reader may be slow, late or gone."""

    def __init__(self, lease: Lease, send: Callable[[StreamSegment], None]) -> None:
        self._lease = lease
        self._send = send
        self._count = 0
        self._splitter = StreamSplitter()
        self._gatherer = Gatherer()

    def put(self, events: list[Event]) -> bool:
        for event in events:
            self._splitter.apply(event)
            self._gatherer.add(event)
        if self._count:
            # Every chunk repeats these, which would double what Redis holds.
            events = [{name: value for name, value in event.items() if name not in REPEATED} for event in events]
        self._add(strict_json.dumps(events, separators=(",", ":")).encode())
        return False

    async def until_room(self) -> None:
        """It is never full."""

    def finish(self) -> dict[str, Any]:
        self._add(b"")
        return self._gatherer.reply()

    def _add(self, payload: bytes) -> None:
        self._send(StreamSegment(self._lease, self._count, payload))
        self._count += 1


class SegmentReader:
    """Belongs to the loop of its watcher. It reads from Redis only as fast as it is read from."""

    def __init__(self, job_id: str, watcher: StreamWatcher, outcome: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        self._id = job_id
        self._watcher = watcher
        self._get_outcome = outcome
        self._outcome: asyncio.Task[Any] | None = None
        self._has_news = asyncio.Event()
        self._run = ""
        self._head: Event = {}
        self._count = 0
        self._is_whole = False

    async def take(self) -> list[Event]:
        """The next chunks, or none once the job has its outcome and no piece is left."""
        if self._outcome is None:
            self._watcher.watch([self._id], self._on_cue)
            self._outcome = asyncio.create_task(self._get_outcome())
            self._outcome.add_done_callback(self._on_cue)
        while True:
            self._has_news.clear()
            # Looked at first, since all pieces are stored before the outcome is.
            has_ended = self._outcome.done()
            try:
                events = self._events(
                    *await calls.read_segments(self._id, self._run, self._count).send(self._watcher.client)
                )
            except REDIS_ERRORS:
                await asyncio.sleep(RECONNECT_SECONDS)
                continue
            if events or has_ended:
                return events
            await self._has_news.wait()

    @property
    def outcome(self) -> Any:
        return self._outcome and self._outcome.result()

    def rest_from(self, reply: dict[str, Any]) -> list[Event]:
        """What the reader still needs, if the pieces had expired, were lost or never existed."""
        return [] if self._is_whole else [*[RESTARTED] * bool(self._count), as_event(reply)]

    def close(self) -> None:
        if self._outcome:
            self._outcome.cancel()
            self._watcher.unwatch([self._id], self._on_cue)

    def _events(self, run: str, segments: list[bytes]) -> list[Event]:
        events = []
        if segments and run != self._run:
            events += [RESTARTED] * bool(self._count)
            self._run, self._count, self._is_whole = run, 0, False
        for segment in segments:
            found = json.loads(segment or "[]")
            if found and not self._count:
                self._head = {name: found[0][name] for name in REPEATED if name in found[0]}
            self._count += 1
            self._is_whole = not segment
            events += [self._head | event for event in found]
        return events

    def _on_cue(self, *_: object) -> None:
        self._has_news.set()
