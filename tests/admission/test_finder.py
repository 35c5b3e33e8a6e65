"""The search for a limit, against a server that is a few lines of arithmetic, so that an hour takes no time."""

from dataclasses import dataclass, field

import pytest

from forebay.admission import search
from forebay.admission.state import LimitState, ReplyTotals, ServerSample
from forebay.protocol.server_metrics import ServerMetrics


@dataclass
class World:
    """Under an endless backlog of requests of one second."""

    slots: int
    strangers: int = 0
    has_metrics: bool = True
    refuses: bool = False
    now: float = 1000
    answered: float = 0
    state: LimitState = field(default_factory=LimitState)
    replies: ReplyTotals = field(default_factory=ReplyTotals)

    @property
    def limit(self):
        return self.state.marks(None).limit

    def run(self, seconds):
        """Returns the share of the time in which our stock left a critical job no slot."""
        start, crowded = self.now, 0
        while self.now < start + seconds:
            step, stock = search.seconds_to_next_probe(self.state)[1], self.state.marks(None).upper
            crowded += step * (stock + self.strangers >= self.slots)
            self.look(step, stock)
        return crowded / seconds

    def look(self, step, stock):
        accepted = self.slots if self.refuses and stock > self.slots else None
        stock = accepted or stock
        inside = stock + self.strangers
        running = min(inside, self.slots)
        done = step * running * stock / inside
        self.now, self.answered = self.now + step, self.answered + done
        more = (done, done * 1000 * inside / running, done * 100, done * stock)
        self.replies = ReplyTotals._make(map(sum, zip(self.replies, more, strict=True)))
        sample = ServerSample(
            self.now, stock, spare_slots=9999, accepted=accepted, answered=int(self.answered), round=self.replies
        )
        load = ServerMetrics(running, inside - running, 0, 0, self.now, 0, 0, "")
        before = self.state.round
        search.update_limit(self.state, sample, load if self.has_metrics else None)
        self.replies = self.replies if self.state.round == before else ReplyTotals()


@pytest.mark.parametrize("slots", [1, 3, 8, 16, 24, 256, 2048])
def test_metrics_give_the_limit_within_seconds(slots):
    world = World(slots)

    world.run(3)

    assert (world.state.phase, world.limit) == ("holding", slots)


@pytest.mark.parametrize("kind", [{}, {"has_metrics": False}, {"has_metrics": False, "refuses": True}], ids=str)
def test_probes_are_rare_and_find_a_server_that_has_grown(kind):
    world = World(64, **kind)
    world.run(60)
    assert 0.85 * 64 <= world.limit <= 64

    assert world.run(3600) < 0.02
    world.slots = 200
    world.run(700)

    assert 0.85 * 200 <= world.limit <= 200


@pytest.mark.parametrize(("has_metrics", "seconds"), [(True, 3), (False, 60)])
def test_the_limit_backs_off_for_other_callers_and_comes_back(has_metrics, seconds):
    world = World(64, has_metrics=has_metrics)
    world.run(30)

    world.strangers = 40
    world.run(seconds)
    # Without metrics it stops once replies are within 30% of their old pace.
    assert 18 <= world.limit <= (24 if has_metrics else 1.3 * 64 - 40)

    world.strangers = 0
    world.run(seconds * 3)
    assert 0.85 * 64 <= world.limit <= 64


def test_a_caller_that_floods_the_server_does_not_get_all_of_it():
    world = World(100)
    world.run(5)
    world.strangers = 5000

    world.run(120)

    assert world.limit == 10


def test_a_server_that_comes_back_smaller_is_followed():
    world = World(256)
    world.run(5)
    world.slots = 32

    world.run(10)

    assert world.limit == 32


def test_a_size_limit_that_others_pressed_down_keeps_a_tenth_and_lifts_when_they_leave():
    """The cache holds 100 requests of 100 tokens."""
    state = LimitState()

    def stock_after(start, strangers):
        for now in range(start, start + 200):
            stock = min(max((state.size_limit or 5000) // 100, 1), 50)
            running = min(stock + strangers, 100)
            sample = ServerSample(now, stock, size=100 * stock, answered=now)
            load = ServerMetrics(running, 0, running / 100, 0, now, 0, 0, "")
            search.update_limit(state, sample, load if search.wants_metrics(state, sample) else None)
        return stock

    assert 8 <= stock_after(1000, strangers=200) <= 10
    state.size_limit = 100
    assert stock_after(2000, strangers=0) == 50


@pytest.mark.parametrize(("is_reading", "limit"), [(True, 17), (False, 2)])
def test_requests_that_wait_while_long_prompts_are_read_do_not_lower_the_limit(is_reading, limit):
    state = LimitState()
    for look in range(30):
        # Two run, and one of them writes. Either the other is still being read, or there are only two slots.
        generated = look * (1 if is_reading else 100)
        sample = ServerSample(1000 + look / 10, 6, size=200_000)
        search.update_limit(state, sample, ServerMetrics(2, 4, 0.1, 0, generated, 0, 0, ""))

    assert state.marks(None).limit == limit


def test_one_answered_pack_that_the_gauges_never_showed_lifts_the_level_over_its_size():
    state, idle = LimitState(), ServerMetrics(0, 0, 0, 0, 0, 0, 0, "")

    search.update_limit(state, ServerSample(1000, 64, spare_slots=99), idle)
    assert state.level == 15
    search.update_limit(state, ServerSample(1000.3, 64, spare_slots=99, answered=1, answered_extra=63), idle)
    assert state.level == 96


def test_a_limit_that_holds_is_read_less_often_only_where_no_slot_is_kept_for_critical_jobs():
    world = World(8)
    assert search.seconds_to_next_probe(world.state, 0) == (0.5, 0.1)

    world.run(3)

    assert [search.seconds_to_next_probe(world.state, headroom) for headroom in (0, None)] == [(2, 2), (0.5, 0.5)]


def test_the_headroom_follows_the_critical_jobs_that_come_and_is_never_gone():
    world = World(32)
    world.run(5)

    def headroom_after(urgent, seconds=1):
        world.now += seconds
        search.update_limit(world.state, ServerSample(world.now, 0, urgent=urgent), None)
        return 32 - world.state.marks(None).upper

    assert [headroom_after(urgent) for urgent in (0, 2, 1, 32, 0)] == [1, 2, 2, 3, 3]
    assert (headroom_after(0, 500), headroom_after(0, 200), 32 - world.state.marks(5).upper) == (3, 1, 5)


def test_a_limit_that_was_set_while_small_workers_were_between_jobs_rises_to_their_slots_and_stays():
    state, levels, climbs = LimitState(level=60), [], 0
    # Twelve workers have four slots each. These are the slots in use whenever a climb ends.
    in_use = iter([43, 48, *[41] * 99])
    for now in range(1000, 4600):
        others = 20 * (now > 1030)
        if state.level > 48:
            sample, climbs = ServerSample(now, next(in_use), workers=12, is_short=True), climbs + 1
        else:
            sample = ServerSample(now, state.level, workers=12, spare_slots=1)
        search.update_limit(state, sample, ServerMetrics(sample.stock + others, 0, 0, 0, now, 0, 0, ""))
        levels += [state.level] * (state.phase == "sparing")

    assert (levels[0], set(levels[61:])) == (42, {47})
    assert climbs <= 10
