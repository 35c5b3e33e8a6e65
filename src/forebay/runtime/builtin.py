"""The tasks `forebay.chat`, `forebay.complete` and `forebay.embed`."""

import logging
from typing import Any

from celery.exceptions import Ignore, Retry

from forebay.client.retry import Setback, wait_after
from forebay.errors import ConfigurationError, InferenceError, InvalidParameters, KilledServer
from forebay.protocol.routes import Route
from forebay.runtime.engine import Engine
from forebay.runtime.held import HeldJob, current_job, fencing_job
from forebay.runtime.job import Job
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
            body = self.route.request.body_from(request, fields)
            return await engine.dispatcher.servers.attempt(self.route, body, job.lease.deaths)
        except Setback as setback:
            raise self._after(setback, job, engine.settings.retry.waits) from None
        except InferenceError as error:
            job.ending.server_died = isinstance(error, KilledServer)
            logger.warning("Job %s failed: %r", job.lease.id, error)
            raise

    def apply_async(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Job:
        fields = dict(kwargs or {})
        options.update({name: fields.pop(name) for name in JOB_OPTIONS if name in fields})
        # A bad step of a chain has to fail as itself when it runs, and not fail the step that sends it.
        if fencing_job() is None:
            if args and (not isinstance(args, list | tuple) or len(args) > 1):
                raise InvalidParameters(
                    f"{self.name} takes one request, as in delay(request) or apply_async([request])"
                )
            args, fields = [self.route.request.body_from(args[0] if args else fields.pop("request", None), fields)], {}
        job: Job = super().apply_async(args, fields, *more, **options)
        return job

    @staticmethod
    def _after(setback: Setback, job: HeldJob, waits: tuple[float, ...]) -> Exception:
        lease = job.lease
        wait = wait_after(setback, lease.attempts, waits)
        if wait is None:
            logger.warning("Job %s failed after %d attempts: %r", lease.id, lease.attempts + 1, setback.error)
            return setback.error
        job.run_again(wait, attempt_spent=setback.spends_attempt, server_died=setback.server_died)
        signal: Exception = Retry(exc=setback.error, when=round(wait, 1)) if setback.spends_attempt else Ignore()
        return signal
