"""What the worker does for a built-in job: one request to a server, or the reading of one document."""

from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forebay import strict_json
from forebay.client.answers import checked_reply
from forebay.client.calls import Calls, raw_reply
from forebay.documents.job import ExtractJob
from forebay.protocol.chunks import REPEATED_FIELDS, Event, StreamFormat
from forebay.protocol.routes import CHAT
from forebay.queue.records import Lease, StreamSegment
from forebay.servers.attempts import Retrier, WaitPolicy
from forebay.servers.call import InferenceCall
from forebay.settings import Settings
from forebay.task_context.job import RunningJob, is_in_urgent_job
from forebay.task_context.worker import slot_released

if TYPE_CHECKING:
    from forebay.documents.decoders import Decoders
    from forebay.documents.pictures import PictureBudget


async def answer_job(
    retrier: Retrier,
    send_segment: Callable[[StreamSegment], None],
    job: RunningJob,
    call: InferenceCall,
    *,
    is_verbatim: bool,
) -> dict[str, Any]:
    """Send the job's request and return the checked reply. A stream's chunks go to Redis as they come."""
    lease, route, body = job.lease, call.route, call.body
    writer = _SegmentWriter(route.stream, lease, send_segment) if body.get("stream") else None
    if writer:
        call.body, call.reader = route.stream.request(body), writer
    call.may_restart, call.attempts, call.deaths = True, lease.attempts, lease.deaths
    call.made_at -= lease.waited_seconds
    try:
        answer = await retrier.call(call, WaitPolicy.WAIT_IN_REDIS)
    finally:
        job.commit.moves, lease.attempts = call.attempts - lease.attempts, call.attempts
    reply = writer.finish() if writer else answer
    if not is_verbatim:
        return await checked_reply(call, reply)
    route.check_not_empty(body, reply)
    return reply


class _SegmentWriter:
    """Writes a streamed answer to Redis as lists of chunks in JSON, with an empty segment after the last.

    It never holds the server up, since the job's reader may be slow, late or gone.
    """

    def __init__(self, stream: StreamFormat, lease: Lease, send: Callable[[StreamSegment], None]) -> None:
        self._lease = lease
        self._send = send
        self._count = 0
        self._gatherer = stream.gatherer()

    def put(self, events: list[Event]) -> bool:
        for event in events:
            self._gatherer.add(event)
        if self._count:
            # Every chunk repeats these, which would double what Redis holds.
            events = [{name: value for name, value in each.items() if name not in REPEATED_FIELDS} for each in events]
        self._add(strict_json.dumps(events, separators=(",", ":")).encode())
        return False

    async def until_room(self) -> None:
        """Return at once, since it is never full."""

    def finish(self) -> dict[str, Any]:
        self._add(b"")
        return self._gatherer.reply()

    def _add(self, payload: bytes) -> None:
        self._send(StreamSegment(self._lease, self._count, payload))
        self._count += 1


class DocumentJobs:
    """Reads the documents of `forebay extract`. It imports the code at the first job, as most workers get none."""

    def __init__(self, settings: Settings, client: Calls) -> None:
        self._settings = settings
        self._chat = partial(raw_reply, client, CHAT)

    async def read(self, fields: dict[str, Any]) -> dict[str, Any]:
        from forebay.documents.reader import DocumentReader

        volume = self._settings.documents.volume
        decoders, budget = self._decoding
        return await DocumentReader(
            ExtractJob(**fields), Path(volume) if volume else None, decoders, budget, self._chat
        ).run()

    @cached_property
    def _decoding(self) -> "tuple[Decoders, PictureBudget]":
        from forebay.documents.decoders import Decoders
        from forebay.documents.pictures import PictureBudget

        decoders = Decoders(self._settings.documents.decoders, self._settings.memory_bytes)
        most_bytes = self._settings.held_bytes // 2
        return decoders, PictureBudget(most_bytes, 2 * decoders.count, slot_released, is_in_urgent_job)
