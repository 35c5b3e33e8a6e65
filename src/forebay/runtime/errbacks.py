"""Errbacks behind the fence.

Celery calls an errback that takes (request, exc, traceback) on the spot, so a worker that has lost the job would
call it too. Here the failure admits a small job that calls them.
"""

import uuid
from functools import partial
from typing import Any

from celery.app.task import Context

from forebay.queue.records import NewJob
from forebay.runtime.exceptions import json_fields
from forebay.runtime.held import RunningJob, behind_the_fence
from forebay.runtime.making import follow_up_job

ERRBACKS_TASK = "forebay.call_errbacks"


def split_errbacks(backend: Any, request: Any) -> tuple[Any, Any]:
    """The request twice: with the errbacks that Celery would call, and with those that it sends as jobs."""
    called, sent = Context(vars(request), errbacks=[]), Context(vars(request), errbacks=[])
    for errback in request.errbacks:
        signature = backend.app.signature(errback)
        is_known = signature.task in backend.app.tasks and hasattr(signature.type, "__header__")
        is_called = is_known and not isinstance(signature.type.__header__, partial)
        (called if is_called and backend._errback_arity_greater(signature, 1) else sent).errbacks.append(errback)
    return called, sent


def errbacks_job(backend: Any, job: RunningJob, request: Any, error: BaseException, traceback: Any) -> NewJob:
    args = [json_fields(vars(request)), backend.prepare_exception(error), traceback and str(traceback)]
    return follow_up_job(ERRBACKS_TASK, args, str(uuid.uuid4()), job, request)


def call_errbacks(task: Any, request: dict[str, Any], error: dict[str, Any], traceback: str | None) -> None:
    with behind_the_fence():
        task.backend.call_errbacks_now(Context(request), task.backend.exception_to_python(error), traceback)
