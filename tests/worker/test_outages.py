"""Waiting is not failing."""

import itertools
import socket
import time

import pytest

from forebay import errors
from forebay.simulator.threaded import Simulator
from forebay.tasks import chat, embed
from tests.support.cell import text_of
from tests.support.processes import eventually

OPENED = "Circuit breaker OPENED - inference server unhealthy"
CLOSED = "Circuit breaker CLOSED - inference server recovered"


def is_canary(request):
    return request.prompt == "ping"


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["closed", "hang", "error", "dead"])
def test_a_backlog_goes_through_an_outage_with_none_failed(cell, fault):
    # With no retries at all, one wrongly spent attempt would fail its job.
    timeout = 2 if fault == "hang" else 60
    worker = cell.start_worker(retry__waits=",", breaker__reset_seconds=0.3, request_timeout_seconds=timeout)
    simulator = cell.simulator
    simulator.set(first_token_seconds=0.2)
    jobs = [chat.delay(f"job {n}") for n in range(300)]
    simulator.wait_until(lambda: len(simulator.requests) >= 40)

    simulator.set(fault=fault)
    worker.wait_for(OPENED)
    # Every job is back in Redis, and stays there through several failed probes.
    eventually(lambda: not any(key.endswith(":leases") for key in cell.leftovers()))
    before = len(simulator.requests)
    if fault != "closed":
        simulator.wait_until(lambda: len(simulator.requests) >= before + 3)
    during = simulator.requests[before:]
    assert not all(job.ready() for job in jobs)
    simulator.set(fault="none", first_token_seconds=0)

    assert [text_of(job.get(timeout=30)) for job in jobs] == [f"job {n}" for n in range(300)]
    assert all(map(is_canary, during))
    assert all(later.at - earlier.at >= 0.3 for earlier, later in itertools.pairwise(during))
    assert len(simulator.requests) < 300 + 100
    worker.wait_for(CLOSED)
    assert worker.output.count(OPENED) == 1


def test_a_closed_port_is_knocked_on_only_by_timed_probes(cell):
    worker = cell.start_worker(breaker__reset_seconds=0.3)
    cell.simulator.set(fault="closed")
    jobs = [chat.delay(f"job {n}") for n in range(100)]
    worker.wait_for(OPENED)
    eventually(lambda: not any(key.endswith(":leases") for key in cell.leftovers()))

    probes = []
    with socket.create_server(("127.0.0.1", int(cell.simulator.url.rpartition(":")[2]))) as port:
        while len(probes) < 4:
            with port.accept()[0] as connection:
                request = connection.recv(1000)
                assert request.startswith(b"GET ")
                probes += [time.monotonic()] * request.startswith(b"GET /v1/models")
                connection.sendall(b"HTTP/1.1 502 Bad Gateway\r\nConnection: close\r\nContent-Length: 0\r\n\r\n")
    cell.simulator.set(fault="none")

    assert all(later - earlier >= 0.3 for earlier, later in itertools.pairwise(probes))
    assert all(job.get(timeout=30) for job in jobs)


@pytest.mark.slow
def test_a_server_that_is_merely_busy_is_not_ill(cell):
    worker = cell.start_worker(retry__waits="0")
    # A long prefill in the only slot: no counter moves, and the canary queues through more than one look.
    cell.simulator.set(slots=1, first_token_seconds=22, poison="poison")
    slow = chat.delay("slow")
    cell.simulator.wait_until(lambda: cell.sent("slow"))
    poisoned = [chat.delay("poison") for _ in range(20)]
    cell.simulator.wait_until(lambda: cell.sent("ping"))
    cell.simulator.set(first_token_seconds=0)

    assert all(isinstance(job.get(timeout=60, propagate=False), errors.InternalError) for job in poisoned)
    assert slow.get(timeout=10)
    assert OPENED not in worker.output


@pytest.mark.slow
def test_requests_that_fall_silent_in_the_servers_own_queue_keep_their_attempts(cell):
    worker = cell.start_worker(retry__waits=",", http__read_seconds=2, admission__find_limit=False)
    cell.simulator.set(slots=1, first_token_seconds=0.25)
    eventually(lambda: cell.app.control.cancel_consumer("forebay", reply=True, limit=1, timeout=2))
    jobs = [chat.delay(f"job {n}") for n in range(20)]
    cell.app.control.add_consumer("forebay")

    assert all(job.get(timeout=30) for job in jobs)
    worker.wait_for("set admission.max_requests")


