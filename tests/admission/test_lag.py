"""The search beside a server that is slow to give its metrics, for our requests' sake or for another reason."""

import random

import pytest

from forebay.admission import search
from forebay.admission.state import LimitState, ServerSample
from forebay.protocol.server_metrics import ServerMetrics

SLOTS = 5000


def levels(reading_seconds, *, shown=0, pack=1, level=15):
    """The engine takes any number, of which the gauges show a share. A quarter of the stock is answered in a step."""
    state, answered, found = LimitState(level=level), 0, []
    for step in range(500):
        stock = min(max(state.level, pack), SLOTS)
        answered += stock / 4 / pack
        seconds = reading_seconds(step, stock)
        sample = ServerSample(1000 + step / 10, stock, spare_slots=99 if stock < SLOTS else None)._replace(
            answered=int(answered), answered_extra=int(answered) * (pack - 1), reading_seconds=seconds
        )
        load = ServerMetrics(shown * stock, 0, 0, 0, step, 0, 0, "") if seconds < 4 else None
        search.update_limit(state, sample, load)
        found.append(state.level)
    return found


@pytest.mark.parametrize("distance_seconds", [0, 0.5])
def test_a_server_whose_http_process_falls_behind_gets_about_a_fifth_of_a_second_of_work(distance_seconds):
    found = levels(lambda _, stock: distance_seconds + stock / 1000)[50:]

    assert 100 <= min(found) <= max(found) <= 400


@pytest.mark.parametrize("slowness", [1, 10], ids=["read", "timed out"])
def test_a_level_from_lighter_work_comes_down(slowness):
    found = levels(lambda step, stock: (step > 0) * slowness * stock / 2000, level=100_000)

    assert found[60] * slowness < 1000


def test_three_large_requests_stay_in_flight_however_slow_each_is():
    found = levels(lambda _, stock: stock / 100, pack=64)[100:]

    assert 3 * 64 <= min(found) <= max(found) <= 8 * 64


@pytest.mark.parametrize(
    ("reading_seconds", "shown"),
    [(lambda *_: 0.5, 0), (lambda step, _: 3 * (step % 3 > 0), 0), (lambda _, stock: stock / 2000, 1)],
    ids=["far away", "stalls now and then", "runs all that it gets"],
)
def test_slow_readings_for_another_reason_do_not_slow_the_climb(reading_seconds, shown):
    assert levels(reading_seconds, shown=shown) == levels(lambda *_: 0, shown=shown)


@pytest.mark.parametrize("seed", range(5))
def test_a_server_that_has_become_slow_to_read_at_any_load_gets_its_level_back(seed):
    draw = random.Random(seed)

    found = levels(lambda step, _: (step > 80) * (draw.random() > 0.05) * draw.uniform(0.3, 0.5))

    assert (min(found[80:]), found[-1] >= SLOTS) == (15, True)


def test_the_next_step_back_waits_for_the_requests_in_flight_and_a_round_after_them():
    state = LimitState(level=900, quickest_reading_seconds=0)

    def level_after(answered):
        sample = ServerSample(1000, 900, spare_slots=99, answered=answered, reading_seconds=0.25)
        search.update_limit(state, sample, ServerMetrics(0, 0, 0, 0, answered, 0, 0, ""))
        return state.level

    assert [level_after(answered) for answered in (899, 900, 1800, 2399, 2400)] == [900, 600, 600, 600, 400]
