"""Forecasts and deadlines, against a plain model of servers that share their time as the scheduler would."""

import itertools
import time
from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forebay.errors import ConfigurationError
from forebay.queue.batches.deadlines import seconds_until
from forebay.queue.batches.planning import Planner, Progress

SLOTS, STEP, START = 24, 0.5, 1e9


def play(shapes):
    """Run batches, each given as rows, seconds and tokens a row, and a deadline. Return their ends and forecasts."""
    planner, done, ends, forecasts = Planner(), [0.0] * len(shapes), {}, []
    for tick in range(10**5):
        now = START + tick * STEP
        readings = [
            Progress(
                str(n),
                "t",
                "batch",
                "",
                due and START + due,
                n not in ends,
                rows - done[n],
                int(done[n]),
                int(done[n]) * cost,
                int(done[n]) * seconds,
            )
            for n, (rows, seconds, cost, due) in enumerate(shapes)
        ]
        plans = {int(name): plan for name, plan in planner.plan(now, readings).items()}
        if not plans:
            break
        forecasts.append({n: (done[n] / shapes[n][0], tick * STEP, plan.seconds_left) for n, plan in plans.items()})
        for _ in range(10):
            active = [n for n in plans if n not in ends]
            served = sorted((n for n in active if plans[n].due), key=lambda n: plans[n].due)[:1] or active
            for n in served:
                done[n] += SLOTS * STEP / 10 / sum(shapes[m][1] / shapes[m][2] for m in served) / shapes[n][2]
                if done[n] >= shapes[n][0]:
                    ends[n] = (tick + 1) * STEP
    return ends, forecasts


shapes = st.tuples(st.integers(200, 900), st.sampled_from([0.2, 1]), st.sampled_from([20, 300]))


@settings(max_examples=20)
@given(st.lists(shapes, min_size=2, max_size=10))
def test_deadlines_that_can_all_be_met_in_some_order_are_all_met(batches):
    in_order = itertools.accumulate(rows * seconds / SLOTS for rows, seconds, _ in batches)
    dues = [1.05 * end + 2 for end in in_order]

    ends, _ = play([(*shape, due) for shape, due in zip(batches, dues, strict=True)])

    assert all(ends[n] <= due for n, due in enumerate(dues))


@settings(max_examples=20)
@given(st.lists(shapes, min_size=1, max_size=5))
def test_at_half_way_the_forecast_allows_for_the_other_batches(batches):
    ends, forecasts = play([(10 * rows, *rest, None) for rows, *rest in batches])

    for n, end in ends.items():
        _, at, left = next(each[n] for each in forecasts if each[n][0] >= 0.5)
        assert abs(left - (end - at)) <= 0.1 * (end - at) + STEP


def test_a_far_deadline_takes_no_turns_and_a_missed_one_yields_to_one_that_can_be_met():
    ends, _ = play([(50_000, 0.1, 10, 86_400), (20, 0.1, 10, None)])
    assert ends[1] <= 2 * STEP

    ends, _ = play([(5000, 1, 10, 2), (1000, 1, 10, 70)])
    assert ends[1] <= 70


@pytest.mark.parametrize(("row_seconds", "stalls_after"), [(0.1, 10), (60, 180)])
def test_silence_is_a_stall_only_when_it_is_long_for_such_rows(row_seconds, stalls_after):
    planner = Planner()

    def plan(now, ended):
        return planner.plan(now, [Progress("b", "t", "batch", "", None, True, 99, ended, ended, ended * row_seconds)])[
            "b"
        ]

    for second in range(4):
        plan(START + second, second)

    assert [plan(START + 3 + quiet, 3).is_stalled for quiet in (stalls_after - 1, stalls_after + 1)] == [False, True]
    assert not plan(START + 999, 4).is_stalled


@pytest.fixture
def berlin(monkeypatch):
    monkeypatch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
    time.tzset()
    yield datetime.fromisoformat("2027-03-27T22:00+01:00")
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize(
    ("text", "hours"),
    [
        ("8h", 8),
        (" 1H 30m ", 1.5),
        ("1.5d", 36),
        ("90min", 1.5),
        ("23:00", 1),
        ("08:00", 9),
        ("8:00", 9),
        ("2027-03-28 00:00Z", 3),
    ],
)
def test_a_deadline_is_read_also_on_the_night_that_the_clocks_change(berlin, text, hours):
    assert seconds_until(text, berlin) == hours * 3600


@pytest.mark.parametrize("text", ["", "8", "0s", "-1h", "25:00", "tomorrow", "2027-03-29", "2020-01-01T00:00", "999d"])
def test_a_doubtful_deadline_is_refused(berlin, text):
    with pytest.raises(ConfigurationError, match="Bad deadline"):
        seconds_until(text, berlin)


@given(st.text("0123456789:-+ .TZhmsd", max_size=26) | st.text(max_size=9))
def test_any_text_is_a_deadline_or_a_clear_error(text):
    try:
        assert 0 < seconds_until(text) <= 365 * 86_400
    except ConfigurationError as error:
        assert str(error).startswith("Bad deadline")  # noqa: PT017