@pytest.mark.slow
def test_poison_jobs_fail_alone_at_the_default_breaker_settings(cell):
    worker = cell.start_worker(concurrency=8, retry__waits="0.1,0.2,0.4")
    cell.simulator.set(poison="poison")
    poisoned = [chat.delay(f"poison {n}") for n in range(20)]
    healthy = [chat.delay(f"healthy {n}") for n in range(50)]

    assert [text_of(job.get(timeout=30)) for job in healthy] == [f"healthy {n}" for n in range(50)]
    for number, job in enumerate(poisoned):
        with pytest.raises(errors.InternalError, match="cannot run this request"):
            job.get(timeout=30)
        times = [request.at for request in cell.sent(f"poison {number}")]
        waits = [later - earlier for earlier, later in itertools.pairwise(times)]
        assert all(wait >= 0.75 * least for wait, least in zip(waits, (0.1, 0.2, 0.4), strict=True))
    assert OPENED not in worker.output


@pytest.mark.parametrize("task", ["forebay.chat", "ask", "ask_blocking"])
def test_a_job_that_waits_for_its_retry_holds_no_permit_and_no_slot(cell, task):
    worker = cell.start_worker(concurrency=2, admission__max_requests=1, retry__waits="600", drain_seconds=0)
    cell.simulator.set(poison="poison")
    poisoned = [cell.task(task, f"poison {n}").delay() for n in range(20)]

    assert cell.task(task, "healthy").delay().get(timeout=30)
    assert not any(job.ready() for job in poisoned)
    assert cell.simulator.peak_in_flight == 1
    worker.popen.terminate()
    worker.wait()
    assert cell.app.control.purge() == 20


def test_a_retry_succeeds_once_the_fault_has_passed(cell):
    cell.start_worker(retry__waits="0.5,0.5,0.5")
    cell.simulator.set(poison="flaky")
    jobs = [chat.delay("flaky 1"), cell.task("ask", "flaky 2").delay()]
    cell.simulator.wait_until(lambda: len(cell.sent("flaky 1")) == 2 and len(cell.sent("flaky 2")) >= 1)

    cell.simulator.set(poison=None)

    assert all(job.get(timeout=10) for job in jobs)
    assert cell.runs("flaky 2") == 1


@pytest.mark.parametrize("task", ["ask", "ask_blocking"])
def test_a_users_task_waits_out_an_outage_without_running_again(cell, task):
    worker = cell.start_worker(concurrency=4, retry__waits=",", breaker__reset_seconds=0.2)
    cell.simulator.set(fault="closed")
    jobs = [cell.task(task, f"job {n}").delay() for n in range(40)]
    worker.wait_for(OPENED)

    # Though more jobs wait than there are slots, one that calls no model still runs.
    assert cell.task("add", 1, 2).delay().get(timeout=10) == 3
    assert sum(cell.runs(f"job {n}") for n in range(40)) < 20
    cell.simulator.set(fault="none")

    assert all(job.get(timeout=30).startswith(f"[simulated] job {n} ") for n, job in enumerate(jobs))
    assert [cell.runs(f"job {n}") for n in range(40)] == [1] * 40


def test_an_embedding_server_gets_a_canary_that_it_can_answer(cell):
    cell.simulator.set(kind="embed", poison="poison")
    worker = cell.start_worker(retry__waits="0", breaker__reset_seconds=0.2)

    with pytest.raises(errors.InternalError):
        embed.delay("poison").get(timeout=10)
    assert OPENED not in worker.output
    cell.simulator.set(fault="error")
    job = embed.delay("through the outage")
    worker.wait_for(OPENED)
    cell.simulator.set(fault="none")

    assert job.get(timeout=10)["data"]
    assert {request.path for request in cell.simulator.requests if is_canary(request)} == {"/v1/embeddings"}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["overloaded", "rate_limited"])
def test_an_overloaded_server_costs_no_attempt_and_is_left_in_peace(cell, fault):
    worker = cell.start_worker(concurrency=4, retry__waits=",")
    cell.simulator.set(fault=fault)
    jobs = [chat.delay(f"job {n}") for n in range(100)]
    cell.simulator.wait_until(lambda: len(cell.simulator.requests) >= 10)
    first, *_, last = cell.simulator.requests[:10]
    worker.wait_for("turns requests away")

    cell.simulator.set(fault="none")

    assert all(job.get(timeout=30) for job in jobs)
    assert last.at - first.at >= (1 if fault == "rate_limited" else 0.25)
    assert OPENED not in worker.output


def test_each_server_has_a_breaker_of_its_own(cell):
    with Simulator() as other:
        worker = cell.start_worker(servers=f"{cell.simulator.url},{other.url}", retry__waits=",")
        other.set(fault="error")
        cell.simulator.set(first_token_seconds=0.05)

        jobs = [chat.delay(f"job {n}") for n in range(100)]

        assert all(job.get(timeout=30) for job in jobs)
        assert worker.output.count(OPENED) == worker.output.count(f"{OPENED} ({other.url})") == 1
