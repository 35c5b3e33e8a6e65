"""No prompt, answer or key in a log, span, metric or event, even when the server quotes the prompt in an error."""

import json
import threading

import pytest

from forebay import errors
from tests.support.ports import free_port
from tests.support.processes import eventually
from tests.support.telemetry import Scrape

SECRET = "s3cret"


def test_nothing_private_leaves_the_worker(cell, receiver):
    cell.simulator.set(api_key=f"key-{SECRET}", poison="poison")
    port = free_port()
    worker = cell.start_worker(
        flags=["--loglevel", "DEBUG"],
        env=receiver.variables(),
        metrics_port=port,
        server_api_key=f"key-{SECRET}",
        retry__waits="0",
    )
    events, is_listening = [], threading.Event()
    with cell.app.connection_for_read() as connection:
        listener = cell.app.events.Receiver(connection, handlers={"*": events.append})
        listener.on_consume_ready = lambda *_, **__: is_listening.set()
        thread = threading.Thread(target=listener.run)
        thread.start()
        is_listening.wait(10)
        cell.app.control.enable_events(reply=True, limit=1, timeout=10)

        tasks = ("forebay.chat", "ask", "ask_blocking", "wraps_the_error")
        jobs = [cell.task(task, prompt).delay() for task in tasks for prompt in (SECRET, f"poison {SECRET}")]
        jobs.append(cell.task("gives_up", SECRET).delay())
        jobs += [cell.task("doubled", {"x": SECRET}).delay(), cell.task("parses_badly", SECRET).delay()]
        for job in jobs:
            job.get(timeout=20, propagate=False)
        try:
            eventually(lambda: sum(event["type"] in ("task-succeeded", "task-failed") for event in events) == len(jobs))
        finally:
            listener.should_stop = True
            thread.join()
    receiver.wait_for("run/gives_up")
    receiver.wait_for("run/wraps_the_error", 2)
    receiver.wait_for("run/doubled")
    receiver.wait_for("run/parses_badly")
    assert "Input should be a valid integer" in worker.output
    running = cell.task("hold", f"held {SECRET}").delay()
    cell.wait_for_start(f"held {SECRET}")
    inspect = cell.app.control.inspect(limit=1, timeout=10)
    reports = [inspect.active(), inspect.query_task(running.id), inspect.stats(), inspect.conf()]
    cell.let_go(f"held {SECRET}")

    assert running.id in json.dumps(reports)
    for place in (
        worker.output,
        repr(receiver.raw),
        Scrape(f"http://127.0.0.1:{port}").text,
        repr(events),
        repr(reports),
    ):
        assert SECRET not in place
    # The caller does get the server's words.
    for job in (jobs[1], jobs[3]):
        with pytest.raises(errors.InternalError, match=SECRET):
            job.get()
