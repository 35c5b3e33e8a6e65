"""Sending many jobs of one task in a few calls to Redis.

Celery makes the first message of each call, with all its options, routes and signals. The others are copies of it with
their own ids and arguments, which is several times as fast.
"""

import hashlib
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial
from itertools import repeat, zip_longest
from typing import Any, NamedTuple

from forebay.celery_app.results.job import Job
from forebay.celery_app.results.job_list import Batch, JobList
from forebay.errors import InvalidJob, RedisUnreachable
from forebay.messages.build import MessageTemplate
from forebay.messages.idempotency import checked_key, conflict_of
from forebay.messages.parse import EnqueueSettings, Message
from forebay.queue import producer
from forebay.queue.records import NewJob
from forebay.queue.scripts import ScriptCall
from forebay.task_context.job import current_job
from forebay.task_context.worker import retry_while_redis_is_down

ACCEPTED = "accepted"
_JOBS_A_CALL, _BYTES_A_CALL = 256, 16 * 2**20
_GATHER_SECONDS = 0.25
"""Jobs are sent at least this often, so that they do not wait for a slow source or get a stale `eta`."""
_MISSING: Any = object()

Arguments = Callable[[Any], tuple[list[Any], dict[str, Any]]]

_RESEND_WAITS = (0, 0.2, 0.2)
"""The seconds before each new try, which are those that Celery uses for one message."""


class BuiltJob(NamedTuple):
    message: Message
    job: NewJob


gathered: ContextVar[list[BuiltJob] | None] = ContextVar("forebay_gathered", default=None)
"""While this is set, the transport puts jobs in the list instead of sending them."""


def built_by_celery(send: Callable[[], Job]) -> tuple[Job, list[BuiltJob]]:
    """Make a call that sends a job, and return with its result the jobs that it would have sent."""
    made: list[BuiltJob] = []
    token = gathered.set(made)
    try:
        return send(), made
    finally:
        gathered.reset(token)


class BulkSender:
    def __init__(
        self,
        task: Any,
        options: dict[str, Any],
        arguments_of: Arguments,
        *,
        may_copy: bool,
        terms: tuple[str, float | None],
    ) -> None:
        """`terms` are the name of the batch, and the seconds to its deadline."""
        self._terms = terms
        self._batch_id: str | None = None
        self._is_in_a_job = current_job.get() is not None
        self._task = task
        self._options = options
        self._arguments_of = arguments_of
        self._may_copy = may_copy and not self._is_in_a_job
        self._enqueue_settings = EnqueueSettings.of(task.app.settings)
        self._pattern: tuple[MessageTemplate, Job] | None = None
        self._unsent: list[tuple[NewJob, Job]] = []
        self._unsent_bytes = 0
        self._send_at = time.monotonic() + _GATHER_SECONDS
        self._accepted = JobList()
        self._groups = (str(uuid.uuid4()),)

    def send(self, items: Iterable[Any], keys: Iterable[str | int] | None) -> JobList:
        try:
            try:
                for item, key in zip(items, repeat(None)) if keys is None else _paired(items, keys):
                    self._add(item, key)
            except BaseException as error:
                if self._unsent or not isinstance(error, RedisUnreachable):
                    self._flush(is_last=True)
                raise
            self._flush(is_last=True)
        except Exception as error:
            setattr(error, ACCEPTED, self._accepted)
            error.add_note(f"delay_many stopped at index {len(self._accepted)}. The jobs before it are in `accepted`.")
            raise
        return self._accepted

    def _add(self, item: Any, key: str | None) -> None:
        if time.monotonic() >= self._send_at:
            self._flush()
        args, kwargs = self._arguments_of(item)
        if self._pattern:
            pattern, first = self._pattern
            new = pattern.copy(args, kwargs, key)
            job = first._with_id(new.id)
        else:
            job, made = self._through_celery(args, kwargs, key)
            if made is None:
                self._accepted.append(job)
                return
            new = made.job
            if self._may_copy and not made.message["headers"].get("compression"):
                self._pattern = MessageTemplate(made.message, new, self._enqueue_settings), job
        new.groups = self._groups
        self._unsent.append((new, job))
        self._unsent_bytes += len(new.message)
        if len(self._unsent) == _JOBS_A_CALL or self._unsent_bytes >= _BYTES_A_CALL:
            self._flush()

    def _through_celery(self, args: list[Any], kwargs: dict[str, Any], key: str | None) -> tuple[Job, BuiltJob | None]:
        """Have Celery build one job without sending it. It builds none for a commit, or with `task_always_eager`."""
        job, made = built_by_celery(partial(self._task.apply_async, args, kwargs, key=key, **self._options))
        # A signal's handler or an eager run may have sent jobs of its own.
        self._enqueue([each.job for each in made if each.job.id != job.id], lambda _: None)
        return job, next((each for each in made if each.job.id == job.id), None)

    def _flush(self, *, is_last: bool = False) -> None:
        unsent, self._unsent, self._unsent_bytes, self._pattern = self._unsent, [], 0, None
        jobs, is_first = [new for new, _ in unsent], self._batch_id is None
        if is_first and jobs:
            # So a call that is repeated with the same keys finds its batch again.
            self._batch_id = f"batch_{hashlib.sha256(jobs[0].id.encode()).hexdigest()[:28]}"
            self._accepted.batch = Batch(self._batch_id, self._task.app)
        for job in jobs:
            job.batch = self._batch_id
        if self._batch_id and (jobs or is_last):
            part = producer.BatchPart(self._batch_id, is_first, is_last, *self._terms)
            self._enqueue(jobs, lambda place: self._accepted.append(unsent[place][1]), part)
        self._send_at = time.monotonic() + _GATHER_SECONDS

    def _enqueue(
        self, jobs: list[NewJob], on_accepted: Callable[[int], None], part: producer.BatchPart | None = None
    ) -> None:
        for place, verdict in enumerate(self._verdicts(jobs, part) if jobs or part else ()):
            if isinstance(verdict, Exception):
                raise verdict
            if verdict == "conflict":
                raise conflict_of(jobs[place].id)
            on_accepted(place)

    def _verdicts(self, jobs: list[NewJob], part: producer.BatchPart | None) -> list[producer.EnqueueResult]:
        enqueue = partial(
            producer.enqueue,
            jobs,
            capacity=self._enqueue_settings.capacity,
            is_exempt=self._is_in_a_job,
            stops_at_refusal=True,
            sender=part,
        )
        return send_or_resend(self._task.backend, enqueue)


def _paired(items: Iterable[Any], keys: Iterable[str | int]) -> Iterator[tuple[Any, str]]:
    for item, key in zip_longest(items, keys, fillvalue=_MISSING):
        if item is _MISSING or key is _MISSING:
            raise InvalidJob(f"There are more {'keys than items' if item is _MISSING else 'items than keys'}")
        yield item, checked_key(key)


def send_or_resend(
    backend: Any, enqueue: Callable[..., ScriptCall[list[producer.EnqueueResult]]]
) -> list[producer.EnqueueResult]:
    """Run the call that `enqueue` makes. It is told `is_resent`, since a call without an answer may have run."""

    def send(*, is_resent: bool) -> list[producer.EnqueueResult]:
        return retry_while_redis_is_down(backend.url, partial(enqueue(is_resent=is_resent).run, backend.client))

    for tries, wait in enumerate(_RESEND_WAITS):
        try:
            return send(is_resent=tries > 0)
        except RedisUnreachable:
            time.sleep(wait)
    return send(is_resent=True)
