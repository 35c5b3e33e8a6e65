import asyncio
import base64
import gc
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client import CollectorRegistry
from pydantic import BaseModel

from forebay import BlockingClient, ChatRequest, Client, errors
from forebay.protocol.errors import error_from_reply
from forebay.protocol.server_metrics import parse_metrics
from tests.support.ports import free_port
from tests.support.raw_server import FINE, raw_server, reply
from tests.support.recorded import recorded, recorded_text

ONCE = {"retry": {"waits": []}}


class City(BaseModel):
    name: str
    people: int


@pytest.mark.parametrize(
    ("name", "value"),
    [("json", {"type": "object"}), ("regex", "a+"), ("choice", ["y", "n"]), ("grammar", 'root ::= "a"')],
)
def test_guided_fields_become_structured_outputs(name, value):
    unset = dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar"])
    messages = [{"role": "user", "content": "x"}]
    expected = {"messages": messages, "structured_outputs": {name: value}}

    assert ChatRequest.body_from("x", unset | {f"guided_{name}": value}) == expected
    assert ChatRequest.body_from("x", {"extra_body": {f"guided_{name}": value}}) == expected
    assert ChatRequest(messages=messages, **{f"guided_{name}": value}).__json__() == expected


@pytest.mark.parametrize(
    "other", [{"guided_choice": ["a"]}, {"structured_outputs": {"regex": "b"}}, {"response_format": City}]
)
def test_two_constraints_are_refused(other):
    with pytest.raises(errors.InvalidParameters, match="one constraint"):
        ChatRequest.body_from("x", {"guided_regex": "a"} | other)


async def test_a_pydantic_model_as_the_schema_gives_a_validated_instance(forebay_mock):
    oslo = City(name="Oslo", people=7)
    forebay_mock.reply(oslo)
    async with Client() as client:
        request = ChatRequest(messages=[{"role": "user", "content": "x"}], guided_json=City)
        assert await client.parse(City, "x") == oslo
        assert (await client.chat(request)).parsed == (await client.complete("x", guided_json=City)).parsed == oslo
        assert (await client.stream("x", guided_json=City).reply()).parsed == oslo

        forebay_mock.reply({"name": "Oslo", "people": "many"})
        with pytest.raises(errors.InvalidOutput, match="people") as raised:
            await client.parse(City, "x")
        forebay_mock.reply('{"name": "Os', finish_reason="length")
        with pytest.raises(errors.InvalidOutput, match="max_tokens"):
            await client.parse(City, "x", max_tokens=4)

    assert "many" in raised.value.body["choices"][0]["message"]["content"]
    first, second = (request.body for request in forebay_mock.requests[:2])
    assert (
        first["response_format"]["json_schema"]["schema"]
        == second["structured_outputs"]["json"]
        == City.model_json_schema()
    )


async def test_known_and_unknown_fields_pass_both_ways():
    fields = {"top_k": 5, "min_p": 0.1, "logprobs": True, "tools": [{"type": "function"}], "next_years": {"a": [1]}}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    message = {"content": None, "reasoning_content": "hm", "tool_calls": [call], "novel": 1}
    answer = {"choices": [{"message": message, "logprobs": {"content": []}}], "novel": 2}
    async with raw_server(reply(200, answer)) as server, Client(server.url) as client:
        got = await client.chat("x", **fields)

    assert server.bodies[0].items() >= fields.items()
    assert (got.text, got.reasoning, got.tool_calls[0].function.name, got.parsed) == ("", "hm", "f", None)
    assert got.model_dump(exclude_unset=True) == answer


def test_images_join_the_last_message_and_a_string_is_never_a_path(tmp_path):
    path = tmp_path / "scan.dat"
    path.write_bytes(b"\x89PNG...")
    parts = ChatRequest.body_from("Read", {"images": [path, b"\xff\xd8\xff", "https://a/b.png"]})["messages"][0][
        "content"
    ]

    assert [part["image_url"]["url"] for part in parts[:3]] == [
        f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}",
        "data:image/jpeg;base64,/9j/",
        "https://a/b.png",
    ]
    assert parts[3] == {"type": "text", "text": "Read"}
    for image in (str(path), tmp_path / "missing.png", b"text"):
        with pytest.raises(errors.InvalidParameters):
            ChatRequest.body_from("Read", {"images": [image]})


