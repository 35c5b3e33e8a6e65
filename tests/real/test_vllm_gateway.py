"""OpenAI's SDK, checking every reply against its types, at a gateway in front of real vLLM."""

import openai
import pytest

from forebay.queue.usage import read_usage, today
from tests.real.conftest import CHAT_MODEL, EMBEDDING_MODEL, KEY, needs_vllm
from tests.support.gateway import Gateway, ask, line, rows
from tests.support.processes import eventually
from tests.support.telemetry import Scrape

pytestmark = needs_vllm

FRANCE = ask("What is the capital of France?", model=CHAT_MODEL, max_tokens=12, temperature=0)


@pytest.fixture
def me(cell, chat_server, embedding_server, tmp_path):
    settings = {"servers": f"{chat_server},{embedding_server}", "server_api_key": KEY, "gateway__wait_seconds": 60}
    gateway = Gateway(cell, tmp_path / "files", **settings)
    cell.start_worker(**settings)
    return gateway.tenant()


def test_a_batch_a_stream_and_an_embedding_are_answered_and_charged_as_vllm_counts(cell, me):
    batch = me.run_batch(line("a", FRANCE) + line("long", FRANCE | {"max_tokens": 10**6}))
    chunks = list(me.sdk.chat.completions.create(**FRANCE, stream=True, stream_options={"include_usage": True}))
    whole = me.sdk.chat.completions.create(**FRANCE)
    embedded = me.sdk.embeddings.create(model=EMBEDDING_MODEL, input=["a", "b"], encoding_format="float")

    (answered,), (refused,) = me.lines(batch.output_file_id), me.lines(batch.error_file_id)
    in_batch = openai.types.chat.ChatCompletion.model_validate(answered["response"]["body"])
    streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1])
    assert "Paris" in streamed == whole.choices[0].message.content == in_batch.choices[0].message.content
    assert (refused["custom_id"], refused["response"]["status_code"]) == ("long", 400)
    assert [len(each.embedding) for each in embedded.data] == [384, 384]
    assert {model.id for model in me.sdk.models.list()} == {CHAT_MODEL, EMBEDDING_MODEL}
    with pytest.raises(openai.BadRequestError):
        me.sdk.chat.completions.create(**FRANCE | {"temperature": -1}, stream=True)
    cell.until_idle()
    day = today(cell.redis.client)
    used = {each.model: each.input_tokens + each.output_tokens for each in read_usage(cell.redis.client, day, day)}
    chatted = batch.usage.total_tokens + chunks[-1].usage.total_tokens + whole.usage.total_tokens
    assert used == {CHAT_MODEL: chatted, EMBEDDING_MODEL: embedded.usage.total_tokens}


def test_hanging_up_and_cancelling_free_vllm(me, chat_server):
    endless = {"model": CHAT_MODEL, "max_tokens": 1500, "ignore_eos": True}

    def until_running(count):
        eventually(lambda: Scrape(chat_server)("vllm:num_requests_running") == count, timeout=20, every=0.1)

    with me.http.stream("POST", "/v1/chat/completions", json=ask("Count.", stream=True, **endless)):
        until_running(1)
    until_running(0)
    batch = me.start_batch(rows(3, **endless))
    until_running(1)
    assert me.ended(me.sdk.batches.cancel(batch.id)).request_counts.failed == 3
    until_running(0)
