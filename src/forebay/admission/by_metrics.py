"""Finds a server's limit from vLLM's gauges. No reply states it, so the level climbs until requests wait inside."""

import statistics

from forebay.admission.by_lag import follow_lag
from forebay.admission.state import LimitState, ServerSample
from forebay.admission.watermarks import FIRST_LEVEL, under_capacity

_GROWTH = 1.5
_READINGS_TO_CONVERGE = 3
_READINGS_TO_SHRINK = 8
"""Lowering a limit takes more readings, since even a server with room makes requests wait while it reads prompts."""
_STALE_SECONDS = 1
"""The gauges move only when the engine ends a step, which can take this long and more."""
_BLIND_SECONDS = 2
_JOINING_SECONDS = 1
"""A worker is counted a moment before it takes jobs."""
_STEP_TOKENS = 2048
"""A step reads at least this much of the prompts that wait, by vLLM's smallest default."""
_QUICKLY_READ = 4 * _STEP_TOKENS
_READING_REST_SECONDS = 1
_CACHE_TARGET = 0.9
_CACHE_WORTH_READING = 0.25


def update_from_metrics(
    state: LimitState, sample: ServerSample, running: int, waiting: int, cache_use: float, counters: tuple[float, float]
) -> None:
    """Update the limit from one reading of the gauges. `counters` are the prompt and the generated tokens so far."""
    tokens = sum(counters)
    has_progress = tokens + sample.answered != state.progress
    if has_progress or sample.now - state.read_at >= _STALE_SECONDS:
        state.progress, state.read_at = tokens + sample.answered, sample.now
        _follow_cache(state, sample, running, cache_use)
        _note_fullness(state, running, waiting if cache_use < _CACHE_TARGET else 0, counters)
        ours = max(sample.stock, state.marks(None).upper if sample.is_pressed else 0)
        state.strangers = [*state.strangers[-2:], (running + waiting) * state.replicas - ours]
        read, generated = (now - before for now, before in zip(counters, state.full_since, strict=True))
        readable = generated / max(running, 1) * _STEP_TOKENS
        prompts = sample.size if sample.is_in_tokens and any(counters) else 0
        # Long prompts wait for their turn to be read, however many slots are free.
        if _is_full(state, has_progress) and prompts <= _QUICKLY_READ + max(read, readable):
            _take_as_full(state, sample)
            if prompts > _QUICKLY_READ and read > readable:
                # It is as full as it can be with these prompts, and the next ones may be shorter.
                state.probe_at = sample.now + _READING_REST_SECONDS

    if 0 < state.workers < sample.workers:
        state.joined_at = sample.now
    state.workers = sample.workers

    if state.phase == "holding":
        _hold(state, sample, running, waiting)
    elif not waiting and not follow_lag(state, sample, running):
        _climb(state, sample, running)
    state.most_running = max(state.most_running, running)


def _follow_cache(state: LimitState, sample: ServerSample, running: int, cache_use: float) -> None:
    """Limit the total size of our requests so that the KV cache stays under its target, whatever the sizer's units."""
    if cache_use >= _CACHE_WORTH_READING and running and sample.stock:
        # Beside others' requests ours keep a tenth of the cache, as they do of the slots.
        ours = max(min(running / sample.stock, 1), running / sample.stock / 10)
        fitting = sample.size * ours * _CACHE_TARGET / cache_use
        state.size_limit = max(round((fitting + (state.size_limit or fitting)) / 2), 1)
    elif state.size_limit and running >= sample.stock and sample.size >= state.size_limit / 2:
        state.size_limit = None


def _note_fullness(state: LimitState, running: int, waiting: int, counters: tuple[float, float]) -> None:
    is_rising = running > max((before for before, _ in state.full_readings), default=0)
    kept = [] if is_rising else state.full_readings[-_READINGS_TO_SHRINK:]
    state.full_since = state.full_since if kept else counters
    state.full_readings = [*kept, (running, waiting)] if running and waiting else []


def _is_full(state: LimitState, has_progress: bool) -> bool:
    readings = state.full_readings
    if len(readings) < (_READINGS_TO_SHRINK if state.phase == "holding" else _READINGS_TO_CONVERGE):
        return False
    # An engine that has stalled takes no more either.
    return has_progress or max(readings)[0] >= state.most_running


def _take_as_full(state: LimitState, sample: ServerSample) -> None:
    slots, seen = max(state.full_readings)[0], max(map(sum, state.full_readings))
    # Behind a load balancer the metrics are those of one replica, which has only its share of our requests.
    replicas = max(int(sample.stock / seen + 0.25), 1)
    is_as_before = 0.9 <= slots * replicas / (state.slots * state.replicas or 1) <= 1.1
    if state.phase != "holding" or not is_as_before:
        state.hold(slots * replicas, sample, is_as_before=is_as_before)
    if replicas != state.replicas:
        state.strangers = []
    state.slots, state.most_running, state.replicas, state.full_readings = slots, slots, replicas, []


def _hold(state: LimitState, sample: ServerSample, running: int, waiting: int) -> None:
    capacity = state.slots * state.replicas
    strangers = int(statistics.median_low(state.strangers or [0]))
    # Never down to nothing: another caller that sends all it has would then have the server to itself.
    state.level = max(capacity - (max(strangers, 0) if state.replicas == 1 else 0), capacity // 10, 1)
    is_emptier = len(state.strangers) > 2 and max(state.strangers) < -max(0.4 * state.level, 2)
    if sample.is_pressed and not waiting and (sample.now >= state.probe_at or running > state.slots or is_emptier):
        state.running_before, state.strangers = max(state.slots, running), []
        state.move("climbing", max(state.level, sample.stock) + 1 + state.level // 32, sample)


def _climb(state: LimitState, sample: ServerSample, running: int) -> None:
    if state.phase == "sparing":
        has_slots = (sample.spare_slots or 0) > 2 * (state.level - under_capacity(state.level, None).lower + 1)
        # Small workers can add many slots between them, with none having many to spare.
        has_grown = state.joined_at is not None and sample.now - state.joined_at >= _JOINING_SECONDS
        # The level is from one reading, at which some slots may have been between two jobs.
        is_due = sample.now >= state.probe_at
        if has_slots or (sample.is_pressed and (has_grown or is_due)):
            state.joined_at = None if has_grown else state.joined_at
            state.move("climbing", state.level * _GROWTH, sample)
    elif sample.is_pressed:
        is_running_all = running >= 0.9 * state.level and running > state.running_before
        # Quick requests are more often on their way than in the engine.
        has_answered_all = sample.answered_sequences - state.answered_before >= state.level
        is_blind = not running and sample.now - state.changed_at >= _BLIND_SECONDS
        if is_running_all or has_answered_all or is_blind:
            state.running_before = running
            # One request with many sequences can be far over the level, and shows that the server runs them. The
            # gauges never show those that take a single step, such as embeddings.
            shown = sample.stock if has_answered_all and not running else min(running, sample.stock)
            level = shown if sample.stock > state.marks(None).limit else 0
            state.move("climbing", max(max(state.level, level) * _GROWTH, state.level + 1), sample)
    elif sample.is_short and sample.stock > FIRST_LEVEL and running >= 0.9 * sample.stock:
        # The workers' slots end the climb. They may be just as many as the server's, so a few are kept free.
        # The gauge is a second reading, but has other callers' requests too, and a later count is never taken back.
        most = sample.stock if state.spared_level else max(min(running, state.level), sample.stock)
        state.spare(most - max(most // 64, 1), sample)
