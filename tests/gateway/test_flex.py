"""A live request with `service_tier: "flex"`, which waits in the batch lane for as long as its caller does."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.gateway import CHAT, OPERATOR, ask, events_in, refusal
from tests.support.processes import eventually

FLEX = {"service_tier": "flex"}
ONE_AT_A_TIME = {"admission__max_requests": 1, "admission__find_limit": False, "gateway__wait_seconds": 0.2}


def asks_waiting(cell):
    return sum(map(cell.redis.client.hlen, cell.redis.client.keys("forebay:v2:worker:gateway-*:asks")))


def test_it_waits_in_the_batch_lane_for_longer_than_others_may(cell, gateways):
    me = gateways(**ONE_AT_A_TIME).caller()
    cell.simulator.set(fault="hang")
    with ThreadPoolExecutor() as threads:
        first = threads.submit(me.chat, "first", **FLEX)
        cell.simulator.wait_until(lambda: cell.simulator.in_flight)
        flex = threads.submit(me.http.post, "/v1/responses", json={"input": "flex", "stream": True} | FLEX)
        for _ in range(2):
            assert refusal(me.chat("in a hurry", headers={"x-forebay-lane": "batch"})) == (429, "server_overloaded")
        assert not flex.done()
        cell.simulator.set(fault="none")

        assert first.result().is_success
        assert events_in(flex.result())[-1]["response"]["service_tier"] == "flex"
    waits = me.http.get("/metrics").text
    assert ('lane="batch"' in waits, 'lane="critical"' in waits) == (True, False)


def test_a_later_request_without_it_goes_first(cell, gateways):
    me = gateways(**ONE_AT_A_TIME | {"gateway__wait_seconds": 30}).caller()
    cell.simulator.set(fault="hang")
    with ThreadPoolExecutor() as threads:
        replies = [threads.submit(me.chat, "first", **FLEX)]
        cell.simulator.wait_until(lambda: cell.simulator.in_flight)
        for count, (text, fields) in enumerate([("flex", FLEX), ("urgent", {})], 1):
            replies.append(threads.submit(me.chat, text, **fields))
            eventually(lambda count=count: asks_waiting(cell) == count)
        cell.simulator.set(fault="none")

        assert all(reply.result().is_success for reply in replies)
    assert [each.prompt for each in cell.simulator.requests if each.prompt != "ping"] == ["first", "urgent", "flex"]


def test_it_waits_for_a_server_that_is_down_and_ends_when_its_caller_hangs_up(cell, gateways):
    cell.simulator.set(fault="closed")
    me = gateways(breaker__reset_seconds=0.2).caller()
    with ThreadPoolExecutor() as threads:
        patient = threads.submit(me.chat, "patient", **FLEX)
        assert refusal(me.chat("in a hurry")) == (503, "no_server")
        with pytest.raises(httpx.ReadTimeout):
            me.http.post(CHAT, json=ask("gone", **FLEX), timeout=0.3)
        eventually(lambda: "forebay_gateway_demand 2.0" in me.http.get("/metrics").text)
        cell.simulator.set(fault="none")

        assert patient.result().is_success
    assert cell.sent("gone") == []


def test_those_that_wait_leave_memory_for_the_others(cell, gateways):
    me, text = gateways(memory_bytes=2**27, gateway__wait_seconds=0.5).caller(), "word " * 1_000_000
    cell.simulator.set(fault="hang", max_model_len=10**7)
    with ThreadPoolExecutor() as threads:
        held = threads.submit(me.chat, text, **FLEX)
        cell.simulator.wait_until(lambda: cell.simulator.in_flight)
        assert refusal(me.chat(text, **FLEX)) == (429, "too_many_bodies")
        urgent = threads.submit(me.chat, text)
        cell.simulator.wait_until(lambda: cell.simulator.in_flight == 2)
        cell.simulator.set(fault="none")

        assert held.result().is_success
        assert urgent.result().is_success


@pytest.mark.parametrize(
    ("terms", "code"), [({"token_budget": 1}, "insufficient_quota"), ({"is_paused": True}, "tenant_paused")]
)
def test_a_budget_or_a_pause_that_comes_while_it_waits_stops_it(cell, gateways, terms, code):
    gateway = gateways(**ONE_AT_A_TIME, gateway__operator_key=OPERATOR)
    me, operator = gateway.tenant(), gateway.caller(OPERATOR)
    cell.simulator.set(fault="hang")
    with ThreadPoolExecutor() as threads:
        replies = [threads.submit(me.chat, **FLEX) for _ in range(3)]
        cell.simulator.wait_until(lambda: cell.simulator.in_flight)
        eventually(lambda: "forebay_gateway_demand 3.0" in operator.http.get("/metrics").text)
        me.set(**terms)
        cell.simulator.set(fault="none")

        assert sorted(reply.result().json().get("error", {}).get("code", "") for reply in replies) == ["", code, code]
