"""OpenAI's SDK, checking every reply against its types, at a gateway in front of real vLLM."""

import json

import openai
import pytest

from forebay.gateway.isolation import DROPPED, REFUSED, REFUSED_VALUES
from forebay.queue.admin.usage import read_usage, today
from tests.real.conftest import CHAT_MODEL, EMBEDDING_MODEL, KEY, LAUNCHER, needs_vllm
from tests.support.gateway import Gateway, ask, line, rows
from tests.support.processes import eventually, run
from tests.support.telemetry import Scrape

pytestmark = needs_vllm

FRANCE = ask("What is the capital of France?", model=CHAT_MODEL, max_tokens=12, temperature=0)
# The gateway checks, counts or scopes the first eleven. The rest shape only the tenant's own answer.
REVIEWED = """
model messages prompt input suffix documents tools chat_template_kwargs n cache_salt session_id add_generation_prompt
add_special_tokens allowed_token_ids bad_words continue_final_message dimensions echo embed_dtype endianness
frequency_penalty ignore_eos include_reasoning include_stop_str_in_output length_penalty logit_bias logprob_token_ids
logprobs max_completion_tokens max_tokens min_p min_tokens mm_payload parallel_tool_calls presence_penalty
prompt_logprobs reasoning_effort repetition_detection repetition_penalty response_format return_mm_kwargs
return_prompt_text return_token_ids return_token_offsets return_tokens_as_token_ids routed_experts_prompt_start seed
skip_special_tokens spaces_between_special_tokens stop stop_token_ids stream stream_interval stream_options
structured_outputs temperature thinking_token_budget tool_choice top_k top_logprobs top_p truncate_prompt_tokens
truncation_side use_activation use_beam_search user watermarking
"""


@pytest.fixture
def gateway(cell, chat_server, embedding_server, tmp_path):
    settings = {"servers": f"{chat_server},{embedding_server}", "server_api_key": KEY, "gateway__wait_seconds": 60}
    gateway = Gateway(cell, tmp_path / "files", **settings)
    cell.start_worker(**settings)
    return gateway


@pytest.fixture
def me(gateway):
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


def test_with_the_launchers_flags_a_tool_is_called_and_each_tenant_has_a_cache_of_its_own(cell, gateway, me):
    city = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
    tool = {"type": "function", "function": {"name": "weather", "parameters": city | {"additionalProperties": False}}}
    tool["function"]["strict"] = True
    asked = ask(f"{me.name} " + "Rivers run to the sea. " * 60, model=CHAT_MODEL, max_tokens=1, temperature=0)

    def cached_tokens(caller):
        return caller.sdk.chat.completions.create(**asked).usage.prompt_tokens_details.cached_tokens

    # A model this small calls a tool only when it has to, but without the flags vLLM refuses both.
    assert me.sdk.chat.completions.create(**FRANCE, tools=[tool], tool_choice="auto").choices
    reply = me.sdk.chat.completions.create(**FRANCE | {"max_tokens": 80}, tools=[tool], tool_choice=tool)
    (call,) = reply.choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})
    first, again, others = cached_tokens(me), cached_tokens(me), cached_tokens(gateway.tenant())
    assert (first, others) == (0, 0)
    assert again >= 256


def test_every_field_of_vllms_requests_is_kept_from_tenants_or_known_to_be_harmless():
    program = """
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.pooling.embed import protocol
kinds = [kind for name, kind in vars(protocol).items() if name.startswith("Embedding") and name.endswith("Request")]
kinds += [ChatCompletionRequest, CompletionRequest]
print(*{name for kind in kinds for name in getattr(kind, "model_fields", ())})
"""
    fields = set(run(["bash", LAUNCHER, "python", "-c", program], timeout=800)[1].splitlines()[-1].split())

    assert fields - {*DROPPED, *REFUSED, *REFUSED_VALUES} == set(REVIEWED.split())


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
