"""Workers and servers that come and go."""

import ctypes.util
import json
import os

import httpx
import psutil
import pytest

from forebay.tasks import chat
from tests.support.cell import text_of
from tests.support.ports import free_port
from tests.support.processes import FOREBAY, Process, eventually
from tests.support.programs import lacking
from tests.support.telemetry import Scrape, get, status_of


class HeadlessService:
    """A name whose addresses change, through the real getaddrinfo with nss_wrapper's own hosts file in front."""

    def __init__(self, cell, folder):
        library = ctypes.util.find_library("nss_wrapper") or lacking("libnss-wrapper")
        self._cell, self._hosts, self._port = cell, folder / "hosts", free_port()
        self.url = f"dns+http://vllm.invalid:{self._port}"
        self.variables = {"LD_PRELOAD": library, "NSS_WRAPPER_HOSTS": str(self._hosts)}
        self._version = 0
        self.publish()

    def start_replica(self, number):
        flags = ["--host", f"127.0.0.{number}", "--port", self._port, "--first-token-seconds", 0.1]
        self._cell.enter_context(Process([*FOREBAY, "simulate", *flags])).wait_for("Simulating")
        return f"http://127.0.0.{number}:{self._port}"

    def publish(self, *numbers):
        draft = self._hosts.with_name("draft")
        draft.write_text("127.0.0.1 localhost\n" + "".join(f"127.0.0.{number} vllm.invalid\n" for number in numbers))
        # nss_wrapper notices a change by the whole second.
        self._version += 1
        os.utime(draft, (self._version, self._version))
        draft.replace(self._hosts)


def served(replica):
    return get(f"{replica}/simulator").json()["requests"]


@pytest.mark.slow
def test_workers_follow_the_replicas_behind_a_name(cell, tmp_path):
    service, port = HeadlessService(cell, tmp_path), free_port()
    first, second = service.start_replica(2), service.start_replica(3)
    service.publish(2)
    worker = cell.start_worker(
        servers=service.url, env=service.variables, metrics_port=port, admission__max_requests=2, retry__waits=","
    )
    jobs = [chat.delay(f"job {n}") for n in range(400)]

    def breakers():
        samples = Scrape(f"http://127.0.0.1:{port}").samples
        return {sample.labels["server"]: sample.value for sample in samples if sample.name == "circuit_breaker_state"}

    eventually(lambda: served(first))
    assert served(second) == 0
    service.publish(2, 3)
    eventually(lambda: served(second))
    httpx.post(f"{first}/simulator", json={"fault": "error"}, trust_env=False)
    eventually(lambda: breakers() == {first: 2, second: 0})

    service.publish()
    eventually(lambda: breakers() == {})
    eventually(lambda: first not in Scrape(f"http://127.0.0.1:{port}").text)
    assert not jobs[-1].ready()
    httpx.post(f"{second}/simulator", json={"first_token_seconds": 0, "token_seconds": 0}, trust_env=False)
    service.publish(3)

    assert [text_of(job.get(timeout=30)) for job in jobs] == [f"job {n}" for n in range(400)]
    assert get(f"{second}/simulator").json()["peak_in_flight"] == 2
    assert worker.output.count("OPENED") == 1


@pytest.mark.slow
def test_on_demand_a_missing_server_is_logged_and_a_new_replica_relieves_a_full_one(cell, tmp_path):
    service = HeadlessService(cell, tmp_path)
    first, second = service.start_replica(2), service.start_replica(3)
    httpx.post(f"{first}/simulator", json={"fault": "hang"}, trust_env=False)
    worker = cell.start_worker(
        servers=service.url, env=service.variables, probe_on_demand=True, admission__max_requests=1
    )
    held, waiting = chat.delay("held"), chat.delay("waiting")
    worker.wait_for("Jobs are waiting. Inference server unreachable at")
    service.publish(2)
    eventually(lambda: served(first))
    # Past the look that the first request itself brings on.
    cell.task("add", 1, 1).apply_async(countdown=2.5).get(timeout=10)

    service.publish(2, 3)

    assert waiting.get(timeout=15)
    assert (served(second), held.ready()) == (1, False)
    httpx.post(f"{first}/simulator", json={"fault": "none"}, trust_env=False)


@pytest.mark.slow
def test_a_name_with_no_address_is_unreachable_at_the_start(cell, tmp_path):
    service = HeadlessService(cell, tmp_path)
    worker = cell.launch(servers=service.url, env=service.variables)

    assert worker.wait() == 3
    assert f"Inference server unreachable at {service.url}" in worker.output


@pytest.mark.slow
def test_probing_on_demand_sends_nothing_until_a_job_needs_a_server(cell):
    simulator, port = cell.simulator, free_port()
    url = f"http://127.0.0.1:{port}"
    worker = cell.start_worker(probe_on_demand=True, metrics_port=port, breaker__reset_seconds=0.1)

    def stays_quiet():
        """Longer than the worker's every period of looking: 2 s for models, and 5 s for load."""
        before = simulator.hits
        cell.task("add", 1, 1).apply_async(countdown=5.5).get(timeout=20)
        return simulator.hits == before

    assert status_of(f"{url}/readyz") == 200
    assert stays_quiet()
    assert simulator.hits == 0

    assert text_of(chat.delay("wake").get(timeout=10)) == "wake"
    simulator.set(fault="error")
    chat.delay("never answered")
    worker.wait_for("OPENED")
    eventually(lambda: cell.app.control.purge() == 1)
    # The first span lets the last probes and readings end.
    assert stays_quiet() or stays_quiet()

    simulator.set(fault="none")
    assert text_of(chat.delay("wake again").get(timeout=10)) == "wake again"


@pytest.mark.heavy
@pytest.mark.timeout(300)
def test_going_from_8_to_16_workers_under_load_loses_no_job(cell):
    simulator = cell.simulator
    simulator.set(slots=64, first_token_seconds=0.5)
    jobs = [chat.delay(f"job {n}") for n in range(4000)]

    # By the cap alone: on busy cores, the search for the limit can settle a little under such small workers' slots.
    capped = {"admission__max_requests": 64, "admission__find_limit": False}

    def add_eight_workers():
        for worker in [cell.launch(concurrency=4, **capped) for _ in range(8)]:
            worker.wait_for(r" ready\.", timeout=120)

    add_eight_workers()
    simulator.wait_until(lambda: simulator.peak_in_flight >= 30)
    assert simulator.peak_in_flight <= 32
    add_eight_workers()
    # The headroom keeps 3 of the 64 slots free.
    simulator.wait_until(lambda: simulator.peak_in_flight == 61)

    assert [text_of(job.get(timeout=120)) for job in jobs] == [f"job {n}" for n in range(4000)]
    assert (len(simulator.requests), simulator.peak_in_flight) == (4000, 61)
    assert all("succeeded in" in worker.output for worker in cell.workers)
    memory = [round(psutil.Process(worker.pid).memory_info().rss / 2**20) for worker in cell.workers]
    print("Resident MiB of each worker:", json.dumps(memory))
    assert max(memory) < 1024


def test_sigterm_ends_a_worker_that_still_waits_for_its_server(cell):
    cell.simulator.set(fault="closed")
    worker = cell.launch(startup_wait_seconds="inf")
    worker.wait_for("Waiting for it")

    worker.popen.terminate()

    assert worker.wait() == 0
