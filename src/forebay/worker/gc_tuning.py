"""Tunes when Python's garbage collector runs. A collection stops every job, an urgent one too."""

import gc

_OBJECTS_A_JOB = 300
_BYTES_BETWEEN_COLLECTIONS = 128 * 2**20


class GcTuner:
    """Makes collections rarer. A job's objects are freed at its end, and Python would scan them several times first."""

    def __init__(self, concurrency: int) -> None:
        self._bytes = 0
        # Most of a full collection's time would go on what was imported.
        gc.freeze()
        # An app that has turned it off keeps it so.
        if threshold := gc.get_threshold()[0]:
            gc.set_threshold(max(threshold, _OBJECTS_A_JOB * concurrency))

    def count_ended(self, message_bytes: int) -> None:
        """Collect after enough bytes have ended. Python counts objects, and a few in a cycle can hold a job's
        images."""
        self._bytes += message_bytes
        if self._bytes >= _BYTES_BETWEEN_COLLECTIONS:
            self._bytes = 0
            gc.collect()
