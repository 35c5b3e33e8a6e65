import asyncio
import re
import signal
from collections import Counter
from contextlib import ExitStack

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay import Client, errors
from forebay.servers.routing import Router
from forebay.settings import RoutingSettings
from tests.support.processes import FOREBAY, Process, eventually
from tests.support.raw_server import FINE, raw_server, reply, until

NO_WAIT_ENDS = {"retry": {"waits": [999]}}
"""A request that waited would outlast its test."""


def router(strategy, **weights):
    made = Router(RoutingSettings(strategy=strategy))
    made.weights.update(weights)
    return made


def one_by_one(made, servers, bodies):
    for body in bodies:
        yield (server := made.take(servers, body))
        made.release(server)


def test_round_robin_and_weighted_give_exact_shares():
    assert "".join(one_by_one(router("round_robin", a=5), "abc", [{}] * 6)) == "abcabc"
    assert "".join(one_by_one(router("weighted", a=3), "ab", [{}] * 8)) == "aabaaaba"


def test_least_loaded_goes_by_open_requests_for_each_weight():
    made = router("least_loaded", a=3)
    assert Counter(made.take("ab", {}) for _ in range(40)) == {"a": 30, "b": 10}
    for _ in range(5):
        made.release("b")
    assert {made.take("ab", {}) for _ in range(5)} == {"b"}


def test_prefix_affinity_finds_the_longest_opening_and_clients_agree():
    bodies = [{"prompt": f"{topic} " * 300 + "?"} for topic in range(40)]
    homes = list(one_by_one(router("prefix_affinity"), "abcd", bodies))
    assert list(one_by_one(router("prefix_affinity"), "dcba", bodies)) == homes
    assert set(homes) == set("abcd")

    made, system = router("prefix_affinity"), {"role": "system", "content": "rules " * 200}
    talks = {
        server: [system, {"role": "user", "content": [{"type": "text", "text": server * 600}]}] for server in "abcd"
    }
    for server, messages in talks.items():
        made.release(made.take(server, {"messages": messages}))
    next_turns = [{"messages": [*messages, {"role": "user", "content": "and?"}]} for messages in talks.values()]
    assert "".join(one_by_one(made, "dcba", next_turns)) == "abcd"


@given(st.lists(st.integers(0, 2), max_size=200), st.floats(0.1, 10))
def test_prefix_affinity_keeps_every_server_within_its_bound(topics, weight):
    made = router("prefix_affinity", a=weight)
    for total, topic in enumerate(topics, 1):
        server = made.take("abc", {"prompt": str(topic) * 600})
        share = total * (weight if server == "a" else 1) / (weight + 2)
        assert made.open[server] <= max(1.25 * share, share + 4) + 1


async def test_each_server_has_its_own_weight_and_key_and_no_key_is_shown(simulators, caplog):
    caplog.set_level("DEBUG")
    first, second, open_one = servers = simulators(3)
    first.set(api_key="secret-first")
    second.set(api_key="secret-common")
    entries = [
        {"url": first.url, "weight": 2, "api_key": "secret-first"},
        second.url,
        {"url": open_one.url, "api_key": ""},
    ]
    async with Client(entries, server_api_key="secret-common", routing={"strategy": "weighted"}) as client:
        await client.many(["x"] * 8)
        shown = repr(client) + repr(client._servers.settings) + str(client._servers.settings.model_dump()) + caplog.text

    assert [[request.headers.get("authorization") for request in server.requests] for server in servers] == [
        ["Bearer secret-first"] * 4,
        ["Bearer secret-common"] * 2,
        [None] * 2,
    ]
    assert "secret-" not in shown


async def test_a_key_follows_no_redirect_and_is_cut_from_a_servers_message():
    async with raw_server(FINE) as elsewhere:
        answers = (
            reply(307, {}, location=f"{elsewhere.url}/v1/chat/completions"),
            reply(401, {"error": "Bad: secret-key"}),
        )
        async with (
            raw_server(*answers) as server,
            Client(server.url, server_api_key="secret-key", retry={"waits": [0]}) as client,
        ):
            with pytest.raises(errors.Unauthorized, match=r"Bad: \[key\]"):
                await client.chat("x")
    assert elsewhere.heads == []


