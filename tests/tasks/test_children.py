"""A job that waits for other jobs cannot deadlock the workers or the stock."""

import pytest
from celery import group

from forebay.worker.slots import MOST_SUSPENDED


@pytest.mark.slow
def test_more_parents_than_a_worker_lets_rest_wait_for_children_of_their_own_task(cell):
    parents = group(cell.task("tree", 1, 1) for _ in range(MOST_SUSPENDED + 50)).delay()
    cell.start_worker(concurrency=64)

    assert parents.get(timeout=90) == [1] * (MOST_SUSPENDED + 50)


def test_one_slot_and_one_permit_are_enough_for_any_nesting(cell):
    cell.start_worker(concurrency=1, admission__max_requests=1)
    jobs = [
        cell.task("tree", 3, 3).delay(),
        cell.task("tree", 40, 1).delay(),
        cell.task("tree_of_threads", 3).delay(),
        cell.task("tree_of_threads", 3, in_own_loop=True).delay(),
    ]

    assert [job.get(timeout=60) for job in jobs] == [27, 1, 8, 8]
    assert cell.simulator.peak_in_flight == 1


def test_a_blocking_get_on_the_loop_is_refused(cell):
    cell.start_worker()

    with pytest.raises(RuntimeError, match=r"await job\.wait"):
        cell.task("gets_on_the_loop").delay().get(timeout=10)


def test_parents_that_wait_in_helper_threads_leave_threads_for_their_children(cell):
    parents = group(cell.task("tree_by_to_thread", 2) for _ in range(50)).delay()
    cell.start_worker(concurrency=64)

    assert parents.get(timeout=60) == [1] * 50
