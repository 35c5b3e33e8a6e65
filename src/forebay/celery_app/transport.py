"""kombu's Redis transport, with task messages going through the leased queue.

Fanout, control replies and events are left to the parent class.
"""

import json
import logging
from collections import deque
from contextlib import suppress
from functools import cached_property
from typing import Any

import redis
from celery.worker import state as celery_state
from kombu.transport import redis as kombu_redis
from pydantic_core import from_json

from forebay.celery_app.broker import broker_tls, url_of
from forebay.celery_app.bulk import BuiltJob, gathered
from forebay.celery_app.groups import group_members
from forebay.errors import InvalidJob
from forebay.messages.envelope import body_in, open_end, sealed
from forebay.messages.idempotency import conflict_of
from forebay.messages.parse import DEPTH_HEADER, HIDDEN, EnqueueSettings, Message, check_chord_body, parse_job
from forebay.queue import producer
from forebay.queue.admin import controls, demand
from forebay.queue.connection import REDIS_ERRORS, Redis, connect, is_full, sentinel_options, translate
from forebay.queue.records import Cause, NewJob
from forebay.settings.redis_url import parse_redis_url
from forebay.task_context.job import RunningJob, current_job, fencing_job, on_behalf_of
from forebay.task_context.worker import WorkerHandle

logger = logging.getLogger(__name__)

_in_doubt: deque[str] = deque(maxlen=1000)
"""Jobs whose enqueue got no reply. One that is sent again may have run meanwhile, and left no result to say so."""


class LeaseTag(str):
    """The delivery tag of a leased job. It travels through Celery to the pool, and brings the job along."""

    job: RunningJob


class QoS(kombu_redis.QoS):
    """Handles Celery's acks. The pool ends the jobs that it runs, so they matter only for a job that never starts."""

    channel: "Channel"

    def append(self, message: Any, delivery_tag: str) -> None:
        if not isinstance(delivery_tag, LeaseTag):
            super().append(message, delivery_tag)

    def restore_visible(self, *args: Any, **kwargs: Any) -> None:
        # Celery starts this by taking a lock, which a full Redis refuses. No job depends on it.
        with suppress(redis.OutOfMemoryError):
            super().restore_visible(*args, **kwargs)

    def ack(self, delivery_tag: str) -> None:
        if isinstance(delivery_tag, LeaseTag):
            self.channel.turn_away(delivery_tag.job)
        else:
            super().ack(delivery_tag)

    def reject(self, delivery_tag: str, requeue: bool = False) -> None:
        if isinstance(delivery_tag, LeaseTag):
            self.channel.turn_away(delivery_tag.job)
        else:
            super().reject(delivery_tag, requeue=requeue)


