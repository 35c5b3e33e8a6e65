"""One inference server: sending it a request, and judging whose fault a failure was."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from typing import Any

from forebay import errors
from forebay.client.breaker import Breaker
from forebay.client.canary import Canary, Target, Verdict
from forebay.client.catalog import Catalog
from forebay.client.discovery import discover
from forebay.client.gate import Gate
from forebay.client.http import Http
from forebay.client.retry import Setback, parse_retry_after
from forebay.client.shared_check import SharedCheck
from forebay.protocol.replies import error_from_reply
from forebay.settings import Settings

logger = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 8.0


class Failure(Exception):
    """A request failed, and it is not yet known whether the request or the server is to blame."""

    def __init__(self, error: errors.InferenceError, target: Target, epoch: int, illnesses: int) -> None:
        super().__init__(error)
        self.error = error
        self.target = target
        self.epoch = epoch
        self.illnesses = illnesses
        self.retry_after = 0.0


class Server:
    def __init__(self, url: str, http: Http, gate: Gate, settings: Settings, on_change: Callable[[], None]) -> None:
        self.url = url
        self.catalog: Catalog | None = None
        self.problem: errors.InferenceError | None = None
        """Why the last discovery failed, if it did."""
        self.breaker = Breaker(url, settings.breaker, self._probe, on_change)
        self._http = http
        self._gate = gate
        self._timeout = settings.request_timeout_seconds
        self._on_change = on_change
        self._canary = Canary(http, url, self._timeout)
        self._canary_check = SharedCheck(self._fly_canary)
        self._discovery = SharedCheck(self._discover)
        self._last_answered: Target | None = None
        self._last_failed: Target | None = None
        self._illnesses = 0
        self._pause: asyncio.TimerHandle | None = None
        self._paused_until = 0.0
        self._next_pause = _FIRST_PAUSE_SECONDS

    @property
    def is_well(self) -> bool:
        return self.catalog is not None and self.breaker.is_closed

    @property
    def is_ready(self) -> bool:
        return self.is_well and self._pause is None

    async def refresh(self) -> bool:
        """Ask again what the server offers, and say whether it answered."""
        return await self._discovery.result()

    async def post(self, target: Target, content: bytes) -> dict[str, Any]:
        """Send one request. A Failure is for `judge`, which is called once the permit is released."""
        epoch, illnesses = self.breaker.epoch, self._illnesses
        try:
            reply = await self._http.send(self.url, target.route.path, content, self._timeout)
        except errors.InferenceError as error:
            raise Failure(error, target, epoch, illnesses) from None

        retry_after = None
        if reply.status_code != 200:
            retry_after = reply.headers.get("retry-after")
            problem = error_from_reply(reply.status_code, reply.content, has_retry_after=retry_after is not None)
        elif (body := _decode(reply.content)) is None:
            problem = errors.ResponseError(f"The reply from {self.url} is not an answer in JSON", 200)
        else:
            self._canary.answers += 1
            self._last_answered = target
            self._next_pause = _FIRST_PAUSE_SECONDS
            self.breaker.record(epoch, succeeded=True)
            return body
        failure = Failure(problem, target, epoch, illnesses)
        failure.retry_after = parse_retry_after(retry_after)
        raise failure

    async def judge(self, failure: Failure) -> Exception:
        """The error itself if it is final, or else a Setback that says whether an attempt is spent."""
        error = failure.error
        if isinstance(error, errors.ServerOverloaded):
            return Setback(error, spends_attempt=False, retry_after=self._back_off(failure.retry_after))
        if isinstance(error, errors.InvalidModel | errors.Unauthorized):
            # A proxy with no server behind it answers 404, and so does a server that came back with another model.
            if not await self.refresh():
                return self._blame_server(failure)
            if self.catalog and not self.catalog.offers(failure.target.model):
                return Setback(error, spends_attempt=False)
        if not error.retryable:
            return error
        if isinstance(error, errors.ServerUnreachable) or failure.epoch != self.breaker.epoch:
            return self._blame_server(failure)

        self._last_failed = failure.target
        verdict = await self._canary_check.result()
        if verdict is Verdict.ILL:
            return self._blame_server(failure)
        # A request that was out while the server was ill is not to blame, though the server has recovered since.
        is_own_fault = verdict is Verdict.WELL and failure.illnesses == self._illnesses
        pause = self._back_off(0) if verdict is Verdict.BUSY else 0
        return Setback(error, spends_attempt=is_own_fault, retry_after=max(failure.retry_after, pause))

    def stop(self) -> None:
        self.breaker.stop()
        self._canary_check.cancel()
        self._discovery.cancel()
        if self._pause:
            self._pause.cancel()

    def _blame_server(self, failure: Failure) -> Setback:
        if failure.epoch == self.breaker.epoch:
            self._illnesses += 1
        self.breaker.record(failure.epoch, succeeded=False)
        return Setback(failure.error, spends_attempt=False)

    def _back_off(self, retry_after: float) -> float:
        """Send nothing new for a while: the next job would be turned away as this one was."""
        now = time.monotonic()
        if self._pause is None:
            self._paused_until = now + (retry_after or self._next_pause)
            self._next_pause = min(self._next_pause * 2, _LONGEST_PAUSE_SECONDS)
            self._pause = asyncio.get_running_loop().call_later(self._paused_until - now, self._resume)
        return max(self._paused_until - now, retry_after)

    def _resume(self) -> None:
        self._pause = None
        self._on_change()

    async def _discover(self) -> bool:
        try:
            catalog = await discover(self._http, self.url)
        except errors.InferenceError as error:
            self.problem = error
            return False
        self.problem = None
        if catalog != self.catalog:
            self.catalog = catalog
            logger.info("Inference server at %s offers %s", self.url, ", ".join(catalog.models or ["any model"]))
            self._on_change()
        return True

    async def _probe(self) -> bool:
        return await self.refresh() and await self._canary_check.result() is not Verdict.ILL

    async def _fly_canary(self) -> Verdict:
        async with self._gate.permit([self.url], for_canary=True):
            verdict = await self._canary.fly(self._canary_targets())
        if verdict is Verdict.WELL:
            self.breaker.record(self.breaker.epoch, succeeded=True)
        return verdict

    def _canary_targets(self) -> list[Target]:
        """What last worked comes first, so that one broken model or adapter does not condemn its server."""
        assert self.catalog is not None
        catalog = self.catalog
        used = [
            Target(target.route, catalog.base_of(target.model))
            for target in (self._last_answered, self._last_failed)
            if target and target.route in catalog.routes and catalog.offers(target.model)
        ]
        models = [target.model for target in used] or list((catalog.models or {}).values())
        return list(dict.fromkeys([*used, *(Target(route, model) for model in models[:1] for route in catalog.routes)]))


def _decode(content: bytes) -> dict[str, Any] | None:
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        return None
    is_answer = isinstance(body, dict) and isinstance(body.get("choices", body.get("data")), list)
    return body if is_answer else None