async def test_embeddings_are_the_same_as_floats_and_as_base64(forebay_simulator):
    async with Client(forebay_simulator.url) as client:
        floats = await client.embed(["a", "b"])
        packed = await client.embed(["a", "b"], encoding_format="base64")
        one = await client.embed("b")

    assert isinstance(packed.data[0].embedding, str)
    assert packed.vectors == floats.vectors
    assert one.vector == floats.vectors[1] != floats.vectors[0]


async def test_the_tokenizer_is_that_of_the_model_which_generates_unless_one_is_named(simulators):
    (talker,), (embedder,) = simulators(1, kind="generate"), simulators(1, kind="embed", model="e", max_model_len=9)
    async with Client([embedder.url, talker.url]) as client:
        tokens = await client.tokenize("Grüß Gott")

        assert (await client.detokenize(tokens.tokens), tokens.count, tokens.max_model_len) == ("Grüß Gott", 3, 32768)
        assert (await client.tokenize([{"role": "user", "content": "Grüß Gott"}])).tokens == tokens.tokens
        assert (await client.tokenize("x", model="e")).max_model_len == 9


async def test_health_tells_live_from_ready(simulators):
    well, dead, locked, closed = simulators(4)
    dead.set(fault="dead")
    locked.set(api_key="other")
    closed.set(fault="closed")
    async with Client([server.url for server in (well, dead, locked, closed)]) as client:
        health = await client.health()
        assert [(one.live, one.ready) for one in health.servers.values()] == [
            (True, True),
            (False, False),
            (True, False),
            (False, False),
        ]
        assert health
        assert "key" in health.servers[locked.url].problem
        await client.drain_server(well.url)
        assert ((await client.health(well.url)).live, bool(await client.health())) == (True, False)


async def test_models_metrics_and_versions_come_from_the_servers_that_answer(simulators):
    first, second, closed = simulators(3)
    second.set(adapters=["legal"])
    closed.set(fault="closed")
    async with Client([first.url, second.url, closed.url]) as client:
        await client.chat("x", model="legal")

        assert [(card.id, card.servers) for card in await client.models()] == [
            ("simulator", [first.url, second.url]),
            ("legal", [second.url]),
        ]
        assert [page.generated_tokens for page in (await client.metrics()).values()] == [0, 16]
        assert await client.version() == {first.url: "simulator", second.url: "simulator"}
        with pytest.raises(errors.ServerUnreachable):
            await client.version(closed.url)
        with pytest.raises(errors.InvalidServerUrl, match="not one of"):
            await client.version("http://127.0.0.1:1")


def test_vllms_recorded_metrics_are_parsed_as_the_full_parser_does():
    page = parse_metrics(recorded_text("metrics_stock.txt").encode())
    full = {sample.name: sample.value for sample in page.samples}

    assert (page.running, page.waiting, page.kv_cache_use) == (0, 0, full["vllm:kv_cache_usage_perc"])
    assert page.generated_tokens == full["vllm:generation_tokens_total"] > 0
    assert page.prefix_cache_queries == full["vllm:prefix_cache_queries_total"] > 0
    assert parse_metrics(b"<html>").running is None


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("err_prompt_too_long", errors.PromptTooLong),
        ("err_prompt_too_long_chars", errors.PromptTooLong),
        ("err_unknown_model", errors.InvalidModel),
        ("err_wrong_key", errors.Unauthorized),
        ("err_engine_dead", errors.InternalError),
        ("err_overloaded_503", errors.ServerOverloaded),
    ],
)
def test_vllms_recorded_refusals_are_told_apart(name, kind):
    found = recorded(name)
    error = error_from_reply(found["status"], found["body"].encode())

    assert type(error) is kind
    assert error.body == json.loads(found["body"])


def said(status, message):
    return reply(status, {"error": {"message": message}})


@pytest.mark.parametrize(
    ("answer", "kind", "attempts"),
    [
        (said(422, "no"), errors.InvalidParameters, 1),
        (said(408, "late"), errors.GenerationTimeout, 2),
        (said(507, "full"), errors.OutOfMemory, 1),
        (said(500, "CUDA out of memory. Tried to allocate 2 GiB"), errors.OutOfMemory, 1),
        (said(500, "Cannot run: why is my GPU out of memory?"), errors.InternalError, 2),
        (said(503, "The model is loading"), errors.ModelNotLoaded, 2),
        (said(503, "The KV cache is full"), errors.KvCacheExhausted, 2),
        (reply(200, "<html>"), errors.DeserializationFailed, 2),
        (reply(200, {"ok": True}), errors.UnexpectedFormat, 2),
        (
            reply(
                200, {"choices": [{"finish_reason": "abort"}], "why": "The server gave the answer up before its end"}
            ),
            errors.InternalError,
            2,
        ),
        (b"", errors.ConnectionLost, 2),
    ],
)
async def test_each_error_says_whether_it_is_retried(answer, kind, attempts):
    async with raw_server(answer) as server, Client(server.url, retry={"waits": [0.4]}) as client:
        with pytest.raises(kind) as raised:
            await client.chat("x")

    assert (type(raised.value), len(server.bodies), raised.value.retryable) == (kind, attempts, attempts > 1)
    assert raised.value.message.encode() in answer or kind in (errors.ConnectionLost, errors.UnexpectedFormat)


