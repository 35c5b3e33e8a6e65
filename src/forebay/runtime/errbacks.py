"""Errbacks behind the fence.

Celery calls an errback that takes (request, exc, traceback) on the spot, so a worker that has lost the job would
call it too. Here the failure admits a small job that calls them.
"""

import uuid
from typing import Any

from celery.app.task import Context

from forebay.queue.records import NewJob
from forebay.runtime.exceptions import json_fields
from forebay.runtime.held import HeldJob, behind_the_fence
from forebay.runtime.messages import follow_up

ERRBACKS_TASK = "forebay.call_errbacks"


def errbacks_job(backend: Any, job: HeldJob, request: Any, error: BaseException, traceback: Any) -> NewJob:
    args = [json_fields(vars(request)), backend.prepare_exception(error), traceback and str(traceback)]
    return follow_up(ERRBACKS_TASK, args, str(uuid.uuid4()), job, request)


def call_errbacks(task: Any, request: dict[str, Any], error: dict[str, Any], traceback: str | None) -> None:
    with behind_the_fence():
        task.backend.call_errbacks_now(Context(request), task.backend.exception_to_python(error), traceback)