@pytest.mark.parametrize("fault", ["closed", "error", "dead", "overloaded", "rate_limited"])
async def test_a_failure_on_one_server_moves_to_another_with_no_wait(simulators, fault):
    bad, good = simulators(2)
    async with Client([bad.url, good.url], **NO_WAIT_ENDS) as client:
        await client.models()
        bad.set(fault=fault)
        results = await client.many(["x"] * 20, concurrency=2) + [await client.stream("x").reply() for _ in range(4)]
    assert [request.status for request in good.requests] == [200] * len(results)


async def test_a_request_that_times_out_moves_without_waiting_for_the_canary(simulators):
    bad, good = simulators(2)
    bad.set(fault="hang")
    async with Client([bad.url, good.url], http={"read_seconds": 1}, **NO_WAIT_ENDS) as client:
        await client.chat("x")
    assert [bad.requests[0].prompt, good.requests[0].prompt] == ["x", "x"]


async def test_a_request_that_fails_everywhere_is_sent_only_as_often_as_its_retries_allow(simulators):
    servers = simulators(6, poison="bad")
    async with Client([server.url for server in servers], retry={"waits": [999]}) as client:
        with pytest.raises(errors.InternalError):
            await client.chat("bad")
    # Two, and a free move for each verdict that was slow to come.
    assert 2 <= sum(request.prompt == "bad" for server in servers for request in server.requests) <= 6


async def test_with_every_breaker_open_a_call_fails_at_once_and_sends_nothing(simulators):
    servers = simulators(2, fault="error")
    async with Client(
        [server.url for server in servers], breaker={"failures": 1}, retry={"waits": [0.3, 0.3]}
    ) as client:
        with pytest.raises(errors.CircuitOpen):
            await client.chat("x")
        hits = [server.hits for server in servers]
        with pytest.raises(errors.CircuitOpen):
            await client.stream("x").reply()
        assert [server.hits for server in servers] == hits

        servers[1].set(fault="none")
        await client.add_server(servers[1].url)
        assert (await client.chat("x")).text


@pytest.mark.slow
async def test_with_one_of_three_servers_killed_under_load_no_request_without_a_chunk_fails():
    async def one(client, number):
        chunks = 0
        try:
            if number % 2:
                return (await client.chat("x")).text and "answered"
            async for _ in client.stream("x"):
                chunks += 1
        except errors.InferenceError as error:
            return "cut" if chunks else error
        return "answered" if chunks == 17 else "short"

    with ExitStack() as stack:
        flags = ["--port", 0, "--slots", 8, "--first-token-seconds", 0.02, "--token-seconds", 0.01]
        processes = [stack.enter_context(Process([*FOREBAY, "simulate", *flags])) for _ in range(3)]
        for process in processes:
            process.wait_for("Simulating")
        urls = [re.search(r"http://\S+", process.output)[0] for process in processes]
        async with Client(urls, **NO_WAIT_ENDS) as client:
            calls = [asyncio.create_task(one(client, number)) for number in range(150)]
            await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            # The first answer can come before the other requests have all gone out.
            while not (page := (await client.metrics(urls[0]))[urls[0]]).waiting and not all(
                call.done() for call in calls
            ):
                pass
            processes[0].signal(signal.SIGKILL)
            calls += [asyncio.create_task(one(client, number)) for number in range(30)]
            outcomes = Counter(await asyncio.gather(*calls))

    assert page.waiting > 0
    assert outcomes.keys() <= {"answered", "cut"}
    assert outcomes["cut"] <= 8


async def under_load(client, change, **fields):
    """Requests go on all through the change, and any that fails raises."""
    changing = asyncio.ensure_future(change)

    async def keep_calling():
        while not changing.done():
            await client.chat("x", **fields)
            await client.stream("x", **fields).reply()

    await asyncio.gather(changing, *(keep_calling() for _ in range(6)))


async def test_servers_are_added_drained_and_removed_with_no_request_failed(simulators):
    old, new = simulators(2, first_token_seconds=0.02)
    new.set(api_key="new-key")

    async def change():
        await until(old, lambda: old.in_flight)
        await client.add_server(f"{new.url}/v1", api_key="new-key", weight=2)
        await until(new, lambda: new.in_flight)
        await client.drain_server(old.url)
        seen, goal = len(old.requests), len(new.requests) + 20
        await until(new, lambda: len(new.requests) > goal)
        assert [request.status for request in old.requests] == [200] * seen
        await client.add_server(old.url)
        await client.remove_server(new.url)
        new.set(fault="closed")
        await until(old, lambda: len(old.requests) > seen + 20)

    async with Client(old.url, retry={"waits": []}) as client:
        await under_load(client, change())
        assert client.servers == [old.url]
        await client.remove_server(old.url)
        with pytest.raises(errors.ServerUnreachable, match="drained or removed"):
            await client.chat("x")