async def test_a_request_that_is_not_json_is_never_sent():
    async with raw_server(FINE) as server, Client(server.url) as client:
        with pytest.raises(errors.SerializationFailed):
            await client.chat("x", odd={1, 2})
    assert server.bodies == []


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"servers": "gpu-1:8000"}, errors.InvalidServerUrl),
        ({"http": {"connect_seconds": -1}}, errors.InvalidTimeout),
        ({"http": {"ca_file": "missing.pem"}}, errors.ConfigurationError),
        ({"servers": [{"url": "http://a", "weight": 0}]}, errors.ConfigurationError),
        ({"routing": {"strategy": "random"}}, errors.ConfigurationError),
    ],
)
def test_a_bad_setting_has_its_class(settings, kind):
    with pytest.raises(kind, match="Bad setting") as raised:
        Client(**{"servers": f"http://127.0.0.1:{free_port()}"} | settings)
    assert (type(raised.value), raised.value.retryable) == (kind, False)


async def test_a_client_alone_gives_its_metrics_to_a_registry_and_logs_no_prompt(forebay_simulator, caplog):
    registry, labels = CollectorRegistry(), {"server": forebay_simulator.url, "model": "simulator"}
    caplog.set_level(logging.DEBUG)
    async with Client(forebay_simulator.url, registry=registry) as client:
        await client.chat("private words")
        await client.stream("private words").reply()

        assert registry.get_sample_value("vllm_requests_total", labels | {"status": "200"}) == 2
        assert registry.get_sample_value("vllm_tokens_total", labels | {"direction": "output"}) == 32
        assert registry.get_sample_value("vllm_stream_chunks_total", labels) == 18
        assert registry.get_sample_value("vllm_connection_pool_size", {"server": forebay_simulator.url}) == 0
        with pytest.raises(errors.ConfigurationError, match="registry"):
            Client(forebay_simulator.url, registry=registry)
    assert list(registry.collect()) == []
    assert "200 after" in caplog.text
    assert "private" not in caplog.text


async def test_a_client_says_when_it_is_closed_or_on_another_loop(forebay_simulator):
    async with Client(forebay_simulator.url) as client:
        await client.chat("x")
        with pytest.raises(errors.ConfigurationError, match="one event loop"):
            await asyncio.to_thread(asyncio.run, client.chat("x"))
    with pytest.raises(errors.ConfigurationError, match="closed"):
        await client.chat("x")


async def test_the_blocking_client_works_inside_a_running_loop_as_in_a_notebook(forebay_simulator):
    with BlockingClient(forebay_simulator.url) as client, ThreadPoolExecutor(4) as threads:
        texts = list(threads.map(lambda prompt: client.chat(prompt, max_tokens=2).text, "abcd"))

        assert texts == [f"[simulated] {prompt}" for prompt in "abcd"]
        assert [answer.text for answer in client.many(["abcd"] * 2, max_tokens=2)] == ["[simulated] abcd"] * 2
        assert "".join(chunk.text for chunk in client.stream("a")) == client.stream("a").reply().text
        assert client.health().ready
        with pytest.raises(errors.InvalidModel):
            next(client.stream("a", model="other"))
    with pytest.raises(errors.ConfigurationError, match="closed"):
        client.chat("x")


def test_the_blocking_client_has_every_call_but_the_batcher():
    def names(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert names(Client) ^ names(BlockingClient) == {"aclose", "close", "batcher"}


@pytest.mark.slow
def test_a_blocking_stream_outlives_its_client_and_then_leaves_nothing(forebay_simulator):
    forebay_simulator.set(output_tokens=30_000, token_seconds=0.01)
    for count, _ in enumerate(BlockingClient(forebay_simulator.url).stream("long")):
        gc.collect()
        if count == 3:
            break
    forebay_simulator.wait_until(lambda: not forebay_simulator.in_flight)
    gc.collect()

    assert "forebay-client" not in [thread.name for thread in threading.enumerate()]
