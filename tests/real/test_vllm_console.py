"""The console, at default settings, while a real vLLM is stopped, killed and brought back."""

import os
import signal

from tests.real.conftest import KEY, needs_vllm, vllm
from tests.support.console import Console
from tests.support.gateway import Gateway, rows
from tests.support.ports import free_port

pytestmark = needs_vllm

_SAFE = r", since \d\d:\d\d \(\d+ s\); the \d+ jobs in the queue are safe; "


def test_the_console_follows_a_server_that_is_stopped_killed_and_brought_back(browser, cell, tmp_path):
    port = free_port()
    with vllm("chat", tmp_path, "--max-num-seqs", "4", port=port) as server:
        settings = {"servers": server.url, "server_api_key": KEY}
        gateway = Gateway(cell, tmp_path / "files", **settings)
        cell.start_worker(**settings)
        me = gateway.caller()
        batch = me.start_batch(rows(300, max_tokens=4))
        page = Console(browser, gateway.url).open(f"batch?id={batch.id}")

        for number, words in ((signal.SIGSTOP, "hangs"), (signal.SIGKILL, "is down")):
            page.shows("#banner", "All is well", 120)
            page.shows("#outlook", r"About \d+ (s|min) left", 120)
            os.killpg(server.process.pid, number)
            page.shows("#banner", f"The server {server.url} {words}{_SAFE}", 60)
            page.shows("h1", "Stalled")
            assert " left" not in page("main")
            assert me.show(batch)["is_stalled"]
            if number == signal.SIGSTOP:
                os.killpg(server.process.pid, signal.SIGCONT)

    (again := tmp_path / "again").mkdir()
    with vllm("chat", again, port=port):
        page.shows("#banner", "All is well", 120)
        page.shows("h1", "Completed", 200)

    assert sorted(each["custom_id"] for each in me.lines(me.ended(batch).output_file_id)) == sorted(
        f"r{number}" for number in range(300)
    )
    health = me.http.get("/servers/history").json()["servers"][server.url]["health"]
    assert {"well", "down"} <= set(health)
    assert page.errors() == []
