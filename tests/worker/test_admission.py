from forebay.simulator.threaded import Simulator
from forebay.tasks import chat


def test_max_requests_holds_over_all_workers_and_kinds_of_job(cell):
    for _ in range(2):
        cell.start_worker(admission__max_requests=5, retry__waits="0")
    cell.simulator.set(first_token_seconds=0.03, poison="poison")
    jobs = []
    for n in range(30):
        jobs.append(chat.delay(f"built in {n}"))
        jobs.append(chat.apply_async([f"urgent {n}"], lane="critical"))
        jobs.append(cell.task("ask_blocking", f"thread {n}").delay())
        jobs.append(cell.task("ask_many", ["a", "b", "c"]).delay())
    poisoned = [chat.delay("poison") for _ in range(5)]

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


def test_a_users_task_is_not_starved_by_another_workers_backlog(cell):
    cell.start_worker(admission__max_requests=1, flags=["--queues", "forebay"])
    cell.start_worker(admission__max_requests=1, flags=["--queues", "own"])
    cell.simulator.set(first_token_seconds=0.1)
    backlog = [chat.delay(f"bulk {n}") for n in range(200)]

    cell.task("ask", "mine").apply_async(queue="own").get(timeout=30)

    assert not backlog[-1].ready()
    cell.simulator.set(first_token_seconds=0)
    backlog[-1].get(timeout=30)
