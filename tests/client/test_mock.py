import json
import time

import pytest

from forebay import BlockingClient, errors, gather
from forebay.simulator.mock import Mock


@pytest.fixture
def client(forebay_mock):
    with BlockingClient() as client:
        yield client


def test_scripted_replies_go_by_count_and_by_prompt(forebay_mock, client):
    forebay_mock.reply("usual")
    forebay_mock.reply("Oslo", when="Norway")
    forebay_mock.reply("hot", when=lambda body: body.get("temperature", 0) > 1)
    forebay_mock.reply("first", times=1)
    forebay_mock.reply(vector=[0.5, 1])

    assert [client.chat(prompt, model="any").text for prompt in ("a", "b", "Norway?")] == ["first", "usual", "Oslo"]
    assert client.complete("a", temperature=2).text == "hot"
    assert client.embed(["a", "b"]).vectors == [[0.5, 1]] * 2


def test_a_scripted_reply_streams_with_its_reasoning_and_tool_calls(forebay_mock, client):
    forebay_mock.reply("Let me  look.\n", reasoning="Hm, well", tool_calls={"weather": {"city": "Oslo", "days": 2}})

    for reply in (client.chat("x"), gather(client.stream("x"))):
        assert (reply.text, reply.reasoning, reply.choices[0].finish_reason) == (
            "Let me  look.\n",
            "Hm, well",
            "tool_calls",
        )
        assert json.loads(reply.tool_calls[0].function.arguments) == {"city": "Oslo", "days": 2}


@pytest.mark.parametrize(
    "name",
    [
        "InvalidParameters",
        "PromptTooLong",
        "Unauthorized",
        "InvalidModel",
        "GenerationTimeout",
        "InternalError",
        "ServerOverloaded",
        "KvCacheExhausted",
        "ModelNotLoaded",
        "OutOfMemory",
        "ConnectionLost",
    ],
)
def test_each_injected_error_arrives_as_itself(forebay_mock, client, name):
    forebay_mock.fail(getattr(errors, name))
    with pytest.raises(errors.InferenceError) as raised:
        client.chat("x")
    assert type(raised.value).__name__ == name


def test_an_injected_error_meets_the_real_retries(forebay_mock, client):
    forebay_mock.fail(500, times=2)
    forebay_mock.reply("at last", seconds=0.2)
    started = time.monotonic()

    assert client.chat("x").text == "at last"
    assert [request.status for request in forebay_mock.requests] == [500, 500, 200]
    assert time.monotonic() - started >= 0.2
    with pytest.raises(errors.ConfigurationError, match="one of"):
        forebay_mock.fail(errors.CircuitOpen)


@pytest.mark.parametrize("kind", [errors.StreamInterrupted, errors.InternalError])
def test_a_stream_can_break_midway(forebay_mock, client, kind):
    forebay_mock.fail(kind, after_chunks=2)
    chunks = []
    with pytest.raises(kind):
        chunks.extend(client.stream("a b c"))
    assert gather(chunks).text == "[simulated] a"


def test_a_recording_is_played_back_by_its_prompts(forebay_mock, client, tmp_path):
    path = tmp_path / "calls.jsonl"
    forebay_mock.reply("one", times=1)
    forebay_mock.reply("two", times=1)
    with BlockingClient(record={"path": path, "bodies": True}) as recording:
        recording.chat("Write to a@example.org")
        recording.stream("Write to a@example.org").reply()
    forebay_mock.play(path)

    assert [client.chat("Write to a@example.org").text for _ in range(3)] == ["one", "two", "two"]
    with pytest.raises(errors.InvalidParameters, match="no reply to 'other'"):
        client.chat("other")


def test_a_mistake_in_a_condition_fails_the_test():
    def use_it():
        with Mock() as mock, BlockingClient(mock.url, model="m") as client:
            mock.reply("x", when=lambda body: body.prompt)
            client.chat("x")

    with pytest.raises(errors.ConfigurationError, match="`when`"):
        use_it()
