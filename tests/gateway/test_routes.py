"""Every route by every way in, and what the gateway passes on or keeps from the servers."""

import asyncio
import json
from functools import partial

import anthropic
import httpx
import pytest

from forebay.protocol.audio import as_file, silence
from forebay.protocol.routes import ROUTES
from tests.support.gateway import CHAT, OPERATOR, as_sent, ask, events_in, line, refusal
from tests.support.processes import eventually
from tests.support.raw_server import raw_server, reply
from tests.support.samples import RECORDING, REQUESTS, STREAMED, tokens_in, tokens_in_stream, total

TRANSCRIPTIONS = "/v1/audio/transcriptions"


def test_there_is_a_sample_for_every_route():
    assert REQUESTS.keys() == {route.path for route in ROUTES.values()}


def test_every_route_answers_live_as_a_job_and_as_a_row_and_is_charged_as_its_replies_say(site):
    callers = {path: site.tenant() for path in REQUESTS}
    # Azure leaves out /v1.
    batches = {
        path: me.start_batch(line("a", REQUESTS[path], path.removeprefix("/v1")), path) for path, me in callers.items()
    }
    for path, me in callers.items():
        body = REQUESTS[path]
        live, job_id = me.post(path, body), me.submit(url=path, body=body).json()["id"]
        batch = me.ended(batches[path])
        (row,) = me.lines(batch.output_file_id)
        replies = [live.json(), me.job(job_id, wait=30)["response"]["body"], row["response"]["body"]]
        counts = list(map(tokens_in, replies))
        if path in STREAMED:
            counts.append(
                tokens_in_stream(events_in(me.post(path, body | {"stream": True, "stream_include_usage": True})))
            )

        assert replies[0].keys() == replies[1].keys() == replies[2].keys(), path
        assert counts[0] == counts[1] == (batch.usage.input_tokens, batch.usage.output_tokens), path
        assert all(read for read, _ in counts), path
        eventually(lambda me=me, counts=counts: me.used() == total(counts))
        assert refusal(callers[CHAT if path != CHAT else "/score"].http.get(f"/v1/jobs/{job_id}"))[0] == 404
        me.set(token_budget=sum(total(counts)))
        again = me.http.post("/v1/batches", json={"input_file_id": batch.input_file_id, "endpoint": path})
        for refused in (me.post(path, body), me.submit(url=path, body=body), again):
            assert refusal(refused) == (429, "insufficient_quota"), path


def test_a_stream_of_audio_is_charged_though_its_caller_does_not_ask_to_see_the_usage(me):
    events = events_in(me.post(TRANSCRIPTIONS, {"file": RECORDING, "stream": True}))

    assert all(event["choices"] for event in events)
    eventually(lambda: me.used() == (191, 16))


def test_openais_sdk_sends_a_recording_whole_with_its_fields(site, me):
    content = as_file(silence(40))[1] + b"\r\n--\r\n"
    fields = {"model": "simulator", "prompt": 'a "b"\r\nć', "timestamp_granularities": ["word", "segment"]}

    reply = me.sdk.audio.transcriptions.create(file=("../a b.wav", content), **fields)
    seen = site.cell.simulator.requests[-1].body

    assert (reply.usage.seconds, as_file(seen["file"])[1]) == (41, content)
    assert (seen["prompt"], seen["timestamp_granularities[]"]) == (fields["prompt"], ["word", "segment"])


def test_a_translation_that_has_no_usage_gets_one_that_is_marked_as_an_estimate(me):
    usage = me.post("/v1/audio/translations", {"file": RECORDING}).json()["usage"]

    assert usage == {"type": "duration", "seconds": 2, "estimated": True}


@pytest.mark.parametrize(
    ("sent", "status", "words"),
    [
        ({"json": {"file": RECORDING}}, 400, "multipart/form-data"),
        ({"data": {"model": "m"}, "files": {"other": b"a"}}, 400, "no field 'file'"),
        ({"files": {"file": b""}}, 400, "empty file"),
        ({"files": {"file": b"no audio"}}, 400, "corrupted audio"),
        ({"data": {"stream": "maybe"}, "files": {"file": b"RIFF"}}, 400, "'stream'"),
        ({"data": {"vllm_xargs": "{}"}, "files": {"file": b"RIFF"}}, 400, "may not send"),
        ({"data": {"a\\;\nb": "c"}, "files": {"file": b"RIFF"}}, 400, "letters and digits"),
        ({"data": {"prompt": "a" * 100_000}, "files": {"file": b"RIFF"}}, 413, "beside its file"),
        ({"files": {"file": bytes(4_000_001)}}, 413, "over the limit"),
    ],
    ids=range(9),
)
def test_a_bad_form_is_refused_with_its_cause(me, sent, status, words):
    reply = me.http.post(TRANSCRIPTIONS, **sent)

    assert (refusal(reply)[0], words in reply.json()["error"]["message"]) == (status, True), reply.text


def test_a_job_or_a_row_cannot_make_a_worker_read_a_file_or_fetch_a_url(me):
    for body in ({"file": "/etc/hostname"}, {"file_url": "http://127.0.0.1:1/a.wav"}):
        assert refusal(me.submit(url=TRANSCRIPTIONS, body=body)) == (400, "invalid_value")


