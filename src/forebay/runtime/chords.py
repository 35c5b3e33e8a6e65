"""Chords behind the fence.

Celery's backend counts a part and sends the body in separate steps, and a crash between them loses the body.
Here the finish script counts the part, and with the last one admits a small job that sends the body.
"""

import uuid
from typing import Any

from celery.canvas import maybe_signature
from celery.exceptions import ChordError
from celery.result import ResultSet

from forebay.queue.records import ChordPart, check_name
from forebay.runtime.canvas import chords_of
from forebay.runtime.held import RunningJob, behind_the_fence, current_job
from forebay.runtime.making import follow_up_job
from forebay.runtime.patience import retry_while_redis_is_down

JOIN_TASK = "forebay.join_chord"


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
