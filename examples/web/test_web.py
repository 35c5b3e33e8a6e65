"""The app's tests. Run `pytest` in this folder. They need no server, and only the last starts a Redis."""

import asyncio
import json
import re

import pytest
from answering import answer, app
from fastapi.testclient import TestClient
from web import api

from forebay import errors


@pytest.fixture
def eager():
    app.conf.task_always_eager = True
    yield
    app.conf.task_always_eager = False


def ask(question):
    with TestClient(api) as client:
        text = client.post("/ask", json={"question": question}).text
    return [(name, json.loads(data)) for name, data in re.findall(r"event: (\w+)\ndata: (.*)", text)]


def test_the_model_gets_the_notes_that_fit(forebay_mock):
    forebay_mock.reply("Yes, within 30 days.")

    assert asyncio.run(answer("Can I return a parcel?")) == "Yes, within 30 days."
    (request,) = forebay_mock.requests
    assert "30 days" in request.body["messages"][0]["content"]
    assert "bank" not in request.body["messages"][0]["content"]


def test_the_task_emits_its_sources_first(forebay_mock):
    first, *_ = answer.apply(["How long does shipping take?"]).stream()

    assert first.data == {"sources": ["shipping"]}


def test_a_failure_ends_the_stream_with_an_event(forebay_mock, eager):
    forebay_mock.fail(errors.PromptTooLong)

    assert ask("Can I return a parcel?")[-1] == ("error", "PromptTooLong")


def test_the_answer_streams_through_a_real_queue_and_worker(forebay_worker, forebay_mock):
    forebay_mock.reply("Yes, within 30 days.")

    queued, sources, *texts, done = ask("Can I return a parcel?")

    assert (queued[0], sources) == ("queued", ("sources", {"sources": ["returns"]}))
    assert len(texts) > 1
    assert "".join(text for _, text in texts) == done[1] == "Yes, within 30 days."
