"""`forebay serve`, with real signals."""

import os
import random
import re
import signal
import socket
import threading
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest

from forebay import create_app, errors
from forebay.queue.connection import connect
from tests.support.cell import text_of
from tests.support.gateway import ask, is_gone
from tests.support.ports import free_port
from tests.support.processes import FOREBAY, Process, eventually, run, variables


class Site(ExitStack):
    """One data folder and its ports, and the commands that serve them in turn."""

    def __init__(self, folder, simulator):
        super().__init__()
        self.folder, self.simulator = folder, simulator
        self.redis_port, self.port = free_port(), free_port()
        self.url = f"redis://localhost:{self.redis_port}/0"
        self.env = {"XDG_DATA_HOME": str(folder)}
        self.command = [*FOREBAY, "serve", "--server", simulator.url, "--port", self.port]
        self.app = self.enter_context(create_app("tests", redis_url=self.url))
        self.callback(lambda: self.app.backend.client.close())
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{self.port}", trust_env=False, timeout=40)
        self.enter_context(self.http)

    def launch(self, *flags, env=None, **options):
        command = [*self.command, "--redis-port", self.redis_port, *flags]
        return self.enter_context(Process(command, env=self.env | (env or {}), **options))

    def start(self, *flags, **options):
        served = self.launch(*flags, **options)
        served.wait_for("Forebay is ready", timeout=60)
        return served

    def chat(self, prompt):
        return self.app.send_task("forebay.chat", [prompt])


@pytest.fixture
def site(tmp_path, forebay_simulator):
    with Site(tmp_path, forebay_simulator) as site:
        yield site


def parts(served):
    return psutil.Process(served.pid).children(recursive=True)


def part(served, word):
    """The program itself, below its guard."""
    guards = psutil.Process(served.pid).children()
    return next(each for guard in guards for each in guard.children() if word in " ".join(each.cmdline()))


def test_it_serves_jobs_and_live_requests_from_a_redis_that_satisfies_the_doctor(site):
    served = site.start()

    assert text_of(site.chat("job").get(timeout=30)) == "job"
    assert text_of(site.http.post("/v1/chat/completions", json=ask("live")).json()) == "live"
    assert site.url in served.output
    assert f"127.0.0.1:{site.port}/v1" in served.output
    assert "assets/console.js" in site.http.get("/").text
    eventually(lambda: site.http.get("/status/health").json()["state"] == "well", every=0.1)
    status, said = run([*FOREBAY, "doctor", "--redis-url", site.url])
    assert (status, said.endswith("0 problems, 0 warnings.\n")) == (0, True), said
    listening = [each.laddr.ip for process in parts(served) for each in process.net_connections() if not each.raddr]
    assert "127.0.0.1" in listening
    assert set(listening) <= {"127.0.0.1", "::1"}
    assert (site.folder / "forebay").stat().st_mode & 0o077 == 0

    status, said = run([*site.command, "--redis-port", free_port()], env=site.env)
    assert (status, f"(process {served.pid}) is using {site.folder}/forebay" in said) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_stop_lets_the_running_job_finish_and_leaves_no_process(site, stop):
    served = site.start()
    started = parts(served)
    site.simulator.set(first_token_seconds=1)
    job = site.chat("slow")
    site.simulator.wait_until(lambda: site.simulator.in_flight == 1)

    served.signal(stop)

    assert served.wait() == 0
    assert all(map(is_gone, started))
    assert not re.search("Traceback|Redis: ", served.output)
    site.simulator.set(fault="closed")
    site.start()
    assert text_of(job.get(timeout=5)) == "slow"


@pytest.mark.slow
def test_after_sigkill_nothing_is_left_and_a_start_from_another_folder_has_the_jobs_and_files(site, tmp_path):
    site.simulator.set(fault="closed")
    served = site.start("--loglevel", "ERROR")
    started = parts(served)
    jobs = [site.chat(f"job {number}") for number in range(100)]
    assert site.simulator.url in run([*FOREBAY, "doctor", "--redis-url", site.url])[1]
    assert "No worker" not in run([*FOREBAY, "why", jobs[0].id, "--redis-url", site.url])[1]
    upload = site.http.post("/v1/files", files={"file": b"{}"}, data={"purpose": "batch"}).json()

    served.signal(signal.SIGKILL)

    eventually(lambda: all(map(is_gone, started)))
    site.start(cwd=tmp_path, env=variables(redis_url=site.url))
    site.simulator.set(fault="none")
    assert [text_of(job.get(timeout=60)) for job in jobs] == [f"job {number}" for number in range(100)]
    assert site.http.get(f"/v1/files/{upload['id']}/content").content == b"{}"


@pytest.mark.slow
def test_each_part_that_dies_is_started_again(site):
    served = site.start()

    for count, word in enumerate(("redis-server", "service_main gateway", "service_main worker"), 1):
        part(served, word).kill()
        served.wait_for("starts again", times=count)

    def is_up():
        with suppress(httpx.TransportError):
            return site.http.get("/readyz").is_success

    eventually(is_up)
    assert text_of(site.chat("again").get(timeout=60)) == "again"


@pytest.mark.slow
def test_a_daemon_that_a_task_has_started_does_not_hide_the_workers_death(site, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import forebay, subprocess\napp = forebay.create_app()\n"
        "@app.task\ndef spawn(): return subprocess.Popen(['sleep', '120'], start_new_session=True).pid\n"
    )
    served = site.start("--app", "mine", cwd=tmp_path)
    site.callback(psutil.Process(site.app.send_task("mine.spawn").get(timeout=30)).kill)

    part(served, "service_main worker").kill()

    served.wait_for("The worker ended with status 137")


