"""Reads a Celery task message (protocol 2, in kombu's envelope), checks it, and finds its place in the queue."""

import bz2
import lzma
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from kombu.compression import decompress
from kombu.utils import json as celery_json

from forebay.admission.sizes import Sizer
from forebay.errors import InvalidJob, InvalidParameters
from forebay.messages.canvas import canvas_end_reasons, chords_of, options_in
from forebay.messages.envelope import body_in
from forebay.messages.idempotency import DIGEST_HEADER
from forebay.protocol.requests import Body, with_extra_body
from forebay.protocol.routes import ROUTE_OF_TASK, Route
from forebay.queue.records import DEFAULT_TENANT, LONGEST_NAME, Need, NewJob, Origin, check_name
from forebay.settings import LANES, Settings
from forebay.task_context.job import current_job, fencing_job

Message = dict[str, Any]

HIDDEN = "(hidden)"
"""This stands for a job's arguments in logs and events."""
DEPTH_HEADER = "job_depth"
CHILD_HEADER = "job_child"
"""This header has the name that a child job gets in every run of its parent."""
REQUEST_ID_HEADER = "job_request_id"
"""This header has the X-Request-Id with which a job came to the gateway."""
VERBATIM_HEADER = "job_verbatim"
"""This header marks a built-in job whose sender checks the reply itself, and wants it as the server sent it."""
PACK_HEADER = "job_is_pack"
"""This header marks a built-in job that is not retried, since its sender sends its inputs again in parts."""
LARGEST_MESSAGE = 64 * 2**20
"""The limit on a message in bytes. A large one is base64, which leaves 48 MiB for the arguments."""

_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "application/x-gzip": zlib.decompressobj,
    "application/x-bz2": bz2.BZ2Decompressor,
    "application/x-lzma": lzma.LZMADecompressor,
}


@dataclass(frozen=True)
class EnqueueSettings:
    """The settings that turn a message into a job. They are plain JSON, since `celery inspect` shows them."""

    model_lanes: dict[str, str]
    capacity: dict[str, int]
    sizer_name: str
    image_tokens: int

    @classmethod
    def of(cls, settings: Settings) -> "EnqueueSettings":
        capacity = settings.capacity.model_dump(exclude_none=True)
        return cls(settings.model_lanes, capacity, settings.scheduling.sizer, settings.scheduling.image_tokens)

    @cached_property
    def sizer(self) -> Sizer:
        return Sizer(self.sizer_name, self.image_tokens)


def parse_job(message: Message, raw: bytes, queue: str, enqueue_settings: EnqueueSettings) -> NewJob:
    """Check a message and find its place in the queue. Raises InvalidJob."""
    check_size(len(raw))
    headers = message.get("headers")
    if not isinstance(headers, dict) or "task" not in headers or not isinstance(message.get("properties"), dict):
        raise InvalidJob("The message is not a Celery task message of protocol 2")
    job_id = check_name("id", headers.get("id"))
    check_name("task name", headers.get("task"))
    args, kwargs, canvas = read_body(message)
    _check_numbers(headers)
    tenant = check_name("tenant", DEFAULT_TENANT if headers.get("tenant") is None else headers["tenant"])
    job = new_job(job_id, raw, queue, tenant, headers, args, kwargs, enqueue_settings)
    job.digest = headers.get(DIGEST_HEADER)
    later = list(options_in(canvas, with_headers=True)) if any(canvas.values()) else []
    groups = (headers.get("group"), *(options.get("group_id") for options in later))
    job.groups = tuple(dict.fromkeys(group for group in groups if group and isinstance(group, str)))
    if (name := headers.get(CHILD_HEADER)) and (parent := current_job.get()) and not fencing_job(job_id):
        job.is_resent = True
        if name != job_id or later:
            ids = [job_id, *(options["task_id"] for options in later if isinstance(options.get("task_id"), str))]
            job.origin = Origin(parent.lease.id, name, ids)
    if any(canvas.values()):
        job.followers = canvas_end_reasons(canvas)
        job.chords = tuple({check_name("group id", group) for group in chords_of(headers.get("group"), canvas)})
    return job


def new_job(
    job_id: str,
    raw: bytes,
    queue: str,
    tenant: str,
    headers: Mapping[str, Any],
    args: list[Any],
    kwargs: dict[str, Any],
    enqueue_settings: EnqueueSettings,
) -> NewJob:
    need = need_of(headers["task"], args, kwargs, headers.get(DEPTH_HEADER) or 0)
    lane = headers.get("lane") or ("default" if need.is_task else enqueue_settings.model_lanes.get(need.name))
    _check_lane(lane)
    job = NewJob(job_id, raw, queue, lane, tenant, need)
    job.delay_seconds, job.expires_in_seconds = _seconds_until(headers, "eta") or 0, _seconds_until(headers, "expires")
    if route := ROUTE_OF_TASK.get(headers["task"]):
        job.size = enqueue_settings.sizer.measure(route, _body_of(route, args, kwargs))
    return job


