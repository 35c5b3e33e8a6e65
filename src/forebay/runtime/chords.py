"""Chords behind the fence.

Celery's backend counts a part and sends the body in separate steps, and a crash between them loses the body.
Here the finish script counts the part, and with the last one admits a small job that sends the body.
"""

import uuid
from typing import Any

from celery.canvas import maybe_signature
from celery.exceptions import ChordError, Reject

from forebay.errors import RedisUnreachable
from forebay.queue.connection import TROUBLE
from forebay.queue.records import ChordPart, Lease
from forebay.runtime.held import behind_the_fence
from forebay.runtime.messages import make_job

JOIN_TASK = "forebay.join_chord"


def chord_part(backend: Any, lease: Lease, request: Any, state: str, result: Any) -> ChordPart:
    index = "+inf" if request.group_index is None else str(int(request.group_index))
    join = make_job(
        JOIN_TASK,
        [request.group, request.chord],
        job_id=str(uuid.uuid5(uuid.NAMESPACE_OID, f"{JOIN_TASK}:{request.group}")),
        queue=lease.queue,
        lane=lease.lane,
        tenant=lease.tenant,
        root_id=request.root_id,
        parent_id=request.id,
    )
    return ChordPart(
        key=backend.get_key_for_group(request.group).decode(),
        member=f"{request.id}:{index}",
        index=index,
        payload=backend.encode([1, request.id, state, backend.encode_result(result, state)]).encode(),
        ttl=int(backend.chord_expires or 0),
        join=join,
    )


def join_chord(task: Any, group_id: str, body: dict[str, Any]) -> None:
    signature = maybe_signature(body, app=task.app)
    with behind_the_fence():
        try:
            results = _results(task.app, group_id)
            signature.apply_async([results], parent_id=task.request.parent_id, root_id=task.request.root_id)
        except (RedisUnreachable, *TROUBLE) as error:
            raise Reject(error, requeue=True) from None
        except ChordError as error:
            task.backend.chord_error_from_stack(signature, error)
        except Exception as error:
            task.backend.chord_error_from_stack(signature, ChordError(f"Join error: {error!r}"))


def _results(app: Any, group_id: str) -> Any:
    backend = app.backend
    # Celery saves the header only when it holds groups, whose nesting the list of parts would lose.
    if (header := app.GroupResult.restore(group_id, app=app)) is not None:
        try:
            return header.join_native(timeout=app.conf.result_chord_join_timeout, disable_sync_subtasks=False)
        except OSError as error:
            # A part's own failure, which must not be taken for trouble with Redis.
            raise ChordError(f"Join error: {error!r}") from error
    parts = backend.client.zrange(backend.get_key_for_group(group_id, ".j"), 0, -1)
    return [backend._unpack_chord_result(part, backend.decode) for part in parts]
