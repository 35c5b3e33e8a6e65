"""The client alone, against servers on real sockets."""

import asyncio
import logging
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from forebay import Client, errors
from forebay.protocol.routes import CHAT, EMBED
from forebay.servers.health.canary import Canary, CanaryResult, Target
from forebay.servers.http import HttpPool
from forebay.settings import HttpSettings

ANSWER = {"choices": [{"message": {"content": "fine"}}]}


@asynccontextmanager
async def scripted(*replies):
    """A server that answers canaries, gives other requests the next reply, and tells nothing of its routes."""
    script, seen = list(replies), []

    async def handle(request):
        if request.path == "/v1/models":
            return web.json_response({"data": [{"id": "m"}]})
        if request.method == "GET":
            return web.Response(status=404)
        if (await request.json())["messages"][0]["content"] == "ping":
            return web.json_response(ANSWER)
        seen.append(asyncio.get_running_loop().time())
        if not script:
            return web.json_response(ANSWER)
        if script[0] == "drop":
            script.pop(0)
            request.transport.abort()
            return web.Response()
        return web.Response(**script.pop(0))

    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"http://127.0.0.1:{runner.addresses[0][1]}", seen
    finally:
        await runner.cleanup()


def chat_with(*replies):
    async def main():
        async with scripted(*replies) as (url, seen), Client(url, retry={"waits": [0, 0, 0]}) as client:
            try:
                return (await client.chat("x")).text, seen
            except errors.InferenceError as error:
                return error, seen

    return asyncio.run(main())


@pytest.mark.parametrize(
    "reply",
    [*({"status": status} for status in (408, 429, 500, 502, 503, 504)), "drop", {"text": "<html>"}, {"text": "{}"}],
    ids=str,
)
def test_what_may_pass_is_retried(reply):
    answer, seen = chat_with(reply)

    assert (answer, len(seen)) == ("fine", 2)


@pytest.mark.parametrize(
    ("status", "error"),
    [
        (400, errors.InvalidParameters),
        (401, errors.Unauthorized),
        (404, errors.InvalidModel),
        (422, errors.InvalidParameters),
        (507, errors.OutOfMemory),
    ],
)
def test_what_cannot_pass_is_sent_once(status, error):
    raised, seen = chat_with({"status": status, "text": "the reason"})

    assert (type(raised), str(raised), len(seen)) == (error, "the reason", 1)


def test_three_retries_make_four_attempts():
    raised, seen = chat_with(*[{"status": 500}] * 9)

    assert (type(raised), len(seen)) == (errors.InternalError, 4)


@pytest.mark.parametrize("status", [429, 500, 503])
def test_retry_after_is_honoured(status):
    _, (first, second) = chat_with({"status": status, "headers": {"Retry-After": "0.4"}})

    assert second - first >= 0.39


def test_each_route_gives_a_typed_reply(forebay_simulator):
    forebay_simulator.set(api_key="k", output_tokens=2)

    async def main():
        async with Client([forebay_simulator.url + "/v1/"], server_api_key="k") as client:
            return await client.chat("a"), await client.complete(prompt="b"), await client.embed(["c", "d"])

    chat, completion, embedding = asyncio.run(main())
    assert (chat.text, completion.text, len(embedding.data)) == ("[simulated] a", "[simulated] b", 2)
    assert chat.system_fingerprint == "forebay-simulator"


def test_a_half_open_breaker_sends_one_probe_at_a_time(forebay_simulator, caplog):
    simulator = forebay_simulator
    caplog.set_level(logging.WARNING)

    async def main():
        async with Client(simulator.url, retry={"waits": []}, breaker={"reset_seconds": 0.3}) as client:
            simulator.set(fault="error")
            for _ in range(5):
                assert "OPENED" not in caplog.text
                with pytest.raises(errors.InternalError):
                    await client.chat("x")
            assert "Circuit breaker OPENED - inference server unhealthy" in caplog.text
            simulator.set(fault="none", first_token_seconds=0.1)
            before = len(simulator.requests)

            while "Circuit breaker CLOSED - inference server recovered" not in caplog.text:
                refusals = await asyncio.gather(*(client.chat("x") for _ in range(20)), return_exceptions=True)
                assert all(isinstance(refusal, errors.CircuitOpen) for refusal in refusals) or "CLOSED" in caplog.text
                await asyncio.sleep(0.01)
            return [request.prompt for request in simulator.requests[before:]][:3]

    assert asyncio.run(main()) in (["ping", "ping"], ["ping", "ping", "x"])
    first, second = [request for request in simulator.requests if request.status == 200][:2]
    assert second.at - first.at >= 0.1


def test_cancelled_calls_close_their_requests_and_cost_nothing(forebay_simulator, caplog):
    simulator = forebay_simulator
    simulator.set(fault="hang")

    async def main():
        # The simulator shares this interpreter, and on a busy machine takes seconds to accept so many connections.
        async with Client(simulator.url, http={"connect_seconds": 60}) as client:
            calls = [asyncio.create_task(client.chat("x")) for _ in range(200)]
            await asyncio.to_thread(simulator.wait_until, lambda: simulator.in_flight == 200)
            for call in calls:
                call.cancel()
            await asyncio.to_thread(simulator.wait_until, lambda: simulator.in_flight == 0)
            simulator.set(fault="none")
            return await asyncio.gather(*(client.chat("y") for _ in range(200)))

    assert len(asyncio.run(main())) == 200
    assert "OPENED" not in caplog.text


def verdict_behind_a_long_request(simulator, **then):
    simulator.set(slots=1, token_seconds=0.01, output_tokens=150)

    async def main():
        http = HttpPool(HttpSettings())
        async with Client(simulator.url) as someone_else:
            long = asyncio.create_task(someone_else.chat("long"))
            await asyncio.to_thread(simulator.wait_until, lambda: simulator.in_flight)
            simulator.set(**then)
            verdict = await Canary(http.connection(simulator.url), request_timeout=0.3).send(
                [Target(CHAT, "simulator")]
            )
            long.cancel()
            await asyncio.wait([long])
        await http.close()
        return verdict

    return asyncio.run(main())


def test_a_canary_that_queues_past_the_timeout_on_a_working_server_finds_it_well(forebay_simulator):
    assert verdict_behind_a_long_request(forebay_simulator) is CanaryResult.HEALTHY


def test_a_canary_that_queues_on_a_stopped_engine_finds_it_ill(forebay_simulator):
    assert verdict_behind_a_long_request(forebay_simulator, fault="hang") is CanaryResult.UNHEALTHY


@pytest.mark.parametrize(("fault", "verdict"), [("none", CanaryResult.HEALTHY), ("error", CanaryResult.UNHEALTHY)])
def test_a_canary_moves_on_from_a_route_that_the_server_lacks(forebay_simulator, fault, verdict):
    forebay_simulator.set(kind="embed", fault=fault)

    async def main():
        http = HttpPool(HttpSettings())
        found = await Canary(http.connection(forebay_simulator.url), 5).send(
            Target(route, "simulator") for route in (CHAT, EMBED)
        )
        await http.close()
        return found

    assert asyncio.run(main()) is verdict
