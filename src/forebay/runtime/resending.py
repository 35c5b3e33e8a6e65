"""Enqueuing many jobs in one call, which is sent again if Redis does not answer it."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from forebay.errors import RedisUnreachable
from forebay.queue import calls
from forebay.queue.scripts import Call
from forebay.runtime.patience import patiently

_RESEND_WAITS = (0, 0.2, 0.2)
"""In seconds, as Celery has them for one message."""


def send_or_resend(backend: Any, enqueue: Callable[..., Call[list[calls.Verdict]]]) -> list[calls.Verdict]:
    """Run the call that `enqueue` makes. It is told `is_resent`, since a call without an answer may have run."""

    def send(*, is_resent: bool) -> list[calls.Verdict]:
        return patiently(backend.url, partial(enqueue(is_resent=is_resent).run, backend.client))

    for tries, wait in enumerate(_RESEND_WAITS):
        try:
            return send(is_resent=tries > 0)
        except RedisUnreachable:
            time.sleep(wait)
    return send(is_resent=True)
