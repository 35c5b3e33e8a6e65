"""A background response: the stream of its job, in one numbering over all its runs, and keeping how it has ended."""

import asyncio
import json
import logging
import time
from contextlib import suppress
from typing import Any

from forebay.batch.items import Outcome
from forebay.gateway.files.store import StoreFailed
from forebay.gateway.outcomes import response_or_error, status_of
from forebay.gateway.responses.keeping import Responses
from forebay.protocol.chunks import Event
from forebay.protocol.requests import Body
from forebay.protocol.routes import RESPOND
from forebay.protocol.routes.base import Json
from forebay.queue import producer
from forebay.queue.connection import REDIS_ERRORS, AsyncRedis
from forebay.queue.scripts import ScriptCall
from forebay.telemetry.logs import ThrottledLog

logger = logging.getLogger(__name__)

NUMBERS_A_RUN = 10_000_000
"""Each run of a job numbers its events from a multiple of this, so the numbers rise whichever gateway is asked."""
_OURS = ("id", "created_at", "background", "previous_response_id")
_ECHOED = ("instructions", "metadata", "max_output_tokens", "temperature", "top_p", "text", "reasoning", "user")
_TAKEN_AT_ONCE = 32
_POLL_SECONDS = 0.5


def queued_response(named: Json, body: Body, model: str) -> Json:
    """Return a response as it is before any server has seen it. `named` has its id and what it goes on from."""
    return {name: body.get(name) for name in _ECHOED} | {
        **named,
        "object": "response",
        "created_at": int(time.time()),
        "status": "queued",
        "background": True,
        "model": model,
        "output": [],
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "tool_choice": body.get("tool_choice") or "auto",
        "tools": body.get("tools") or [],
        **dict.fromkeys(("error", "incomplete_details", "usage")),
    }


class RunReader:
    """Reads the events of a response's job. The last is left out, since only the job's outcome is sure."""

    def __init__(self, client: AsyncRedis, queued: Json) -> None:
        self._client = client
        self._queued = queued
        self._segments = self._count = 0
        self.number = 0
        """The number of the run that it reads, from 1."""
        self.is_queued = True
        self.answer: Any = None
        """The response with which that run has ended, if it has."""

    @property
    def opening(self) -> list[Event]:
        kinds = ("response.created", "response.queued")
        return [
            {"type": kind, "response": self._queued, "sequence_number": number} for number, kind in enumerate(kinds)
        ]

    async def read(self) -> list[Event] | None:
        """Return the next events, or None if there are none for now."""
        fields = {"id": self._queued["id"], "number": self.number, "start": self._segments}
        is_queued, number, segments = await ScriptCall("read_run", fields, list).send(self._client)
        self.is_queued = bool(is_queued)
        if number != self.number:
            self.begin(number)
        self._segments += len(segments)
        return self.numbered([event for each in segments for event in json.loads(each or "[]")]) if segments else None

    def begin(self, number: int) -> None:
        self.number, self._segments, self._count, self.answer = number, 0, 0, None

    def numbered(self, events: list[Event]) -> list[Event]:
        shown = []
        for event in events:
            if RESPOND.stream.is_last(event):
                self.answer = event["response"]
                continue
            if not self._count:
                # It voids the output of any earlier run.
                begun = {"type": "response.in_progress", "response": self._queued | {"status": "in_progress"}}
                shown.append(self.next(begun | ({"restarted": True} if self.number > 1 else {})))
            # The gateway tells of the response itself, and the server only of its output.
            if "response" not in event:
                shown.append(self.next(event))
        return shown

    def next(self, event: Event) -> Event:
        self._count += 1
        return event | {"sequence_number": max(self.number - 1, 0) * NUMBERS_A_RUN + 1 + self._count}


async def settle(responses: Responses, response_id: str) -> None:
    """Keep the outcome of a response's job, if that has ended. Any number of gateways may do so at once."""
    async with responses.settling:
        kept = await responses.find(None, response_id, ["queued"])
        if kept and kept.is_unsettled:
            await _keep_outcome(responses, response_id, await responses.read(kept, "queued"))


async def _keep_outcome(responses: Responses, response_id: str, queued: Json) -> None:
    stored = await responses.client.durably("GET", producer.result_key(response_id))
    outcome = Outcome.of_stored(response_id, stored) if stored else None
    reader, events = RunReader(responses.client, queued), list[Event]()
    while (some := await reader.read()) is not None:
        events += some
    if outcome and not outcome.error and reader.answer != outcome.value:
        # The stream has been lost, in part or whole, and is made again from the answer.
        reader.begin(reader.number + 1)
        events = reader.numbered(RESPOND.stream.as_events(outcome.value))
    response = _ended(queued, outcome)
    kind = {"failed": "failed", "cancelled": "incomplete"}.get(response["status"], "completed")
    events = [*reader.opening, *events, reader.next({"type": f"response.{kind}", "response": response})]
    await responses.keep(response_id, {"response": response, "events": events}, tenant=None, is_small=False)
    # A failure stays for the operator, as a dead letter.
    if response["status"] != "failed":
        await producer.forget([response_id]).send(responses.client)


async def keep_settling(responses: Responses) -> None:
    """Keep the outcomes for which nobody has asked yet, and move what Redis holds to the store."""
    throttled_log = ThrottledLog()

    async def see_to(response_id: str) -> None:
        try:
            await settle(responses, response_id)
            await responses.move_to_store(response_id)
        except (StoreFailed, *REDIS_ERRORS) as error:
            throttled_log.warn(f"Responses wait in Redis, for {type(error).__name__}")
        except Exception:
            # One response must not stop the feeding of batches.
            logger.exception("Cannot keep the response %s", response_id)

    while True:
        taken = []
        with suppress(*REDIS_ERRORS):
            taken = await responses.take_unsettled(_TAKEN_AT_ONCE)
        await asyncio.gather(*map(see_to, taken))
        await asyncio.sleep(0 if taken else _POLL_SECONDS)


def _ended(queued: Json, outcome: Outcome | None) -> Json:
    if outcome and not outcome.error:
        answer: Json = outcome.value
        return {"status": "completed"} | answer | {name: queued[name] for name in _OURS}
    if outcome and status_of(outcome) == "cancelled":
        return queued | {"status": "cancelled"}
    error = {"code": "server_error", "message": "Its job has been lost"}
    if outcome and (shown := response_or_error(outcome))["response"]:
        error = {"code": "invalid_prompt", "message": shown["response"]["body"]["error"]["message"]}
    elif outcome:
        error["message"] = shown["error"]["message"]
    return queued | {"status": "failed", "error": error}
