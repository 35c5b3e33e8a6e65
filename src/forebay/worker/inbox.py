"""Adopts the messages that plain Celery producers push to their Redis lists, and turns them into jobs."""

import json
import logging
import re
from typing import Any

from forebay.errors import InvalidJob
from forebay.messages.canvas import canvas_end_reasons
from forebay.messages.parse import LARGEST_MESSAGE, EnqueueSettings, check_size, parse_job, read_body
from forebay.queue import consumer
from forebay.queue.connection import AsyncRedis
from forebay.queue.outages import wait_for_redis
from forebay.queue.records import DEFAULT_TENANT, BadMessage, InboxEntry, Need, NewJob, check_name
from forebay.session.session import BLOCK_SECONDS

logger = logging.getLogger(__name__)

_ID_IN_TAIL = re.compile(rb'"correlation_id": ?"([ !#-\[\]-~]{1,256})"')


async def adopt_from(
    client: AsyncRedis, inbox: str, queue: str, enqueue_settings: EnqueueSettings, result_ttl: int
) -> None:
    """Move each message from Celery's list into the queue, whether or not this worker has room to run it."""

    async def adopt_all() -> None:
        while True:
            if entries := await consumer.peek_inbox(inbox, LARGEST_MESSAGE).send(client):
                fates = [(entry, _job_or_error(entry, queue, enqueue_settings)) for entry in entries]
                for place in await consumer.adopt(inbox, queue, fates, result_ttl).send(client):
                    if isinstance(refusal := fates[place][1], BadMessage):
                        logger.warning("A message in the queue %r was set aside: %s", queue, refusal.reason)
            else:
                # Moving the oldest entry onto itself changes nothing, and is the only way to block without taking it.
                # A full Redis refuses even that, and then this polls.
                await client.blmove(inbox, inbox, BLOCK_SECONDS, "RIGHT", "RIGHT")

    await wait_for_redis(adopt_all)


def _job_or_error(entry: InboxEntry, queue: str, enqueue_settings: EnqueueSettings) -> NewJob | BadMessage:
    try:
        check_size(entry.size)
    except InvalidJob as error:
        found = _ID_IN_TAIL.findall(entry.text)
        return BadMessage(str(error), found[-1].decode() if found else None)
    try:
        message = json.loads(entry.text)
    except (ValueError, RecursionError):
        return BadMessage("The message is not JSON")
    try:
        job = parse_job(message if isinstance(message, dict) else {}, entry.text, queue, enqueue_settings)
    except InvalidJob as error:
        try:
            # Protocol 1 has the id in its properties alone.
            job_id = check_name("id", message["headers"].get("id") or message["properties"]["correlation_id"])
        except (AttributeError, InvalidJob, LookupError, TypeError):
            job_id = None
        return BadMessage(str(error), job_id, _job_for_canvas(job_id, message, entry.text, queue) if job_id else None)
    # A key makes the job's id, and this job already has one.
    job.digest = None
    return job


def _job_for_canvas(job_id: str, message: Any, raw: bytes, queue: str) -> NewJob | None:
    try:
        has_followers = canvas_end_reasons(read_body(message)[2])
    except InvalidJob:
        return None
    return (
        NewJob(job_id, raw, queue, "default", DEFAULT_TENANT, Need.of_end_reason("refused")) if has_followers else None
    )
