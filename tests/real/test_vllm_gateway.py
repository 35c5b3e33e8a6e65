"""Other people's SDKs, checking every reply against their types, at a gateway in front of real vLLM."""

import asyncio
import json

import httpx
import openai
import pytest

from forebay.gateway.isolation import DROPPED, REFUSED, REFUSED_VALUES
from forebay.queue.admin.usage import read_usage, today
from tests.real.comparing import check_recording, check_same_replies
from tests.real.conftest import CHAT_MODEL, EMBEDDING_MODEL, KEY, LAUNCHER, needs_vllm
from tests.real.record_replies import CITY, send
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
# The same for the other routes, of which it is the first seventeen.
REVIEWED_ELSEWHERE = """
background store previous_response_id instructions system query queries items text_1 text_2 data_1 data_2 texts images
inputs file service_tier data embedding_types enable_response_messages hotwords include input_type instruction language
max_output_tokens max_tokens_per_doc max_tokens_per_query max_tool_calls metadata output_config output_dimension
prompt_cache_key reasoning return_token_strs stop_sequences stream_continuous_usage_stats stream_include_usage task text
thinking timestamp_granularities to_language tokens top_n truncate truncation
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
from importlib import import_module
names = "openai.chat_completion openai.completion openai.responses anthropic serve.tokenize pooling.embed"
names += " pooling.scoring pooling.classify pooling.pooling speech_to_text.transcription speech_to_text.translation"
modules = [vars(import_module(f"vllm.entrypoints.{name}.protocol")) for name in names.split()]
kinds = [each[name] for each in modules for name in each if name.endswith("Request") and name[:5] != "Batch"]
print(*{name for kind in kinds for name in getattr(kind, "model_fields", ())})
"""
    fields = set(run(["bash", LAUNCHER, "python", "-c", program], timeout=800)[1].splitlines()[-1].split())

    assert fields - {*DROPPED, *REFUSED, *REFUSED_VALUES} == {*REVIEWED.split(), *REVIEWED_ELSEWHERE.split()}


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


def test_each_route_of_a_chat_model_answers_as_it_does_directly(me, chat_server):
    paths = ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"]
    free = {"/tokenize": {"prompt": "a river"}, "/detokenize": {"tokens": [81]}, "/v1/messages/count_tokens": FRANCE}

    check_same_replies(me, chat_server, CHAT_MODEL, paths)
    for path, body in free.items():
        assert me.post(path, body).json() == send(chat_server, path, body)
    assert me.http.get("/version").json()["version"].startswith("0.32")
    assert me.sdk.models.retrieve(CHAT_MODEL).max_model_len == 2048
    assert me.chat(**FRANCE, headers={"x-request-id": "mine"}).json()["id"] == "chatcmpl-mine"
    check_recording("chat", chat_server)


def test_each_route_of_an_embedding_model_answers_as_it_does_directly(me, embedding_server):
    paths = ["/v1/embeddings", "/v1/rerank", "/score", "/pooling", "/v2/embed"]

    check_same_replies(me, embedding_server, EMBEDDING_MODEL, paths)
    check_recording("embed", embedding_server)


def test_a_conversation_goes_on_by_its_id_in_the_background_as_it_would_if_sent_whole(me):
    asked, question = {"model": CHAT_MODEL, "max_output_tokens": 12, "temperature": 0}, "What is my name?"
    first = me.sdk.responses.create(input="My name is Ingrid.", **asked)
    with me.sdk.responses.stream(input=question, previous_response_id=first.id, background=True, **asked) as stream:
        second = stream.get_final_response()

    turns = zip(("user", "assistant", "user"), ("My name is Ingrid.", first.output_text, question), strict=True)
    whole = me.sdk.responses.create(input=[{"role": role, "content": text} for role, text in turns], **asked)
    assert (second.output_text, second.usage.input_tokens) == (whole.output_text, whole.usage.input_tokens)
    assert me.sdk.responses.retrieve(second.id).output_text == second.output_text
    assert len(list(me.sdk.responses.input_items.list(second.id))) == 3


@pytest.mark.parametrize("by_id", [False, True])
def test_the_agents_sdk_calls_a_tool_and_goes_on_with_its_result(me, monkeypatch, by_id):
    for name, value in {"BASE_URL": str(me.sdk.base_url), "API_KEY": me.key, "AGENTS_DISABLE_TRACING": "1"}.items():
        monkeypatch.setenv(f"OPENAI_{name}", value)
    import agents

    calls = []

    async def weather(_, arguments):
        calls.append(json.loads(arguments))
        return "It is snowing."

    async def converse():
        async with openai.AsyncOpenAI(http_client=openai.DefaultAsyncHttpxClient(trust_env=False)) as client:
            # A model this small calls a tool only when it has to, and does not stop by itself.
            settings = agents.ModelSettings(
                tool_choice="weather", temperature=0, max_tokens=200, extra_body={"stop": ["."]}
            )
            tool = agents.FunctionTool("weather", "Gives a city's weather.", CITY, weather)
            model = agents.OpenAIResponsesModel(CHAT_MODEL, client)
            agent = agents.Agent("forecaster", model=model, tools=[tool], model_settings=settings)
            return await agents.Runner.run(agent, "What is the weather in Oslo?", auto_previous_response_id=by_id)

    result = asyncio.run(converse())

    assert (calls, bool(result.final_output)) == ([{"city": "Oslo"}], True)
    items = me.sdk.responses.input_items.list(result.last_response_id, order="asc")
    assert [item.type for item in items] == ["message", "function_call", "function_call_output"]


def test_anthropics_sdk_gets_one_answer_whole_as_a_stream_and_from_a_batch(me):
    messages, asked = me.anthropic.messages, FRANCE.copy()
    sampling = {"extra_body": {"temperature": asked.pop("temperature")}}
    batch = messages.batches.create(requests=[{"custom_id": "a", "params": FRANCE}])

    whole = messages.create(**asked, **sampling)
    with messages.stream(**asked, **sampling) as stream:
        streamed = stream.get_final_text()

    eventually(lambda: messages.batches.retrieve(batch.id).processing_status == "ended", 60, every=0.2)
    (line,) = messages.batches.results(batch.id)
    assert "Paris" in streamed == whole.content[0].text == line.result.message.content[0].text


def test_coheres_client_reranks_and_embeds(me):
    import cohere

    asked = {"model": EMBEDDING_MODEL, "query": "long river", "documents": ["a steep hill", "the long river Nile"]}
    with httpx.Client(trust_env=False, timeout=60) as http:
        client = cohere.ClientV2(me.key, base_url=str(me.http.base_url), httpx_client=http)
        first = cohere.Client(me.key, base_url=str(me.http.base_url), httpx_client=http).rerank(**asked)

        assert (
            [each.index for each in client.rerank(**asked).results] == [each.index for each in first.results] == [1, 0]
        )
        embedded = client.embed(model=EMBEDDING_MODEL, texts=["a"], input_type=None, embedding_types=["float"])
        assert len(embedded.embeddings.float_[0]) == 384
