"""Backing off from a server that answers 429, or 503 for being busy."""

import asyncio
import time
from collections.abc import Callable

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 8.0
_TIMER_SECONDS = 0.01
_MOST_REMEMBERED = 10_000


class Overload:
    def __init__(self, on_resume: Callable[[], None]) -> None:
        self._on_resume = on_resume
        self._pause: asyncio.TimerHandle | None = None
        self._paused_until = 0.0
        self._next_pause = _FIRST_PAUSE_SECONDS
        self._last_waits: dict[int, float] = {}

    @property
    def is_paused(self) -> bool:
        return self._pause is not None

    @property
    def seconds_left(self) -> float:
        # A timer fires a little after its time.
        return max(self._paused_until - time.monotonic(), 0) + _TIMER_SECONDS

    def answered(self) -> None:
        self._next_pause = _FIRST_PAUSE_SECONDS

    def refused(self, request_hash: int, retry_after: float) -> float:
        """Note a refusal, and return how long this request has to wait.

        A first refusal pauses the whole server, since the next request would fare no better. A request that is refused
        again waits alone: it may be the only one, as when it is too large for a gateway's token limit.
        """
        now = time.monotonic()
        if last_wait := self._last_waits.pop(request_hash, None):
            wait = max(min(2 * last_wait, _LONGEST_PAUSE_SECONDS), retry_after)
        else:
            if self._pause is None:
                self._paused_until = now + (retry_after or self._next_pause)
                self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE_SECONDS)
                self._pause = asyncio.get_running_loop().call_later(self._paused_until - now, self._resume)
            wait = max(self._paused_until - now, retry_after, _FIRST_PAUSE_SECONDS)
        if len(self._last_waits) >= _MOST_REMEMBERED:
            del self._last_waits[next(iter(self._last_waits))]
        self._last_waits[request_hash] = wait
        return wait

    def stop(self) -> None:
        if self._pause:
            self._pause.cancel()

    def _resume(self) -> None:
        self._pause = None
        self._on_resume()
