"""The base class of tasks, and the wrapper that lets a task's body be a coroutine."""

import asyncio
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from types import FunctionType
from typing import TYPE_CHECKING, Any

import celery
from celery import signals
from celery._state import get_current_task
from celery.app.routes import MapRoute
from kombu import Producer

from forebay.celery_app.bulk import BulkSender
from forebay.celery_app.exceptions import withhold_prompts
from forebay.celery_app.results.eager import EagerJob
from forebay.celery_app.results.job import Job
from forebay.celery_app.results.job_list import JobList
from forebay.errors import InvalidJob
from forebay.protocol.requests import table_advice
from forebay.queue.batches.deadlines import Deadline, seconds_until
from forebay.queue.records import check_name
from forebay.task_context import greenlet_bridge
from forebay.task_context.direct import awaited_directly, running_directly, running_loop
from forebay.task_context.job import behind_the_fence, current_job, in_body
from forebay.task_context.threads import ThreadRun
from forebay.task_context.worker import WorkerHandle

JOB_OPTIONS = ("tenant", "lane", "key", "countdown", "eta", "expires")
"""The options of `apply_async` that `submit` takes as keywords."""


def as_body(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark where a task's own code starts and ends, and give a coroutine function the blocking face Celery needs.

    It is the innermost wrapper, because those for `pydantic=True` and `autoretry_for` are synchronous.
    """
    if hasattr(function, "is_async_body"):
        return function
    is_async = inspect.iscoroutinefunction(function)

    @functools.wraps(function)
    def body(*args: Any, **kwargs: Any) -> Any:
        if WorkerHandle.running is None:
            return _run_directly(functools.partial(function, *args, **kwargs))
        job = current_job.get()
        if job and job.task is None and (task := get_current_task()) is not None:
            job.task, job.request = task, task.request
        # Celery calls errbacks, and the tasks of a map, as plain functions and awaits nothing.
        is_for_celery = job is not None and (not in_body.get() or job.name in ("celery.map", "celery.starmap"))
        run = None if is_async or in_body.get() or greenlet_bridge.can_finish() else ThreadRun.current.get()
        token = in_body.set(True)
        try:
            with run.body() if run else nullcontext():
                if not is_async and greenlet_bridge.can_finish():
                    result = greenlet_bridge.finish(asyncio.to_thread(function, *args, **kwargs))
                else:
                    result = function(*args, **kwargs)
                # A plain decorator can hide that the function under it is async, so the result decides.
                return _resolve(result, is_for_celery) if inspect.iscoroutine(result) else result
        finally:
            in_body.reset(token)

    # Celery checks a call's arguments against this.
    body.__dict__.update(__signature__=inspect.signature(function), is_async_body=is_async)
    return body


def _run_directly(function: Callable[[], Any]) -> Any:
    task = get_current_task()

    def given() -> Mapping[str, Any]:
        return getattr(task.app if task is not None else celery.current_app, "given_settings", {})

    with running_directly(given):
        result = function()
    if not inspect.iscoroutine(result):
        return result
    return _resolve(awaited_directly(result, given), is_for_celery=False)


def _resolve(coroutine: Any, is_for_celery: bool) -> Any:
    if greenlet_bridge.can_finish():
        return greenlet_bridge.finish(coroutine)
    task = get_current_task()
    if running_loop() or not (is_for_celery or (task is not None and not task.request.called_directly)):
        # Called as a function, so the caller awaits it.
        return coroutine
    return asyncio.run(coroutine)


def is_unwrapped(function: Any) -> bool:
    """Return whether a function is still Celery's or kombu's own. Monitoring libraries wrap them to see each job."""
    is_plain = type(function) is FunctionType and not hasattr(function, "__wrapped__")
    return is_plain and function.__module__.startswith(("celery.", "kombu."))


def runs_on_loop(task: Any) -> bool:
    return getattr(task.run, "is_async_body", False)


class Task(celery.Task):
    # Celery logs the start of each result, and sends it in events.
    resultrepr_maxsize = 0
    Request = "forebay.celery_worker.consumer:WorkerRequest"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if inspect.isfunction(run := cls.__dict__.get("run")):
            cls.run = as_body(run)

    if TYPE_CHECKING:

        def delay(self, *args: Any, **kwargs: Any) -> Job: ...
        def apply_async(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Job: ...

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the task, and hide prompts in any exception that it raises. Celery's tracer calls this."""
        try:
            return super().__call__(*args, **kwargs)
        except Exception as error:
            if (job := current_job.get()) is None or in_body.get():
                raise
            job.error = private = error if self.app.settings.show_exception_text else withhold_prompts(error)
            if private is error:
                raise
        raise private

    def apply(self, *args: Any, **options: Any) -> EagerJob:
        """Run the task here and now, with no queue. What comes back has the methods of a job."""
        return EagerJob.of(functools.partial(super().apply, *args, **options))

    async def submit(self, /, *args: Any, **kwargs: Any) -> Job:
        """Send a job as `delay` does, without blocking the event loop.

        It also takes `tenant`, `lane`, `key`, `countdown`, `eta` and `expires`, unless the task has a parameter of that
        name.
        """
        options = {name: kwargs.pop(name) for name in self._option_names if name in kwargs}
        send = functools.partial(self.apply_async, args, kwargs, **options)
        worker = WorkerHandle.running
        return await (worker.send_threads.run(send) if worker else asyncio.to_thread(send))

    def delay_many(
        self,
        items: Iterable[Any],
        /,
        *,
        keys: Iterable[str | int] | None = None,
        batch_name: str | None = None,
        deadline: Deadline | None = None,
        **kwargs: Any,
    ) -> JobList:
        """Send a job for each item, with the item as its first argument, as one batch. Keywords are as for `submit`.

        It stops at the first item that is refused. The error's `accepted` has the jobs of the items before that one.
        """
        options = {name: kwargs.pop(name) for name in self._option_names if name in kwargs}
        if isinstance(items, str | bytes | Mapping) or isinstance(keys, str) or "key" in options:
            raise InvalidJob("delay_many takes a list of items, and as `keys` a list with a key for each")
        if advice := table_advice(items):
            raise InvalidJob(f"delay_many takes a list of items, {advice}")
        terms: dict[str, Any] = {"batch_name": batch_name, "deadline": deadline}
        # As with the options, a parameter of the task's own wins.
        own = {name: terms.pop(name) for name in terms.keys() & inspect.signature(self.run).parameters}
        kwargs |= {name: value for name, value in own.items() if value is not None}
        name = self.name if terms.get("batch_name") is None else check_name("batch_name", batch_name)
        seconds = None if terms.get("deadline") is None else seconds_until(terms["deadline"])
        arguments_of = functools.partial(self._arguments, kwargs=kwargs)
        return BulkSender(self, options, arguments_of, may_copy=self._sends_alike(), terms=(name, seconds)).send(
            items, keys
        )

    def _arguments(self, item: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        return [item], kwargs

    def _sends_alike(self) -> bool:
        """Return whether messages can be copied, since no signal, router or override has to see each job."""
        kind, publishing = type(self), (signals.before_task_publish, signals.after_task_publish, signals.task_sent)
        handlers = [handler for signal in publishing for handler in signal._live_receivers(self.name)]
        return (
            all(getattr(handler, "__module__", "").startswith("opentelemetry.") for handler in handlers)
            and kind.apply_async.__module__.startswith(("celery.", "forebay."))
            and all(map(is_unwrapped, (celery.Task.apply_async, celery.Celery.send_task, Producer.publish)))
            and not ({"apply_async", "send_task"} & {*vars(self), *vars(self.app)})
            and kind.shadow_name is celery.Task.shadow_name
            and self._dump_pydantic_arguments is None
            and not self.app.conf.task_send_sent_event
            and all(isinstance(router, MapRoute) for router in self.app.amqp.router.routes)
        )

    @functools.cached_property
    def _option_names(self) -> list[str]:
        parameters = inspect.signature(self.run).parameters
        return [name for name in JOB_OPTIONS if name not in parameters]

    @property
    def request(self) -> Any:
        request = self.request_stack.top
        if request is not None:
            return request
        job = current_job.get()
        return job.request if job and job.task is self else super().request

    def add_to_chord(self, sig: Any, lazy: bool = False) -> Any:
        # A crash between counting the part and sending it would leave the chord waiting for ever.
        with nullcontext() if lazy else behind_the_fence():
            return super().add_to_chord(sig, lazy)

    def on_replace(self, sig: Any) -> Any:
        # The replacement ends under this job's id, so it must not start before this job is gone.
        with behind_the_fence():
            return super().on_replace(sig)
