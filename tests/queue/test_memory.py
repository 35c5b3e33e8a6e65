"""Which jobs may start when their results would take Redis near its maxmemory."""

import pytest

from forebay.queue.records import JobCommit
from tests.queue.support import Worker, enqueue, job, outcome

RESULT = outcome("x" * 250_000)


def answer(worker, leases):
    worker.finish(*(JobCommit(lease, {lease.id: RESULT}) for lease in leases))


@pytest.fixture
def worker(client):
    """A worker before 200 jobs, whose results are known to be large. Redis has room for about fifty."""
    client.config_set("maxmemory", 16 * 2**20)
    worker = Worker(client, "w")
    enqueue(client, *(job(f"j{number}") for number in range(200)))
    answer(worker, worker.claim(1).leases)
    return worker


def test_further_claims_start_nothing_while_the_requests_in_flight_will_fill_the_room(client, worker):
    leases = worker.claim().leases

    assert 20 < len(leases) < 60
    assert [worker.ids() for _ in range(3)] == [[]] * 3
    answer(worker, leases)
    assert client.info("memory")["used_memory"] < 16 * 2**20


@pytest.mark.parametrize("cause", ["a retry", "a lost lease"])
def test_a_job_that_was_overtaken_runs_again_so_that_a_reader_in_order_can_go_on(client, worker, cause):
    first = worker.claim(1).leases[0]
    while leases := worker.claim().leases:
        answer(worker, leases)
    client.setrange("ballast", 500_000, "x")

    if cause == "a retry":
        worker.finish(JobCommit(first, again_in_seconds=0))
    else:
        worker.join()

    assert worker.ids() == [first.id]
