"""Lowers the level at a server whose HTTP process is slower than its engine, as when it writes large embeddings.

Requests then wait in its sockets, where no gauge shows them and a critical job cannot pass them. A reading of the
metrics waits there too, so its delay measures that line.
"""

from forebay.admission.state import LimitState, ServerSample
from forebay.admission.watermarks import FIRST_LEVEL

MOST_LAG_SECONDS = 0.2
_LEAST_KEPT, _MOST_KEPT = 1 / 4, 2 / 3
_EXCUSE_SECONDS = 600
_LEAST_REQUESTS = 3
"""With this many, the engine, the HTTP process and a worker can each be at work on one."""


def follow_lag(state: LimitState, sample: ServerSample, running: int) -> bool:
    """Step back once for each round of replies while the server is behind, and return whether it is."""
    lag, floor = _note_lag(state, sample), _note_floor(state, sample)
    if lag <= MOST_LAG_SECONDS or running >= 0.9 * sample.stock:
        return False
    in_use = min(state.level, sample.stock)
    if sample.answered_sequences - state.answered_before < in_use:
        return True
    if in_use <= floor:
        # So few requests are not the cause. Other callers or the network are, and a lower level would gain nothing.
        state.excused_lag = state.lags[-1]
    else:
        kept = min(max(MOST_LAG_SECONDS / lag, _LEAST_KEPT), _MOST_KEPT)
        state.move("climbing", max(kept * in_use, floor), sample)
        # The lag lasts until those that are in flight have been answered, so the round begins after them.
        state.running_before, state.answered_before = 0, sample.answered_sequences + sample.stock
    return True


def _note_floor(state: LimitState, sample: ServerSample) -> int:
    """Return the lowest level to step back to, by the sequences in the latest requests."""
    answered, sequences = state.counted
    if sample.answered > answered:
        state.request_sequences = (sample.answered_sequences - sequences) // (sample.answered - answered)
    state.counted = sample.answered, sample.answered_sequences
    return max(_LEAST_REQUESTS * state.request_sequences, FIRST_LEVEL)


def _note_lag(state: LimitState, sample: ServerSample) -> float:
    """Return the delay that the latest three readings have in common, and that our requests may have caused."""
    seconds = sample.reading_seconds
    if state.quickest_reading_seconds is None or seconds < state.quickest_reading_seconds:
        state.quickest_reading_seconds = seconds
    state.lags = [*state.lags[-2:], seconds - state.quickest_reading_seconds]
    lag = min(state.lags)
    if lag > MOST_LAG_SECONDS:
        state.lagged_at = sample.now
    elif sample.now >= state.lagged_at + _EXCUSE_SECONDS:
        state.excused_lag = 0
    return lag - state.excused_lag
