"""Redis behind passwords, ACL users, TLS and Sentinel."""

import signal
import subprocess
from contextlib import ExitStack
from urllib.parse import quote

import pytest

from forebay import create_flower_app, errors
from forebay.tasks import chat
from tests.support.cell import Cell, text_of
from tests.support.ports import free_port
from tests.support.processes import Process, RedisServer, eventually, redis_program
from tests.support.programs import program

PASSWORD = "p@ss/w;o,r#d%"
LOGIN = f"forebay:{quote(PASSWORD, safe='')}"
USER = ["--user", "forebay", "on", f">{PASSWORD}", "~*", "&*", "+@all", "-@dangerous"]


@pytest.fixture
def certificate(tmp_path):
    program("openssl")
    path = tmp_path / "redis.pem"
    making = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "1"]
    making += ["-subj", "/CN=redis", "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", path, "-out", path]
    subprocess.run(making, check=True, capture_output=True)
    return path


def tls_settings(certificate, port):
    files = dict.fromkeys(["tls-cert-file", "tls-key-file", "tls-ca-cert-file"], certificate)
    return files | {"tls-port": port, "tls-auth-clients": "no", "tls-replication": "yes"}


def as_flags(settings):
    return [word for name, value in settings.items() for word in (f"--{name}", value)]


def exercise(cell):
    assert text_of(chat.delay("hello").get(timeout=20)) == "hello"
    assert (cell.task("add", 1, 2) | cell.task("add", 3)).delay().get(timeout=20) == 6
    assert eventually(lambda: cell.app.control.ping(limit=1, timeout=2))
    later = chat.apply_async(["later"], countdown=60)
    later.revoke()
    assert later.state == "REVOKED"
    assert any(worker["is_alive"] for worker in cell.report("status")["workers"])


@pytest.mark.slow
def test_an_acl_user_over_tls(tmp_path, forebay_simulator, certificate):
    port = free_port()
    address, key = f"127.0.0.1:{port}/0", tmp_path / "locked.pem"
    subprocess.run(["openssl", "ec", "-in", certificate, "-aes128", "-passout", "pass:sesame", "-out", key], check=True)
    tls = f"ssl_ca_certs={certificate}&ssl_certfile={certificate}&ssl_keyfile={key}&ssl_password=sesame"
    with (
        RedisServer(tmp_path, *as_flags(tls_settings(certificate, port)), *USER) as server,
        Cell(server, forebay_simulator, f"rediss://{LOGIN}@{address}?{tls}") as cell,
    ):
        worker = cell.start_worker()
        exercise(cell)

        assert "may not run INFO" in cell.command("doctor")[1]
        inspect = cell.app.control.inspect(limit=1, timeout=10)
        for shown in map(str, (worker.output, inspect.stats(), inspect.conf(), inspect.report())):
            assert str(port) in shown
            assert "ss/w" not in shown
            assert "ss%2Fw" not in shown
            assert "sesame" not in shown
        for url, reason in [
            (f"rediss://forebay:wrong@{address}?ssl_ca_certs={certificate}", "invalid username-password"),
            (f"rediss://{LOGIN}@{address}", "certificate verify failed"),
        ]:
            status, output = cell.command("status", redis_url=url)
            assert (status, reason in output, "wrong" in output) == (3, True, False)
            with Cell(server, forebay_simulator, url), pytest.raises(errors.RedisUnreachable, match=reason):
                chat.delay("refused")


def test_a_password_and_another_database(tmp_path, forebay_simulator):
    with RedisServer(tmp_path) as server:
        server.client.config_set("requirepass", PASSWORD)
        with Cell(server, forebay_simulator, f"redis://:{quote(PASSWORD, safe='')}@127.0.0.1:{server.port}/3") as cell:
            cell.start_worker()
            exercise(cell)

        assert list(server.client.info("keyspace")) == ["db3"]


class Watched(ExitStack):
    """A master, two replicas and a Sentinel, all over TLS and behind passwords."""

    def __init__(self, folder, certificate):
        super().__init__()
        self.servers = {}
        for _ in range(3):
            port = free_port()
            (folder / str(port)).mkdir()
            flags = [*as_flags(tls_settings(certificate, port) | {"repl-diskless-sync-delay": 0}), *USER]
            flags += ["--replicaof", "127.0.0.1", next(iter(self.servers))] if self.servers else []
            self.servers[port] = self.enter_context(RedisServer(folder / str(port), *flags))
        master_port = next(iter(self.servers))
        self.master, *self.replicas = self.servers.values()
        eventually(lambda: all(each.client.info()["master_link_status"] == "up" for each in self.replicas))

        port = free_port()
        settings = tls_settings(certificate, port) | {"port": 0, "bind": "127.0.0.1", "dir": folder, "requirepass": "s"}
        settings |= {
            "sentinel monitor": f"jobs 127.0.0.1 {master_port} 1",
            "sentinel down-after-milliseconds": "jobs 1500",
            "sentinel failover-timeout": "jobs 5000",
        }
        (folder / "sentinel.conf").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
        self.sentinel = self.enter_context(Process([redis_program(), folder / "sentinel.conf", "--sentinel"]))
        self.sentinel.wait_for(r"\+slave", times=2)
        # The first Sentinel named is down.
        self.url = f"rediss+sentinel://{LOGIN}@127.0.0.1:{free_port()},127.0.0.1:{port}/jobs/0"
        self.url += f"?sentinel_password=s&ssl_ca_certs={certificate}&wait_replicas=1"


@pytest.mark.slow
@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_failover_loses_no_job_and_changes_no_outcome(tmp_path, forebay_simulator, certificate, monkeypatch, end):
    with Watched(tmp_path, certificate) as watched, Cell(watched.master, forebay_simulator, watched.url) as cell:
        worker = cell.start_worker(concurrency=10)
        cell.simulator.set(first_token_seconds=0.1)
        jobs = [chat.delay(f"job {n}") for n in range(100)]
        before = [job.get(timeout=20) for job in jobs[:15]]

        watched.master.signal(end)

        replies = [cell.app.AsyncResult(job.id).get(timeout=60) for job in jobs]
        assert [text_of(reply) for reply in replies] == [f"job {n}" for n in range(100)]
        assert replies[:15] == before
        assert "+switch-master" in watched.sentinel.output
        exercise(cell)
        monkeypatch.setenv("FOREBAY_REDIS_URL", watched.url)
        with create_flower_app() as flower, flower.connection() as connection:
            assert flower.control.ping(limit=1, timeout=10, connection=connection)
        assert "CRITICAL" not in worker.output


def test_with_wait_replicas_nothing_is_told_to_a_caller_that_no_replica_has(tmp_path, forebay_simulator):
    (tmp_path / "replica").mkdir()
    with (
        RedisServer(tmp_path, "--repl-diskless-sync-delay", 0) as master,
        RedisServer(tmp_path / "replica", "--replicaof", "127.0.0.1", master.port) as replica,
        Cell(master, forebay_simulator, f"{master.url}?wait_replicas=1") as cell,
    ):
        cell.start_worker()
        job = cell.task("hold", "a").delay()
        cell.wait_for_start("a")

        replica.signal(signal.SIGSTOP)
        cell.let_go("a")
        eventually(lambda: master.client.exists(f"celery-task-meta-{job.id}"))

        with pytest.raises(TimeoutError):
            job.get(timeout=1)
        with pytest.raises(errors.RedisUnreachable, match="wait_replicas is 1"):
            chat.apply_async(["unconfirmed"], retry=False)
        assert not cell.simulator.requests
        replica.signal(signal.SIGCONT)
        assert job.get(timeout=20)
