"""The result backend. Keys and formats are Celery's own, so a plain AsyncResult reads them."""

import json
from asyncio import CancelledError
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import aclosing, closing, suppress
from datetime import timedelta
from functools import cached_property
from typing import Any

from celery import states
from celery.backends.redis import RedisBackend
from celery.exceptions import TaskRevokedError
from celery.result import ResultSet
from celery.utils.serialization import UnpickleableExceptionWrapper
from kombu.exceptions import EncodeError

from forebay.celery_app import waiting
from forebay.celery_app.canvas import chord_part, errbacks_job, split_errbacks
from forebay.celery_app.exceptions import cause_of, rebuild_exception, with_attributes
from forebay.errors import RedisUnreachable
from forebay.messages.canvas import single_steps
from forebay.messages.envelope import has_type_mark
from forebay.protocol.routes import ROUTE_OF_TASK
from forebay.queue.admin import controls
from forebay.queue.connection import Redis, connect
from forebay.queue.producer import forget, read_results, store_result, write_when_full
from forebay.settings.redis_url import public_url
from forebay.task_context.job import current_job, fencing_job
from forebay.task_context.worker import retry_while_redis_is_down, slot_released_blocking

DEFAULT_EXPIRY = timedelta(days=7)
"""The default for `result_expires`. It is compared by identity, to tell it from the same value set by a user."""
LARGEST_RESULT = 256 * 2**20
"""The limit on a result, in bytes of JSON. Redis hangs up on a value of twice this size."""
_LEAST_CHORD_SECONDS = 3600
"""How long a chord's keys last at least, from being written until its first job is queued and keeps them."""
_WAITING_IN_FORMAT_1 = "forebay.runtime.waiting"
"""The module that a stored WaitTimeout of format 1 names."""
_PLAIN_END = b', "is_plain_json": true}'
"""This ends a server's reply in which the model has written what Celery would take for a date or a decimal."""

Meta = dict[str, Any]


