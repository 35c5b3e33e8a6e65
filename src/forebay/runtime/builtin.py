"""The tasks `forebay.chat`, `forebay.complete` and `forebay.embed`."""

import logging
import time
from typing import Any

from celery.exceptions import Ignore, Retry

from forebay.admission.sizes import has_prompt
from forebay.client.attempts import Postponed, WaitPolicy
from forebay.client.judging import checked_reply
from forebay.client.order import InferenceCall
from forebay.errors import ConfigurationError, InferenceError, InvalidParameters, KilledServer
from forebay.protocol.answers import check_for_any_client
from forebay.protocol.requests import Body, as_stream
from forebay.protocol.routes import EMBED, Route
from forebay.runtime.engine import Engine
from forebay.runtime.held import RunningJob, current_job, fencing_job
from forebay.runtime.job import Job
from forebay.runtime.messages import VERBATIM_HEADER
from forebay.runtime.pieces import SegmentWriter
from forebay.runtime.task import JOB_OPTIONS, Task

logger = logging.getLogger(__name__)


class InferenceTask(Task):
    """One request. It has no side effects, so between attempts it waits in Redis and not in a worker."""

    route: Route
    throws = (InferenceError,)

    async def run(self, request: Any = None, **fields: Any) -> dict[str, Any]:
        engine, job = Engine.running, current_job.get()
        if engine is None or job is None or job.name != self.name:
            raise ConfigurationError(
                f"{self.name} runs as a job: use delay() or submit(). Inside a task, call current_client()."
            )
        try:
            is_verbatim = bool(self.request.get(VERBATIM_HEADER))
            return await answer_job(engine, job, self.route, self._body_of(request, fields), is_verbatim=is_verbatim)
        except Postponed as postponed:
            retryable, seconds = postponed.retryable, postponed.seconds
            job.run_again(seconds, attempt_spent=retryable.spends_attempt, server_died=retryable.server_died)
            raise (
                Retry(exc=retryable.error, when=round(seconds, 1)) if retryable.spends_attempt else Ignore()
            ) from None
        except InferenceError as error:
            job.commit.server_died = isinstance(error, KilledServer)
            after = f" after {job.lease.attempts + 1} attempts" if job.lease.attempts else ""
            logger.warning("Job %s failed%s: %r", job.lease.id, after, error)
            raise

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
        job: Job = super().apply_async(args, fields, *more, **options)
        return job

    def _arguments(self, item: Any, kwargs: Body) -> tuple[list[Any], Body]:
        return [self._body_of(item, kwargs)], {}

    def _body_of(self, request: Any, fields: Body) -> Body:
        body = self.route.request.body_from(request, fields, may_stream=self.route is not EMBED)
        if not has_prompt(body):
            raise InvalidParameters(f"Bad request field {self.route.request.content_field!r}: the prompt is empty")
        return body


async def answer_job(engine: Engine, job: RunningJob, route: Route, body: Body, *, is_verbatim: bool) -> dict[str, Any]:
    lease = job.lease
    writer = SegmentWriter(lease, engine.dispatcher.add_segment) if body.get("stream") else None
    call = InferenceCall(
        route,
        as_stream(body) if writer else body,
        writer,
        may_restart=True,
        attempts=lease.attempts,
        deaths=lease.deaths,
        made_at=time.monotonic() - lease.waited_seconds,
    )
    try:
        answer = await engine.retrier.call(call, WaitPolicy.WAIT_IN_REDIS)
    finally:
        job.commit.moves, lease.attempts = call.attempts - lease.attempts, call.attempts
    reply = writer.finish() if writer else answer
    if not is_verbatim:
        return await checked_reply(call, reply)
    check_for_any_client(route, body, reply)
    return reply
