import httpx
import pytest
from celery.exceptions import TaskRevokedError

from forebay.tasks import chat
from tests.support.ports import free_port
from tests.support.processes import CELERY, Process, eventually, variables
from tests.support.telemetry import status_of


@pytest.fixture
def flower(cell):
    port = free_port()
    command = [*CELERY, "-A", "workers.flower", "flower", "--address=127.0.0.1", f"--port={port}"]
    environment = variables(redis_url=cell.redis.url) | {"FLOWER_UNAUTHENTICATED_API": "true"}
    with (
        Process(command, env=environment),
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as client,
    ):
        eventually(lambda: status_of(f"{client.base_url}/healthcheck") == 200)
        yield client


def start_workers(cell, flower, count):
    for number in range(count):
        cell.launch([*CELERY, "-A", "workers.app", "worker", "--task-events", "-n", f"w{number}@test"], concurrency=2)
    for worker in cell.workers:
        worker.wait_for(r" ready\.")
    eventually(lambda: sum(flower.get("/api/workers?status=true").json().values()) == count)
    eventually(
        lambda: (
            len([w for w in flower.get("/api/workers?refresh=true").json().values() if "active_queues" in w]) == count
        )
    )


@pytest.mark.slow
def test_flower_shows_states_and_the_true_queue_length_and_revokes(cell, flower):
    start_workers(cell, flower, 1)
    done, failed = chat.delay("done"), chat.delay("x", temperature=-1)
    failed.get(timeout=10, propagate=False)
    done.get(timeout=10)
    cell.simulator.set(fault="hang")
    running, other, waiting, *rest = (chat.delay(f"job {n}") for n in range(9))
    cell.simulator.wait_until(lambda: cell.simulator.in_flight == 2)

    def states():
        tasks = flower.get("/api/tasks").json()
        return [tasks.get(job.id, {}).get("state") for job in (done, failed, running, waiting)]

    eventually(lambda: states() == ["SUCCESS", "FAILURE", "STARTED", None])
    assert flower.get("/api/queues/length").json() == {"active_queues": [{"name": "forebay", "messages": 7}]}

    flower.post(f"/api/task/revoke/{waiting.id}").raise_for_status()
    flower.post(f"/api/task/revoke/{running.id}?terminate=true").raise_for_status()
    for job in (waiting, running):
        with pytest.raises(TaskRevokedError):
            job.get(timeout=10)
    cell.simulator.set(fault="none")
    assert all(job.get(timeout=10) for job in (other, *rest))
    eventually(lambda: states()[2:] == ["REVOKED", "REVOKED"])
    assert not cell.sent("job 2")


@pytest.mark.slow
def test_a_browser_shows_the_workers_and_a_finished_job_and_no_prompt(browser, cell, flower, tmp_path):
    start_workers(cell, flower, 2)
    job = chat.delay("s3cret")
    job.get(timeout=10)

    def look(path, *expected):
        def is_shown():
            return all(words in browser.find_element("tag name", "body").text for words in expected)

        browser.get(f"{flower.base_url}{path}")
        eventually(is_shown)
        browser.save_screenshot(tmp_path / f"{path.split('/')[1]}.png")
        assert "s3cret" not in browser.page_source

    eventually(lambda: flower.get("/api/tasks").json().get(job.id, {}).get("state") == "SUCCESS")
    look("/workers", "w0@test", "w1@test", "Online")
    look("/tasks", "forebay.chat", "SUCCESS")
    look(f"/task/{job.id}", job.id, "SUCCESS", "(hidden)")
    look("/worker/w0@test", "w0@test")
    look("/broker", "forebay")


@pytest.mark.slow
def test_another_sites_page_can_neither_read_nor_drive_it(browser, cell, flower):
    start_workers(cell, flower, 1)
    job = chat.apply_async(["x"], countdown=600)
    revoke = f"{flower.base_url}/api/task/revoke/{job.id}"

    for header in ({"host": "site.example"}, {"origin": "http://site.example"}, {"sec-fetch-site": "cross-site"}):
        assert flower.post(revoke, headers=header).status_code == 403
        assert flower.get("/workers", headers=header).status_code == 403
    browser.get(f"{cell.simulator.url}/metrics")
    script = "fetch(arguments[0], {method: 'POST', mode: 'no-cors'}).then(reply => arguments[1](reply.type))"
    assert (browser.execute_async_script(script, revoke), job.state) == ("opaque", "PENDING")

    browser.get(f"{flower.base_url}/workers")
    assert browser.execute_async_script(script, revoke) == "basic"
    eventually(lambda: job.state == "REVOKED")
