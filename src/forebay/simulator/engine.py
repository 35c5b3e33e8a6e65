"""The simulated engine. It runs each request by its own clock, which is quick, or all of them in shared steps."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace

from forebay.protocol.prefixes import SeenBlocks
from forebay.simulator.options import CHARACTERS_A_TOKEN, Options
from forebay.simulator.stepping import Stepper
from forebay.simulator.steps import Generation


class SimulatedEngine:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.finished: Counter[str] = Counter()
        self.prompt_tokens = self.cache_queries = self.cache_hits = 0
        self.first_token_seconds = 0.0
        self.request_seconds = 0.0
        self._cache = SeenBlocks()
        self._running: set[Generation] = set()
        self._running_tokens = 0
        self._generated_tokens = 0
        self._waiting: deque[tuple[Generation, asyncio.Future[None]]] = deque()
        self._is_moving = asyncio.Event()
        self._stopped_at = 0.0
        self.stepper = Stepper(options, self._is_moving, self._count_start)
        self.configure(options)

    def configure(self, options: Options) -> None:
        self.options = self.stepper.scheduler.options = options
        if options.fault not in ("hang", "asleep"):
            self._is_moving.set()
        elif self._is_moving.is_set():
            self._is_moving.clear()
            self._stopped_at = time.monotonic()
        self._fill_slots()

    @property
    def waiting(self) -> int:
        return len(self._waiting) + len(self.stepper.scheduler.waiting)

    @property
    def running(self) -> int:
        return len(self._running) + len(self.stepper.scheduler.running)

    @property
    def tokens_in_memory(self) -> int:
        return self._running_tokens + self.stepper.scheduler.pool.used * self.options.block_tokens

    @property
    def is_refusing(self) -> bool:
        most = self.options.max_waiting
        return most is not None and self.running + self.waiting >= self.options.slots + most

    @property
    def generated_tokens(self) -> int:
        """The tokens generated so far. Those of running requests count too, as that is how a busy server shows
        progress."""
        return self._generated_tokens + sum(map(self._tokens_so_far, (*self._running, *self.stepper.sequences)))

    @asynccontextmanager
    async def slot(self, generation: Generation) -> AsyncIterator[None]:
        generation.arrived_at = time.monotonic()
        with (self._in_steps if self.options.step_seconds else self._by_its_own_clock)(generation) as turn:
            try:
                if turn:
                    await turn
                yield
                self._count_success(generation)
            except BaseException:
                self._count_abort(generation)
                raise

    @contextmanager
    def _in_steps(self, generation: Generation) -> Iterator[None]:
        self.stepper.add(generation)
        try:
            yield
        finally:
            self.stepper.remove(generation)

    @contextmanager
    def _by_its_own_clock(self, generation: Generation) -> Iterator[asyncio.Future[None]]:
        """Put a request in the line for a slot, and yield a future for its turn."""
        entry = (generation, asyncio.get_running_loop().create_future())
        self._waiting.append(entry)
        self._fill_slots()
        try:
            yield entry[1]
        finally:
            if generation in self._running:
                self._running.remove(generation)
                self._running_tokens -= generation.tokens
            elif entry in self._waiting:
                self._waiting.remove(entry)
            self._fill_slots()

    @asynccontextmanager
    async def slots(self, generation: Generation, count: int) -> AsyncIterator[None]:
        """Run a request's sequences, each in a slot of its own. `generation` is the one that writes the reply."""

        async def run_other() -> None:
            async with self.slot(other := replace(generation, prompt_tokens=0, text="")):
                await self.until_token(other, other.output_tokens)

        others = [asyncio.create_task(run_other()) for _ in range(count - 1)]
        try:
            # It queues behind the others, so that the request ends with its last sequence.
            if others:
                await asyncio.sleep(0)
            async with self.slot(generation):
                yield
        finally:
            for other in others:
                other.cancel()

    async def until_token(self, generation: Generation, count: int) -> None:
        """Return when `count` tokens are out."""
        if generation in self.stepper.sequences:
            await self.stepper.until_token(generation, count)
            due = self._first_token_at(generation)
        else:
            due = self._first_token_at(generation) + count * self.options.token_seconds
        if (left := due - time.monotonic()) > 0:
            await asyncio.sleep(left)
        await self._is_moving.wait()

    def _fill_slots(self) -> None:
        while self._waiting and self._has_room_for(self._waiting[0][0]) and self._is_moving.is_set():
            generation, turn = self._waiting.popleft()
            if not turn.done():
                generation.started_at = time.monotonic()
                self._use_cache(generation)
                uncached = generation.prompt_tokens - (generation.cached_tokens or 0)
                generation.extra_seconds += uncached * self.options.prefill_token_seconds
                self._running.add(generation)
                self._running_tokens += generation.tokens
                self._count_start(generation)
                turn.set_result(None)

    def _use_cache(self, generation: Generation) -> None:
        if self.options.cache_tokens:
            blocks = generation.blocks(size := self.options.block_tokens)
            generation.cached_tokens = self._cache.match(blocks) * size
            self._cache.add(blocks, self.options.cache_tokens // size)

    def _has_room_for(self, generation: Generation) -> bool:
        fits = self._running_tokens + generation.tokens <= (self.options.memory_tokens or math.inf)
        return not self._running or (fits and len(self._running) < self.options.slots)

    def _first_token_at(self, generation: Generation) -> float:
        return generation.started_at + self.options.first_token_seconds + generation.extra_seconds

    def _tokens_so_far(self, generation: Generation) -> int:
        if sequence := self.stepper.sequences.get(generation):
            return min(sequence.written, generation.output_tokens)
        now = time.monotonic() if self._is_moving.is_set() else self._stopped_at
        elapsed = now - self._first_token_at(generation)
        if elapsed <= 0 or not self.options.token_seconds or generation not in self._running:
            return 0
        return min(int(elapsed / self.options.token_seconds), generation.output_tokens)

    def _count_start(self, generation: Generation) -> None:
        self.prompt_tokens += generation.prompt_tokens
        self.cache_queries += len(generation.text) // CHARACTERS_A_TOKEN
        self.cache_hits += generation.cached_tokens or 0

    def _count_abort(self, generation: Generation) -> None:
        self.finished["abort"] += 1
        self._generated_tokens += self._tokens_so_far(generation)

    def _count_success(self, generation: Generation) -> None:
        self.finished[generation.finish_reason] += 1
        self._generated_tokens += generation.output_tokens
        self.first_token_seconds += self._first_token_at(generation) - generation.arrived_at
        self.request_seconds += time.monotonic() - generation.arrived_at
