"""A call to Redis that a job makes. An outage of Redis must not become the job's failure."""

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from celery.exceptions import Reject

from forebay.errors import RedisUnreachable
from forebay.queue.connection import RECONNECT_SECONDS, translated_errors
from forebay.runtime.engine import Engine
from forebay.runtime.held import current_job
from forebay.runtime.thread_run import shielded

T = TypeVar("T")


def retry_while_redis_is_down(url: str, call: Callable[[], T]) -> T:
    """In a job's thread, try until Redis answers. On a thread that all jobs share, have the job run again instead.

    Outside a job this only translates the errors. `call` has to be safe to repeat.
    """
    job = current_job.get()
    while True:
        try:
            with shielded(), translated_errors(url):
                return call()
        except RedisUnreachable as error:
            if job is None or job.is_closed:
                raise
            if threading.current_thread() is threading.main_thread() or (
                Engine.running and Engine.running.is_on_job_loop
            ):
                job.run_again(RECONNECT_SECONDS)
                raise Reject(error, requeue=True) from None
        time.sleep(RECONNECT_SECONDS)