def check_chord_body(message: Message) -> None:
    """Raise InvalidJob if the queue would refuse the body of this job's chord, once all its parts had run."""
    for options in options_in({"chord": read_body(message)[2].get("chord")}, with_headers=True):
        _check_lane(options.get("lane"))
        if options.get("tenant") is not None:
            check_name("tenant", options["tenant"])


def _check_lane(lane: Any) -> None:
    if lane is not None and lane not in LANES:
        raise InvalidJob(f"Unknown lane {lane!r}. The lanes are {', '.join(LANES)}.")


def check_size(size: int) -> None:
    if size > LARGEST_MESSAGE:
        raise InvalidJob(
            f"The job's message is {size:,} bytes, and the limit is {LARGEST_MESSAGE // 2**20} MiB, "
            f"which holds {LARGEST_MESSAGE * 3 // 4 // 2**20} MiB of arguments. Pass large files by URL or path."
        )


def check_values(body: Body) -> None:
    """Raise InvalidParameters if the body has a value that would not survive the way through Celery."""
    unseen: list[Any] = [body]
    while unseen:
        value = unseen.pop()
        if isinstance(value, float) and not math.isfinite(value):
            raise InvalidParameters("holds an infinite number, which JSON cannot carry")
        if isinstance(value, dict) and value.keys() == {"__type__", "__value__"}:
            raise InvalidParameters("holds an object of just __type__ and __value__, which Celery reserves")
        unseen += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def read_body(message: Message) -> tuple[list[Any], dict[str, Any], dict[str, Any]]:
    """Return a message's arguments, keywords and canvas. Raises InvalidJob."""
    if message.get("content-type") != "application/json":
        raise InvalidJob(f"Only JSON messages are accepted, and this one is {str(message.get('content-type'))[:80]}")
    try:
        body = body_in(message)
        if compression := message["headers"].get("compression"):
            body = _decompress(body, compression)
        args, kwargs, canvas = celery_json.loads(body)
    except InvalidJob:
        raise
    except Exception as error:  # Each codec has errors of its own.
        raise InvalidJob(f"The message's body cannot be decoded ({type(error).__name__})") from None
    if not (isinstance(args, list) and isinstance(kwargs, dict) and isinstance(canvas, dict)):
        raise InvalidJob("The message's body is not a list of arguments, keywords and options")
    return args, kwargs, canvas


def _decompress(body: bytes, compression: str) -> bytes:
    """Unpack a body, stopping at the size limit where the codec allows. A few kilobytes can unpack to gigabytes."""
    if compression in _DECOMPRESSORS:
        whole: bytes = _DECOMPRESSORS[compression]().decompress(body, LARGEST_MESSAGE + 1)
    else:
        whole = decompress(body, compression)
    if len(whole) > LARGEST_MESSAGE:
        raise InvalidJob(f"The job's body unpacks to more than the limit of {LARGEST_MESSAGE // 2**20} MiB")
    return whole


def _check_numbers(headers: Mapping[str, Any]) -> None:
    """Check the numbers that go to Redis or to a timer, where a bad one would harm other jobs too."""
    for name in ("retries", "group_index", DEPTH_HEADER):
        if not _is_absent_or(int, headers.get(name)):
            raise InvalidJob(f"A job's {name} is a whole number of 0 or more")
    limits = headers.get("timelimit") or (None, None)
    if (
        not isinstance(limits, list | tuple)
        or len(limits) != 2
        or not all(_is_absent_or(int | float, s) for s in limits)
    ):
        raise InvalidJob("A job's time limits are numbers of seconds")


def _is_absent_or(kind: Any, number: Any) -> bool:
    return number is None or (isinstance(number, kind) and not isinstance(number, bool) and 0 <= number < 2**31)


def need_of(task: str, args: Sequence[Any], kwargs: Mapping[str, Any], depth: int) -> Need:
    route = ROUTE_OF_TASK.get(task)
    if route is None:
        return Need.of_task(task, depth)
    request = args[0] if args else kwargs.get("request")
    model = with_extra_body({**(request if isinstance(request, dict) else {}), **kwargs}).get("model")
    # A model of the wrong type is refused when the job runs, with the other bad fields.
    return Need(route.name, model[: LONGEST_NAME + 1] if isinstance(model, str) else "")


def _body_of(route: Route, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Body:
    """Return the request in a job's arguments. An invalid one gives an empty body, and fails when the job runs."""
    fields = dict(kwargs)
    request = args[0] if args else fields.pop("request", None)
    if isinstance(request, dict) and not fields:
        return request
    try:
        return route.request.body_from(request, fields, may_stream=True)
    except InvalidParameters:
        return {}


def _seconds_until(headers: Mapping[str, Any], name: str) -> float | None:
    """Return the seconds until the time in a header. Redis gets a span, since only its clock says when a job is due."""
    if headers.get(name) is None:
        return None
    try:
        moment = datetime.fromisoformat(headers[name])
    except (TypeError, ValueError):
        raise InvalidJob(f"A job's {name} is a time in ISO 8601") from None
    return max((moment.replace(tzinfo=moment.tzinfo or UTC) - datetime.now(UTC)).total_seconds(), 0)
