"""Anthropic's Message Batches, through its SDK."""

import json

import anthropic
import pytest

from tests.support.gateway import ask, refusal, rows
from tests.support.processes import eventually

BATCHES = "/v1/messages/batches"


def requests(*prompts, **fields):
    return [{"custom_id": each, "params": ask(each, model="simulator", max_tokens=50) | fields} for each in prompts]


def results_of(caller, batch):
    batches = caller.anthropic.messages.batches
    ended = eventually(lambda: (now := batches.retrieve(batch.id)).processing_status == "ended" and now, every=0.05)
    counts = {name: count for name, count in ended.request_counts if count}
    return counts, {line.custom_id: line.result for line in batches.results(batch.id)}


def test_each_request_gets_its_result_in_a_batch_that_is_like_any_other(site, me):
    site.cell.simulator.set(poison="poison")
    asked = [*requests("good", "poison"), *requests("refused", temperature=-1), *requests("bare", messages=[])]
    batch = me.anthropic.messages.batches.create(requests=asked)

    counts, results = results_of(me, batch)

    assert (batch.processing_status, batch.request_counts.processing, batch.results_url) == ("in_progress", 4, None)
    assert counts == {"succeeded": 1, "errored": 3}
    assert "good" in results.pop("good").message.content[0].text
    assert {name: result.error.error.type for name, result in results.items()} == {
        "poison": "api_error",
        "refused": "invalid_request_error",
        "bare": "invalid_request_error",
    }
    assert (me.show(batch)["total"], me.show(batch)["lane"], me.show(batch)["failed"]) == (4, "batch", 3)
    site.cell.simulator.set(poison=None)
    assert me.http.post(f"/batches/{batch.id}/retry").is_success
    assert results_of(me, batch)[0] == {"succeeded": 2, "errored": 2}


def test_a_batch_is_cancelled_at_once_listed_in_pages_and_deleted_with_its_files(site, me):
    batches = me.anthropic.messages.batches
    site.cell.simulator.set(fault="hang")
    made = [batches.create(requests=requests("a", str(number))) for number in range(3)]
    with pytest.raises(anthropic.BadRequestError, match="has not ended"):
        batches.delete(made[0].id)

    assert {batches.cancel(each.id).processing_status for each in made} == {"canceling"}
    for batch in made:
        counts, results = results_of(me, batch)
        assert (counts, [result.type for result in results.values()]) == ({"canceled": 2}, ["canceled"] * 2)
    site.cell.simulator.set(fault="none")
    plain, ids = me.run_batch(rows(1)), [each.id for each in made[::-1]]
    assert [each.id for each in batches.list(limit=2)] == ids
    assert [each.id for each in batches.list(before_id=ids[2]).data] == ids[:2]
    assert refusal(me.http.get(f"{BATCHES}/{plain.id}"))[0] == 404
    assert [batches.delete(each).id for each in ids] == ids
    assert batches.list().data == []
    assert {file.id for file in me.sdk.files.list()} == {plain.input_file_id, plain.output_file_id}


def test_what_would_fail_a_whole_batch_is_refused_at_once_and_a_retry_makes_no_second(site, me):
    def create(asked, caller=me, **options):
        return caller.http.post(BATCHES, json={"requests": asked}, **options)

    assert refusal(create([])) == refusal(create(["a"])) == (400, "invalid_value")
    assert create(requests("a", "a")).json()["error"]["param"] == "requests.1"
    assert refusal(create(requests("a"), site.tenant(models=["small"]))) == (404, "model_not_found")
    assert refusal(create(requests("a"), site.tenant(max_stored_bytes=20))) == (413, "storage_limit_exceeded")
    first, again = (create(requests("a"), headers={"x-stainless-retry-count": n}).json()["id"] for n in "01")
    assert first == again
    assert results_of(me, me.anthropic.messages.batches.retrieve(first))[0] == {"succeeded": 1}
    me.set(token_budget=1)
    assert refusal(create(requests("b"))) == (429, "insufficient_quota")


@pytest.mark.slow
def test_a_request_that_would_be_too_long_a_line_of_the_file_is_refused_and_holds_no_batch_up(gateways):
    body = json.dumps({"requests": requests("a") + requests("b", system="é" * 6_000_000)}, ensure_ascii=False)

    reply = gateways().caller().http.post(BATCHES, content=body.encode())

    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "requests.1")
