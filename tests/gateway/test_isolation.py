"""What one tenant's request may make a server do, by each of the three ways in."""

import asyncio
import json

import pytest

from forebay import Client, errors
from forebay.admission.sizes import Sizer
from forebay.gateway.errors import ApiError
from forebay.gateway.isolation import REFUSED, TrustLevel, isolated
from forebay.protocol.requests import scoped_to_tenant
from forebay.protocol.routes import CHAT, COMPLETE, EMBED
from forebay.settings import Settings
from tests.support.gateway import OPERATOR, ask, line, refusal
from tests.support.raw_server import FINE, raw_server, reply

INSIDE = "http://127.0.0.1:1/private"
PIXEL = "DATA:image/png;base64,AAAA"


def by_each_way(caller, body):
    """The status and the reply of a live request, a job and a row."""
    live, job = caller.http.post("/v1/chat/completions", json=body), caller.submit(body=body)
    batch = caller.run_batch(line("a", body))
    (row,) = caller.lines(batch.output_file_id) + caller.lines(batch.error_file_id)
    ended = caller.job(job.json()["id"], wait=30)["response"] if job.is_success else None
    queued = (ended["status_code"], ended["body"]) if ended else (job.status_code, job.json())
    return [(live.status_code, live.json()), queued, (row["response"]["status_code"], row["response"]["body"])]


def image(url):
    return [{"type": "image_url", "image_url": {"url": url}}]


def screened(body, tenant="a", **gateway):
    return isolated(CHAT, body, tenant, TrustLevel.TENANT, Settings(gateway=gateway))


def test_a_tenants_request_reaches_the_server_with_its_own_salt_and_no_priority(site, me):
    other, operator = site.tenant(), site.caller(OPERATOR)
    by_each_way(me, ask(me.name, extra_body={"priority": -1000, "top_k": 3}))
    (salt,) = {request.body["cache_salt"] for request in site.cell.sent(me.name)}

    other.chat(other.name, cache_salt=salt)
    by_each_way(operator, ask([{"type": "text", "text": f"{me.name}!"}, *image(INSIDE)], priority=-1))

    assert [set(request.body) for request in site.cell.sent(me.name)] == [
        {"model", "messages", "top_k", "cache_salt"}
    ] * 3
    assert site.cell.sent(other.name)[0].body["cache_salt"] != salt
    assert [request.body["priority"] for request in site.cell.sent(f"{me.name}! ")] == [-1] * 3


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (ask("x", kv_transfer_params={"prompt_token_ids": [1, 2]}), "field_not_allowed"),
        (ask(image(INSIDE)), "url_not_allowed"),
        (ask("x", images=[INSIDE]), "url_not_allowed"),
    ],
)
def test_what_is_refused_is_refused_by_every_way(site, me, body, code):
    sent = len(site.cell.simulator.requests)

    assert [(status, said["error"]["code"]) for status, said in by_each_way(me, body)] == [(400, code)] * 3
    assert len(site.cell.simulator.requests) == sent


def test_with_no_key_the_body_passes_as_it_is(cell, gateways):
    cell.start_worker()
    body = ask(image(INSIDE), priority=-1, model="simulator")

    by_each_way(gateways().caller(), body)

    assert [request.body for request in cell.simulator.requests] == [body] * 3


@pytest.mark.parametrize("n", ["3", 3.0])
def test_a_number_of_answers_is_a_number_however_it_is_written(site, me, n):
    assert me.chat(me.name, n=n).is_success
    assert json.dumps(site.cell.sent(me.name)[0].body["n"]) == "3"
    assert refusal(me.chat(n="many"))[0] == 400


@pytest.mark.parametrize(
    "fields",
    [
        *({name: {"a": 1}} for name in REFUSED),
        {"chat_template_kwargs": {"chat_template": "x"}},
        {"chat_template_kwargs": {"padding": "max_length", "enable_thinking": False}},
        {"padding": "max_length"},
        ask([{"prompt_embeds": None, "data": "AAAA"}]),
        {"encoding_format": "bytes"},
        ask([{"type": "prompt_embeds", "data": "AAAA"}]),
        ask([{"uuid": "u", "image_embeds": "AAAA"}]),
    ],
    ids=str,
)
def test_a_field_that_gets_round_a_limit_is_refused_until_the_operator_allows_it(fields):
    with pytest.raises(ApiError) as refused:
        screened(ask("x") | fields)

    assert screened(ask("x") | fields, allowed_fields=refused.value.param).keys() >= fields.keys()