class Backend(RedisBackend):
    """Stores a running job's results with its commit, and lets all callers wait over one shared subscription."""

    # The scripts tell an outcome by the first bytes of its JSON.
    supports_result_compression = False
    supports_failure_expires = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"url": None, "serializer": "json"})
        self.url = self.app.settings.shared_redis_url
        self.thread_safe = True

    @cached_property
    def client(self) -> Redis:
        return connect(self.url)

    @property
    def ttl(self) -> int:
        return int(self.expires or 0)

    @property
    def keeps_by_group(self) -> bool:
        """Whether a group's results expire from the end of its last job. A user's own expiry applies to each result."""
        return self.app.conf.result_expires is DEFAULT_EXPIRY

    def _get_task_meta_for(self, task_id: str) -> Meta:
        job_id = self.get_key_for_task(task_id).removeprefix(self.task_keyprefix).decode()
        (stored,) = retry_while_redis_is_down(
            self.url, lambda: read_results([job_id], tells_expiry=True).run(self.client)
        )
        meta: Meta = self.decode_result(stored) if stored else {"status": states.PENDING, "result": None}
        return meta

    def decode(self, payload: Any) -> Any:
        is_plain = isinstance(payload, bytes) and payload.endswith(_PLAIN_END)
        return json.loads(payload) if is_plain else super().decode(payload)

    def as_uri(self, include_password: bool = False) -> str:
        return str(self.url) if include_password else public_url(self.url)

    def get(self, key: bytes) -> Any:
        return retry_while_redis_is_down(self.url, lambda: self.client.durably("GET", key))

    def get_state(self, task_id: str) -> str:
        """Return a job's state. While a commit is being prepared it is always PENDING, as Celery would not count the
        chord part of a step that was revoked early. The finish script sees that no part counts twice."""
        state: str = states.PENDING if fencing_job() else super().get_state(task_id)
        return state

    def locate(self, job_id: str) -> controls.Stage:
        return retry_while_redis_is_down(self.url, lambda: controls.locate(job_id).run(self.client))[0]

    def prepare_exception(self, exc: BaseException, serializer: str | None = None) -> Any:
        return with_attributes(super().prepare_exception(exc, serializer), exc)

    def exception_to_python(self, exc: Any) -> Any:
        if isinstance(exc, dict) and exc.get("exc_module") == _WAITING_IN_FORMAT_1:
            exc = exc | {"exc_module": waiting.__name__}
        return rebuild_exception(exc, super().exception_to_python(exc))

    def mark_as_failure(
        self, task_id: str, exc: BaseException, traceback: Any = None, request: Any = None, *more: Any, **options: Any
    ) -> None:
        job = fencing_job(task_id)
        if job and (job.is_closed or job.will_run_again):
            return
        if job and task_id == job.lease.id:
            if job.error and (isinstance(exc, UnpickleableExceptionWrapper) or isinstance(job.error, type(exc))):
                exc = job.error
            job.commit.cause = cause_of(exc, shows_text=self.app.settings.show_exception_text)
            job.commit.retries = (request and request.retries) or 0
        super().mark_as_failure(task_id, exc, traceback, request, *more, **options)

    def mark_as_revoked(self, task_id: str, reason: str = "", request: Any = None, *more: Any, **options: Any) -> None:
        job = fencing_job(task_id)
        if job is None:
            retry_while_redis_is_down(self.url, lambda: controls.revoke(self.client, [task_id], reason=reason))
        elif not job.is_closed:
            if task_id == job.lease.id:
                job.outcome = "revoked"
            super().mark_as_revoked(task_id, reason, request, *more, **options)
            # Celery leaves the later steps pending for ever, and with them a chord that they lead to.
            self._fail_chain(request and request.chain, TaskRevokedError(reason), state=states.REVOKED)

    def _fail_chain(self, chain: Any, *args: Any, **options: Any) -> None:
        """Fail the later steps of a chain, including the members of its groups, which Celery leaves pending."""
        super()._fail_chain(single_steps(chain or ()), *args, **options)

    def _call_task_errbacks(self, request: Any, exc: BaseException, traceback: Any) -> None:
        job = fencing_job(request.id)
        if job is None:
            self.call_errbacks_now(request, exc, traceback)
        elif not job.is_closed:
            called, sent = split_errbacks(self, request)
            if called.errbacks:
                job.commit.jobs.append(errbacks_job(self, job, called, exc, traceback))
            self.call_errbacks_now(sent, exc, traceback)

    def call_errbacks_now(self, request: Any, exc: BaseException, traceback: Any) -> None:
        super()._call_task_errbacks(request, exc, traceback)

    def _store_result(
        self, task_id: str, result: Any, state: str, traceback: Any = None, request: Any = None, **kwargs: Any
    ) -> Any:
        # Also refuses an id that is empty or not text, which would otherwise fail a whole batch of commits.
        job_id = self.get_key_for_task(task_id).removeprefix(self.task_keyprefix).decode()
        meta = self._get_result_meta(result=result, state=state, traceback=traceback, request=request)
        payload = self.encode(meta | {"task_id": job_id}).encode()
        if getattr(request, "task", None) in ROUTE_OF_TASK and has_type_mark(payload):
            payload = payload.removesuffix(b"}") + _PLAIN_END
        if len(payload) > LARGEST_RESULT:
            raise EncodeError(f"The result is {len(payload):,} bytes, and the limit is {LARGEST_RESULT // 2**20} MiB")
        job = fencing_job(job_id)
        if job is None:
            retry_while_redis_is_down(self.url, lambda: store_result(job_id, payload, self.ttl).run(self.client))
        elif not job.is_closed:
            if job_id == job.lease.id and state not in states.READY_STATES:
                job.note(job.lease, payload)
            else:
                job.commit.results[job_id] = payload
        return result

    def _forget(self, task_id: str) -> None:
        retry_while_redis_is_down(self.url, lambda: forget([str(task_id)]).run(self.client))

    def set_chord_size(self, group_id: str, chord_size: int) -> None:
        self._set_chord_key(self.get_key_for_group(group_id, ".s"), chord_size)

    def _set_chord_key(self, key: bytes, value: Any) -> None:
        self._write("SET", key.decode(), str(value), "EX", str(max(self.ttl, _LEAST_CHORD_SECONDS)))

    def _save_group(self, group_id: str, result: Any) -> Any:
        expiry = ("EX", str(self.ttl)) if self.ttl else ()
        self._write(
            "SET", self.get_key_for_group(group_id).decode(), self.encode({"result": result.as_tuple()}), *expiry
        )
        return result

    def add_to_chord(self, group_id: str, result: Any) -> None:
        if (job := fencing_job()) is None:
            self._write("INCR", self.get_key_for_group(group_id, ".t").decode())
        elif not job.is_closed:
            job.commit.chord_additions.append(group_id)

    def _write(self, *command: str) -> None:
        """Run a command in Redis. One that a job makes goes through even when Redis is at its `maxmemory`."""
        if current_job.get():
            retry_while_redis_is_down(self.url, lambda: write_when_full(*command).run(self.client))
        else:
            retry_while_redis_is_down(self.url, lambda: self.client.durably(*command))

    def on_chord_part_return(self, request: Any, state: str, result: Any, **kwargs: Any) -> None:
        job = fencing_job(request.id)
        if job is None:
            super().on_chord_part_return(request, state, result, **kwargs)
        elif request.group and request.id and not job.is_closed:
            job.commit.chord_parts.append(chord_part(self, job, request, state, result))

    def on_task_call(self, producer: Any, task_id: str) -> None:
        """Do nothing. Celery's backend subscribes at every send, though most results are read later or never."""

    def add_pending_result(self, result: Any, weak: bool = False, start_drainer: bool = True) -> Any:
        return result

    def remove_pending_result(self, result: Any) -> Any:
        return result

    def wait_for_pending(self, result: Any, callback: Any = None, propagate: bool = True, **options: Any) -> Any:
        for _, meta in self.outcomes([result.id], **options):
            result._maybe_set_cache(meta)
        # As in Celery, where this makes a chord raise its part's own error and not the ChordError of its body.
        _look_at_parents(options.get("on_interval"))
        return result.maybe_throw(callback=callback, propagate=propagate)

    def iter_native(self, result: Any, **options: Any) -> Iterator[tuple[str, Any]]:
        nodes: dict[str, list[Any]] = {}
        for node in result.results:
            if isinstance(node, ResultSet):
                yield node.id, node.results
            elif node._cache:
                yield node.id, node._cache
            else:
                nodes.setdefault(node.id, []).append(node)
        with closing(self.outcomes(nodes, **options)) as outcomes:
            for job_id, meta in outcomes:
                for node in nodes[job_id]:
                    yield job_id, node._maybe_set_cache(dict(meta))

    async def outcome(self, job_id: str) -> Meta:
        async with aclosing(waiting.aiter_states(self.url, job_id)) as payloads:
            while True:
                meta: Meta = self.decode_result(await anext(payloads))
                if meta["status"] in states.READY_STATES:
                    return meta

    def outcomes(
        self,
        job_ids: Collection[str],
        *,
        timeout: float | None = None,
        interval: float | None = None,
        on_interval: Callable[[], None] | None = None,
        on_message: Callable[[Meta], None] | None = None,
        no_ack: bool = True,
    ) -> Generator[tuple[str, Meta], None, None]:
        unfinished = set(job_ids)
        if not unfinished:
            return
        job = current_job.get()
        with (
            slot_released_blocking(),
            closing(waiting.iter_states(self.url, self.client, unfinished, timeout, interval or 0.5)) as results,
        ):
            for news in results:
                if job and job.is_closed:
                    raise CancelledError
                if news is None:
                    _look_at_parents(on_interval)
                    continue
                job_id, meta = news[0], self.decode_result(news[1])
                if on_message:
                    on_message(meta)
                if meta["status"] in states.READY_STATES:
                    unfinished.remove(job_id)
                    yield job_id, meta
        if unfinished:
            raise waiting.WaitTimeout(f"Job {min(unfinished)} did not end within {timeout:g} s")


def _look_at_parents(on_interval: Callable[[], None] | None) -> None:
    """Run the callback by which `get` checks a chain's earlier steps. In an outage of Redis the check can wait."""
    with suppress(RedisUnreachable):
        if on_interval:
            on_interval()
