"""A message that cannot run is set aside with its reason, and stops nothing else."""

import base64
import json
import pickle
import zlib

import pytest
from celery import Celery, chord
from celery.exceptions import ChordError, NotRegistered
from hypothesis import given
from hypothesis import strategies as st

from forebay import errors
from forebay.messages.build import make_job
from forebay.messages.parse import LARGEST_MESSAGE
from forebay.queue import consumer
from forebay.queue.admin import demand
from forebay.queue.records import InboxEntry, Lease, NewJob
from forebay.task_context.job import MOST_SENT_WITH_COMMIT, RunningJob
from forebay.tasks import chat
from forebay.worker.inbox import _job_or_error
from tests.queue.support import TASK, job


def message(job_id, body=None, envelope=(), **headers):
    whole = json.loads(make_job("add", [1, 2], job_id=job_id, queue="forebay", lane="", tenant="").message)
    whole["headers"] |= headers
    if body is not None:
        whole["body"], whole["properties"]["body_encoding"] = base64.b64encode(body).decode(), "base64"
    return json.dumps(whole | dict(envelope))


@pytest.mark.slow
def test_each_kind_of_bad_message_is_a_dead_letter_with_its_reason(cell):
    bad = {
        "pickled": (
            "Only JSON",
            {"body": pickle.dumps([[], {}, {}]), "envelope": {"content-type": "application/x-python-serialize"}},
        ),
        "torn": ("cannot be decoded", {"body": b"[[1, 2"}),
        "deep": ("cannot be decoded", {"body": b"[" * 100_000}),
        "shape": ("not a list of arguments", {"body": b"[1, 2, 3]"}),
        "bomb": ("unpacks to more", {"body": zlib.compress(b" " * 2**27), "compression": "application/x-gzip"}),
        "limit": ("time limits", {"timelimit": ["soon", None]}),
        "index": ("group_index", {"group_index": 10**400}),
        "expiry": ("expires is a time", {"expires": "never"}),
        "unknown": ("'missing'", {"task": "missing"}),
    }
    pushed = [message(job_id, **parts) for job_id, (_, parts) in bad.items()]
    cell.redis.client.lpush("forebay", message("before"), b"", b"\xff junk", *pushed, message("after"))

    cell.start_worker()

    assert [cell.app.AsyncResult(job_id).get(timeout=20) for job_id in ("before", "after")] == [3, 3]
    for job_id in bad:
        with pytest.raises(NotRegistered if job_id == "unknown" else errors.InvalidJob):
            cell.app.AsyncResult(job_id).get(timeout=10)
    reasons = {letter.id: letter.cause.message for letter in cell.letters().values()}
    assert all(reason in reasons.pop(job_id) for job_id, (reason, _) in bad.items())
    assert list(reasons.values()) == ["The message is not JSON"] * 2
    assert cell.command("dead", "retry", "--all")[0] == 1
    assert "junk" in "".join(cell.command("dead", "show", name, "--prompt")[1] for name in reasons)


@pytest.mark.parametrize("option", ["countdown", "expires"])
@pytest.mark.parametrize("seconds", [float("inf"), 1e12])
def test_a_time_that_never_comes_is_refused(cell, option, seconds):
    with pytest.raises(errors.InvalidJob, match="before the year 10000"):
        chat.apply_async(["Hello"], **{option: seconds})


@pytest.mark.slow
def test_a_request_with_page_images_runs_and_one_past_the_limit_is_refused(cell):
    cell.start_worker()
    page = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 4 * 2**20}}

    def request(pages):
        return {"messages": [{"role": "user", "content": [page] * pages}]}

    assert chat.delay(request(10)).get(timeout=60)
    with pytest.raises(errors.InvalidJob, match="the limit is 64 MiB"):
        chat.delay(request(13))
    with Celery(broker=cell.url, set_as_current=False) as plain, plain.connection() as connection:
        job_id = plain.send_task("forebay.chat", [request(13)], queue="forebay", connection=connection).id
    with pytest.raises(errors.InvalidJob, match="the limit is 64 MiB"):
        cell.app.AsyncResult(job_id).get(timeout=60)
    assert cell.letters()[job_id].size > LARGEST_MESSAGE
    assert len(cell.simulator.requests) == 1


@pytest.mark.slow
def test_an_unknown_task_fails_its_chain_and_its_chord(cell):
    cell.start_worker()
    last = (cell.task("missing") | cell.task("add", 1)).delay()
    body = chord([cell.task("missing"), cell.task("add", 1, 1)], cell.task("shared_total")).delay()

    with pytest.raises(NotRegistered):
        last.get(timeout=10, follow_parents=False)
    with pytest.raises(ChordError):
        body.get(timeout=10, follow_parents=False)


@pytest.mark.slow
def test_a_refused_message_fails_its_chain_and_calls_its_errback(cell):
    later = cell.task("add", 1)
    later_result = later.freeze()
    canvas = {"chain": [later], "errbacks": [cell.task("note_error", mark="errback")]}
    cell.redis.client.lpush("forebay", message("refused", json.dumps([[1, 2], {}, canvas]).encode(), lane="urgent"))
    cell.start_worker()

    with pytest.raises(errors.InvalidJob, match="job refused was refused"):
        later_result.get(timeout=10)
    cell.wait_for_start("errback")
    assert "Unknown lane" in cell.letters()["refused"].cause.message


def test_a_job_whose_followers_could_never_be_committed_fails_and_sends_none():
    held = RunningJob(
        Lease("id", "1.1", "forebay", "default", "default", TASK, None, 0, 0, False, 0, False, b""), print
    )
    large = job("link")
    large.message = bytes(MOST_SENT_WITH_COMMIT // 2)
    held.send_with_commit(large)
    held.send_with_commit(large)

    with pytest.raises(errors.InvalidJob, match="256 MiB together"):
        held.send_with_commit(job("one more"))
    assert held.commit.jobs == []


HEADERS = [
    "id",
    "task",
    "tenant",
    "lane",
    "eta",
    "group",
    "group_index",
    "retries",
    "timelimit",
    "compression",
    "job_depth",
]
KEYS = st.sampled_from(["options", "chord", "chain", "errbacks", "group_id", "subtask_type", "kwargs", "body", "model"])
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5)
anything = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))


def test_whatever_a_message_holds_it_is_adopted_or_refused(redis_server):
    client = redis_server.client

    @given(st.dictionaries(st.sampled_from(HEADERS), anything, max_size=2), st.dictionaries(KEYS, anything, max_size=3))
    def check(headers, canvas):
        raw = message("id", json.dumps([[], {}, canvas]).encode(), **headers).encode()
        client.flushall()
        client.lpush("inbox", raw)
        fate = _job_or_error(InboxEntry(len(raw), raw), "forebay", {})

        assert consumer.adopt("inbox", "forebay", [(InboxEntry(len(raw), raw), fate)], 60).run(client) == [0]
        is_job = isinstance(fate, NewJob)
        assert demand.count_jobs("forebay").run(client).backlog == (is_job or bool(fate.to_followers))
        assert client.zcard("forebay:v1:dead") == (not is_job)

    check()
