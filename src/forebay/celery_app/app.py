"""The Celery app, configured with Forebay's transport, result backend, pool and built-in tasks."""

import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import asdict
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast, overload
from weakref import WeakSet

from celery import Celery, current_app
from celery.local import Proxy
from kombu.exceptions import EncodeError, OperationalError

from forebay.celery_app.backend import DEFAULT_EXPIRY
from forebay.celery_app.broker import TIMEOUTS, broker_tls, broker_urls, handle_of
from forebay.celery_app.builtin import ExtractTask, InferenceTask
from forebay.celery_app.canvas import ERRBACKS_TASK, JOIN_TASK, call_errbacks, join_chord
from forebay.celery_app.groups import sent_together
from forebay.celery_app.results.job import Job
from forebay.celery_app.task import Task, as_body
from forebay.errors import InvalidJob
from forebay.messages.build import not_json
from forebay.messages.canvas import later_tasks
from forebay.messages.idempotency import DIGEST_HEADER, digest_of, id_for
from forebay.messages.parse import CHILD_HEADER, DEPTH_HEADER, HIDDEN, EnqueueSettings
from forebay.protocol.routes import ROUTES, Route
from forebay.queue.connection import translate
from forebay.queue.records import DEFAULT_QUEUE
from forebay.settings import Settings, load_settings
from forebay.settings.redis_url import parse_redis_url
from forebay.task_context.job import RunningJob, current_job, fencing_job
from forebay.task_context.worker import retry_while_redis_is_down
from forebay.telemetry import tracing

if TYPE_CHECKING:
    from forebay.telemetry.metrics import Metrics

DEFAULT_CONCURRENCY = 256


_default_lock = threading.Lock()

T = TypeVar("T")

_instrumenting = threading.Lock()
_is_instrumented = threading.Event()