@pytest.mark.slow
def test_it_does_not_adopt_a_redis_on_its_port_and_uses_the_one_that_it_is_given(site, redis_server):
    status, said = run([*site.command, "--redis-port", redis_server.port], env=site.env)
    assert (status, f"Port {redis_server.port} belongs to another program" in said) == (2, True)
    assert redis_server.client.dbsize() == 0

    with Process(site.command, env=site.env | variables(redis_url=redis_server.url)) as served:
        served.wait_for("Forebay is ready")
        job = site.http.post("/v1/jobs", json={"body": ask("x")}).json()
        assert site.http.get(f"/v1/jobs/{job['id']}?wait=30").json()["status"] == "completed"
        assert "a restart of it loses accepted jobs" in served.output
        assert not [each for each in parts(served) if "redis-server" in each.name()]


@pytest.mark.slow
def test_it_stops_when_another_program_takes_the_port_of_its_dead_redis(site):
    served = site.start(env=variables(drain_seconds=0))
    started, redis = parts(served), part(served, "redis-server")
    served.signal(signal.SIGSTOP)
    redis.kill()
    eventually(lambda: not psutil.pid_exists(redis.pid))

    with socket.create_server(("127.0.0.1", site.redis_port)):
        served.signal(signal.SIGCONT)
        assert (served.wait(), "belongs to another program" in served.output) == (2, True)
    assert all(map(is_gone, started))


@pytest.mark.slow
def test_a_start_that_cannot_work_says_why(site, tmp_path):
    def refusal(*flags, **settings):
        status, said = run(
            [*site.command, "--redis-port", site.redis_port, *flags], env=site.env | variables(**settings)
        )
        assert status
        return said

    (tmp_path / "file").touch()
    assert "it is not a folder" in refusal("--data", tmp_path / "file")
    assert "--data is empty" in refusal("--data", "")
    assert "Leave out one" in refusal(redis_url="redis://127.0.0.1:1/0")
    with socket.create_server(("127.0.0.1", site.port)):
        assert f"Cannot listen on 127.0.0.1:{site.port}" in refusal()
    (log,) = (tmp_path / "forebay/redis").rglob("*.incr.aof")
    log.write_bytes(b"not Redis's")
    assert "redis-check-aof" in refusal()
    assert log.read_bytes() == b"not Redis's"

    old = tmp_path / "bin" / "redis-server"
    old.parent.mkdir()
    old.write_text("#!/bin/sh\necho Redis server v=6.2.7\n")
    old.chmod(0o755)
    site.env["PATH"] = str(old.parent)
    assert "were stored by Redis 7 or later" in refusal()


def test_a_crash_does_not_exit_as_a_run_with_failed_rows_does(tmp_path):
    (tmp_path / "broken.py").write_text("1 / 0")

    with Process([*FOREBAY, "serve", "--app", "broken"], cwd=tmp_path) as served:
        assert (served.wait(), "ZeroDivisionError" in served.output) == (70, True)


@pytest.mark.slow
def test_it_runs_a_users_tasks_and_the_gateway_has_their_apps_settings(site, tmp_path, simulators):
    (tmp_path / "mine.py").write_text(
        "import forebay\napp = forebay.create_app(models={'fast': {'target': 'simulator'}})\n"
        "@app.task\ndef double(number): return 2 * number\n"
        "@app.task\nasync def ask(url):\n"
        "    async with forebay.Client(url) as client: return (await client.chat('elsewhere')).text\n"
    )
    site.start("--app", "mine", "--data", "here", cwd=tmp_path)

    assert site.app.send_task("mine.double", [4]).get(timeout=30) == 8
    assert site.http.post("/v1/chat/completions", json=ask("x", model="fast")).is_success
    assert (tmp_path / "here/redis").is_dir()
    (other,) = simulators(1)
    site.app.send_task("mine.ask", [other.url]).get(timeout=30)
    assert [request.prompt for request in other.requests] == ["elsewhere"]


@pytest.mark.heavy
def test_twenty_sigkills_under_submits_lose_no_accepted_job(site, tmp_path):
    chance, accepted, is_done = random.Random(17), {}, threading.Event()

    def through_the_gateway(prompt):
        return site.http.post("/v1/jobs", json={"body": ask(prompt)}).raise_for_status().json()["id"]

    def submit(name, send):
        number = 0
        while not is_done.wait(0.01):
            number += 1
            with suppress(errors.RedisUnreachable, httpx.HTTPError):
                accepted[send(f"{name} {number}")] = f"{name} {number}"

    senders = {"python": lambda prompt: site.chat(prompt).id, "gateway": through_the_gateway}
    threads = [threading.Thread(target=submit, args=each) for each in senders.items()]
    for thread in threads:
        thread.start()
    try:
        for kill in range(20):
            (folder := tmp_path / f"from-{kill}").mkdir()
            served = site.launch(cwd=folder)
            # One kill in four comes as soon as Redis takes jobs, while the other parts are starting.
            if kill % 4:
                served.wait_for("Forebay is ready", timeout=60)
            goal = len(accepted) + chance.randrange(1, 200)
            eventually(lambda goal=goal: len(accepted) >= goal, timeout=60)
            for process in [served, *parts(served) * (kill % 2)]:
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
            assert served.wait() == -signal.SIGKILL
    finally:
        is_done.set()
        for thread in threads:
            thread.join()

    site.start()
    with connect(site.url) as client:
        eventually(lambda: client.exists(*(f"celery-task-meta-{job}" for job in accepted)) == len(accepted), 120, 0.5)
    assert {job: text_of(site.app.AsyncResult(job).get(timeout=10)) for job in accepted} == accepted
    print(f"{len(accepted):,} jobs were accepted and answered, with {len(site.simulator.requests):,} requests")
