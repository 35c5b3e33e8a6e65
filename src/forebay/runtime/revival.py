"""From a dead letter to a new job. The old job's outcome never changes, so the new one has an id of its own."""

import base64
import json
import uuid

from kombu.utils import json as celery_json

from forebay.errors import InvalidJob
from forebay.queue.dead import DeadLetter
from forebay.queue.records import NewJob
from forebay.runtime.canvas import options_in
from forebay.runtime.intake import EnqueueSettings
from forebay.runtime.keys import DIGEST_HEADER
from forebay.runtime.messages import Message, check_size, parse_job, read_body

_SPENT_HEADERS = ("eta", "expires", "group", "group_index", "compression", DIGEST_HEADER)


def message_of(letter: DeadLetter) -> Message:
    """Raises InvalidJob."""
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
    """It keeps its links, its errbacks and the rest of its chain. The chord that it was in has failed for good."""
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
    headers |= {"id": str(job_id), "retries": 0, "retry_of": letter.id}
    headers |= {"tenant": letter.tenant, "lane": letter.lane} if letter.lane else {}
    message["headers"] = headers
    message["properties"] |= {"correlation_id": str(job_id), "body_encoding": "base64"}
    message["body"] = base64.b64encode(celery_json.dumps([args, kwargs, canvas]).encode()).decode()
    return parse_job(message, json.dumps(message).encode(), letter.queue, enqueue_settings)
