"""Tells a session when it has something to take to Redis."""

import asyncio
import time

_SHARE_OF_THE_WORK = 0.01
_LONGEST_GAP_SECONDS = 0.025


class News(asyncio.Event):
    """An event that finished work may set a little late, so that more of it shares one call to Redis."""

    def __init__(self) -> None:
        super().__init__()
        self._cleared_at = self._due_at = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def clear(self) -> None:
        super().clear()
        self._cleared_at = time.monotonic()
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def set_after_work(self, seconds: float) -> None:
        """Set it once a hundredth of the work's time has passed since the last call, which it mostly has."""
        due_at = self._cleared_at + min(seconds * _SHARE_OF_THE_WORK, _LONGEST_GAP_SECONDS)
        if self.is_set() or (self._timer and self._due_at <= due_at):
            return
        if (wait := due_at - time.monotonic()) <= 0:
            self.set()
            return
        if self._timer:
            self._timer.cancel()
        self._timer, self._due_at = asyncio.get_running_loop().call_later(wait, self.set), due_at
