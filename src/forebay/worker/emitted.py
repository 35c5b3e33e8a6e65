"""Gathers what tasks emit into the segments of their jobs' streams."""

from collections.abc import Callable

from forebay.queue.records import StreamSegment
from forebay.task_context.job import RunningJob


class EmittedChunks:
    """Makes one segment of all that a job emits between two calls to Redis. It belongs to the job loop."""

    def __init__(self, send: Callable[[StreamSegment], None]) -> None:
        self._send = send
        self._unsent: dict[RunningJob, list[bytes]] = {}

    def __bool__(self) -> bool:
        return bool(self._unsent)

    def add(self, job: RunningJob, event: bytes) -> None:
        if not job.is_closed:
            self._unsent.setdefault(job, []).append(event)

    def flush(self) -> None:
        for job in list(self._unsent):
            self._flush(job)

    def end(self, job: RunningJob) -> None:
        """Send the job's last chunks. Only the stream of a run that has succeeded is marked as whole."""
        self._flush(job)
        if job.segments and job.outcome == "success" and not job.will_run_again:
            self._add_segment(job, b"")

    def _flush(self, job: RunningJob) -> None:
        if events := self._unsent.pop(job, None):
            self._add_segment(job, b"[%b]" % b",".join(events))

    def _add_segment(self, job: RunningJob, payload: bytes) -> None:
        self._send(StreamSegment(job.lease, job.segments, payload))
        job.segments += 1
