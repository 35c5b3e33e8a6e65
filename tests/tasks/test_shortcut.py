"""Built-in jobs that go round Celery's publishing and its tracer look like those that do not."""

import functools
import json
import time

import celery
import pytest
from celery import signals

from forebay import errors
from forebay.protocol.routes import EMBED
from forebay.queue.producer import result_key
from forebay.simulator.mock import Mock
from forebay.tasks import chat, embed, message
from tests.support.cell import text_of
from tests.support.processes import FOREBAY, eventually
from tests.support.stored import job_message, job_record

THROUGH_CELERY = {"time_limit": 600}


def stored(cell, job):
    job.get(timeout=30)
    return cell.redis.client.get(result_key(job.id))


@pytest.mark.parametrize(("task", "request_"), [(chat, "naïve \u2028 😀"), (chat, "lone \ud83d"), (embed, ["a", "b"])])
def test_the_result_is_the_same_either_way_and_the_server_is_asked_once(cell, task, request_):
    cell.start_worker()

    metas = [json.loads(stored(cell, task.apply_async([request_], **options))) for options in ({}, THROUGH_CELERY)]

    assert list(metas[0]) == list(metas[1])
    for meta in metas:
        del meta["task_id"], meta["date_done"], meta["result"]["id"], meta["result"]["created"]
    assert metas[0] == metas[1]
    assert len(cell.simulator.requests) == 2


def test_a_plain_job_takes_the_shortcut_and_a_failure_is_reported_without_a_second_request(cell):
    cell.start_worker()
    # Only Celery's encoder puts spaces in.
    assert stored(cell, chat.delay("a")).startswith(b'{"status":"SUCCESS"')
    assert stored(cell, chat.apply_async(["a"], **THROUGH_CELERY)).startswith(b'{"status": "SUCCESS"')
    cell.simulator.set(max_model_len=1)

    with pytest.raises(errors.InvalidParameters):
        (failed := chat.delay("too long")).get(timeout=30)

    assert (len(cell.sent("too long")), list(cell.letters())) == (1, [failed.id])


def test_inspect_heartbeats_and_events_that_begin_in_mid_run_see_the_job(cell):
    cell.start_worker()
    cell.simulator.set(fault="hang")
    job, seen = chat.delay("a"), []
    cell.simulator.wait_until(lambda: cell.sent("a"))
    inspect = cell.app.control.inspect(timeout=10, limit=1)

    ((active,),) = inspect.active().values()
    assert (active["id"], active["name"], active["args"]) == (job.id, "forebay.chat", "(hidden)")
    assert [found[job.id][0] for found in inspect.query_task(job.id).values()] == ["active"]

    def hear(event):
        seen.append(event)
        if event["type"] == "worker-heartbeat" and len(seen) == 1:
            cell.app.control.enable_events(reply=True, limit=1, timeout=10)
            cell.simulator.set(fault="none")
        receiver.should_stop = event["type"] == "task-succeeded"

    with cell.app.connection() as connection:
        receiver = cell.app.events.Receiver(connection, handlers={"*": hear})
        receiver.capture(timeout=20, wakeup=False)

    assert (seen[0]["active"], seen[-1]["uuid"], len(cell.sent("a"))) == (1, job.id, 1)
    assert text_of(job.get(timeout=10)) == "a"


def test_a_copy_is_the_message_that_celery_would_send(cell):
    def sent(job):
        record, message = job_record(cell.redis.client, job.id), job_message(cell.redis.client, job.id)
        del record["since"], record["sequence"]
        message = json.loads(message.replace(job.id.encode(), b"ID"))
        del message["properties"]["delivery_tag"]
        return record, message

    first, copy = (chat.delay("same", tenant="t", lane="batch", seed=1) for _ in range(2))

    assert first.id != copy.id
    assert sent(first) == sent(copy)
    assert sent(chat.delay("same", tenant="other"))[0]["tenant"] == "other"
    cell.app.control.purge()


