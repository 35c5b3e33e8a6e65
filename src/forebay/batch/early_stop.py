"""Stopping a batch whose first rows all fail for one cause, such as a mistyped model, with none of them recorded."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from forebay.batch.items import Outcome, WorkItem
from forebay.batch.journal import Journal, Result
from forebay.queue.records import NewJob

TRIAL_ROWS = 20
_MOST_HELD = 5000


class EarlyStop:
    """Stands between a feeder and a journal, and holds failures back until it is known that the batch can work.

    The first rows are those of the input, and not the first to end: a refusal comes back sooner than any answer.
    """

    def __init__(self, journal: Journal, on_recorded: Callable[[Sequence[Result]], None], *, is_on: bool) -> None:
        self.noun = journal.noun
        self._journal, self._on_recorded, self.is_open = journal, on_recorded, is_on
        self._held: list[Result] = []
        self._unended = TRIAL_ROWS
        self.failures: list[Result] = []
        """The failures among the first rows."""
        self.has_failed = asyncio.Event()
        self.job_ids: list[str] = []
        """The ids of all jobs that were sent before it was decided."""

    def watch(self, work: Iterator[WorkItem | Result]) -> Iterator[WorkItem | Result]:
        sent = 0
        for item in work:
            if isinstance(item, dict) or not self.is_open:
                yield item
            else:
                sent += 1
                yield _WatchedItem(item, self, is_first=sent <= TRIAL_ROWS)

    def append(self, results: Sequence[Result]) -> None:
        if self.has_failed.is_set():
            # An answer that comes this late is kept all the same.
            self._record([result for result in results if not result["error"]])
        else:
            self._held += results
            self.is_open &= len(self._held) <= _MOST_HELD and all(result["error"] for result in results)
            if not self.is_open:
                self.close()

    def close(self) -> None:
        """Record what was held back, and from now on every result."""
        results, self._held, self.is_open = self._held, [], False
        self.job_ids.clear()
        self._record(results)

    def _record(self, results: Sequence[Result]) -> None:
        if results:
            self._journal.append(results)
            self._on_recorded(results)

    def note_job(self, job_id: str) -> None:
        if self.is_open:
            self.job_ids.append(job_id)

    def note_end(self, result: Result, *, is_first: bool) -> None:
        if not self.is_open or self.has_failed.is_set():
            return
        if not result["error"]:
            self.is_open = False
        elif is_first:
            self._unended -= 1
            if result["error"]["code"] not in self._journal.own_faults:
                self.failures.append(result)
            if not self._unended:
                codes = {failure["error"]["code"] for failure in self.failures}
                if len(codes) == 1 and 2 * len(self.failures) > TRIAL_ROWS:
                    self.has_failed.set()
                else:
                    self.is_open = False


@dataclass(frozen=True, slots=True)
class _WatchedItem:
    item: WorkItem
    trial: EarlyStop
    is_first: bool
    is_repeat: bool = False

    @property
    def name(self) -> str:
        return self.item.name

    @property
    def job_id(self) -> str:
        return self.item.job_id

    def job(self) -> NewJob:
        job = self.item.job()
        # Or it would wait behind thousands of rows that may all be in vain.
        job.goes_first = self.is_first and self.is_repeat and self.trial.is_open
        self.trial.note_job(job.id)
        return job

    def end(self, outcome: Outcome) -> Result | WorkItem:
        ended = self.item.end(outcome)
        if not isinstance(ended, dict):
            return replace(self, item=ended, is_repeat=True)
        self.trial.note_end(ended, is_first=self.is_first)
        return ended