class Channel(kombu_redis.Channel):
    QoS = QoS
    from_transport_options = (*kombu_redis.Channel.from_transport_options, "enqueue_settings", "redis_handle")
    supports_batch_publish = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.enqueue_settings: dict[str, Any] = {}
        self.redis_handle = ""
        self._job_queues: dict[str, str] = {}
        """The job queues that are being consumed, by consumer tag."""
        self._held_by_celery: set[RunningJob] = set()
        """Jobs that Celery has been given, and that a rate limit keeps from the pool."""
        super().__init__(*args, **kwargs)

    @property
    def redis_url(self) -> str:
        return url_of(self.redis_handle)

    def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
        tls = broker_tls(parse_redis_url(self.redis_url))
        return {**super()._connparams(asynchronous), **(tls if isinstance(tls, dict) else {})}

    @cached_property
    def _queue_client(self) -> Redis:
        return connect(self.redis_url)

    @property
    def active_queues(self) -> list[str]:
        """The queues that kombu pops from. A pop can lose a job, so the job queues are left out."""
        return [queue for queue in super().active_queues if queue not in self._job_queues.values()]

    def basic_consume(self, queue: str, no_ack: bool, callback: Any, consumer_tag: str, **kwargs: Any) -> None:
        is_job_queue = WorkerHandle.running and queue not in self._fanout_queues and not queue.endswith(".pidbox")
        if is_job_queue:
            self._job_queues[consumer_tag] = queue
        super().basic_consume(queue, no_ack, callback, consumer_tag, **kwargs)
        if is_job_queue:
            _worker().consume(queue, self._inboxes(queue), self._deliver_job)

    def basic_cancel(self, consumer_tag: str) -> None:
        self._stop_consuming(consumer_tag)
        super().basic_cancel(consumer_tag)

    def close(self) -> None:
        for consumer_tag in list(self._job_queues):
            self._stop_consuming(consumer_tag)
        if "_queue_client" in vars(self):
            self._queue_client.close()
        super().close()

    def turn_away(self, job: RunningJob, reason: str = "Celery could not read the message") -> None:
        """End a job that Celery acknowledged or rejected without running it: it is revoked, expired or unreadable."""
        self._held_by_celery.discard(job)
        if job.interrupt is None:
            if job.outcome != "revoked" and job.commit.cause is None and not job.is_closed:
                job.commit.results.setdefault(job.lease.id, producer.invalid_job_outcome(job.lease.id, reason))
                job.commit.cause = Cause(InvalidJob.__name__, reason)
            _worker().end(job)

    def _put(self, queue: str, message: Message, **kwargs: Any) -> None:
        if "task" not in message["headers"]:
            super()._put(queue, message, **kwargs)
            return
        raw = sealed(open_end(message), body_in(message))
        job = parse_job(message, raw, queue, EnqueueSettings(**self.enqueue_settings))
        if job.groups and (members := group_members.get()) is not None:
            if job.chords and not members and fencing_job() is None:
                check_chord_body(message)
            members.append(job)
            return
        if sender := fencing_job(job.id):
            # A retry carries its job's key, which is already taken, by itself.
            job.digest = None if job.id == sender.lease.id else job.digest
            if not sender.is_closed:
                sender.send_with_commit(job)
            return
        if (made := gathered.get()) is not None:
            made.append(BuiltJob(message, job))
            return
        if isinstance(verdict := self._enqueue(job), Exception):
            raise verdict
        if verdict == "conflict":
            raise conflict_of(job.id)

    def _enqueue(self, job: NewJob) -> producer.EnqueueResult:
        is_child, capacity = current_job.get() is not None, self.enqueue_settings["capacity"]
        call = producer.enqueue([job], capacity=capacity, is_exempt=is_child, is_resent=job.id in _in_doubt)
        try:
            return call.run(self._queue_client)[0]
        except redis.RedisError as error:
            if is_full(error):
                raise translate(self.redis_url, error) from None
            _in_doubt.append(job.id)
            # kombu sends the message again after these alone.
            raise redis.ConnectionError(error) if isinstance(error, redis.ReadOnlyError) else error from None

    def _queue_bind(self, exchange: str, routing_key: str, pattern: str, queue: str) -> None:
        """Bind a queue, even on a full Redis. A worker has to be able to start then, since only workers can empty
        it."""
        try:
            super()._queue_bind(exchange, routing_key, pattern, queue)
        except redis.ResponseError as error:
            if not is_full(error):
                raise
            # Those that expire are for remote control and events, which can do without until there is room.
            if queue not in self._expires:
                binding = self.sep.join([routing_key or "", pattern or "", queue or ""])
                for key in (self.keyprefix_queue, self.keyprefix_binding_permanent):
                    producer.write_when_full("SADD", key % exchange, binding).run(self._queue_client)

    def maybe_refresh_binding_expiry(self) -> None:
        with suppress(redis.OutOfMemoryError):
            super().maybe_refresh_binding_expiry()

    def _has_queue(self, queue: str, **kwargs: Any) -> bool:
        return self._size(queue) > 0

    # The parent has these three in a MULTI, which a full Redis refuses whatever it holds.
    def _size(self, queue: str) -> int:
        return self._inbox_length(queue) + demand.count_jobs(queue).run(self._queue_client).backlog

    def _purge(self, queue: str) -> int:
        in_inbox = self._inbox_length(queue)
        self._queue_client.delete(*self._inboxes(queue))
        return in_inbox + controls.purge(self._queue_client, queue)

    def _delete(self, queue: str, *args: Any, **kwargs: Any) -> None:
        # A channel that is closing deletes its queues, often because Redis has gone. They expire by themselves.
        with suppress(*REDIS_ERRORS if self._closing else [redis.OutOfMemoryError]):
            super()._delete(queue, *args, **kwargs)

    def _inboxes(self, queue: str) -> list[str]:
        return [self._q_for_pri(queue, priority) for priority in self.priority_steps]

    def _inbox_length(self, queue: str) -> int:
        return sum(map(self._queue_client.llen, self._inboxes(queue)))

    def _deliver_job(self, job: RunningJob) -> None:
        lease = job.lease
        try:
            message = message_for(job)
            self._held_by_celery.add(job)
            with on_behalf_of(job):
                self.connection._deliver(message, lease.queue)
            # Celery has decoded it, and would keep this copy too.
            del message["body"]
        except self.connection_errors:
            _worker().hand_back(job)
        except Exception as error:
            logger.error("Job %s failed: Celery could not start it (%s)", lease.id, type(error).__name__)
            self.turn_away(job, f"Celery could not start the job: {error!r:.200}")
        if job.interrupt:
            self._held_by_celery.discard(job)

    def _stop_consuming(self, consumer_tag: str) -> None:
        if (queue := self._job_queues.pop(consumer_tag, None)) is None:
            return
        _worker().stop_consuming(queue)
        # Celery forgets the jobs in its rate limiters when it disconnects.
        for job in [job for job in self._held_by_celery if job.lease.queue == queue]:
            self._held_by_celery.remove(job)
            if job.interrupt is None:
                _worker().hand_back(job)


