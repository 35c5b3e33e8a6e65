"""The responses that the gateway keeps, and those that it runs in the background."""

import secrets

import openai
import pytest

from forebay.gateway.files import records
from tests.support.gateway import Gateway, events_in, line, refusal
from tests.support.processes import eventually

RESPONSES = "/v1/responses"


def create(caller, text, **fields):
    return caller.sdk.responses.create(model="simulator", input=text, **fields)


def conversation_sent(cell):
    """The role and the text of each item that the server got last."""
    items = cell.simulator.requests[-1].body["input"]
    return [(each["role"], each["content"] if each["role"] == "user" else each["content"][0]["text"]) for each in items]


def text_of(events):
    """The text that a reader has at the end, if it starts again where it is told to."""
    start = max((at for at, event in enumerate(events) if event.get("restarted")), default=0)
    return "".join(event["delta"] for event in events[start:] if event["type"] == "response.output_text.delta")


def streamed(caller, response_id, after=-1):
    return events_in(caller.http.get(f"{RESPONSES}/{response_id}", params={"stream": True, "starting_after": after}))


def stored_bytes(caller, cell):
    return records.stored_bytes(caller.name).run(cell.redis.client)


def move_to_the_store(cell):
    """Make all that Redis holds due now, and wait until the gateway has moved it."""
    client = cell.redis.client
    client.zadd("forebay:v2:unsettled", dict.fromkeys(client.zrange("forebay:v2:unsettled", 0, -1), 0), xx=True)
    eventually(lambda: not client.keys("forebay:v1:gateway:held*"))


def test_a_conversation_goes_on_by_its_id_and_no_server_is_asked_to_keep_it(site, me):
    first = create(me, "one", instructions="Be brief.")
    with me.sdk.responses.stream(model="simulator", input="two", previous_response_id=first.id) as stream:
        second = stream.get_final_response()
    assert me.sdk.responses.delete(first.id) is None
    third = create(me, [{"role": "user", "content": "three"}], previous_response_id=second.id)

    sent = site.cell.simulator.requests[-1].body
    turns = ["one", first.output_text, "two", second.output_text, "three"]
    assert conversation_sent(site.cell) == list(zip(["user", "assistant"] * 3, turns, strict=False))
    assert (sent["store"], sent.keys() & {"previous_response_id", "instructions"}) == (False, set())
    assert (me.sdk.responses.retrieve(third.id), third.previous_response_id) == (third, second.id)
    listed = list(me.sdk.responses.input_items.list(third.id, limit=2, order="asc"))
    assert [item.content[0].text for item in listed] == turns
    assert [item.id for item in me.sdk.responses.input_items.list(third.id)] == [item.id for item in listed[::-1]]
    assert text_of(streamed(me, third.id)) == third.output_text
    assert refusal(me.http.get(f"{RESPONSES}/{third.id}?stream=true&starting_after=3")) == (400, "invalid_value")
    assert refusal(me.post(RESPONSES, {"input": "a", "conversation": "conv_1"})) == (400, "invalid_value")
    with pytest.raises(openai.NotFoundError):
        me.sdk.responses.retrieve(first.id)


def test_a_response_that_is_not_stored_or_is_anothers_cannot_be_gone_on_from(site, me):
    unstored, others = create(me, "one", store=False), create(site.tenant(), "one")

    for earlier in (unstored.id, others.id, "resp_of_a_server", "\0"):
        reply = me.http.post(RESPONSES, json={"input": "two", "previous_response_id": earlier})
        assert (refusal(reply), reply.json()["error"]["param"]) == ((404, "response_not_found"), "previous_response_id")
    assert stored_bytes(me, site.cell) == 0


def test_no_job_row_or_wrapped_field_reaches_the_store_of_a_server(site, me):
    named = {"input": "a", "previous_response_id": "resp_1"}
    batch = me.run_batch(
        line("a", named, RESPONSES) + line("b", {"input": "row", "store": True}, RESPONSES), endpoint=RESPONSES
    )
    twice_wrapped = {"input": "a", "extra_body": {"extra_body": named}}

    assert (
        refusal(me.submit(url=RESPONSES, body=named))
        == refusal(me.post(RESPONSES, twice_wrapped))
        == (400, "invalid_value")
    )
    assert refusal(me.submit(url=RESPONSES, body={"input": "a", "background": True})) == (400, "invalid_value")
    assert me.lines(batch.error_file_id)[0]["response"]["body"]["error"]["param"] == "previous_response_id"
    assert site.cell.sent("row")[0].body["store"] is False