class App(Celery):
    backend_cls = "forebay.celery_app.backend:Backend"
    control_cls = "forebay.celery_app.control:Control"
    task_cls = Task

    latest: ClassVar["App | None"] = None
    instances: ClassVar["WeakSet[App]"] = WeakSet()
    stand_in: ClassVar[Mapping[str, Any]] = {}
    """Settings that win over a new app's own while a test's worker runs, so that no job reaches a real Redis."""

    def __init__(self, name: str, given_settings: Mapping[str, Any], *, set_as_current: bool = True) -> None:
        self.given_settings = given_settings
        """The keywords of `create_app`, which win over the environment."""
        self.settings = load_settings(**{**given_settings, **App.stand_in})
        super().__init__(
            name,
            set_as_current=set_as_current,
            broker=self._broker_url,
            **_broker_options(self.settings),
            # A master that has become a replica answers with errors, and a worker has to outlive that.
            broker_channel_error_retry=True,
            broker_connection_max_retries=None,
            task_default_queue=DEFAULT_QUEUE,
            # A job is leased until it ends, whatever this says; it only keeps Celery's own counts right.
            task_acks_late=True,
            worker_pool="forebay.celery_worker.pool:Pool",
            worker_consumer="forebay.celery_worker.consumer:Consumer",
            worker_concurrency=DEFAULT_CONCURRENCY,
            worker_enable_prefetch_count_reduction=False,
        )
        self.steps["worker"].add("forebay.celery_worker.startup:Startup")
        self.on_after_finalize.connect(_add_builtin_tasks)
        App.latest = self
        App.instances.add(self)

    if TYPE_CHECKING:

        @overload
        def task(self, function: Callable[..., Any], /, **options: Any) -> Task: ...
        @overload
        def task(self, /, **options: Any) -> Callable[[Callable[..., Any]], Task]: ...
        def task(self, /, *function: Any, **options: Any) -> Any: ...

    @cached_property
    def AsyncResult(self) -> type[Job]:
        return cast(type[Job], self.subclass_with_self(Job, reverse="AsyncResult"))

    @cached_property
    def metrics(self) -> "Metrics | None":
        from forebay.telemetry.metrics import Metrics

        return Metrics() if self.settings.metrics_port else None

    @property
    def _broker_url(self) -> str:
        return broker_urls(parse_redis_url(self.settings.shared_redis_url))[0]

    def reconnect(self, settings: Settings) -> None:
        """Send and read jobs by other settings from now on. A fixture does this to an app that exists already."""
        if self._pool is not None:
            self._pool.force_close_all(close_pool=False)
        if self._backend_cache is not None:
            self._backend_cache.client.close()
        self.settings = settings
        self.conf.update(_broker_options(settings), broker_url=self._broker_url)
        self._pool: Any = None
        self._backend_cache: Any = None
        self.amqp._producer_pool = None
        self.__dict__.pop("control", None)

    @property
    def current_worker_task(self) -> Any:
        job = current_job.get()
        return super().current_worker_task or (job and job.task)

    # A CELERY_BROKER_URL that is set for another app would otherwise split this one's jobs from its workers.
    def connection_for_read(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_read(self._broker_url, **options)

    def connection_for_write(self, url: str | None = None, **options: Any) -> Any:
        return super().connection_for_write(self._broker_url, **options)

    def send_task(self, name: str, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Job:
        """Send a job. It also takes `tenant`, `lane` and `key`, and a task's jobs inherit its tenant and lane."""
        parent = current_job.get()
        headers: dict[str, Any] = {"tenant": parent.lease.tenant, "lane": parent.lease.lane} if parent else {}
        headers |= options.get("headers") or {}
        headers |= {option: value for option in ("tenant", "lane") if (value := options.pop(option, None)) is not None}
        try:
            if (key := options.pop("key", None)) is not None:
                if options.get("task_id"):
                    raise InvalidJob("A key makes the job's id, so it cannot go with task_id or into a chain or group")
                options["task_id"], headers[DIGEST_HEADER] = id_for(key, headers), digest_of(name, args, kwargs)
            headers.pop(CHILD_HEADER, None)
            if parent:
                if key is None and fencing_job(options.get("task_id")) is None:
                    # If the parent runs again, it finds by this name what its first run has sent.
                    digest = digest_of(name, [args, later_tasks(options)], kwargs, sort_keys=False)
                    headers[CHILD_HEADER] = str(parent.name_child(digest))
                # Fixed here, so that sending it again after an outage makes no second job.
                options["task_id"] = options.get("task_id") or headers.get(CHILD_HEADER) or str(uuid.uuid4())
                headers[DEPTH_HEADER] = _depth_below(parent, options["task_id"])
            options = {"argsrepr": HIDDEN, "kwargsrepr": HIDDEN, **options, "headers": headers}
            send = partial(self._publish, headers, name, args, kwargs, *more, **options)
            return retry_while_redis_is_down(self.settings.shared_redis_url, send)
        except EncodeError as error:
            raise not_json(name, error) from None
        except OverflowError:
            raise InvalidJob("A job's countdown, eta and expires have to fall before the year 10000") from None

    def producer_or_acquire(self, producer: Any = None) -> Any:
        """Hold a group's members back until all are made. Celery has no other hook around the sending of a group."""
        acquiring = super().producer_or_acquire(producer)
        is_for_group = sys._getframe(1).f_code.co_qualname == "group._apply_tasks"
        return self._for_group(acquiring) if is_for_group else acquiring

    @contextmanager
    def _for_group(self, acquiring: Any) -> Iterator[Any]:
        with sent_together(self), acquiring as producer:
            yield producer

    def _load_config(self) -> Any:
        conf = super()._load_config()
        # In place of Celery's own default, which is below every way in which a user can set it.
        defaults = conf.maps[-1]
        name = "result_expires" if "result_expires" in defaults else "CELERY_TASK_RESULT_EXPIRES"
        conf.maps[-1] = conf.defaults[-1] = {**defaults, name: DEFAULT_EXPIRY}
        return conf

    def _publish(self, headers: dict[str, Any], /, *args: Any, **options: Any) -> Job:
        try:
            return cast(Job, in_callers_trace(partial(super().send_task, *args, **options), headers))
        except OperationalError as error:
            raise translate(self.settings.shared_redis_url, error.__cause__ or error) from None

    def _task_from_fun(self, fun: Callable[..., Any], **options: Any) -> Any:
        """Wrap the function with `as_body`. Both `app.task` and `shared_task` come through here."""
        # Celery hands one function over twice, and tells that from a clash of names by its identity.
        return super()._task_from_fun(self._bodies.setdefault(fun, as_body(fun)), **options)

    @cached_property
    def _bodies(self) -> dict[Callable[..., Any], Callable[..., Any]]:
        return {}


def create_app(name: str = "forebay", **settings: Any) -> App:
    """Return a Celery app that uses Forebay's queue. Keywords are settings, and win over the environment."""
    return App(name, settings)


def _broker_options(settings: Settings) -> dict[str, Any]:
    parts = parse_redis_url(settings.shared_redis_url)
    own = {
        "enqueue_settings": asdict(EnqueueSettings.of(settings)),
        "redis_handle": handle_of(settings.shared_redis_url),
    }
    return {
        "broker_transport": f"forebay.celery_app.transport:{'Sentinel' * bool(parts.master_name)}Transport",
        "broker_transport_options": TIMEOUTS | own,
        # `inspect stats` shows these with nothing masked, so the transport adds the key's password itself.
        "broker_use_ssl": broker_tls(parts, with_password=False),
    }


def builtin_task(route: Route) -> InferenceTask:
    def find() -> Any:
        app = current_app._get_current_object()
        if not isinstance(app, App):
            # The current app is a user's plain one, or none was made in this thread; it stays current.
            with _default_lock:
                app = App.latest or App("forebay", {}, set_as_current=False)
        return app.tasks[route.task_name]

    return cast(InferenceTask, Proxy(find, name=route.name, __doc__=f"One request to {route.path}."))


def _add_builtin_tasks(sender: App, **_: Any) -> None:
    for route in ROUTES.values():
        sender.register_task(type(route.name, (InferenceTask,), {"name": route.task_name, "route": route}))
    sender.register_task(type("extract", (ExtractTask,), {}))
    for name, function in ((JOIN_TASK, join_chord), (ERRBACKS_TASK, call_errbacks)):
        sender.task(name=name, bind=True, shared=False, ignore_result=True)(function)


def _depth_below(sender: RunningJob, job_id: str) -> int:
    """Return a new job's depth. One sent by a task's body is one deeper, since the task may wait for it. Links and
    chain steps start when their sender has ended, so they keep its depth."""
    return sender.depth + (fencing_job(job_id) is None)


def instrument_celery() -> None:
    if _is_instrumented.is_set():
        return
    from opentelemetry.instrumentation.celery import CeleryInstrumentor

    with _instrumenting:
        instrumentor = CeleryInstrumentor()  # type: ignore[no-untyped-call]
        if not instrumentor.is_instrumented_by_opentelemetry:
            instrumentor.instrument()
        _is_instrumented.set()


def in_callers_trace(send: Callable[[], T], headers: dict[str, Any]) -> T:
    """Send a job so that it continues the current trace. Setting a provider is all that a producer has to do."""
    if not tracing.is_on():
        headers.update(tracing.outgoing_headers())
        return send()
    instrument_celery()
    # The instrumentation leaves its span current if the send fails.
    return copy_context().run(send)
