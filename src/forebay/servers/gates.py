"""Gates, which grant the right to send a request. That of a client used alone is here; the queue's is in `session`."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from contextvars import Context
from typing import Protocol

from forebay import errors
from forebay.servers.call import InferenceCall
from forebay.servers.routing import Router
from forebay.settings import Settings
from forebay.telemetry.logs import ThrottledLog

_LATEST_TIMER_SECONDS = 0.02

_Key = tuple[bool, tuple[str, ...]]
_Line = OrderedDict[asyncio.Future[str], InferenceCall]


class Gate(Protocol):
    router: Router

    @property
    def is_contended(self) -> bool:
        """Whether a permit that is held may be keeping a request waiting."""

    @property
    def is_caller_urgent(self) -> bool:
        """Whether the code that is running does so for critical work."""

    def permit(self, servers: Sequence[str], call: InferenceCall | None) -> AbstractAsyncContextManager[str]:
        """Hold the right to one open request at one of `servers`, and yield which. `call` is None for a canary."""

    def take_queued_seconds(self) -> float:
        """Return how long the caller's job waited in the queue. After its first request this is 0."""

    def slot_released(self, *, for_outage: bool) -> AbstractAsyncContextManager[None]:
        """Return a context for a wait with no request open, during which a job gives up its slot."""


class LimitedGate:
    is_caller_urgent = False

    def __init__(self, settings: Settings) -> None:
        self.router = Router(settings.routing)
        self._limits = settings.limits
        self._tokens = float(self._limits.burst)
        self._filled_at = time.monotonic()
        self._lines: dict[_Key, _Line] = {}
        """The waiting requests by urgency and servers, so that those for a full model do not hold up the others."""
        self._keys: dict[asyncio.Future[str], _Key] = {}
        self._waiting: Counter[bool] = Counter()
        self._timer: asyncio.TimerHandle | None = None
        self._throttled_log = ThrottledLog()

    @asynccontextmanager
    async def permit(self, servers: Sequence[str], call: InferenceCall | None) -> AsyncIterator[str]:
        if call is None:
            yield servers[0]
            return
        # While the timer runs, those in line have first call on the next token.
        if self._timer is None and (roomy := self._with_room(servers)) and self._take_token():
            server = self.router.take(roomy, call.as_chat)
        else:
            server = await self._wait(tuple(servers), call)
        call.was_let_in = True
        try:
            yield server
        finally:
            self._release(server)

    @property
    def is_contended(self) -> bool:
        return bool(self._lines)

    def reroute(self, candidates: Callable[[InferenceCall], tuple[str, ...]]) -> None:
        """Move the waiting requests to the servers that are ready now."""
        waiting = [(grant, call, key[1]) for key, line in self._lines.items() for grant, call in line.items()]
        found: dict[tuple[object, ...], tuple[str, ...]] = {}
        self._lines, self._waiting = {}, Counter()
        for grant, call, servers in sorted(waiting, key=lambda one: one[1].made_at):
            kind = (call.route, call.model, *call.failed_at)
            if kind not in found:
                found[kind] = candidates(call)
            self._join((call.is_urgent, found[kind] or servers), grant, call)
        self._serve()

    def take_queued_seconds(self) -> float:
        return 0

    def slot_released(self, *, for_outage: bool) -> AbstractAsyncContextManager[None]:
        return nullcontext()

    async def _wait(self, servers: tuple[str, ...], call: InferenceCall) -> str:
        # One that was let in before, and is moving on from a failure, is not turned away or sent to the back.
        if not call.was_let_in:
            self._check_line(servers, call)
        grant: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._join((call.is_urgent, servers), grant, call)
        if call.was_let_in:
            self._lines[call.is_urgent, servers].move_to_end(grant, last=False)
        self._serve()
        try:
            async with asyncio.timeout(self._limits.wait_seconds):
                return await asyncio.shield(grant)
        except BaseException as error:
            if grant.done():
                self._release(grant.result())
            else:
                self._leave(grant)
            if isinstance(error, TimeoutError):
                raise self._why_it_waited(servers) from None
            raise

    def _check_line(self, servers: Sequence[str], call: InferenceCall) -> None:
        most = self._limits.max_waiting
        if self._waiting[call.is_urgent] < most:
            return
        self._throttled_log.warn("The client turns requests away, since limits.max_waiting is reached")
        if not most and not self._with_room(servers):
            raise errors.ConcurrencyExceeded("Every connection is in use, and limits.max_waiting is 0")
        raise errors.WaitQueueFull(f"{most:,} requests wait in the client already, which is limits.max_waiting")

    def _why_it_waited(self, servers: Sequence[str]) -> errors.InferenceError:
        within = f"within limits.wait_seconds, {self._limits.wait_seconds:g} s"
        if self._with_room(servers):
            return errors.RateLimitError(f"limits.requests_per_second left no turn {within}")
        return errors.ConnectionPoolExhausted(f"No connection came free {within}")

    def _release(self, server: str) -> None:
        self.router.release(server)
        if self._lines:
            self._serve()

    def _serve(self) -> None:
        while self._timer is None and (keys := [key for key in self._lines if self._with_room(key[1])]):
            if not self._take_token():
                wait = (1 - self._tokens) / (self._limits.requests_per_second or 1)
                self._timer = asyncio.get_running_loop().call_later(wait, self._on_token, context=Context())
                return
            key = min(keys, key=lambda key: (not key[0], next(iter(self._lines[key].values())).made_at))
            grant, call = next(iter(self._lines[key].items()))
            self._leave(grant)
            grant.set_result(self.router.take(self._with_room(key[1]), call.as_chat))

    def _on_token(self) -> None:
        self._timer = None
        self._fill(is_in_demand=True)
        self._serve()

    def _join(self, key: _Key, grant: asyncio.Future[str], call: InferenceCall) -> None:
        self._lines.setdefault(key, OrderedDict())[grant] = call
        self._keys[grant] = key
        self._waiting[key[0]] += 1

    def _leave(self, grant: asyncio.Future[str]) -> None:
        key = self._keys.pop(grant)
        del self._lines[key][grant]
        self._waiting[key[0]] -= 1
        if not self._lines[key]:
            del self._lines[key]

    def _with_room(self, servers: Sequence[str]) -> Sequence[str]:
        most = self._limits.max_connections
        return [server for server in servers if self.router.open[server] < most] if most else servers

    def _take_token(self) -> bool:
        if not self._limits.requests_per_second:
            return True
        if self._tokens <= self._limits.burst or not self._lines:
            self._fill()
        if self._tokens < 1:
            return False
        self._tokens -= 1
        return True

    def _fill(self, *, is_in_demand: bool = False) -> None:
        """Add the tokens that have accrued. Timers fire late, so waiting requests get a little over the burst."""
        now, rate = time.monotonic(), self._limits.requests_per_second or 0
        most = self._limits.burst + (min(rate * _LATEST_TIMER_SECONDS, self._waiting.total()) if is_in_demand else 0)
        self._tokens = min(self._tokens + (now - self._filled_at) * rate, most)
        self._filled_at = now
