"""One step of the search for a server's limit."""

import math

from forebay.admission.belief import Belief, Sight
from forebay.admission.by_latency import follow_latency
from forebay.admission.by_metrics import follow_metrics
from forebay.protocol.server_metrics import ServerMetrics

QUICK_SECONDS = 0.1
_ASK_AGAIN_SECONDS = 30
_FIRST_CEILING_REST_SECONDS = 10
_LONGEST_CEILING_REST_SECONDS = 300
_CEILING_STEP_SECONDS = 0.5
_RATE_SECONDS = 20


def wants_metrics(belief: Belief, sight: Sight) -> bool:
    # A size limit can hold the stock at one, and only the metrics would lift it.
    is_busy = sight.stock > 1 or sight.is_pressed or belief.size_limit is not None
    return is_busy and (belief.has_metrics is not False or sight.now >= belief.ask_for_metrics_at)


def follow(belief: Belief, sight: Sight, load: ServerMetrics | None) -> None:
    """`load` is None if the server was not asked for its metrics, or gave none."""
    belief.changed_at = belief.changed_at or sight.now
    if wants_metrics(belief, sight):
        _note_whether_it_has_metrics(belief, sight, load is not None and load.waiting is not None)
    if _follow_refusals(belief, sight):
        return
    if load and load.waiting is not None:
        tokens = (load.prompt_tokens or 0) + (load.generated_tokens or 0)
        follow_metrics(belief, sight, int(load.running or 0), int(load.waiting), load.kv_cache_use or 0, tokens)
    elif belief.has_metrics is False:
        follow_latency(belief, sight)


def seconds_to_next_look(belief: Belief) -> tuple[float, float]:
    """If nothing waits for the marks, and if something does. A reading costs vLLM some milliseconds."""
    is_searching = belief.phase not in ("holding", "sparing") or belief.has_metrics is False
    return QUICK_SECONDS if is_searching and belief.full_readings else 0.5, QUICK_SECONDS if is_searching else 0.5


def _note_whether_it_has_metrics(belief: Belief, sight: Sight, has_metrics: bool) -> None:
    """One failed reading does not end a search by metrics."""
    if has_metrics or sight.now >= belief.ask_for_metrics_at:
        if belief.has_metrics not in (None, has_metrics):
            belief.last = belief.best_pace = belief.size_limit = None
            belief.running_before = 0
            belief.move("climbing", belief.level, sight)
        belief.has_metrics, belief.ask_for_metrics_at = has_metrics, sight.now + _ASK_AGAIN_SECONDS


def _follow_refusals(belief: Belief, sight: Sight) -> bool:
    """Says whether refusals set the marks, in which case the rest of the search would learn nothing."""
    if sight.accepted == 0:
        # It takes nothing, which is an outage or a rate limit. Its pauses see to that.
        belief.ceiling = None
    elif sight.accepted is not None:
        was_raised = belief.ceiling is not None and belief.ceiling > belief.refused_above
        if was_raised and sight.accepted >= 0.8 * belief.refused_above:
            belief.ceiling_rest_seconds = min(3 * belief.ceiling_rest_seconds, _LONGEST_CEILING_REST_SECONDS)
        elif belief.ceiling is None or sight.accepted < 0.8 * belief.refused_above:
            belief.ceiling_rest_seconds = _FIRST_CEILING_REST_SECONDS
        belief.ceiling = belief.refused_above = sight.accepted
        belief.raise_ceiling_at = sight.now + belief.ceiling_rest_seconds
    elif (
        belief.ceiling and sight.now >= belief.raise_ceiling_at and (sight.is_pressed or belief.ceiling > belief.level)
    ):
        belief.ceiling = math.ceil(1.25 * belief.ceiling) if belief.ceiling <= 2 * belief.level else None
        belief.raise_ceiling_at = sight.now + _CEILING_STEP_SECONDS
    return sight.accepted is not None or (belief.ceiling or math.inf) <= belief.level


def follow_rate(belief: Belief, sight: Sight) -> None:
    """Replies a second while there is work, weighted towards the last 20 s."""
    seconds = sight.now - belief.rated_at
    if 0 < seconds < _RATE_SECONDS:
        belief.rated_seconds = min(belief.rated_seconds + seconds, _RATE_SECONDS)
        belief.rate += (sight.answered - belief.answered_when_rated - belief.rate * seconds) / belief.rated_seconds
    belief.rated_at, belief.answered_when_rated = sight.now, sight.answered
