"""Celery's task messages (protocol 2, in kombu's envelope): making one, and reading what the queue needs from one."""

import base64
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from kombu.compression import decompress
from kombu.utils import json as celery_json

from forebay.errors import InvalidJob
from forebay.protocol.routes import ROUTE_OF_TASK
from forebay.queue.records import DEFAULT_TENANT, Need, NewJob
from forebay.settings import LANES

Message = dict[str, Any]

HIDDEN = "(hidden)"
"""Stands for a job's arguments in logs and events."""
DIGEST_HEADER = "key_digest"

_LONGEST_NAME = 256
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
    return NewJob(job_id, json.dumps(message).encode(), queue, lane, tenant, _need_of(task, args, {}))


def describe(message: Message, raw: bytes, queue: str, model_lanes: Mapping[str, str]) -> NewJob:
    """Check a message and find its place in the queue. Raises InvalidJob."""
    headers = message.get("headers")
    if not isinstance(headers, dict) or "task" not in headers or not isinstance(message.get("properties"), dict):
        raise InvalidJob("The message is not a Celery task message of protocol 2")
    job_id = check_name("id", headers.get("id"))
    need = _need_of(check_name("task name", headers.get("task")), *_arguments(message))
    tenant = check_name("tenant", DEFAULT_TENANT if headers.get("tenant") is None else headers["tenant"])
    lane = headers.get("lane") or (not need.is_task and model_lanes.get(need.name)) or "default"
    if lane not in LANES:
        raise InvalidJob(f"Unknown lane {lane!r}. The lanes are {', '.join(LANES)}.")
    return NewJob(job_id, raw, queue, lane, tenant, need, _delay(headers.get("eta")), headers.get(DIGEST_HEADER))


def check_name(what: str, name: Any) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= _LONGEST_NAME or not name.isprintable():
        raise InvalidJob(f"A job's {what} is printable text of 1 to {_LONGEST_NAME} characters")
    return name


def outcome_head(status: str, exception_module: str, exception_type: str, reason: str) -> bytes:
    """A failure as Celery stores it, up to the value of its last field, which is the job's id."""
    result = {"exc_type": exception_type, "exc_message": [reason], "exc_module": exception_module}
    meta: dict[str, Any] = {"status": status, "result": result, "traceback": None, "children": []}
    return json.dumps(meta | {"date_done": datetime.now(UTC).isoformat(), "task_id": 0}).removesuffix("0}").encode()


def invalid_job_outcome(job_id: str, reason: str) -> bytes:
    head = outcome_head("FAILURE", InvalidJob.__module__, InvalidJob.__name__, reason)
    return head + json.dumps(job_id).encode() + b"}"


def _arguments(message: Message) -> tuple[Sequence[Any], Mapping[str, Any]]:
    if message.get("content-type") != "application/json":
        raise InvalidJob(f"Only JSON messages are accepted, and this one is {str(message.get('content-type'))[:80]}")
    try:
        body = message["body"]
        if message["properties"].get("body_encoding") == "base64":
            body = base64.b64decode(body)
        if compression := message["headers"].get("compression"):
            body = decompress(body, compression)
        args, kwargs, canvas = celery_json.loads(body)
    except Exception as error:  # Each codec has errors of its own.
        raise InvalidJob(f"The message's body cannot be decoded ({type(error).__name__})") from None
    if not (isinstance(args, list) and isinstance(kwargs, dict) and isinstance(canvas, dict)):
        raise InvalidJob("The message's body is not a list of arguments, keywords and options")
    return args, kwargs


def _need_of(task: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Need:
    route = ROUTE_OF_TASK.get(task)
    if route is None:
        return Need.of_task(task)
    request = args[0] if args else kwargs.get("request")
    model = kwargs.get("model", request.get("model") if isinstance(request, dict) else None)
    # A model of the wrong type is refused when the job runs, with the other bad fields.
    return Need(route.name, model[: _LONGEST_NAME + 1] if isinstance(model, str) else "")


def _delay(eta: Any) -> float:
    """A delay and not a time, because only Redis's clock may decide when a job is due."""
    if eta is None:
        return 0
    try:
        moment = datetime.fromisoformat(eta)
    except (TypeError, ValueError):
        raise InvalidJob("A job's eta is a time in ISO 8601") from None
    return max((moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds(), 0)
