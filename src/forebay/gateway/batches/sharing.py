"""How the batches of one gateway share its memory and its threads, so that none waits for a place."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

from forebay.batch.feeder import WINDOW_BYTES, WINDOW_ROWS, Pacing
from forebay.gateway.batches.lease import BatchLease
from forebay.gateway.files.records import BatchState
from forebay.gateway.files.store import READ_BYTES

T = TypeVar("T")

_LEAST_ROWS = 16
_LEAST_READ_BYTES = 32 * 2**10
_FEW_BATCHES = 16
_AHEAD_SECONDS = 10
"""A batch that moves may have this long's worth of rows in Redis."""
_SMALL_FILE_BYTES = 2**20
_WRITES_A_SECOND = 200
"""With more batches than this, each writes its results less often than once a second."""


class Shares:
    """What the batches of one gateway have in common."""

    def __init__(self, threads: int) -> None:
        self.batches = 0
        self._short = ThreadPoolExecutor(threads, "forebay-rows")
        self._long = ThreadPoolExecutor(threads, "forebay-files")
        self._turns: WeakValueDictionary[tuple[str, int], asyncio.Lock] = WeakValueDictionary()

    def read_bytes(self) -> int:
        """Return how much of its input a batch may read ahead."""
        return max(READ_BYTES * _FEW_BATCHES // max(self.batches, _FEW_BATCHES), _LEAST_READ_BYTES)

    def may_rest(self, state: BatchState) -> bool:
        """Return whether a batch should give up its window. That is if it is held among many, and no job is out."""
        return self.batches > _FEW_BATCHES and state.is_held and state.jobs == state.queued

    async def run_short(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._short, work)

    async def run_long(self, tenant: str, file_bytes: int, work: Callable[[], T]) -> T:
        """Do work on a whole file. It waits only behind its own tenant's files of about the same size."""
        if file_bytes < _SMALL_FILE_BYTES:
            return await self.run_short(work)
        async with self._turns.setdefault((tenant, file_bytes.bit_length() // 4), asyncio.Lock()):
            return await asyncio.get_running_loop().run_in_executor(self._long, work)


class SharedPacing(Pacing):
    """Gives a batch its part of one window, and more as its rows move. So memory follows the servers' speed."""

    def __init__(self, lease: BatchLease, shares: Shares) -> None:
        super().__init__()
        self._lease = lease
        self._shares = shares
        self._marks = deque([(time.monotonic(), lease.state.ended)])

    @property
    def rest_seconds(self) -> float:
        return max(self._shares.batches / _WRITES_A_SECOND, 1)

    def note_progress(self) -> None:
        now = time.monotonic()
        self._marks.append((now, self._lease.state.ended))
        while self._marks[0][0] < now - _AHEAD_SECONDS:
            self._marks.popleft()

    def has_room(self, rows: int, size: int) -> bool:
        state, batches = self._lease.state, max(self._shares.batches, 1)
        if not rows or state.is_held or not super().has_room(rows, size):
            return not rows
        running, lately_ended = state.jobs - state.queued - state.delayed, state.ended - self._marks[0][1]
        is_within_part = rows < max(WINDOW_ROWS // batches, _LEAST_ROWS) and size < WINDOW_BYTES // batches
        # Rows that wait for a retry must not keep the others out.
        return is_within_part or rows < 3 * running + lately_ended + state.delayed

    def may_have_lost_rows(self) -> bool:
        return not self._lease.state.jobs

    async def run_blocking(self, work: Callable[[], T]) -> T:
        return await self._shares.run_short(work)