class Transport(kombu_redis.Transport):
    Channel = Channel
    # Each message is safely in the queue when its own publish returns, also inside `Producer.batch()`.
    supports_batch_publish = False


def message_for(job: RunningJob) -> Any:
    """Return a leased job's message as Celery is to get it, and note in the job what its headers say."""
    lease, message = job.lease, _parsed(job.lease.message)
    headers, tag = message["headers"], LeaseTag(lease.token)
    job.name, job.eta, job.depth = headers["task"], headers.get("eta"), headers.get(DEPTH_HEADER) or 0
    job.trace_id = str(headers.get("traceparent", ""))[3:35]
    # Redis has the revokes. An id that Celery remembers has been forgotten there, and belongs to a new job.
    celery_state.revoked.discard(lease.id)
    # Redis has already waited for the eta, and a plain producer spells the prompt out in the reprs.
    headers.update(eta=None, argsrepr=HIDDEN, kwargsrepr=HIDDEN, tenant=lease.tenant, lane=lease.lane)
    tag.job, message["properties"]["delivery_tag"] = job, tag
    return message


def _parsed(raw: bytes) -> Any:
    """Parse a message. Pydantic's parser saves memory by sharing names, but refuses some text that Python's takes."""
    try:
        return from_json(raw, cache_strings="keys")
    except ValueError:
        return json.loads(raw)


def _worker() -> WorkerHandle:
    assert WorkerHandle.running is not None
    return WorkerHandle.running


class SentinelChannel(Channel):
    connection_class = kombu_redis.SentinelChannel.connection_class
    connection_class_ssl = kombu_redis.SentinelChannel.connection_class_ssl

    def _get_pool(self, asynchronous: bool = False) -> Any:
        parts = parse_redis_url(self.redis_url)
        self.keyprefix_fanout: str = self.keyprefix_fanout.format(db=parts.db)
        sentinels = redis.Sentinel(parts.hosts, sentinel_kwargs=sentinel_options(parts))
        params = self._connparams(asynchronous)
        del params["host"], params["port"]
        return redis.SentinelConnectionPool(parts.master_name, sentinels, **params)


class SentinelTransport(Transport):
    Channel = SentinelChannel
