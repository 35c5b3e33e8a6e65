"""Finds the limit of a server that has no metrics, from how long its replies take for their tokens.

A server slows as its batch grows, so a slower pace alone does not show that requests wait. The sign is that more
requests bring no more throughput. The search doubles until then, and settles on the lowest level that keeps it.
"""

from forebay.admission.state import LimitState, ReplyTotals, ServerSample

_LEAST_REPLIES = 16
_SILENT_SECONDS = 0.5
_MOST_ELASTICITY = 0.6
"""Above this ratio of growth in time to growth in requests, the server is saturated. At 1, more requests gain
nothing."""
_ENOUGH_THROUGHPUT = 0.9
_WORSE = 1.3
_LEAST_TELLING_MS = 50
"""Replies that are quicker than this on average hold no urgent job up, and their times are mostly noise."""


def update_from_latency(state: LimitState, sample: ServerSample) -> None:
    if state.phase == "sparing":
        state.move("climbing", state.level, sample)
    if not sample.answered:
        # A long first reply must not leave the server idle meanwhile. The workers' slots bound the overshoot.
        if sample.is_pressed and sample.now - state.changed_at >= _SILENT_SECONDS:
            state.move("climbing", 2 * state.level, sample)
        return
    replies = sample.round
    if not replies.number or replies.number < max(1.5 * replies.mean_stock, _LEAST_REPLIES):
        return
    if replies.ms / replies.number < _LEAST_TELLING_MS:
        state.last = state.best_pace = None
        state.move("climbing", state.level * (2 if sample.is_pressed else 1), sample)
        return
    state.best_pace = min(state.best_pace or (sample.calm.pace if sample.calm.number else replies.pace), replies.pace)
    {"climbing": _climb, "settling": _settle, "checking": _check, "holding": _hold}[state.phase](state, sample)


def _throughput(replies: ReplyTotals) -> float:
    return replies.mean_stock / replies.pace


def _climb(state: LimitState, sample: ServerSample) -> None:
    replies, last = sample.round, state.last
    assert state.best_pace
    growth = replies.mean_stock / last.mean_stock if last else 1
    if last and growth > 1.1:
        is_saturated = replies.pace / last.pace > growth**_MOST_ELASTICITY
    else:
        is_saturated = not sample.is_pressed and replies.mean_stock > 2 and replies.pace > 2 * state.best_pace
    state.last = replies
    if is_saturated:
        state.move("settling", _throughput(replies) * state.best_pace, sample)
    else:
        state.move("climbing", state.level * (2 if sample.is_pressed else 1), sample)


def _settle(state: LimitState, sample: ServerSample) -> None:
    """Raise the level until it gets nearly the throughput of `state.last`, which was measured at saturation."""
    replies, saturated = sample.round, state.last
    assert saturated
    shortfall = _throughput(replies) / _throughput(saturated)
    if replies.mean_stock < 0.75 * state.level or state.level >= 0.9 * saturated.mean_stock:
        # The backlog has ended, or the work had only become slower. Either way no limit has shown itself.
        state.last, state.best_pace = None, replies.pace
        state.move("climbing", max(state.level, saturated.mean_stock), sample)
    elif shortfall < _ENOUGH_THROUGHPUT:
        state.move("settling", min(max(state.level / shortfall, state.level + 1), saturated.mean_stock), sample)
    else:
        is_as_before = 0.8 <= state.level / (state.level_before or 1) <= 1.25
        state.last, state.level_before = replies, state.level
        state.hold(state.level, sample, is_as_before=is_as_before)


def _hold(state: LimitState, sample: ServerSample) -> None:
    replies, usual = sample.round, state.last
    if usual and sample.is_pressed and replies.pace > _WORSE * usual.pace and state.level > 1:
        state.last, state.level_before, state.usual_pace = replies, state.level, usual.pace
        state.move("checking", replies.mean_stock * max(usual.pace / replies.pace, 0.5), sample)
    elif sample.is_pressed and sample.now >= state.probe_at:
        state.last = replies
        state.move("climbing", max(1.25 * state.level, state.level + 1), sample)
    else:
        state.last = usual or replies
        state.move("holding", state.level, sample)


def _check(state: LimitState, sample: ServerSample) -> None:
    """Keep a lowered level if it made replies quicker. If it did not, the work itself has changed, so go back."""
    replies, slow = sample.round, state.last
    assert slow
    if replies.pace < 0.9 * slow.pace:
        # Still compared with the pace from before, so that the level goes on falling while the crowd is there.
        state.last = replies._replace(ms=state.usual_pace * replies.work)
        state.hold(state.level, sample, is_as_before=False)
    else:
        state.best_pace = replies.pace
        state.move("holding", state.level_before, sample)