@pytest.mark.parametrize(
    "url",
    [
        INSIDE,
        "file:///etc/passwd",
        "https://pictures.example:8443/a",
        "https://pictures.example.evil.example/a",
        "https://pictures.example@evil.example/a",
        "https://pictures.example\\@evil.example/a",
        "https://pictures.example\n.evil.example",
        " https://evil.example",
        ["https://evil.example"],
    ],
    ids=repr,
)
def test_no_form_of_a_part_makes_the_server_fetch_from_another_host(url):
    parts = [{"type": "input_image", "image_url": url}, {"type": "text", "text": "x", "uuid": "u", "image_url": url}]
    parts += [{name: form} for name in ("image_url", "audio_url", "video_url") for form in (url, {"url": url})]

    for messages in (ask([part])["messages"] for part in parts):
        for body in ({"messages": messages}, {"input": messages}, {"input": [messages]}):
            with pytest.raises(ApiError, match="media_hosts"):
                screened(body, media_hosts="pictures.example")


@pytest.mark.parametrize("url", [PIXEL, "https://Pictures.example/a?b", "http://pictures.example", "http://cdn:9000/a"])
def test_a_data_url_and_an_allowed_host_pass(url):
    body = ask(image(url))

    assert screened(body, media_hosts="pictures.example,cdn:9000", share_prefix_cache=True) == body


def test_a_tenant_cannot_name_what_another_has_cached():
    def names(tenant):
        body = screened(ask([{"image_url": None, "uuid": "u"}], session_id="s", cache_salt="c"), tenant)
        return {body["messages"][0]["content"][0]["uuid"], body["session_id"], body["cache_salt"]}

    assert names("a") == names("a")
    assert not names("a") & names("b")


LONG = "x" * 40_000


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CHAT, ask("x", documents=[{"text": LONG}])),
        (CHAT, ask("x", chat_template_kwargs={"context": LONG})),
        (CHAT, ask([{"type": "thinking", "thinking": LONG}])),
        (CHAT, {"messages": [{"role": "assistant", "content": "x", "reasoning": LONG}]}),
        (CHAT, ask([{"type": "text", "text": "x", "uuid": "u", "tool_reference": 1, "name": LONG}])),
        (COMPLETE, {"prompt": [1] + [5.0] * 10_000}),
        (EMBED, {"input": [ask(LONG)["messages"]]}),
    ],
)
def test_every_field_that_becomes_the_prompt_is_counted(route, body):
    assert Sizer("tokens", 1000).measure(route, body).tokens == pytest.approx(10_000, abs=50)


async def test_a_server_that_refuses_salts_gets_none():
    async def answer(_):
        return (
            reply(422, {"detail": "Additional properties are not allowed"}) if "cache_salt" in seen.bodies[-1] else FINE
        )

    async with raw_server(answer) as seen, Client(seen.url) as client:
        await client.chat("first", cache_salt=scoped_to_tenant("a"))
        sent = len(seen.bodies)
        await asyncio.gather(*(client.chat("x", cache_salt=scoped_to_tenant("a")) for _ in range(5)))
        assert len(seen.bodies) == sent + 5
        with pytest.raises(errors.InvalidParameters):
            await client.chat("x", cache_salt="the caller's own")


async def test_an_error_that_quotes_the_salt_does_not_turn_salts_off():
    async def answer(_):
        return reply(400, {"error": {"message": f"Bad: {seen.bodies[-1]}"}}) if "top_k" in seen.bodies[-1] else FINE

    async with raw_server(answer) as seen, Client(seen.url) as client:
        with pytest.raises(errors.InvalidParameters):
            await client.chat("x", top_k=-5, cache_salt=scoped_to_tenant("a"))
        await client.chat("x", cache_salt=scoped_to_tenant("b"))

    assert all("cache_salt" in body for body in seen.bodies)


def with_media_at(url):
    part, source = {"type": "input_image", "image_url": url}, {"type": "image", "source": {"type": "url", "url": url}}
    pair = {"content": image(url)}
    return [
        {"input": [{"role": "user", "content": [part]}]},
        {"input": [{"type": "function_call_output", "call_id": "a", "output": [part]}]},
        {"input": [{"role": "user", "content": [{"type": "input_file", "file_url": url}]}]},
        ask([source]),
        ask([{"type": "tool_result", "tool_use_id": "a", "content": [source]}]),
        {"system": [source]},
        {"images": [url]},
        *({name: pair} for name in ("query", "queries", "text_1", "data_1")),
        *({name: ["a", pair]} for name in ("documents", "items", "text_2", "data_2", "inputs")),
    ]


@pytest.mark.parametrize(("outside", "inline"), list(zip(with_media_at(INSIDE), with_media_at(PIXEL), strict=True)))
def test_no_route_has_a_place_from_which_a_server_would_fetch_a_tenants_url(outside, inline):
    with pytest.raises(ApiError) as refused:
        screened(outside)

    assert refused.value.code == "url_not_allowed"
    assert screened(inline, share_prefix_cache=True) == inline


def test_a_url_in_the_arguments_of_a_tool_call_is_only_text():
    body = ask([{"type": "tool_use", "id": "a", "name": "fetch", "input": {"url": INSIDE}}])

    assert screened(body, share_prefix_cache=True) == body
