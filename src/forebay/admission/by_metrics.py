"""Finding a server's limit from vLLM's gauges. No reply gives it, so the level climbs until requests wait inside."""

import statistics

from forebay.admission.belief import Belief, Sight
from forebay.admission.marks import FIRST_LEVEL, under_capacity

_GROWTH = 1.5
_READINGS_TO_CONVERGE = 3
_READINGS_TO_SHRINK = 8
"""More, since on a server with room requests also wait, for a step or two, while prompts are read."""
_STALE_SECONDS = 1
"""The gauges move only when the engine ends a step, which can take this long and more."""
_BLIND_SECONDS = 2
_JOINING_SECONDS = 1
"""A worker is counted a moment before it takes jobs."""
_CACHE_TARGET = 0.9
_CACHE_WORTH_READING = 0.25


def follow_metrics(belief: Belief, sight: Sight, running: int, waiting: int, cache_use: float, tokens: float) -> None:
    """`tokens` is any counter that moves when the engine works."""
    has_progress = tokens + sight.answered != belief.progress
    if has_progress or sight.now - belief.read_at >= _STALE_SECONDS:
        belief.progress, belief.read_at = tokens + sight.answered, sight.now
        _follow_cache(belief, sight, running, cache_use)
        _note_fullness(belief, running, waiting if cache_use < _CACHE_TARGET else 0)
        ours = max(sight.stock, belief.marks(None).upper if sight.is_pressed else 0)
        belief.strangers = [*belief.strangers[-2:], (running + waiting) * belief.replicas - ours]
        if _is_full(belief, has_progress):
            _take_as_full(belief, sight)

    if 0 < belief.workers < sight.workers:
        belief.joined_at = sight.now
    belief.workers = sight.workers

    if belief.phase == "holding":
        _hold(belief, sight, running, waiting)
    elif not waiting:
        _climb(belief, sight, running)
    belief.most_running = max(belief.most_running, running)


def _follow_cache(belief: Belief, sight: Sight, running: int, cache_use: float) -> None:
    """By the ratio of our size to the cache's use, which holds whatever the sizer's units and errors."""
    if cache_use >= _CACHE_WORTH_READING and running and sight.stock:
        # Beside others' requests ours keep a tenth of the cache, as they do of the slots.
        ours = max(min(running / sight.stock, 1), running / sight.stock / 10)
        fitting = sight.size * ours * _CACHE_TARGET / cache_use
        belief.size_limit = max(round((fitting + (belief.size_limit or fitting)) / 2), 1)
    elif belief.size_limit and running >= sight.stock and sight.size >= belief.size_limit / 2:
        belief.size_limit = None


def _note_fullness(belief: Belief, running: int, waiting: int) -> None:
    is_rising = running > max((before for before, _ in belief.full_readings), default=0)
    kept = [] if is_rising else belief.full_readings[-_READINGS_TO_SHRINK:]
    belief.full_readings = [*kept, (running, waiting)] if running and waiting else []


def _is_full(belief: Belief, has_progress: bool) -> bool:
    readings = belief.full_readings
    if len(readings) < (_READINGS_TO_SHRINK if belief.phase == "holding" else _READINGS_TO_CONVERGE):
        return False
    # An engine that has stalled takes no more either.
    return has_progress or max(readings)[0] >= belief.most_running


def _take_as_full(belief: Belief, sight: Sight) -> None:
    slots, seen = max(belief.full_readings)[0], max(map(sum, belief.full_readings))
    # Behind a load balancer the metrics are those of one replica, which has only its share of our requests.
    replicas = max(int(sight.stock / seen + 0.25), 1)
    is_as_before = 0.9 <= slots * replicas / (belief.slots * belief.replicas or 1) <= 1.1
    if belief.phase != "holding" or not is_as_before:
        belief.hold(slots * replicas, sight, is_as_before=is_as_before)
    if replicas != belief.replicas:
        belief.strangers = []
    belief.slots, belief.most_running, belief.replicas, belief.full_readings = slots, slots, replicas, []


def _hold(belief: Belief, sight: Sight, running: int, waiting: int) -> None:
    capacity = belief.slots * belief.replicas
    strangers = int(statistics.median_low(belief.strangers or [0]))
    # Never down to nothing: another caller that sends all it has would then have the server to itself.
    belief.level = max(capacity - (max(strangers, 0) if belief.replicas == 1 else 0), capacity // 10, 1)
    is_emptier = len(belief.strangers) > 2 and max(belief.strangers) < -max(0.4 * belief.level, 2)
    if sight.is_pressed and not waiting and (sight.now >= belief.probe_at or running > belief.slots or is_emptier):
        belief.running_before, belief.strangers = max(belief.slots, running), []
        belief.move("climbing", max(belief.level, sight.stock) + 1 + belief.level // 32, sight)


def _climb(belief: Belief, sight: Sight, running: int) -> None:
    if belief.phase == "sparing":
        has_slots = (sight.spare_slots or 0) > 2 * (belief.level - under_capacity(belief.level, None).lower + 1)
        # Small workers can add many slots between them, with none having many to spare.
        has_grown = belief.joined_at is not None and sight.now - belief.joined_at >= _JOINING_SECONDS
        if has_slots or (has_grown and sight.is_pressed):
            belief.joined_at = None if has_grown else belief.joined_at
            belief.move("climbing", belief.level * _GROWTH, sight)
    elif sight.is_pressed:
        is_running_all = running >= 0.9 * belief.level and running > belief.running_before
        # Quick requests are more often on their way than in the engine.
        has_answered_all = sight.answered_sequences - belief.answered_before >= belief.level
        is_blind = not running and sight.now - belief.changed_at >= _BLIND_SECONDS
        if is_running_all or has_answered_all or is_blind:
            belief.running_before = running
            # One request with many sequences can be far over the level, and shows that the server runs them.
            level = min(running, sight.stock) if sight.stock > belief.marks(None).limit else 0
            belief.move("climbing", max(max(belief.level, level) * _GROWTH, belief.level + 1), sight)
    elif sight.is_short and sight.stock > FIRST_LEVEL and running >= 0.9 * sight.stock:
        # The workers' slots end the climb. They may be just as many as the server's, so a few are kept free.
        most = max(min(running, belief.level), sight.stock)
        belief.move("sparing", most - max(most // 64, 1), sight)
