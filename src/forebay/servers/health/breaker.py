"""One server's circuit breaker.

pybreaker's own entry points do not suit asyncio: they hold a lock across the call, or let every caller through
when half open. So requests run outside it, and only their outcomes are replayed through `call()`.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context

import pybreaker

from forebay.settings import BreakerSettings

logger = logging.getLogger(__name__)

_EARLY_PROBE_SECONDS = 1


class _Failure(Exception):
    pass


def _replay(succeeded: bool) -> None:
    if not succeeded:
        raise _Failure


class Breaker(pybreaker.CircuitBreakerListener):
    """While it is closed requests go through. Otherwise only `probe` reaches the server, on a timer."""

    def __init__(
        self, url: str, settings: BreakerSettings, probe: Callable[[], Awaitable[bool]], on_change: Callable[[], None]
    ) -> None:
        self._url = url
        self._probe = probe
        self._on_change = on_change
        self._breaker = pybreaker.CircuitBreaker(
            fail_max=settings.failures,
            reset_timeout=settings.reset_seconds,
            success_threshold=settings.successes,
            listeners=[self],
        )
        self._recovery: asyncio.Task[None] | None = None
        self._is_hurried = asyncio.Event()
        self.is_closed = True
        self.epoch = 0
        """This rises at each change of state. An outcome from an earlier epoch says nothing about the present one."""

    @property
    def state(self) -> str:
        return self._breaker.current_state

    @property
    def state_number(self) -> int:
        return (pybreaker.STATE_CLOSED, pybreaker.STATE_HALF_OPEN, pybreaker.STATE_OPEN).index(self.state)

    def record(self, epoch: int, *, succeeded: bool) -> None:
        """Count the outcome of a request that was sent in `epoch`."""
        if epoch == self.epoch and self.is_closed and (not succeeded or self._breaker.fail_counter):
            self._count(succeeded)

    def hurry(self) -> None:
        """Probe now instead of waiting out the reset time, though not within a second of opening."""
        self._is_hurried.set()

    def open(self) -> None:
        """Open without waiting for more failures."""
        if self.is_closed:
            self._breaker.open()

    def close(self) -> None:
        """Close without waiting for the probes."""
        self.stop()
        self._breaker.close()

    def stop(self) -> None:
        if self._recovery:
            self._recovery.cancel()

    def state_change(
        self,
        cb: pybreaker.CircuitBreaker,
        old_state: pybreaker.CircuitBreakerState | None,
        new_state: pybreaker.CircuitBreakerState,
    ) -> None:
        was_closed, self.is_closed = self.is_closed, new_state.name == pybreaker.STATE_CLOSED
        self.epoch += 1
        if was_closed:
            logger.warning("Circuit breaker OPENED - inference server unhealthy (%s)", self._url)
            self._recovery = asyncio.create_task(self._recover(), context=Context())
        elif self.is_closed:
            logger.warning("Circuit breaker CLOSED - inference server recovered (%s)", self._url)
        self._on_change()

    def _count(self, succeeded: bool) -> None:
        with suppress(_Failure, pybreaker.CircuitBreakerError):
            self._breaker.call(_replay, succeeded)

    async def _recover(self) -> None:
        while not self.is_closed:
            await self._rest()
            self._breaker.half_open()
            while self._breaker.current_state == pybreaker.STATE_HALF_OPEN:
                self._count(await self._try_probe())

    async def _try_probe(self) -> bool:
        try:
            return await self._probe()
        except Exception:
            # Nothing else would ever close the breaker.
            logger.critical("The probe of %s crashed", self._url, exc_info=True)
            return False

    async def _rest(self) -> None:
        self._is_hurried.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(self._breaker.reset_timeout):
                await asyncio.sleep(_EARLY_PROBE_SECONDS)
                await self._is_hurried.wait()
