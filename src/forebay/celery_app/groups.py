"""Sending the jobs of a group or a chord together, so that all are accepted or none is."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from forebay.celery_app.bulk import send_or_resend
from forebay.messages.parse import EnqueueSettings
from forebay.queue import producer
from forebay.queue.records import NewJob
from forebay.queue.scripts import in_batches
from forebay.task_context.job import current_job, fencing_job

_JOBS_A_CALL, _BYTES_A_CALL = 5000, 64 * 2**20
"""Redis does nothing else during a call, so a larger group is sent in parts once it is known to fit."""

group_members: ContextVar[list[NewJob] | None] = ContextVar("forebay_group_members", default=None)
"""While this is set, the transport puts the jobs of groups in the list instead of sending them."""


@contextmanager
def sent_together(app: Any) -> Iterator[None]:
    """Hold back the members that the block sends, and send them at its end unless it raises."""
    if group_members.get() is not None:
        yield
        return
    jobs: list[NewJob] = []
    token = group_members.set(jobs)
    try:
        yield
    finally:
        group_members.reset(token)
    if sender := fencing_job():
        for job in jobs if not sender.is_closed else ():
            sender.send_with_commit(job)
        return
    if any(job.chords for job in jobs):
        _name_together(jobs)
    capacity, is_in_a_job = EnqueueSettings.of(app.settings).capacity, current_job.get() is not None
    for number, part in enumerate(in_batches(jobs, lambda job: len(job.message), _BYTES_A_CALL, _JOBS_A_CALL)):
        whole = () if number else jobs
        enqueue = partial(producer.enqueue, part, capacity=capacity, whole=whole, is_exempt=is_in_a_job or not whole)
        for verdict in send_or_resend(app.backend, enqueue):
            if isinstance(verdict, Exception):
                raise verdict


def _name_together(jobs: Sequence[NewJob]) -> None:
    """Name a chord's parts after the whole chord, so that a parent that runs again reuses all of them or none."""
    whole = hashlib.sha256(" ".join(job.origin.name for job in jobs if job.origin).encode()).hexdigest()[:16]
    for job in jobs:
        job.origin = job.origin and job.origin._replace(name=f"{job.origin.name}:{whole}")
