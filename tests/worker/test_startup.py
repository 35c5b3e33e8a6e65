import socket

import kombu.pools
import pytest

from forebay import create_app, errors
from forebay.simulator.threaded import Simulator
from forebay.tasks import chat
from tests.support.cell import Cell
from tests.support.ports import free_port
from tests.support.processes import CELERY, FOREBAY, RedisServer, run, variables
from tests.support.programs import program

both_commands = pytest.mark.parametrize(
    "command", [[*FOREBAY, "worker"], [*CELERY, "-A", "workers.app", "worker"]], ids=["forebay", "celery"]
)


@both_commands
def test_with_no_server_the_worker_exits_and_takes_no_job(cell, command):
    cell.simulator.set(fault="closed")
    job = chat.delay("kept")

    worker = cell.launch(command)

    assert worker.wait(timeout=20) == 3
    assert f"Inference server unreachable at {cell.simulator.url}" in worker.output
    assert "Traceback" not in worker.output
    assert job.state == "PENDING"
    assert cell.app.control.purge() == 1


@pytest.mark.slow
def test_a_server_that_accepts_and_never_answers_is_unreachable(cell):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        worker = cell.launch(servers=url)

        assert worker.wait(timeout=20) == 3
    assert f"Inference server unreachable at {url}" in worker.output


@both_commands
def test_with_no_redis_the_worker_says_so_and_keeps_the_password(command, forebay_simulator):
    port = free_port()
    settings = variables(redis_url=f"redis://:hunter2@127.0.0.1:{port}/0", servers=forebay_simulator.url)

    status, output = run(command, env=settings, timeout=20)

    assert status == 3
    assert f"Redis unreachable at redis://127.0.0.1:{port}/0" in output
    assert "hunter2" not in output


@both_commands
def test_a_bad_setting_stops_the_start(command):
    status, output = run(command, env=variables(lease_secnds=5))

    assert (status, output) == (
        2,
        "Unknown setting lease_secnds (from FOREBAY_LEASE_SECNDS). Did you mean FOREBAY_LEASE_SECONDS?\n",
    )


def test_startup_wait_seconds_lets_the_worker_wait(cell):
    cell.simulator.set(fault="closed")
    worker = cell.launch(startup_wait_seconds=60)
    job = chat.delay("early")
    worker.wait_for("Waiting for it")

    cell.simulator.set(fault="none")

    assert job.get(timeout=20)


def test_one_reachable_server_is_enough_and_the_other_joins_later(cell):
    with Simulator(model="late", fault="closed") as late:
        worker = cell.start_worker(servers=f"{late.url},{cell.simulator.url}")
        assert chat.delay("x").get(timeout=10)["model"] == "simulator"

        late.set(fault="none")

        worker.wait_for("offers late")
        assert chat.delay("x", model="late").get(timeout=10)["model"] == "late"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ([*FOREBAY, "worker", "--app", "tasks.py"], "leave out the .py"),
        ([*FOREBAY, "worker", "--app", "nowhere"], "no module named 'nowhere'"),
        ([*FOREBAY, "worker", "--app", "json"], "found no app there"),
        ([*CELERY, "-A", "workers.app", "worker", "--pool", "threads"], "brings its own pool"),
        ([*FOREBAY, "worker", "--server", "gpu-1:8000"], "Bad setting servers: expected a URL"),
        ([*FOREBAY, "worker"], "No inference server is set"),
    ],
)
def test_bad_usage_exits_2(command, message):
    status, output = run(command)

    assert status == 2
    assert message in output


def test_a_wrong_key_is_told_from_an_outage(cell):
    cell.simulator.set(api_key="right")
    worker = cell.launch(server_api_key="wrong")

    assert worker.wait() == 2
    assert "refused the key" in worker.output


def test_a_producer_without_redis_gets_a_typed_error():
    with create_app(redis_url=f"redis://127.0.0.1:{free_port()}"), pytest.raises(errors.RedisUnreachable):
        chat.delay("x")


def test_a_full_redis_refuses_a_job_clearly(tmp_path):
    with RedisServer(tmp_path) as server, create_app(redis_url=server.url):
        chat.delay("fits")
        server.client.config_set("maxmemory", 1)

        with pytest.raises(errors.QueueFull, match="at its maxmemory, and takes no new job"):
            chat.delay("does not")
        kombu.pools.reset()


@pytest.mark.slow
def test_redis_over_tls_with_a_password(tmp_path, forebay_simulator):
    certificate, key, port = tmp_path / "cert.pem", tmp_path / "key.pem", free_port()
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    assert run([program("openssl"), *request.split(), "-out", certificate, "-keyout", key])[0] == 0
    flags = ["--tls-port", port, "--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    url = f"rediss://:p%40ss@127.0.0.1:{port}/1"
    with RedisServer(tmp_path, *flags, "--requirepass", "p@ss") as server:
        status, output = run([*FOREBAY, "worker", "--redis-url", url, "--server", forebay_simulator.url])
        assert status == 3
        assert "certificate verify failed" in output

        server.url = f"{url}?ssl_ca_certs={certificate}"
        with Cell(server, forebay_simulator) as cell:
            cell.start_worker()
            assert chat.delay("x").get(timeout=10)


def test_celerys_own_variables_do_not_redirect_the_queue(cell, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", f"redis://127.0.0.1:{free_port()}/0")
    monkeypatch.setenv("CELERY_RESULT_BACKEND", "cache+memory://")
    cell.start_worker()

    assert chat.delay("x").get(timeout=10)