@pytest.mark.parametrize("count", [1, 2])
async def test_servers_change_their_model_with_no_request_failed(simulators, count):
    servers = simulators(count, model="old", first_token_seconds=0.01)

    async def change():
        for server in servers:
            await until(server, lambda server=server: server.in_flight)
            server.set(model="new")
            await until(server, lambda server=server: server.requests[-1].status == 404)
        await until(server, lambda: server.requests[-1].body["model"] == "new")

    async with Client([server.url for server in servers], **NO_WAIT_ENDS) as client:
        await under_load(client, change())
        assert (await client.chat("x")).model == "new"
        with pytest.raises(errors.InvalidModel):
            await client.chat("x", model="old")


async def test_requests_for_a_model_leave_a_server_that_changes_to_another(simulators):
    stays, changes = simulators(2, model="old", first_token_seconds=0.01)

    async def change():
        await until(changes, lambda: changes.in_flight)
        changes.set(model="new")
        await until(changes, lambda: changes.requests[-1].status == 404)
        assert (await client.chat("x", model="new")).model == "new"

    async with Client([stays.url, changes.url], **NO_WAIT_ENDS) as client:
        await under_load(client, change(), model="old")


async def test_a_server_that_was_down_at_first_is_used_when_it_comes_up(simulators):
    late, early = simulators(2, first_token_seconds=0.05)
    late.set(fault="closed")
    async with Client([late.url, early.url], **NO_WAIT_ENDS) as client:
        await client.chat("x")
        late.set(fault="none")
        await under_load(client, until(late, lambda: late.requests))
    assert late.requests[0].status == 200


async def test_adapters_are_loaded_on_the_base_models_servers_and_unloaded(simulators):
    first, second, embedder = simulators(3, kind="generate")
    embedder.set(kind="embed", model="e")
    async with Client([first.url, second.url, embedder.url]) as client:
        assert await client.load_adapter("legal", "/a", server=first.url) == [first.url]
        assert await client.load_adapter("legal", "/a") == [first.url, second.url]
        await client.load_adapter("legal", "/b")
        assert [(card.id, card.root, len(card.servers)) for card in await client.adapters()] == [("legal", "/b", 2)]
        assert (await client.chat("x", model="legal")).model == "legal"

        assert await client.unload_adapter("legal") == [first.url, second.url]
        for call in (client.chat("x", model="legal"), client.unload_adapter("legal")):
            with pytest.raises(errors.InvalidModel):
                await call


async def test_a_server_that_keeps_its_adapters_fixed_says_how_to_change_that():
    async with raw_server(reply(404, {"detail": "Not Found"})) as server, Client(server.url) as client:
        with pytest.raises(errors.RequestError, match="VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
            await client.load_adapter("legal", "/a")


async def test_a_pause_is_waited_out_though_another_servers_breaker_is_open(simulators):
    dead, busy = simulators(2)
    async with Client([dead.url, busy.url], breaker={"failures": 1}, retry={"waits": [0]}) as client:
        await client.models()
        dead.set(fault="closed")
        await client.many(["x"] * 2)
        busy.set(fault="rate_limited")
        first = asyncio.create_task(client.chat("x"))
        while await client.health():
            pass
        busy.set(fault="none")
        assert (await client.chat("x")).text == (await first).text


async def test_trouble_at_a_server_does_not_hand_its_requests_to_another_model(simulators):
    (old,), (new,) = simulators(1, model="old"), simulators(1, model="new")
    async with Client(old.url, retry={"waits": []}) as client:
        await client.embed("x")
        await client.add_server(new.url)
        old.set(fault="rate_limited")
        assert [type(one) for one in await client.many(["x", "y"], kind="embed", concurrency=1)] == [
            errors.ServerOverloaded
        ] * 2
        await client.drain_server(old.url)
        assert (await client.embed("x")).model == "new"


async def test_a_request_that_finds_every_server_drained_goes_as_soon_as_one_is_back(forebay_simulator, caplog):
    async with Client(forebay_simulator.url, **NO_WAIT_ENDS) as client:
        await client.drain_server(forebay_simulator.url)
        waiting = asyncio.create_task(client.chat("x"))
        await asyncio.to_thread(eventually, lambda: "drained or removed" in caplog.text)
        await client.add_server(forebay_simulator.url)
        assert (await waiting).text
