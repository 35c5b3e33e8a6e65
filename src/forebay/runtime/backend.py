"""The result backend. Keys and formats are Celery's own, so a plain AsyncResult reads them."""

from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import aclosing, closing, suppress
from functools import cached_property
from typing import Any

import redis
from celery import states
from celery.backends.redis import RedisBackend
from celery.result import ResultSet

from forebay.errors import RedisUnreachable
from forebay.queue import calls
from forebay.queue.connection import connect, translated_errors
from forebay.runtime import waiting
from forebay.runtime.chords import chord_part
from forebay.runtime.held import fencing_job
from forebay.runtime.job import WaitTimeout

Meta = dict[str, Any]


class Backend(RedisBackend):
    """A job's results are written with its ending. Callers share one subscription, opened when they first wait."""

    # The scripts tell an outcome by the first bytes of its JSON.
    supports_result_compression = False
    supports_failure_expires = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"url": None, "serializer": "json"})
        self.url = self.app.settings.shared_redis_url
        self.thread_safe = True

    @cached_property
    def client(self) -> redis.Redis:
        return connect(self.url)

    @property
    def ttl(self) -> int:
        return int(self.expires or 0)

    def get(self, key: bytes) -> Any:
        with translated_errors(self.url):
            return self.client.get(key)

    def _store_result(
        self, task_id: str, result: Any, state: str, traceback: Any = None, request: Any = None, **kwargs: Any
    ) -> Any:
        # Also refuses an id that is empty or not text, which would otherwise fail a whole batch of endings.
        job_id = self.get_key_for_task(task_id).removeprefix(self.task_keyprefix).decode()
        meta = self._get_result_meta(result=result, state=state, traceback=traceback, request=request)
        payload = self.encode(meta | {"task_id": job_id}).encode()
        job = fencing_job(job_id)
        if job is None:
            with translated_errors(self.url):
                calls.store(job_id, payload, self.ttl).run(self.client)
        elif not job.is_closed:
            if job_id == job.lease.id and state not in states.READY_STATES:
                job.note(job.lease, payload)
            else:
                job.ending.results[job_id] = payload
        return result

    def _forget(self, task_id: str) -> None:
        with translated_errors(self.url):
            calls.forget(str(task_id)).run(self.client)

    def on_chord_part_return(self, request: Any, state: str, result: Any, **kwargs: Any) -> None:
        job = fencing_job(request.id)
        if job is None:
            super().on_chord_part_return(request, state, result, **kwargs)
        elif request.group and request.id and not job.is_closed:
            job.ending.chord_parts.append(chord_part(self, job.lease, request, state, result))

    def on_task_call(self, producer: Any, task_id: str) -> None:
        """The parent subscribes at every submit, though most results are read later or never."""

    def add_pending_result(self, result: Any, weak: bool = False, start_drainer: bool = True) -> Any:
        return result

    def remove_pending_result(self, result: Any) -> Any:
        return result

    def wait_for_pending(self, result: Any, callback: Any = None, propagate: bool = True, **options: Any) -> Any:
        for _, meta in self._outcomes([result.id], **options):
            result._maybe_set_cache(meta)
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
        with closing(self._outcomes(nodes, **options)) as outcomes:
            for job_id, meta in outcomes:
                for node in nodes[job_id]:
                    yield job_id, node._maybe_set_cache(dict(meta))

    async def outcome(self, job_id: str) -> Meta:
        async with aclosing(waiting.hear_async(self.url, job_id)) as payloads:
            while True:
                meta: Meta = self.decode_result(await anext(payloads))
                if meta["status"] in states.READY_STATES:
                    return meta

    def _outcomes(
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
        with closing(waiting.hear(self.url, self.client, unfinished, timeout, interval or 0.5)) as results:
            for news in results:
                if news is None:
                    # This is where `get` looks at a chain's earlier steps, which can wait until Redis is back.
                    with suppress(RedisUnreachable):
                        if on_interval:
                            on_interval()
                    continue
                job_id, meta = news[0], self.decode_result(news[1])
                if on_message:
                    on_message(meta)
                if meta["status"] in states.READY_STATES:
                    unfinished.remove(job_id)
                    yield job_id, meta
        if unfinished:
            raise WaitTimeout(f"Job {min(unfinished)} did not end within {timeout:g} s")
