"""One step of the search for a server's limit."""

import math

from forebay.admission.by_lag import MOST_LAG_SECONDS, follow_lag
from forebay.admission.by_latency import update_from_latency
from forebay.admission.by_metrics import update_from_metrics
from forebay.admission.state import LimitState, ServerSample
from forebay.protocol.server_metrics import ServerMetrics

QUICK_SECONDS = 0.1
_RESTFUL_SECONDS = 2
_ASK_AGAIN_SECONDS = 30
_FIRST_CEILING_REST_SECONDS = 10
_LONGEST_CEILING_REST_SECONDS = 300
_CEILING_STEP_SECONDS = 0.5
_RATE_SECONDS = 20
_URGENT_SECONDS = 600


def wants_metrics(state: LimitState, sample: ServerSample) -> bool:
    # A size limit can hold the stock at one, and only the metrics would lift it.
    is_busy = sample.stock > 1 or sample.is_pressed or state.size_limit is not None
    return is_busy and (state.has_metrics is not False or sample.now >= state.ask_for_metrics_at)


def update_limit(state: LimitState, sample: ServerSample, load: ServerMetrics | None) -> None:
    """Take one step of the search. `load` is None if the server was not asked for its metrics, or gave none."""
    state.changed_at = state.changed_at or sample.now
    if sample.urgent >= state.urgent or sample.now >= state.urgent_at + _URGENT_SECONDS:
        state.urgent, state.urgent_at = sample.urgent, sample.now
    if wants_metrics(state, sample):
        _note_whether_it_has_metrics(state, sample, load is not None and load.waiting is not None)
    if _follow_refusals(state, sample):
        return
    if load and load.waiting is not None:
        tokens = load.prompt_tokens or 0, load.generated_tokens or 0
        update_from_metrics(state, sample, int(load.running or 0), int(load.waiting), load.kv_cache_use or 0, tokens)
    elif state.has_metrics is False:
        update_from_latency(state, sample)
    elif state.phase != "holding" and sample.reading_seconds > MOST_LAG_SECONDS:
        # The reading has timed out, which is the worst of lags.
        follow_lag(state, sample, 0)


def seconds_to_next_probe(state: LimitState, headroom: int | None = None) -> tuple[float, float]:
    """Return the seconds until the next probe: first for when no job waits for the limit, then for when one does."""
    if headroom == 0 and state.phase == "holding" and state.has_metrics:
        # A reading costs the server milliseconds, and no critical job's slot depends on noticing a change soon.
        return _RESTFUL_SECONDS, _RESTFUL_SECONDS
    is_searching = state.phase not in ("holding", "sparing") or state.has_metrics is False
    return QUICK_SECONDS if is_searching and state.full_readings else 0.5, QUICK_SECONDS if is_searching else 0.5


def _note_whether_it_has_metrics(state: LimitState, sample: ServerSample, has_metrics: bool) -> None:
    """Switch between searching by metrics and by latency. One failed reading does not cause a switch."""
    if has_metrics or sample.now >= state.ask_for_metrics_at:
        if state.has_metrics not in (None, has_metrics):
            state.last = state.best_pace = state.size_limit = None
            state.running_before = 0
            state.move("climbing", state.level, sample)
        state.has_metrics, state.ask_for_metrics_at = has_metrics, sample.now + _ASK_AGAIN_SECONDS


def _follow_refusals(state: LimitState, sample: ServerSample) -> bool:
    """Update the ceiling from the server's refusals, and return whether that ceiling now decides the limit."""
    if sample.accepted == 0:
        # It takes nothing, which is an outage or a rate limit. Its pauses see to that.
        state.ceiling = None
    elif sample.accepted is not None:
        was_raised = state.ceiling is not None and state.ceiling > state.refused_above
        if was_raised and sample.accepted >= 0.8 * state.refused_above:
            state.ceiling_rest_seconds = min(3 * state.ceiling_rest_seconds, _LONGEST_CEILING_REST_SECONDS)
        elif state.ceiling is None or sample.accepted < 0.8 * state.refused_above:
            state.ceiling_rest_seconds = _FIRST_CEILING_REST_SECONDS
        state.ceiling = state.refused_above = sample.accepted
        state.raise_ceiling_at = sample.now + state.ceiling_rest_seconds
    elif state.ceiling and sample.now >= state.raise_ceiling_at and (sample.is_pressed or state.ceiling > state.level):
        state.ceiling = math.ceil(1.25 * state.ceiling) if state.ceiling <= 2 * state.level else None
        state.raise_ceiling_at = sample.now + _CEILING_STEP_SECONDS
    return sample.accepted is not None or (state.ceiling or math.inf) <= state.level


def update_rate(state: LimitState, sample: ServerSample) -> None:
    """Update the average of replies a second, which leaves out idle time and favours the last 20 s."""
    seconds = sample.now - state.rated_at
    if 0 < seconds < _RATE_SECONDS:
        state.rated_seconds = min(state.rated_seconds + seconds, _RATE_SECONDS)
        state.rate += (sample.answered - state.answered_when_rated - state.rate * seconds) / state.rated_seconds
    state.rated_at, state.answered_when_rated = sample.now, sample.answered
