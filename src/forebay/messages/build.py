"""Builds a job's message without Celery, which is several times as fast: anew, as a copy, or from a dead letter."""

import json
import re
import uuid
from collections.abc import Sequence
from typing import Any

from kombu.exceptions import EncodeError

from forebay.errors import InvalidJob
from forebay.messages.canvas import options_in
from forebay.messages.envelope import encode_body, open_end, sealed
from forebay.messages.idempotency import DIGEST_HEADER, digest_of, id_for
from forebay.messages.parse import (
    DEPTH_HEADER,
    EnqueueSettings,
    Message,
    check_size,
    need_of,
    new_job,
    parse_job,
    read_body,
)
from forebay.queue.admin.dead_letters import DeadLetter
from forebay.queue.records import Need, NewJob
from forebay.task_context.job import RunningJob
from forebay.telemetry import tracing

GATEWAY_JOB_ID = re.compile(r"job_([0-9a-f]{24})[0-9a-f]{32}")
_NO_CANVAS = {"callbacks": None, "errbacks": None, "chain": None, "chord": None}

_SPENT_HEADERS = ("eta", "expires", "group", "group_index", "compression", DIGEST_HEADER)


def make_job(
    task: str, args: Sequence[Any], *, job_id: str, queue: str, lane: str, tenant: str, **headers: Any
) -> NewJob:
    """Return a new job, with no need for a Celery app."""
    message = {
        "content-encoding": "utf-8",
        "content-type": "application/json",
        "headers": {"lang": "py", "task": task, "id": job_id, "root_id": job_id, **headers},
        "properties": {"correlation_id": job_id, "delivery_info": {"exchange": "", "routing_key": queue}},
    }
    raw = sealed(open_end(message), encode_body(args, {}, _NO_CANVAS))
    return NewJob(job_id, raw, queue, lane, tenant, need_of(task, args, {}, headers.get(DEPTH_HEADER, 0)))


def follow_up_job(task: str, args: Sequence[Any], job_id: str, job: RunningJob, request: Any) -> NewJob:
    """Return a job of Forebay's own, which finishes a chord or calls errbacks after `job` has ended."""
    headers = {"root_id": request.root_id, "parent_id": request.id, DEPTH_HEADER: job.depth}
    headers |= tracing.outgoing_headers()
    lease = job.lease
    made = make_job(task, args, job_id=job_id, queue=lease.queue, lane=lease.lane, tenant=lease.tenant, **headers)
    made.need = Need.of_follow_up(task)
    return made


class MessageTemplate:
    """A job with no canvas and no parent, from which others are copied with their own ids and arguments."""

    def __init__(self, message: Message, job: NewJob, enqueue_settings: EnqueueSettings) -> None:
        self._headers = message["headers"]
        self._job = job
        self._enqueue_settings = enqueue_settings
        self._start = open_end(message).decode()

    def copy(self, args: list[Any], kwargs: dict[str, Any], key: str | None) -> NewJob:
        """Return a copy with these arguments. Give a key only if the template has one. Raises InvalidJob."""
        first, task = self._job, self._headers["task"]
        job_id = str(uuid.uuid4()) if key is None else id_for(key, self._headers)
        try:
            body = encode_body(args, kwargs, _NO_CANVAS)
            digest = None if key is None else digest_of(task, args, kwargs)
        except (EncodeError, TypeError, ValueError, RecursionError) as error:
            raise not_json(task, error) from None
        start = self._start.replace(f'_id":"{first.id}"', f'_id":"{job_id}"')
        start = start.replace(f'"id":"{first.id}"', f'"id":"{job_id}"')
        if first.digest and digest:
            start = start.replace(first.digest, digest)
        raw = sealed(start.encode(), body)
        check_size(len(raw))
        job = new_job(job_id, raw, first.queue, first.tenant, self._headers, args, kwargs, self._enqueue_settings)
        job.digest = digest
        return job


def not_json(task: str, error: Exception) -> InvalidJob:
    return InvalidJob(f"The arguments of {task} are not JSON: {error}")


def message_of(letter: DeadLetter) -> Message:
    """Return a dead letter's message, or raise InvalidJob if it was not kept or cannot be read."""
    check_size(letter.size)
    if len(letter.message) < letter.size:
        raise InvalidJob("Its message was over half of dead_letters.max_bytes, and was not kept")
    try:
        message = json.loads(letter.message)
    except (ValueError, RecursionError):
        raise InvalidJob("The message is not JSON") from None
    if not isinstance(message, dict) or not all(
        isinstance(message.get(part), dict) for part in ("headers", "properties")
    ):
        raise InvalidJob("The message is not a Celery task message of protocol 2")
    return message


def job_from_dead_letter(letter: DeadLetter, enqueue_settings: EnqueueSettings) -> NewJob:
    """Return a new job for a dead letter. It keeps its links, errbacks and chain, but not its failed chord."""
    message = message_of(letter)
    args, kwargs, canvas = read_body(message)
    job_id = uuid.uuid4()
    canvas["chord"] = None
    # The later steps failed with it, and their outcomes stand too.
    for options in options_in(canvas, with_headers=True):
        for name in ("task_id", "group_id"):
            if options.get(name):
                options[name] = str(uuid.uuid5(job_id, ascii(options[name])))

    headers = {name: value for name, value in message["headers"].items() if name not in _SPENT_HEADERS}
    # The id of a gateway's job starts with a digest of its tenant, which lets that tenant fetch it.
    owned = GATEWAY_JOB_ID.fullmatch(letter.id)
    new_id = f"job_{owned[1]}{job_id.hex}" if owned else str(job_id)
    headers |= {"id": new_id, "retries": 0, "retry_of": letter.id}
    headers |= {"tenant": letter.tenant, "lane": letter.lane} if letter.lane else {}
    message["headers"] = headers
    message["properties"]["correlation_id"] = new_id
    raw = sealed(open_end(message), encode_body(args, kwargs, canvas))
    job = parse_job(json.loads(raw), raw, letter.queue, enqueue_settings)
    job.notice = letter.notice and json.dumps(json.loads(letter.notice) | {"id": new_id})
    return job