def test_responses_count_against_the_storage_until_they_are_deleted(site, me):
    # The second is too large to wait in Redis.
    site.cell.simulator.set(max_model_len=10**6)
    small, large = create(me, "small"), create(me, f"large {secrets.token_hex(300_000)}", max_output_tokens=2)
    me.set(max_stored_bytes=200_000)
    requests = len(site.cell.simulator.requests)

    assert refusal(me.post(RESPONSES, {"input": "more"})) == (413, "storage_limit_exceeded")
    assert len(site.cell.simulator.requests) == requests
    with pytest.raises(openai.APIStatusError, match="would store over"):
        me.upload(b"{}")
    assert create(me, "more", store=False).output_text
    assert me.sdk.responses.retrieve(large.id) == large
    assert (site.folder / "v1/responses" / large.id).exists()
    for response in (small, large):
        me.sdk.responses.delete(response.id)
    assert (stored_bytes(me, site.cell), (site.folder / "v1/responses" / large.id).exists()) == (0, False)
    assert site.cell.redis.client.keys(f"*{small.id}*") == []


def test_a_conversation_stops_at_the_limit_on_a_body(site, me):
    site.cell.simulator.set(max_model_len=10**7)
    first = create(me, text := "word " * 500_000)

    assert refusal(me.post(RESPONSES, {"input": text, "previous_response_id": first.id})) == (413, "too_large")


@pytest.mark.slow
def test_responses_lapse_by_their_age_and_by_their_number(cell, gateways, tmp_path):
    me = gateways(gateway__keep_seconds=4, gateway__max_items=2).tenant()
    made = [create(me, str(number)) for number in range(3)]

    assert [me.http.get(f"{RESPONSES}/{each.id}").status_code for each in made] == [404, 200, 200]
    move_to_the_store(cell)
    eventually(lambda: stored_bytes(me, cell) == 0)
    assert refusal(me.http.get(f"{RESPONSES}/{made[2].id}"))[0] == 404
    assert list((tmp_path / "files/v1/responses").iterdir()) == []


def test_a_background_response_is_polled_streamed_again_from_any_event_and_gone_on_from(site, me):
    site.cell.simulator.set(token_seconds=0.01)
    events = [event.model_dump() for event in create(me, "one", background=True, stream=True)]
    response = me.sdk.responses.retrieve(events[0]["response"]["id"])
    again = me.sdk.responses.retrieve(response.id, stream=True, starting_after=events[5]["sequence_number"])

    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert [event["type"][9:] for event in (*events[:3], events[-1])] == [
        "created",
        "queued",
        "in_progress",
        "completed",
    ]
    assert (response.status, response.background, response.output_text) == ("completed", True, text_of(events))
    assert [event.model_dump() for event in again] == events[6:]
    with me.sdk.responses.stream(response_id=response.id) as stream:
        assert stream.get_final_response().output_text == response.output_text
    eventually(lambda: me.used() == (response.usage.input_tokens, response.usage.output_tokens))
    me.response_at_its_end(create(me, "two", previous_response_id=response.id, background=True).id)
    assert conversation_sent(site.cell) == [("user", "one"), ("assistant", response.output_text), ("user", "two")]
    assert refusal(me.http.post(f"{RESPONSES}/{response.id}/cancel")) == (400, "response_not_cancellable")


def test_a_background_response_is_stopped_at_the_server_by_a_cancel_or_a_delete(site, me):
    simulator = site.cell.simulator
    simulator.set(output_tokens=5000, token_seconds=0.01)
    cancelled, deleted = (create(me, "long", background=True) for _ in range(2))
    simulator.wait_until(lambda: simulator.in_flight == 2)

    assert (cancelled.status, me.sdk.responses.retrieve(cancelled.id).status) == ("queued", "in_progress")
    assert refusal(me.post(RESPONSES, {"input": "a", "previous_response_id": cancelled.id}))[0] == 400
    with me.sdk.responses.retrieve(cancelled.id, stream=True) as stream:
        next(event for event in stream if event.type == "response.output_text.delta")
        assert [me.sdk.responses.cancel(cancelled.id).status for _ in range(2)] == ["cancelled"] * 2
        assert list(stream)[-1].response.status == "cancelled"
    me.sdk.responses.delete(deleted.id)
    simulator.wait_until(lambda: simulator.in_flight == 0)
    assert not [key for key in site.cell.redis.client.keys(f"*{deleted.id}*") if b"trace" not in key]


