"""What an idle worker blocks on: the wake channel, and the lists that plain Celery producers push to."""

import asyncio
import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress

import redis.asyncio

from forebay.errors import InvalidJob
from forebay.queue import calls
from forebay.queue.connection import RECONNECT_SECONDS, SOCKET_TIMEOUT_SECONDS, TROUBLE
from forebay.queue.records import NewJob, Refusal
from forebay.runtime.messages import check_name, describe, invalid_job_outcome

logger = logging.getLogger(__name__)

_BLOCK_SECONDS = SOCKET_TIMEOUT_SECONDS - 2
_ADOPTED_AT_ONCE = 64


async def listen_for_wakes(client: redis.asyncio.Redis, worker: str, wake: Callable[[], None]) -> None:
    while True:
        with suppress(*TROUBLE):
            async with client.pubsub() as pubsub:
                await pubsub.subscribe(calls.WAKE_CHANNEL)
                while True:
                    heard = await pubsub.get_message(timeout=_BLOCK_SECONDS)
                    # The confirmation wakes it too, for whatever was missed while there was no subscription.
                    if heard and (heard["type"] != "message" or calls.is_wake_for(worker, heard["data"])):
                        wake()
        await asyncio.sleep(RECONNECT_SECONDS)


async def adopt_from(
    client: redis.asyncio.Redis, inbox: str, queue: str, model_lanes: Mapping[str, str], result_ttl: int
) -> None:
    """Move each message from Celery's list into the queue, whether or not this worker has room to run it."""
    while True:
        try:
            # Moving the oldest entry onto itself changes nothing, and is the only way to block without taking it.
            if await client.blmove(inbox, inbox, _BLOCK_SECONDS, "RIGHT", "RIGHT") is not None:
                entries = await client.lrange(inbox, -_ADOPTED_AT_ONCE, -1)
                fates = [(raw, _fate(raw, queue, model_lanes)) for raw in entries[::-1] if isinstance(raw, bytes)]
                await calls.adopt(inbox, fates, result_ttl).send(client)
        except TROUBLE:
            await asyncio.sleep(RECONNECT_SECONDS)


def _fate(raw: bytes, queue: str, model_lanes: Mapping[str, str]) -> NewJob | Refusal:
    try:
        message = json.loads(raw)
    except (ValueError, RecursionError):
        message = None
    try:
        job = describe(message if isinstance(message, dict) else {}, raw, queue, model_lanes)
    except InvalidJob as error:
        logger.warning("A message in the queue %r was set aside: %s", queue, error)
        try:
            # Protocol 1 has the id in its properties alone.
            job_id = check_name("id", message["headers"].get("id") or message["properties"]["correlation_id"])
        except (AttributeError, InvalidJob, LookupError, TypeError):
            return Refusal()
        return Refusal(job_id, invalid_job_outcome(job_id, str(error)))
    # A key makes the job's id, and this job already has one.
    job.digest = None
    return job
