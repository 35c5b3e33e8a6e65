"""Enqueuing many jobs in one call, which is sent again if Redis does not answer it."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from forebay.errors import RedisUnreachable
from forebay.queue import calls
from forebay.queue.scripts import ScriptCall
from forebay.runtime.patience import retry_while_redis_is_down

_RESEND_WAITS = (0, 0.2, 0.2)
"""In seconds, as Celery has them for one message."""


def send_or_resend(
    backend: Any, enqueue: Callable[..., ScriptCall[list[calls.EnqueueResult]]]
) -> list[calls.EnqueueResult]:
    """Run the call that `enqueue` makes. It is told `is_resent`, since a call without an answer may have run."""

    def send(*, is_resent: bool) -> list[calls.EnqueueResult]:
        return retry_while_redis_is_down(backend.url, partial(enqueue(is_resent=is_resent).run, backend.client))

    for tries, wait in enumerate(_RESEND_WAITS):
        try:
            return send(is_resent=tries > 0)
        except RedisUnreachable:
            time.sleep(wait)
    return send(is_resent=True)
