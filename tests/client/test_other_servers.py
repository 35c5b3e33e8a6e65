"""Servers that are not vLLM, and proxies on the way to them."""

import json

import pytest

from forebay import BlockingClient, Client, errors
from forebay.protocol.errors import error_from_reply
from forebay.servers.http import proxy_for
from tests.support.raw_server import FINE, raw_server, reply


@pytest.mark.parametrize(
    ("status", "message", "kind"),
    [
        (503, "The request queue is full.", errors.ServerOverloaded),
        (
            400,
            "The decoder prompt (length 9000) is longer than the maximum model length of 8192.",
            errors.PromptTooLong,
        ),
        (400, "request (5000 tokens) exceeds the available context size (4096 tokens)", errors.PromptTooLong),
        (500, "input (600 tokens) is too large to process", errors.PromptTooLong),
        (400, "The input (5000 tokens) is longer than the model's context length (4096 tokens).", errors.PromptTooLong),
        (400, "Bad role in: the request exceeds the available context size", errors.InvalidParameters),
    ],
)
def test_a_refusal_is_known_by_its_words(status, message, kind):
    assert type(error_from_reply(status, json.dumps({"error": {"message": message}}).encode())) is kind


async def test_a_request_that_the_server_does_not_implement_is_sent_once():
    async with raw_server(reply(501, {"error": {"message": "no embeddings"}})) as server, Client(server.url) as client:
        with pytest.raises(errors.RequestError, match="no embeddings"):
            await client.embed("a")
    assert len(server.bodies) == 1


def test_a_name_with_no_tag_finds_the_latest(simulators):
    (ollama,) = simulators(1, model="llama3:latest")
    with BlockingClient(ollama.url) as client:
        assert client.chat("a", model="llama3").model == "llama3:latest"


async def test_a_constraint_that_the_server_would_ignore_fails_and_is_not_generated():
    async with raw_server(FINE) as server, Client(server.url) as client:
        for _ in range(2):
            with pytest.raises(errors.InvalidParameters, match="ignores structured_outputs"):
                await client.chat("a", guided_choice=["yes", "no"])
        assert (await client.chat("b")).text == "fine"
    assert [body["messages"][0]["content"] for body in server.bodies] == ["ping", "b"]


async def test_a_constraint_goes_to_a_server_that_obeys_it(forebay_simulator):
    forebay_simulator.set(model="m")
    async with raw_server(FINE) as server, Client([server.url, forebay_simulator.url]) as client:
        for _ in range(6):
            await client.chat("a", structured_outputs={"regex": "a+"})
    assert len(forebay_simulator.requests) == 6


@pytest.fixture
def environment(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    return monkeypatch


async def test_requests_go_through_the_proxy_that_the_environment_names(environment):
    async with raw_server(FINE) as proxy:
        environment.setenv("HTTP_PROXY", proxy.url)
        async with Client("http://gpu.invalid:8000") as client:
            assert (await client.chat("a")).text == "fine"
    assert proxy.heads[-1].startswith("post http://gpu.invalid:8000/v1/chat/completions")


async def test_loopback_is_always_reached_directly(environment, forebay_simulator):
    async with raw_server(FINE) as proxy:
        environment.setenv("HTTP_PROXY", proxy.url)
        async with Client(forebay_simulator.url) as client:
            await client.chat("a")
    assert not proxy.heads


@pytest.mark.parametrize(
    ("urls", "is_proxied"),
    [
        (["http://gpu.other:8000"], True),
        (["https://gpu.other"], False),
        (["http://gpu.inside:8000"], False),
        (["http://10.0.0.7:8000"], False),
        (["http://10.0.0.8:8000", "http://gpu.inside:8000"], False),
        (["http://localhost:8000"], False),
        (["http://[::1]:8000"], False),
    ],
)
def test_the_proxy_is_chosen_by_scheme_and_no_proxy(environment, urls, is_proxied):
    environment.setenv("HTTP_PROXY", "http://127.0.0.1:3128")
    environment.setenv("NO_PROXY", ".inside, 10.0.0.7")

    assert proxy_for(*urls) == ("http://127.0.0.1:3128" if is_proxied else None)


async def test_a_proxy_that_refuses_its_password_is_no_fault_of_the_request():
    async with raw_server(reply(407, "<html>")) as proxy, Client(proxy.url, retry={"waits": []}) as client:
        with pytest.raises(errors.ServerUnreachable, match="407"):
            await client.chat("a")


async def test_a_constraint_is_not_sent_to_a_server_that_could_not_say_whether_it_obeys():
    async with raw_server(reply(429, {}), FINE) as server, Client(server.url, retry={"waits": [0, 0]}) as client:
        with pytest.raises(errors.InvalidParameters, match="ignores structured_outputs"):
            await client.chat("a", guided_choice=["yes", "no"])
