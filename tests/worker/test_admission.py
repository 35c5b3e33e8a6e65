import httpx
import pytest

from forebay.queue import stock
from forebay.queue.admin.status import read_status
from forebay.settings import AdmissionSettings
from forebay.simulator.threaded import Simulator
from forebay.tasks import chat
from tests.support.processes import eventually


@pytest.mark.slow
def test_max_requests_holds_over_all_workers_and_kinds_of_job(cell):
    for _ in range(2):
        cell.start_worker(admission__max_requests=5, retry__waits="0")
    cell.simulator.set(fault="hang", first_token_seconds=0.03, poison="poison")
    jobs = []
    for n in range(30):
        jobs.append(chat.delay(f"built in {n}"))
        jobs.append(chat.apply_async([f"urgent {n}"], lane="critical"))
        jobs.append(cell.task("ask_blocking", f"thread {n}").delay())
        jobs.append(cell.task("ask_many", ["a", "b", "c"]).delay())
    poisoned = [chat.delay("poison") for _ in range(5)]
    # Left to answer at once, the server may never hold five on a slow machine.
    cell.simulator.wait_until(lambda: cell.simulator.in_flight >= 5)
    cell.simulator.set(fault="none")

    assert all(job.get(timeout=60) for job in jobs)
    assert all(isinstance(job.get(timeout=60, propagate=False), Exception) for job in poisoned)
    assert cell.simulator.peak_in_flight == 5


def test_the_cap_is_for_each_server(cell):
    with Simulator(fault="hang") as other:
        cell.simulator.set(fault="hang")
        cell.start_worker(servers=f"{cell.simulator.url},{other.url}", admission__max_requests=3, admission__headroom=0)
        jobs = [chat.delay(f"job {n}") for n in range(20)]

        for server in (cell.simulator, other):
            server.wait_until(lambda server=server: server.in_flight == 3)
        for server in (cell.simulator, other):
            server.set(fault="none")

        assert all(job.get(timeout=10) for job in jobs)
        assert (cell.simulator.peak_in_flight, other.peak_in_flight) == (3, 3)


def test_concurrency_holds_but_a_critical_job_does_not_wait_for_a_slot(cell):
    cell.start_worker(concurrency=3)
    cell.simulator.set(fault="hang")
    backlog = [chat.apply_async([f"bulk {n}"], lane="batch") for n in range(30)]
    cell.simulator.wait_until(lambda: cell.simulator.in_flight == 3)

    urgent = chat.apply_async(["urgent"], lane="critical")

    cell.simulator.wait_until(lambda: cell.sent("urgent"))
    cell.simulator.set(fault="none")
    assert all(job.get(timeout=10) for job in (urgent, *backlog))
    assert cell.simulator.peak_in_flight == 4


@pytest.mark.slow
def test_a_users_task_is_not_starved_by_another_workers_backlog(cell):
    cell.start_worker(admission__max_requests=1, flags=["--queues", "forebay"])
    cell.start_worker(admission__max_requests=1, flags=["--queues", "own"])
    cell.simulator.set(first_token_seconds=0.1)
    backlog = [chat.delay(f"bulk {n}") for n in range(200)]

    cell.task("ask", "mine").apply_async(queue="own").get(timeout=30)

    assert not backlog[-1].ready()
    cell.simulator.set(first_token_seconds=0)
    backlog[-1].get(timeout=30)


def limit_of(cell):
    return read_status(cell.redis.client).servers[0].limit


def upper_mark_of(cell):
    url = cell.simulator.url
    return stock.read_levels([url], AdmissionSettings()).run(cell.redis.client).servers[url].upper


def inside(cell):
    state = httpx.get(f"{cell.simulator.url}/simulator", trust_env=False).json()
    return state["running"], state["in_flight"] - state["running"]


@pytest.mark.slow
def test_the_limit_finds_itself_and_leaves_a_critical_job_a_free_slot(cell):
    cell.simulator.set(slots=24, token_seconds=0.05, output_tokens=1)
    for _ in range(2):
        cell.start_worker(concurrency=64)
    backlog = [chat.delay(f"bulk {n}", lane="batch", min_tokens=10 + n % 20) for n in range(900)]
    urgent = []

    # One slot is kept at first. Once critical jobs have wanted more, it is two.
    for headroom in (1, 2):
        eventually(lambda room=headroom: limit_of(cell) == 24 and inside(cell) == (24 - room, 0))
        cell.simulator.set(fault="hang")
        eventually(lambda room=headroom: cell.simulator.in_flight == 24 - room)
        urgent += [chat.delay(f"urgent {headroom}", lane="critical") for _ in range(3)]
        cell.simulator.wait_until(lambda room=headroom: len(cell.sent(f"urgent {room}")) == room)
        assert (cell.simulator.in_flight, urgent[-1].locate()) == (24, "waiting")
        cell.simulator.set(fault="none")
        assert all(job.get(timeout=30) for job in urgent)
        eventually(lambda: upper_mark_of(cell) == 22)

    cell.simulator.set(token_seconds=0)
    assert all(job.get(timeout=30) for job in backlog)


@pytest.mark.slow
def test_a_small_worker_that_joins_raises_a_limit_that_the_workers_slots_had_set(cell):
    simulator = cell.simulator
    simulator.set(slots=64, first_token_seconds=0.5)
    backlog = chat.delay_many([f"job {n}" for n in range(1500)])
    cell.start_worker(concurrency=20)
    # The climb passes 20 slots with a limit of 24, and then comes back to them.
    eventually(lambda: simulator.peak_in_flight >= 18 and limit_of(cell) in range(18, 22))

    cell.start_worker(concurrency=3)

    simulator.wait_until(lambda: simulator.peak_in_flight >= 22)
    simulator.set(first_token_seconds=0)
    assert all(job.get(timeout=30) for job in backlog)


def test_refusals_give_the_limit_of_a_server_with_no_metrics(cell):
    cell.simulator.set(slots=6, max_waiting=0, metrics=False, fault="hang")
    cell.start_worker(retry__waits=",")
    backlog = [chat.delay(f"bulk {n}") for n in range(60)]

    eventually(lambda: limit_of(cell) == 6)

    cell.simulator.set(fault="none", max_waiting=None)
    assert all(job.get(timeout=30) for job in backlog)


@pytest.mark.slow
def test_the_caches_use_gives_a_limit_in_size(cell):
    cell.simulator.set(memory_tokens=10_000, first_token_seconds=0.3)
    cell.start_worker()
    backlog = [chat.delay(f"{n:04}" * 1000) for n in range(300)]

    def size_limit():
        levels = stock.read_levels([cell.simulator.url], AdmissionSettings()).run(cell.redis.client)
        return levels.servers[cell.simulator.url].size_limit or 0

    eventually(lambda: 8000 < size_limit() < 10_000 and inside(cell) == (8, 0))
    cell.simulator.set(first_token_seconds=0)
    assert all(job.get(timeout=30) for job in backlog)
