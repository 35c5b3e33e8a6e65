"""The tasks `forebay.chat`, `forebay.complete` and `forebay.embed`."""

import logging
import time
from typing import Any

from celery.exceptions import Ignore, Retry

from forebay.admission.sizes import has_prompt
from forebay.client.order import Order
from forebay.client.retry import Setback, wait_after
from forebay.errors import ConfigurationError, InferenceError, InvalidParameters, KilledServer
from forebay.protocol.requests import Body, as_stream
from forebay.protocol.routes import EMBED, Route
from forebay.runtime.engine import Engine
from forebay.runtime.held import HeldJob, current_job, fencing_job
from forebay.runtime.job import Job
from forebay.runtime.pieces import PieceWriter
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
            return await _Run(engine, job, self.route, self._body_of(request, fields)).answer()
        except Setback as setback:
            raise self._after(setback, job, engine.settings.retry.waits) from None
        except InferenceError as error:
            job.ending.server_died = isinstance(error, KilledServer)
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

    @staticmethod
    def _after(setback: Setback, job: HeldJob, waits: tuple[float, ...]) -> Exception:
        lease = job.lease
        wait = wait_after(setback, lease.attempts, waits) or 0
        job.run_again(wait, attempt_spent=setback.spends_attempt, server_died=setback.server_died)
        signal: Exception = Retry(exc=setback.error, when=round(wait, 1)) if setback.spends_attempt else Ignore()
        return signal


class _Run:
    """One run of a job. It raises a Setback only if the job is to wait in Redis."""

    def __init__(self, engine: Engine, job: HeldJob, route: Route, body: Body) -> None:
        self._servers = engine.dispatcher.servers
        self._recorder = engine.caller.recorder
        self._waits = engine.settings.retry.waits
        self._job = job
        self._writer = PieceWriter(job.lease, engine.dispatcher.add_piece) if body.get("stream") else None
        self._order = Order(
            route,
            as_stream(body) if self._writer else body,
            self._writer,
            may_restart=True,
            deaths=job.lease.deaths,
            made_at=time.monotonic() - job.lease.waited_seconds,
        )

    async def answer(self) -> dict[str, Any]:
        work = self._attempts
        answer = await (self._recorder.record(self._order, work) if self._recorder else work(self._order))
        return self._writer.finish() if self._writer else answer

    async def _attempts(self, order: Order) -> dict[str, Any]:
        lease = self._job.lease
        while True:
            try:
                return await self._servers.attempt(order)
            except Setback as setback:
                if not setback.spends_attempt:
                    raise
                if wait_after(setback, lease.attempts, self._waits) is None:
                    raise setback.error from None
                # The waits are for a server to recover, and another one needs none. A second answer needs a new run.
                if order.first_chunk_at or not self._servers.has_another_for(order):
                    raise
                lease.attempts += 1
                self._job.ending.moves += 1
