"""`forebay server` changes the servers of workers and gateways that are running."""

import pytest

from forebay.tasks import chat
from tests.support.cell import text_of
from tests.support.gateway import Gateway, refusal
from tests.support.processes import FOREBAY, Process, eventually, variables


@pytest.mark.slow
def test_a_server_that_one_worker_knows_serves_the_gateway_once_it_is_added(cell, simulators, tmp_path):
    (second,) = simulators(1, model="second", api_key="its-own-key")
    (tmp_path / "key").write_text("its-own-key\n")
    cell.start_worker(servers=f"{cell.simulator.url},{second.url}", server_api_key="its-own-key")
    me = Gateway(cell, tmp_path / "files").caller()
    assert chat.delay("job", model="second").get(timeout=30)
    assert refusal(me.chat(model="second")) == (503, "no_server")

    status, said = cell.command("server", "add", f"{second.url}/v1", "--key-file", tmp_path / "key")

    assert (status, "1 worker and 1 gateway can use it" in said) == (0, True), said
    assert me.chat(model="second").status_code == 200
    assert "its-own-key" not in cell.command("server", "list", "--json")[1]
    (tmp_path / "key").write_text("\n")
    status, said = cell.command("server", "add", second.url, "--key-file", tmp_path / "key")
    assert (status, said.endswith("is empty.\n")) == (2, True)


@pytest.mark.slow
def test_a_drain_lets_requests_end_and_a_removal_outlasts_restarts_and_fails_no_job(cell, simulators):
    (second,), (embedder,) = simulators(1), simulators(1, kind="embed", model="embedder")
    cell.simulator.set(token_seconds=0.01)
    first_worker = cell.start_worker(servers=f"{cell.simulator.url},{embedder.url}")
    slow = chat.delay("slow", min_tokens=300)
    cell.simulator.wait_until(lambda: cell.sent("slow"))

    assert cell.report("server", "drain", cell.simulator.url, "--wait")["in_flight"] == 0
    assert text_of(slow.get(timeout=30)).startswith("slow")
    waiting = chat.delay("waiting")
    assert cell.command("server", "remove", cell.simulator.url)[0] == 0
    eventually(lambda: cell.report("status")["missing_models"])
    assert "No worker or gateway has" in cell.command("server", "remove", "http://127.0.0.1:9")[1]

    assert cell.command("server", "add", second.url)[0] == 0
    assert text_of(waiting.get(timeout=30)) == "waiting"
    first_worker.kill()
    cell.start_worker()
    with Process([*FOREBAY, "worker"], env=variables(redis_url=cell.url)) as bare:
        eventually(lambda: len([each for each in cell.report("status")["workers"] if each["is_alive"]]) >= 3)
        for job in chat.delay_many(["later"] * 20):
            job.get(timeout=30)
        assert bare.popen.poll() is None
    assert (len(cell.sent("slow")), cell.sent("waiting"), cell.sent("later")) == (1, [], [])