def test_copies_end_when_the_app_or_the_task_changes_or_a_handler_wants_to_see_each_job(cell, monkeypatch):
    def headers():
        return json.loads(job_message(cell.redis.client, chat.delay("a").id))["headers"]

    def stamp(headers, **_):
        headers["at"] = time.monotonic()

    assert headers()["ignore_result"] is headers()["ignore_result"] is False
    monkeypatch.setattr(cell.app.tasks["forebay.chat"], "ignore_result", True)
    cell.app.tasks["forebay.chat"]._exec_options = None
    assert headers()["ignore_result"] is True
    signals.before_task_publish.connect(stamp)
    try:
        assert headers()["at"] < headers()["at"]
    finally:
        signals.before_task_publish.disconnect(stamp)
    cell.app.conf.task_compression = "gzip"
    cell.app.amqp.__dict__.pop("send_task_message")
    assert headers()["compression"] == headers()["compression"] == "application/x-gzip"
    eventually(lambda: cell.app.control.purge())


@pytest.mark.parametrize(
    ("vector", "is_skimmed"),
    [
        ("[0.5,-1e-05, 3]", True),
        *(
            (each, False)
            for each in (
                "[]",
                "[ ]",
                "[null]",
                "[NaN]",
                "[1e999]",
                "[1e-9,1e999]",
                "[1E999]",
                "[true]",
                '["1"]',
                "[[1]]",
                "[{}]",
                "[1,]",
                "7",
                '"AAAAAA=="',
            )
        ),
    ],
)
def test_only_vectors_that_are_sure_to_be_sound_are_stored_unread(vector, is_skimmed):
    def skimmed(*indexes):
        items = ",".join(f'{{"index": {index}, "embedding": {vector}}}' for index in indexes)
        return EMBED.skim({"input": ["a", "b"]}, f'{{"data": [{items}], "usage": {{"prompt_tokens": 2}}}}'.encode())

    assert EMBED.usage(skimmed(0, 1)).input_tokens == 2 * is_skimmed
    assert skimmed(1, 0) is skimmed(0) is skimmed(0, 0) is None


def test_two_vectors_with_one_index_are_refused():
    with pytest.raises(errors.InvalidOutput, match="two vectors with the same index"):
        EMBED.usable({"input": ["a", "b"]}, {"data": [{"index": 0, "embedding": [n]} for n in (1, 2)]})


def test_a_job_that_fails_while_its_worker_drains_has_its_failure_stored(cell):
    with Mock(fault="hang") as server:
        server.reply("No.", finish_reason="content_filter")
        worker, job = cell.start_worker(servers=server.url), chat.delay("a", model="simulator")
        server.wait_until(lambda: server.in_flight)
        worker.popen.terminate()
        eventually(lambda: not cell.report("status")["workers"][0]["queues"], every=0.1)

        server.set(fault="none")

        assert worker.wait() == 0
        assert (job.state, len(server.requests), list(cell.letters())) == ("FAILURE", 1, [job.id])


def test_a_wrapper_of_celerys_own_sending_sees_each_job(cell, monkeypatch):
    send, callers = celery.Task.apply_async, iter(["first", "second"])

    @functools.wraps(send)
    def wrapper(*args, **options):
        return send(*args, **options, headers={"caller": next(callers)})

    chat.delay("a")
    monkeypatch.setattr(celery.Task, "apply_async", wrapper)
    messages = [json.loads(job_message(cell.redis.client, chat.delay("a").id)) for _ in range(2)]

    assert [each["headers"]["caller"] for each in messages] == ["first", "second"]
    cell.app.control.purge()


def test_a_hook_on_a_builtin_task_is_called(cell, tmp_path):
    hook = "type(app.tasks['forebay.chat']).on_success = lambda *_: logging.warning('The hook has run')"
    (tmp_path / "hooked.py").write_text(f"import logging, forebay\napp = forebay.create_app()\n{hook}\n")
    worker = cell.start_worker([*FOREBAY, "worker", "--app", "hooked"], env={"PYTHONPATH": str(tmp_path)})

    assert chat.delay("a").get(timeout=30)
    worker.wait_for("The hook has run")


@pytest.mark.parametrize("kind", ["decimal", "unknown"])
def test_what_a_model_writes_comes_back_as_written_though_celery_would_take_it_for_a_type(kind, cell):
    written = {"__type__": kind, "__value__": "1"}
    with Mock() as server:
        server.reply(tool_calls={"look_up": written})
        cell.start_worker(servers=server.url)

        reply = message.delay("a", model="simulator", max_tokens=9).get(timeout=30)

    assert (reply["content"][-1]["input"], len(server.requests)) == (written, 1)
