"""Making a job's message without Celery, which is several times as fast."""

import base64
import json
import uuid
from collections.abc import Sequence
from typing import Any

from kombu.exceptions import EncodeError
from kombu.utils import json as celery_json

from forebay.errors import InvalidJob
from forebay.queue.records import Need, NewJob
from forebay.runtime.held import RunningJob
from forebay.runtime.intake import EnqueueSettings
from forebay.runtime.keys import digest_of, id_for
from forebay.runtime.messages import DEPTH_HEADER, Message, check_size, need_of, new_job
from forebay.telemetry import tracing

_NO_CANVAS = {"callbacks": None, "errbacks": None, "chain": None, "chord": None}


def make_job(
    task: str, args: Sequence[Any], *, job_id: str, queue: str, lane: str, tenant: str, **headers: Any
) -> NewJob:
    """A job made without a Celery app, for callers that enqueue many at once or from inside a script."""
    message = {
        "body": base64.b64encode(celery_json.dumps([args, {}, _NO_CANVAS]).encode()).decode(),
        "content-encoding": "utf-8",
        "content-type": "application/json",
        "headers": {"lang": "py", "task": task, "id": job_id, "root_id": job_id, **headers},
        "properties": {
            "correlation_id": job_id,
            "delivery_info": {"exchange": "", "routing_key": queue},
            "body_encoding": "base64",
        },
    }
    return NewJob(
        job_id,
        json.dumps(message).encode(),
        queue,
        lane,
        tenant,
        need_of(task, args, {}, headers.get(DEPTH_HEADER, 0)),
    )


def follow_up_job(task: str, args: Sequence[Any], job_id: str, job: RunningJob, request: Any) -> NewJob:
    """One of Forebay's own jobs, which takes over where the leased one ends."""
    headers = {"root_id": request.root_id, "parent_id": request.id, DEPTH_HEADER: job.depth}
    headers |= tracing.outgoing_headers()
    lease = job.lease
    made = make_job(task, args, job_id=job_id, queue=lease.queue, lane=lease.lane, tenant=lease.tenant, **headers)
    made.need = Need.of_follow_up(task)
    return made


class MessageTemplate:
    """A job that has no canvas and no parent, from which others are made that differ in their ids and arguments."""

    def __init__(self, message: Message, job: NewJob, enqueue_settings: EnqueueSettings) -> None:
        self._headers = message["headers"]
        self._job = job
        self._enqueue_settings = enqueue_settings
        self._rest = celery_json.dumps({name: part for name, part in message.items() if name != "body"})[1:]

    def copy(self, args: list[Any], kwargs: dict[str, Any], key: str | None) -> NewJob:
        """It has a key if the pattern has one. Raises InvalidJob."""
        first, task = self._job, self._headers["task"]
        job_id = str(uuid.uuid4()) if key is None else id_for(key, self._headers)
        try:
            body = base64.b64encode(celery_json.dumps([args, kwargs, _NO_CANVAS]).encode())
            digest = None if key is None else digest_of(task, args, kwargs)
        except (EncodeError, TypeError, ValueError, RecursionError) as error:
            raise not_json(task, error) from None
        rest = self._rest.replace(f'_id": "{first.id}"', f'_id": "{job_id}"')
        rest = rest.replace(f'"id": "{first.id}"', f'"id": "{job_id}"')
        if first.digest and digest:
            rest = rest.replace(first.digest, digest)
        raw = b'{"body": "%b", %b' % (body, rest.encode())
        check_size(len(raw))
        job = new_job(job_id, raw, first.queue, first.tenant, self._headers, args, kwargs, self._enqueue_settings)
        job.digest = digest
        return job


def not_json(task: str, error: Exception) -> InvalidJob:
    return InvalidJob(f"The arguments of {task} are not JSON: {error}")
