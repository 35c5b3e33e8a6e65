"""The built-in tasks: one for each route, such as `forebay.chat`, and `forebay.extract` for a document."""

import asyncio
import inspect
import logging
from contextvars import copy_context
from functools import cached_property, partial
from typing import Any

from celery.exceptions import Ignore, Retry

from forebay.celery_app.copies import Copier
from forebay.celery_app.results.job import Job
from forebay.celery_app.task import JOB_OPTIONS, Task
from forebay.documents.job import TASK
from forebay.errors import ConfigurationError, InferenceError, InvalidParameters, KilledServer
from forebay.messages.parse import PACK_HEADER, REQUEST_ID_HEADER, VERBATIM_HEADER
from forebay.protocol.requests import Body
from forebay.protocol.routes import Route
from forebay.servers.call import InferenceCall, Postponed
from forebay.task_context.direct import direct_run, off_the_loop, running_loop
from forebay.task_context.job import current_job, fencing_job
from forebay.task_context.worker import WorkerHandle, current_client

logger = logging.getLogger(__name__)


class InferenceTask(Task):
    """Sends one request. It has no side effects, so between attempts it waits in Redis and not in a worker."""

    route: Route
    throws = (InferenceError,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run the task. Called as a function it gives the reply, or on an event loop something to await."""
        result = super().__call__(*args, **kwargs)
        outer = direct_run.get()
        if not inspect.iscoroutine(result) or running_loop() not in (None, outer and outer.blocked_loop):
            return result
        return off_the_loop(copy_context(), partial(asyncio.run, result))

    async def run(self, request: Any = None, **fields: Any) -> dict[str, Any]:
        worker, job = WorkerHandle.running, current_job.get()
        if worker is None or job is None or job.name != self.name:
            return await self._without_a_job(request, fields)
        try:
            if job.earlier_run:
                return dict(job.earlier_run())
            call = self.call_for(request, fields, self.request.get(REQUEST_ID_HEADER))
            return await worker.answer(job, call, is_verbatim=bool(self.request.get(VERBATIM_HEADER)))
        except Postponed as postponed:
            retryable, seconds = postponed.retryable, postponed.seconds
            if retryable.spends_attempt and self.request.get(PACK_HEADER):
                raise retryable.error from None
            job.run_again(seconds, attempt_spent=retryable.spends_attempt, server_died=retryable.server_died)
            raise (
                Retry(exc=retryable.error, when=round(seconds, 1)) if retryable.spends_attempt else Ignore()
            ) from None
        except InferenceError as error:
            job.commit.server_died = isinstance(error, KilledServer)
            after = f" after {job.lease.attempts + 1} attempts" if job.lease.attempts else ""
            logger.warning("Job %s failed%s: %r", job.lease.id, after, error)
            raise

    def call_for(self, request: Any, fields: Body, request_id: str | None) -> InferenceCall:
        """Check a job's arguments, and return its request."""
        return InferenceCall(self.route, self._body_of(request, fields), request_id=request_id)

    async def _without_a_job(self, request: Any, fields: Body) -> dict[str, Any]:
        body = self._body_of(request, {name: value for name, value in fields.items() if name not in JOB_OPTIONS})
        whole = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
        return await current_client()._as_a_job_would(self.route, whole)

    def apply_async(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Job:
        fields = dict(kwargs or {})
        options.update({name: fields.pop(name) for name in JOB_OPTIONS if name in fields})
        if options.pop("stream", False):
            fields["stream"] = True
        # A bad step of a chain has to fail as itself when it runs, and not fail the step that sends it.
        if fencing_job() is None:
            if args and (not isinstance(args, list | tuple) or len(args) > 1):
                raise InvalidParameters(
                    f"{self.name} takes one request, as in delay(request) or apply_async([request])"
                )
            request = args[0] if args else fields.pop("request", None)
            args, fields = [self._body_of(request, fields)], {}
            if not more and (copy := self._copier.send(args, options)) is not None:
                return copy
        job: Job = super().apply_async(args, fields, *more, **options)
        return job

    @cached_property
    def _copier(self) -> Copier:
        return Copier(self)

    def _arguments(self, item: Any, kwargs: Body) -> tuple[list[Any], Body]:
        return [self._body_of(item, kwargs)], {}

    def _body_of(self, request: Any, fields: Body) -> Body:
        body = self.route.request.body_from(request, fields, may_stream=self.route.can_stream)
        if not self.route.has_prompt(body):
            raise InvalidParameters(f"Bad request field {self.route.request.content_field!r}: the prompt is empty")
        return body


class ExtractTask(Task):
    name = TASK
    throws = (ConfigurationError,)

    async def run(self, order: dict[str, Any]) -> dict[str, Any]:
        if WorkerHandle.running is None:
            raise ConfigurationError(f"{self.name} runs as a job of a worker")
        return await WorkerHandle.running.extract(order)