def test_a_background_response_that_the_server_refuses_fails_with_the_cause(me):
    response = me.response_at_its_end(create(me, "a", background=True, temperature=-1).id)

    assert (response.status, response.error.code) == ("failed", "invalid_prompt")
    assert "temperature" in response.error.message
    assert streamed(me, response.id)[-1]["type"] == "response.failed"
    assert refusal(me.post(RESPONSES, {"input": "a", "background": True, "store": False}))[0] == 400


@pytest.mark.slow
def test_a_conversation_and_a_background_response_outlive_the_gateway_the_worker_and_the_server(cell, tmp_path):
    quick = {"lease_seconds": 2, "breaker__reset_seconds": 0.2}
    gateway, worker = Gateway(cell, tmp_path / "files", **quick), cell.start_worker(**quick)
    me = gateway.tenant()
    in_the_store = create(me, "one")
    move_to_the_store(cell)
    in_redis = create(me, "two", previous_response_id=in_the_store.id)
    cell.simulator.set(output_tokens=200, token_seconds=0.02)
    with create(me, "three", previous_response_id=in_redis.id, background=True, stream=True) as stream:
        before = [next(stream).model_dump() for _ in range(10)]
    response_id = before[0]["response"]["id"]

    for process in (gateway.process, worker):
        process.kill()
    cell.simulator.set(fault="closed")
    me = Gateway(cell, tmp_path / "files", **quick).caller(me.key)
    cell.simulator.set(fault="none", token_seconds=0.002)
    cell.start_worker(**quick)
    events = before + streamed(me, response_id, before[-1]["sequence_number"])

    response, numbers = me.sdk.responses.retrieve(response_id), [event["sequence_number"] for event in events]
    assert numbers == sorted(set(numbers))
    assert sum("restarted" in event for event in events) == 1
    assert (response.status, response.output_text) == ("completed", text_of(events))
    create(me, "four", previous_response_id=response_id)
    assert [text for role, text in conversation_sent(cell) if role == "user"] == ["one", "two", "three", "four"]


@pytest.mark.slow
@pytest.mark.parametrize("loses_its_stream", [False, True])
def test_a_background_response_that_ends_with_no_gateway_is_kept_by_the_next(cell, gateways, loses_its_stream):
    gateway, client = gateways(), cell.redis.client
    response_id = create(gateway.caller(), "one", background=True).id
    gateway.stop()
    cell.start_worker()
    eventually(lambda: client.exists(f"celery-task-meta-{response_id}"))
    if loses_its_stream:
        assert client.delete(f"forebay:v1:pieces:{response_id}")

    me = gateways().caller()

    # Nobody has asked for it yet.
    eventually(lambda: not client.exists(f"celery-task-meta-{response_id}"))
    events = streamed(me, response_id)
    assert text_of(events) == me.sdk.responses.retrieve(response_id).output_text
    assert sum(event["type"].endswith(".delta") for event in events) == (1 if loses_its_stream else 16)


@pytest.mark.slow
def test_reading_a_large_response_counts_against_the_memory_for_bodies(cell, gateways):
    cell.simulator.set(max_model_len=10**7)
    me = gateways(memory_bytes=2**27, gateway__wait_seconds=0.2).caller()
    response_id = create(me, "a", instructions="word " * 2_000_000).id
    path = f"{RESPONSES}/{response_id}"

    with me.http.stream("GET", path, params={"stream": True}) as unread:
        eventually(lambda: me.http.get(path).status_code == 429)
        assert unread.status_code == 200

    eventually(lambda: me.http.get(path).status_code == 200)
    assert refusal(me.post(RESPONSES, {"input": "a", "instructions": "word " * 500_000, "background": True}))[0] == 413
