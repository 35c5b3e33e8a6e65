"""Finding the limit of a server that has no metrics, from how long its replies take for their tokens.

A real server slows as its batch grows, so a slower pace alone does not say that requests wait. What does is that more
requests bring no more throughput. The search doubles until then, and settles on the least level that keeps it.
"""

from forebay.admission.belief import Belief, Replies, Sight

_LEAST_REPLIES = 16
_SILENT_SECONDS = 0.5
_MOST_ELASTICITY = 0.6
"""How much of a rise in requests may come back as a rise in their time. At 1 the rise bought nothing."""
_ENOUGH_THROUGHPUT = 0.9
_WORSE = 1.3
_LEAST_TELLING_MS = 50
"""Replies that are quicker than this on average hold no urgent job up, and their times are mostly noise."""


def follow_latency(belief: Belief, sight: Sight) -> None:
    if belief.phase == "sparing":
        belief.move("climbing", belief.level, sight)
    if not sight.answered:
        # A long first reply must not leave the server idle meanwhile. The workers' slots bound the overshoot.
        if sight.is_pressed and sight.now - belief.changed_at >= _SILENT_SECONDS:
            belief.move("climbing", 2 * belief.level, sight)
        return
    replies = sight.round
    if not replies.number or replies.number < max(1.5 * replies.mean_stock, _LEAST_REPLIES):
        return
    if replies.ms / replies.number < _LEAST_TELLING_MS:
        belief.last = belief.best_pace = None
        belief.move("climbing", belief.level * (2 if sight.is_pressed else 1), sight)
        return
    belief.best_pace = min(belief.best_pace or (sight.calm.pace if sight.calm.number else replies.pace), replies.pace)
    {"climbing": _climb, "settling": _settle, "checking": _check, "holding": _hold}[belief.phase](belief, sight)


def _throughput(replies: Replies) -> float:
    return replies.mean_stock / replies.pace


def _climb(belief: Belief, sight: Sight) -> None:
    replies, last = sight.round, belief.last
    assert belief.best_pace
    growth = replies.mean_stock / last.mean_stock if last else 1
    if last and growth > 1.1:
        is_saturated = replies.pace / last.pace > growth**_MOST_ELASTICITY
    else:
        is_saturated = not sight.is_pressed and replies.mean_stock > 2 and replies.pace > 2 * belief.best_pace
    belief.last = replies
    if is_saturated:
        belief.move("settling", _throughput(replies) * belief.best_pace, sight)
    else:
        belief.move("climbing", belief.level * (2 if sight.is_pressed else 1), sight)


def _settle(belief: Belief, sight: Sight) -> None:
    """`last` is a round at saturation. The level comes up from below until it gets nearly that throughput."""
    replies, saturated = sight.round, belief.last
    assert saturated
    shortfall = _throughput(replies) / _throughput(saturated)
    if replies.mean_stock < 0.75 * belief.level or belief.level >= 0.9 * saturated.mean_stock:
        # The backlog has ended, or the work had only become slower. Either way no limit has shown itself.
        belief.last, belief.best_pace = None, replies.pace
        belief.move("climbing", max(belief.level, saturated.mean_stock), sight)
    elif shortfall < _ENOUGH_THROUGHPUT:
        belief.move("settling", min(max(belief.level / shortfall, belief.level + 1), saturated.mean_stock), sight)
    else:
        is_as_before = 0.8 <= belief.level / (belief.level_before or 1) <= 1.25
        belief.last, belief.level_before = replies, belief.level
        belief.hold(belief.level, sight, is_as_before=is_as_before)


def _hold(belief: Belief, sight: Sight) -> None:
    replies, usual = sight.round, belief.last
    if usual and sight.is_pressed and replies.pace > _WORSE * usual.pace and belief.level > 1:
        belief.last, belief.level_before, belief.usual_pace = replies, belief.level, usual.pace
        belief.move("checking", replies.mean_stock * max(usual.pace / replies.pace, 0.5), sight)
    elif sight.is_pressed and sight.now >= belief.probe_at:
        belief.last = replies
        belief.move("climbing", max(1.25 * belief.level, belief.level + 1), sight)
    else:
        belief.last = usual or replies
        belief.move("holding", belief.level, sight)


def _check(belief: Belief, sight: Sight) -> None:
    """If fewer requests have made replies quicker, the server is crowded. If not, the work itself has changed."""
    replies, slow = sight.round, belief.last
    assert slow
    if replies.pace < 0.9 * slow.pace:
        # Still compared with the pace from before, so that the level goes on falling while the crowd is there.
        belief.last = replies._replace(ms=belief.usual_pace * replies.work)
        belief.hold(belief.level, sight, is_as_before=False)
    else:
        belief.best_pace = replies.pace
        belief.move("holding", belief.level_before, sight)
