"""A job's streamed answer on its way through Redis: lists of chunks in JSON, and an empty piece after the last."""

import time
from collections.abc import Callable
from typing import Any

from forebay import strict_json
from forebay.client.answers import checked_reply
from forebay.protocol.answers import check_for_any_client
from forebay.protocol.chunks import Event, Gatherer
from forebay.protocol.reasoning import StreamSplitter
from forebay.protocol.requests import Body, as_stream
from forebay.protocol.routes import Route
from forebay.queue.records import Lease, StreamSegment
from forebay.servers.attempts import WaitPolicy
from forebay.servers.call import InferenceCall
from forebay.task_context.job import RunningJob
from forebay.worker.engine import Engine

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


async def answer_job(engine: Engine, job: RunningJob, route: Route, body: Body, *, is_verbatim: bool) -> dict[str, Any]:
    lease = job.lease
    writer = SegmentWriter(lease, engine.dispatcher.add_segment) if body.get("stream") else None
    call = InferenceCall(
        route,
        as_stream(body) if writer else body,
        writer,
        may_restart=True,
        attempts=lease.attempts,
        deaths=lease.deaths,
        made_at=time.monotonic() - lease.waited_seconds,
    )
    try:
        answer = await engine.retrier.call(call, WaitPolicy.WAIT_IN_REDIS)
    finally:
        job.commit.moves, lease.attempts = call.attempts - lease.attempts, call.attempts
    reply = writer.finish() if writer else answer
    if not is_verbatim:
        return await checked_reply(call, reply)
    check_for_any_client(route, body, reply)
    return reply
