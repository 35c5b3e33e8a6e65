"""The simulated engine: its slots, its timing, its prefix cache and its metrics."""

import asyncio
import json
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace

from forebay.protocol.prefixes import SeenBlocks, blocks_of
from forebay.simulator.options import Options

CHARACTERS_A_TOKEN = 4
_BLOCK_TOKENS = 16
_BLOCK = _BLOCK_TOKENS * CHARACTERS_A_TOKEN


@dataclass(eq=False)
class Generation:
    prompt_tokens: int
    output_tokens: int
    finish_reason: str
    text: str = ""
    extra_seconds: float = 0
    """A delay before the first token, on top of the option's."""
    arrived_at: float = 0
    started_at: float = 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.output_tokens


class SimulatedEngine:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.cache = PrefixCache()
        self.running: set[Generation] = set()
        self.tokens_in_memory = 0
        self.finished: Counter[str] = Counter()
        self.prompt_tokens = 0
        self.first_token_seconds = 0.0
        self.request_seconds = 0.0
        self._generated_tokens = 0
        self._waiting: deque[tuple[Generation, asyncio.Future[None]]] = deque()
        self._is_moving = asyncio.Event()
        self._stopped_at = 0.0
        self.configure(options)

    def configure(self, options: Options) -> None:
        self.options = options
        if options.fault not in ("hang", "asleep"):
            self._is_moving.set()
        elif self._is_moving.is_set():
            self._is_moving.clear()
            self._stopped_at = time.monotonic()
        self._fill_slots()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def is_refusing(self) -> bool:
        most = self.options.max_waiting
        return most is not None and len(self.running) + self.waiting >= self.options.slots + most

    @property
    def generated_tokens(self) -> int:
        """The tokens generated so far. Those of running requests count too, as that is how a busy server shows
        progress."""
        return self._generated_tokens + sum(map(self._tokens_so_far, self.running))

    @asynccontextmanager
    async def slot(self, generation: Generation) -> AsyncIterator[None]:
        generation.arrived_at = time.monotonic()
        entry = (generation, asyncio.get_running_loop().create_future())
        self._waiting.append(entry)
        self._fill_slots()
        try:
            await entry[1]
            yield
            self._count_success(generation)
        except BaseException:
            self.finished["abort"] += 1
            self._generated_tokens += self._tokens_so_far(generation) if generation in self.running else 0
            raise
        finally:
            if generation in self.running:
                self.running.remove(generation)
                self.tokens_in_memory -= generation.tokens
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
        due = self._first_token_at(generation) + count * self.options.token_seconds
        if (left := due - time.monotonic()) > 0:
            await asyncio.sleep(left)
        await self._is_moving.wait()

    def _fill_slots(self) -> None:
        while self._waiting and self._has_room_for(self._waiting[0][0]) and self._is_moving.is_set():
            generation, turn = self._waiting.popleft()
            if not turn.done():
                generation.started_at = time.monotonic()
                uncached = generation.prompt_tokens - self.cache.use(generation.text, self.options.cache_tokens)
                generation.extra_seconds += uncached * self.options.prefill_token_seconds
                self.running.add(generation)
                self.tokens_in_memory += generation.tokens
                self.prompt_tokens += generation.prompt_tokens
                turn.set_result(None)

    def _has_room_for(self, generation: Generation) -> bool:
        fits = self.tokens_in_memory + generation.tokens <= (self.options.memory_tokens or math.inf)
        return not self.running or (fits and len(self.running) < self.options.slots)

    def _first_token_at(self, generation: Generation) -> float:
        return generation.started_at + self.options.first_token_seconds + generation.extra_seconds

    def _tokens_so_far(self, generation: Generation) -> int:
        now = time.monotonic() if self._is_moving.is_set() else self._stopped_at
        elapsed = now - self._first_token_at(generation)
        if elapsed <= 0 or not self.options.token_seconds:
            return 0
        return min(int(elapsed / self.options.token_seconds), generation.output_tokens)

    def _count_success(self, generation: Generation) -> None:
        self.finished[generation.finish_reason] += 1
        self._generated_tokens += generation.output_tokens
        self.first_token_seconds += self._first_token_at(generation) - generation.arrived_at
        self.request_seconds += time.monotonic() - generation.arrived_at


class PrefixCache:
    def __init__(self) -> None:
        self._seen = SeenBlocks()
        self.queries = 0
        self.hits = 0

    def use(self, text: str, size_tokens: int) -> int:
        """Add a text to the cache, and return how many of its tokens were there already."""
        if not size_tokens:
            return 0
        blocks = blocks_of(text, _BLOCK)
        found = self._seen.match(blocks)
        self._seen.add(blocks, size_tokens // _BLOCK_TOKENS)
        self.queries += len(text) // CHARACTERS_A_TOKEN
        self.hits += found * _BLOCK_TOKENS
        return found * _BLOCK_TOKENS


def render(engine: SimulatedEngine) -> str:
    options = engine.options
    labels = f'engine="0",model_name={json.dumps(options.model, ensure_ascii=False)}'
    cache_size = options.memory_tokens or options.slots * options.max_model_len
    answered = engine.finished["stop"] + engine.finished["length"]

    lines = []
    for name, kind, value in (
        ("num_requests_running", "gauge", len(engine.running)),
        ("num_requests_waiting", "gauge", engine.waiting),
        ("kv_cache_usage_perc", "gauge", min(engine.tokens_in_memory / cache_size, 1)),
        ("prompt_tokens_total", "counter", engine.prompt_tokens),
        ("generation_tokens_total", "counter", engine.generated_tokens),
        ("prefix_cache_queries_total", "counter", engine.cache.queries),
        ("prefix_cache_hits_total", "counter", engine.cache.hits),
    ):
        lines += [f"# TYPE vllm:{name} {kind}", f"vllm:{name}{{{labels}}} {float(value)}"]

    lines.append("# TYPE vllm:engine_sleep_state gauge")
    lines.append(f'vllm:engine_sleep_state{{{labels},sleep_state="awake"}} {float(options.fault != "asleep")}')

    lines.append("# TYPE vllm:request_success_total counter")
    for reason in ("stop", "length", "abort"):
        count = float(engine.finished[reason])
        lines.append(f'vllm:request_success_total{{{labels},finished_reason="{reason}"}} {count}')

    for name, total in (
        ("time_to_first_token_seconds", engine.first_token_seconds),
        ("e2e_request_latency_seconds", engine.request_seconds),
    ):
        lines += [
            f"# TYPE vllm:{name} histogram",
            f'vllm:{name}_bucket{{{labels},le="+Inf"}} {float(answered)}',
            f"vllm:{name}_count{{{labels}}} {float(answered)}",
            f"vllm:{name}_sum{{{labels}}} {total}",
        ]

    lines += [
        "# TYPE vllm:cache_config_info gauge",
        f'vllm:cache_config_info{{engine="0",kv_cache_size_tokens="{cache_size}"}} 1.0',
    ]
    return "\n".join(lines) + "\n"
