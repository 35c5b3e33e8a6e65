"""No prompt, answer or key in a log, span, metric or event, even when the server quotes the prompt in an error."""

import json
import threading

import pytest

from forebay import errors
from forebay.celery_app.exceptions import cause_of
from forebay.queue.records import Cause
from tests.support.ports import free_port
from tests.support.processes import eventually
from tests.support.telemetry import Scrape

SECRET = "s3cret"
WAYS = ("plain", "cause", "group", "ours", "expected", "reject", "exit", "unpicklable", "retry", "retry ours", "orphan")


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
    events = []
    with cell.app.connection_for_read() as connection:
        listener = cell.app.events.Receiver(connection, handlers={"*": events.append})
        thread = threading.Thread(target=listener.run, daemon=True)
        thread.start()
        # Celery calls a worker and a listener ready before they subscribe, and what is sent until then is lost.
        eventually(lambda: cell.app.control.enable_events(reply=True, limit=1, timeout=2))
        eventually(lambda: events)  # the worker's heartbeat

        tasks = ("forebay.chat", "ask", "ask_blocking", "wraps_the_error")
        jobs = [cell.task(task, prompt).delay() for task in tasks for prompt in (SECRET, f"poison {SECRET}")]
        jobs.append(cell.task("gives_up", SECRET).delay())
        jobs += [mistyped := cell.task("doubled", {"x": SECRET}).delay(), cell.task("parses_badly", SECRET).delay()]
        quoting = {way: cell.task("quotes", SECRET, way).delay() for way in WAYS}
        jobs += [*quoting.values(), cell.task("quotes_in_a_hook", SECRET).delay()]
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
    receiver.wait_for("run/quotes", len(WAYS) + 2)
    receiver.wait_for("run/quotes_in_a_hook")
    letters = [cell.command("dead", "--limit", "0"), cell.command("dead", "show", quoting["cause"].id)]
    for place in (worker.output, repr(events), repr(receiver.raw), repr(letters)):
        assert all(words in place for words in ("ValueError", "return float(text)", "dead show ID --prompt"))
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
        repr(letters),
        repr(
            [
                letter.cause._replace(text=None, whole_traceback=None, server_message=None)
                for letter in cell.letters().values()
            ]
        ),
    ):
        assert SECRET not in place
    # The caller does get the server's words.
    for job in (jobs[1], jobs[3]):
        with pytest.raises(errors.InternalError, match=SECRET):
            job.get()
    with pytest.raises(ValueError, match=SECRET):
        quoting["plain"].get()
    assert SECRET in cell.report("dead", "show", quoting["plain"].id, "--prompt")["message"]
    assert SECRET in cell.report("dead", "show", quoting["cause"].id, "--prompt")["traceback"]
    with pytest.raises(ValueError, match="Input should be a valid integer"):
        mistyped.get()


def test_a_setting_shows_the_text_of_an_exception(cell):
    worker = cell.start_worker(show_exception_text=True)

    cell.task("quotes", SECRET).delay().get(timeout=20, propagate=False)

    worker.wait_for(SECRET)
    assert SECRET in cell.command("dead")[1]


def test_a_dead_letter_of_format_1_keeps_its_text_for_those_who_ask():
    frames = f'  File "app.py", line 3, in read\n    float(text)\nValueError: {SECRET}\n'
    stored = {"type": "ValueError", "message": SECRET, "server_message": None, "traceback": frames}

    cause = Cause.decode(json.dumps(stored))

    assert (SECRET in cause.message + cause.traceback, "app.py" in cause.traceback) == (False, True)
    assert (cause.text, cause.whole_traceback) == (SECRET, frames)


def test_a_reply_that_could_not_be_used_is_not_worded_as_a_success():
    cause = cause_of(errors.EmptyOutput(SECRET, 200), shows_text=False)

    assert (cause.message, cause.server_message) == ("The server's reply could not be used", SECRET)
