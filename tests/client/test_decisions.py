"""The client's pure parts."""

import asyncio
import json
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay import errors
from forebay.protocol.errors import error_from_reply
from forebay.protocol.routes import CHAT, COMPLETE, EMBED
from forebay.servers.call import InferenceCall, RetryableFailure, parse_retry_after, wait_after
from forebay.servers.discovery import Catalog, place
from forebay.servers.health.canary import SingleFlight, Target
from forebay.servers.health.overload import Overload
from forebay.servers.health.progress import OpenRequest, PrefillTimes
from forebay.settings import Settings
from tests.support.recorded import recorded


def test_the_default_waits_are_4_16_and_64_seconds_jittered_by_a_quarter():
    setback = RetryableFailure(errors.InternalError("x"), spends_attempt=True)
    waits = Settings().retry.waits

    assert [wait_after(setback, spent, waits, min) for spent in range(4)] == [3, 12, 48, None]
    assert [wait_after(setback, spent, waits, max) for spent in range(4)] == [5, 20, 80, None]
    assert len({wait_after(setback, 0, waits) for _ in range(20)}) > 1


def test_retry_after_takes_seconds_or_a_date():
    now = datetime(2026, 1, 1, tzinfo=UTC)

    assert parse_retry_after("7") == 7
    assert parse_retry_after("Thu, 01 Jan 2026 00:00:30 GMT", now) == 30


@pytest.mark.slow
@given(st.text() | st.floats().map(str))
def test_no_retry_after_can_stop_a_worker(header):
    assert 0 <= parse_retry_after(header) <= 3600


@given(
    st.integers(100, 599), st.binary() | st.recursive(st.none() | st.text(), st.lists).map(json.dumps).map(str.encode)
)
def test_any_reply_becomes_an_error_that_survives_celery(status, content):
    error = error_from_reply(status, content)

    rebuilt = type(error)(*json.loads(json.dumps(error.args)))
    assert (rebuilt.message, rebuilt.status) == (error.message, status)
    assert error.message


@pytest.mark.parametrize(
    ("name", "kind", "words"),
    [
        ("err_bad_temperature", errors.InvalidParameters, "temperature must be non-negative"),
        ("err_prompt_too_long", errors.PromptTooLong, "maximum context length"),
        ("err_prompt_too_long_chars", errors.PromptTooLong, "maximum context length"),
        ("err_unknown_model", errors.InvalidModel, "`nope` does not exist"),
        ("err_embeddings_on_chat_model", errors.InvalidModel, "Not Found"),
        ("err_wrong_key", errors.Unauthorized, "Unauthorized"),
        ("err_overloaded_503", errors.ServerOverloaded, "currently busy"),
        ("ping_engine_dead", errors.InternalError, "HTTP 503"),
        ("err_engine_dead", errors.InternalError, "EngineCore"),
    ],
)
def test_vllms_recorded_errors_are_told_apart(name, kind, words):
    reply = recorded(name)

    error = error_from_reply(reply["status"], reply["body"].encode())

    assert type(error) is kind
    assert words in error.message


def test_a_job_waits_while_a_server_that_never_answered_might_serve_its_route():
    embedder = Catalog((EMBED,), {"e": "e"})

    assert place(CHAT, None, {"a": embedder, "b": None}, Settings(), ()).servers == ()
    with pytest.raises(errors.InvalidModel, match="No server serves /v1/chat/completions"):
        place(CHAT, None, {"a": embedder}, Settings(), ())


def test_a_server_that_lists_no_models_takes_any_that_is_named():
    catalogs = {"a": Catalog((CHAT,), None)}

    assert place(CHAT, "any", catalogs, Settings(), ()) == ("any", ("a",))
    with pytest.raises(errors.InvalidModel, match="Name one"):
        place(CHAT, None, catalogs, Settings(), ())


def test_a_request_that_is_always_turned_away_pauses_its_server_only_once():
    async def main():
        resumed = asyncio.Event()
        overload = Overload(resumed.set)
        waits = [overload.refused(1, 0)]
        assert overload.is_paused
        await resumed.wait()
        waits += [overload.refused(1, 0) for _ in range(6)]
        return waits, overload.is_paused

    assert asyncio.run(main()) == (pytest.approx([0.25, 0.5, 1, 2, 4, 8, 8]), False)


def test_callers_share_a_check_but_never_one_that_started_before_they_asked():
    async def main():
        runs, is_running, may_end = [], asyncio.Event(), asyncio.Event()

        async def check():
            runs.append(len(runs) + 1)
            is_running.set()
            await may_end.wait()
            return runs[-1]

        shared = SingleFlight(check)
        early = [asyncio.create_task(shared.result()) for _ in range(3)]
        await is_running.wait()
        late = [asyncio.create_task(shared.result()) for _ in range(3)]
        early.pop().cancel()
        await asyncio.sleep(0)
        may_end.set()
        return await asyncio.gather(*early, *late)

    assert asyncio.run(main()) == [1, 1, 2, 2, 2]


def test_only_a_like_prompt_for_the_same_model_shortens_the_time_that_a_long_one_is_given():
    def request(route, body):
        return OpenRequest(InferenceCall(route, body), Target(route, "m"), 0, 0, limit=None)

    times, long = PrefillTimes(Settings()), request(COMPLETE, {"prompt": "word" * 5000})
    times.note(request(EMBED, {"input": "word" * 5000}), 5000, 0.1)
    times.note(request(COMPLETE, {"prompt": ["word" * 50] * 100}), 5000, 0.1)
    assert times.longest_silence(long) == 200

    for seconds in (30, 0.1):
        times.note(long, 5000, seconds)
    assert times.longest_silence(long) == 60
