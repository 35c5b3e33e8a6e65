"""Chords, errbacks and chains, made to take effect with a job's commit so that a crash neither loses nor repeats them.

Celery counts a chord's part and sends its body in two steps, and calls errbacks on the spot. Here the finish script
counts the part, and queues a small follow-up job that sends the body or calls the errbacks.
"""

import json
import uuid
from functools import partial
from typing import Any

from celery.app.task import Context
from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from celery.result import ResultSet

from forebay.celery_app.exceptions import json_fields
from forebay.errors import Evicted, InvalidJob, KilledWorker, QueueError, QueueFull
from forebay.messages.build import follow_up_job
from forebay.messages.canvas import chords_of
from forebay.messages.parse import DEPTH_HEADER, read_body
from forebay.queue.producer import KILLED_WORKER
from forebay.queue.records import ChordPart, NewJob, check_name
from forebay.task_context.job import RunningJob, behind_the_fence, current_job, on_behalf_of
from forebay.task_context.worker import retry_while_redis_is_down

JOIN_TASK = "forebay.join_chord"

ERRBACKS_TASK = "forebay.call_errbacks"


def chord_part(backend: Any, job: RunningJob, request: Any, state: str, result: Any) -> ChordPart:
    index = "+inf" if request.group_index is None else str(int(request.group_index) % 2**53)
    group = check_name("group id", request.group)
    join_id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{JOIN_TASK}:{group}"))
    join = follow_up_job(JOIN_TASK, [group, request.chord], join_id, job, request)
    join.chords = (group, *(check_name("group id", outer) for outer in chords_of(None, {"chord": request.chord})))
    return ChordPart(
        group=group,
        member=f"{request.id}:{index}",
        index=index,
        payload=backend.encode([1, request.id, state, backend.encode_result(result, state)]).encode(),
        join=join,
    )


def join_chord(task: Any, group_id: str, body: dict[str, Any]) -> None:
    signature = maybe_signature(body, app=task.app)
    with behind_the_fence():
        try:
            results = _results(task.app, group_id)
            signature.apply_async([results], parent_id=task.request.parent_id, root_id=task.request.root_id)
        except ChordError as error:
            task.backend.chord_error_from_stack(signature, error)
        except Exception as error:
            task.backend.chord_error_from_stack(signature, ChordError(f"Join error: {error!r}"))
        else:
            if job := current_job.get():
                job.commit.joined_chord = group_id


def _results(app: Any, group_id: str) -> Any:
    backend = app.backend
    # Celery saves the header only when it holds groups, whose nesting the list of parts would lose.
    if (header := app.GroupResult.restore(group_id, app=app)) is not None:
        # Every part has ended, so the results are read and not waited for: an outage must not look like a timeout.
        return _nested_results(header)
    parts = retry_while_redis_is_down(
        backend.url, lambda: backend.client.zrange(backend.get_key_for_group(group_id, ".j"), 0, -1)
    )
    if not parts:
        raise ChordError("The results of the chord's parts are gone from Redis")
    return [backend._unpack_chord_result(part, backend.decode) for part in parts]


def _nested_results(node: Any) -> Any:
    if isinstance(node, ResultSet):
        return [_nested_results(member) for member in node.results]
    if not node.ready():
        raise ChordError(f"Dependency {node.id} has no result: it was ignored or forgotten, or has expired")
    return node.maybe_throw()


def split_errbacks(backend: Any, request: Any) -> tuple[Any, Any]:
    """Return two copies of the request: one with the errbacks that Celery calls, one with those it sends as jobs."""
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


def request_of(job: RunningJob) -> Any:
    """Return what the job would have seen as `self.request`."""
    message = json.loads(job.lease.message)
    args, kwargs, canvas = read_body(message)
    delivery = {"routing_key": job.lease.queue}
    return Context(message["headers"] | canvas, id=job.lease.id, args=args, kwargs=kwargs, delivery_info=delivery)


def propagate_to_canvas(backend: Any, job: RunningJob) -> None:
    job_id = job.lease.id
    request = request_of(job)
    depth = request.get(DEPTH_HEADER)
    job.depth = depth if isinstance(depth, int) else 0
    with on_behalf_of(job):
        if job.lease.need.end_reason in ("revoked", "expired"):
            backend.mark_as_revoked(job_id, job.lease.need.end_reason, request=request)
        else:
            backend.mark_as_failure(job_id, _error_of(job_id, job.lease.need.end_reason), request=request)
    # The job's own outcome and dead letter are there already, unless someone has since forgotten them.
    job.commit.results.pop(job_id, None)
    job.commit.cause = None


def _error_of(job_id: str, end_reason: str | None) -> QueueError:
    errors: dict[str | None, QueueError] = {
        "killed": KilledWorker(KILLED_WORKER),
        "evicted": Evicted(f"Job {job_id} was sheddable, and made room in a full queue"),
        "unadmitted": QueueFull(f"The queue had no room for job {job_id}"),
    }
    return errors.get(end_reason, InvalidJob(f"The message of job {job_id} was refused"))