def test_anthropics_sdk_gets_messages_streams_counts_and_errors_of_its_own_shape(site, me):
    asked = ask("Name a river.", model="simulator", system="Be brief.")
    messages = me.anthropic.messages

    whole = messages.create(**asked, max_tokens=99)
    with messages.stream(**asked, max_tokens=99) as stream:
        text = "".join(stream.text_stream)

    by_header = partial(httpx.post, f"{site.url}/v1/messages/count_tokens", json=asked, trust_env=False, verify=False)
    assert [by_header(headers={"x-api-key": key}).status_code for key in (me.key, "wrong")] == [200, 401]
    assert text == whole.content[0].text == stream.get_final_text()
    assert messages.count_tokens(**asked).input_tokens == whole.usage.input_tokens
    with pytest.raises(anthropic.NotFoundError) as unknown:
        messages.create(**asked | {"model": "other"}, max_tokens=9)
    assert (unknown.value.body["type"], unknown.value.body["error"]["type"]) == ("error", "not_found_error")
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        site.caller("wrong").anthropic.messages.create(**asked, max_tokens=9)


@pytest.mark.parametrize("path", STREAMED[:3])
def test_a_stream_that_is_cut_ends_with_an_error_in_its_own_format(site, me, path):
    site.cell.simulator.set(output_tokens=2000, token_seconds=0.01)
    body = REQUESTS[path] | {"stream": True, "max_tokens": 2000, "max_output_tokens": 2000}

    with me.http.stream("POST", path, **as_sent(body)) as reply:
        lines = reply.iter_lines()
        first = next(lines)
        site.cell.simulator.set(fault="dead")
        # The error may be the very next line.
        *_, name, data = filter(None, [first, *lines])

    assert json.loads(data.removeprefix("data: "))["error"]["code"] == "bad_gateway"
    assert (name == "event: error") == ("audio" not in path)
    site.cell.simulator.set(fault="none")
    eventually(lambda: me.used()[1])


def test_the_tokenizer_the_version_and_the_length_of_a_model_are_passed(site, me):
    tokens = me.http.post("/tokenize", json={"prompt": "a river"}).json()["tokens"]

    assert me.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "a river"}
    assert me.http.post("/tokenize", json={"prompt": ""}).json()["count"] == 0
    assert me.http.get("/version").json() == {"version": "simulator"}
    assert {model.id: model.max_model_len for model in me.sdk.models.list()} == {"simulator": 32768, "small": 32768}
    assert all(me.http.post(path, json=REQUESTS["/v1/rerank"]).is_success for path in ("/rerank", "/v2/rerank"))


def test_health_is_that_of_the_servers_and_callers_cannot_flood_them_with_it(cell, gateways):
    with httpx.Client(base_url=gateways().url, trust_env=False, verify=False) as http:
        assert http.get("/health").status_code == 200
        hits = cell.simulator.hits
        assert all(http.get("/health").status_code == 200 for _ in range(40))
        assert cell.simulator.hits - hits < 30
        cell.simulator.set(fault="dead")
        eventually(lambda: http.get("/health").status_code == 503, every=0.1)
        assert http.get("/healthz").status_code == 200


def test_no_administrative_route_passes_even_for_the_operator(site):
    operator, paths = site.caller(OPERATOR), "sleep wake_up pause reset_prefix_cache collective_rpc abort_requests load"
    paths += " v1/load_lora_adapter v1/unload_lora_adapter invocations server_info scale_elastic_ep simulator"

    for path in [*paths.split(), "v1/responses/../load_lora_adapter", "tokenize/../sleep"]:
        for method in ("GET", "POST"):
            reply = operator.http.request(method, f"/{path}", json={"lora_name": "a", "fault": "dead"})
            assert refusal(reply) == (404, "unknown_url"), path
    assert [model.id for model in operator.sdk.models.list()] == ["simulator", "small"]


def test_a_callers_request_id_reaches_the_server_and_comes_back_unless_it_could_be_an_address(site, me):
    live = me.chat("id 1", headers={"x-request-id": "mine-1"})
    me.job(me.submit("id 2", headers={"x-request-id": "mine-2"}).json()["id"], wait=30)
    odd = me.chat("id 3", headers={"x-request-id": "___prefill_addr_10.0.0.1:1___decode_addr_10.0.0.2:1_a"})

    assert [site.cell.sent(f"id {n}")[0].headers.get("x-request-id") for n in (1, 2, 3)] == ["mine-1", "mine-2", None]
    for caller in (me, site.tenant()):
        caller.post(TRANSCRIPTIONS, {"file": RECORDING}, headers={"x-request-id": "1"})
    first, second = (request.headers["x-request-id"] for request in site.cell.simulator.requests[-2:])
    assert first[:2] == second[:2] == "1-" != first != second
    assert (live.headers["x-request-id"], odd.headers["x-request-id"][:4]) == ("mine-1", "req_")


async def test_a_reply_with_no_usage_is_charged_by_an_estimate(gateways):
    said = {"output": [{"type": "message", "content": [{"type": "output_text", "text": "word " * 20}]}]}
    async with raw_server(reply(200, said)) as server:
        me = await asyncio.to_thread(lambda: gateways(servers=server.url).tenant())

        assert (await asyncio.to_thread(me.post, "/v1/responses", {"input": "word " * 40})).is_success

    eventually(lambda: me.used() == (50, 25))
