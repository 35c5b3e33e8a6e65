"""The gateway's own routes for batches, and the batches of the Batch API under `forebay batch`."""

import json

import psutil
import pytest

from forebay.queue.batches.records import all_batches
from tests.support.cell import text_of
from tests.support.gateway import CHAT, OPERATOR, ask, line, refusal, rows
from tests.support.processes import eventually


def test_a_tenant_controls_its_own_batch_and_the_operator_anyones(site, me):
    operator = site.caller(OPERATOR)
    site.cell.simulator.set(slots=2, first_token_seconds=0.05)
    batch = me.start_batch(rows(2000), metadata={"name": f"<b>{me.name}"})
    path = f"/batches/{batch.id}"
    me.until(batch, lambda now: now.request_counts.completed)

    assert [each["name"] for each in me.http.get("/batches").json()["batches"]] == [f"<b>{me.name}"]
    assert batch.id in operator.http.get("/batches", params={"open": True}).text
    assert refusal(me.http.patch(path, json={"lane": "default"})) == (403, "lane_not_allowed")
    assert [refusal(me.http.patch(path, json={"deadline": bad}))[0] for bad in ("soon", "none")] == [400, 409]
    assert me.http.patch(path, json={"lane": "sheddable", "deadline": "48h"}).json()["lane"] == "sheddable"
    me.until(batch, lambda now: now.expires_at > batch.expires_at + 80_000)

    assert operator.http.post(f"/batches/<b>{me.name}/pause").json()["state"] == "paused"
    assert refusal(me.http.post(f"{path}/resume")) == (409, "batch_not_controllable")
    assert operator.http.patch(path, json={"lane": "sheddable"}).status_code == 200
    assert refusal(me.http.patch(path, json={"lane": "batch"}))[0] == 409
    site.cell.simulator.set(slots=256)
    paused = eventually(lambda: not (now := me.show(batch))["running"] and now)
    so_far = me.http.get(f"{path}/results").text.splitlines()
    assert paused["completed"] <= len(so_far) < 2000
    assert all(text_of(row["response"]["body"]) == row["custom_id"] for row in map(json.loads, so_far))

    assert operator.sdk.batches.cancel(batch.id).status == "cancelling"
    assert me.ended(batch).status == me.show(batch)["state"] == "cancelled"
    assert not operator.sdk.batches.list().data


def test_failed_rows_are_found_and_run_again_in_the_same_batch(site, me, tmp_path):
    cell = site.cell
    cell.simulator.set(poison="poison")
    first = me.run_batch(rows(3) + line("p", ask("poison")) + line("bad", ask("x", temperature=-1)))
    shown = cell.report("batch", "show", first.id)
    assert [(each["cause"], [row["id"] for row in each["rows"]]) for each in shown["failures"]] == [
        ("internal_error", ["p"]),
        ("invalid_value", ["bad"]),
    ]
    failed = me.http.get(f"/batches/{first.id}/results", params={"failed": True}).text
    assert cell.command("batch", "download", first.id, "--failed") == (0, failed)
    cell.simulator.set(poison=None)
    before = len(cell.simulator.requests)

    assert cell.report("batch", "retry", first.id)["retried"] == 2
    batch = me.ended(first)

    assert batch.request_counts.model_dump() == {"total": 5, "completed": 4, "failed": 1}
    assert sorted(row["custom_id"] for row in me.lines(batch.output_file_id)) == ["p", "r0", "r1", "r2"]
    assert {request.prompt for request in cell.simulator.requests[before:]} <= {"poison", "x", "ping"}
    assert [each["cause"] for each in me.show(batch)["failures"]] == ["invalid_value"]
    assert cell.command("batch", "download", batch.id, "-o", tmp_path / "all.jsonl")[0] == 0
    assert len((tmp_path / "all.jsonl").read_text().splitlines()) == 5
    me.set(max_stored_bytes=100)
    assert "max_stored_bytes" in me.http.post(f"/batches/{batch.id}/retry").text
    me.sdk.files.delete(batch.input_file_id)
    assert "its input has been deleted" in me.http.post(f"/batches/{batch.id}/retry").text


def test_a_job_that_is_run_again_is_fetched_by_whoever_sent_it(site, me):
    site.cell.simulator.set(poison="poison")
    job_id = me.submit("poison", {"idempotency-key": "k"}).json()["id"]
    assert me.job(job_id, wait=30)["status"] == "failed"
    site.cell.simulator.set(poison=None)

    new_id = site.cell.report("dead", "retry", job_id)["retried"][job_id]

    again = me.job(job_id, wait=30)
    assert (again["id"], again["retried_as"], text_of(again["response"]["body"])) == (job_id, new_id, "poison")
    assert me.job(new_id)["response"] == again["response"]
    assert site.tenant().http.get(f"/v1/jobs/{new_id}").status_code == 404

    site.cell.redis.client.delete(f"celery-task-meta-{job_id}", f"forebay:v1:digest:{job_id}")
    assert me.submit("anew", {"idempotency-key": "k"}).json()["id"] == job_id
    assert text_of(me.job(job_id, wait=30)["response"]["body"]) == "anew"


@pytest.mark.slow
def test_a_batch_that_is_due_soon_goes_ahead_of_one_that_is_due_in_a_month(cell, gateways):
    cell.simulator.set(slots=4, first_token_seconds=0.1)
    cell.launch(admission__max_requests=4, admission__headroom=0)
    me = gateways().caller()
    month = [me.start_batch(rows(3000), window="30d") for _ in range(5)]
    me.until(month[0], lambda now: now.request_counts.completed)

    soon = me.run_batch(rows(200), window="15s")

    assert (soon.status, soon.request_counts.completed) == ("completed", 200)
    for batch in month:
        me.ended(me.sdk.batches.cancel(batch.id))


@pytest.mark.slow
def test_hundreds_of_open_batches_all_move_with_few_rows_threads_and_connections(cell, gateways):
    gateway = gateways()
    me, client = gateway.caller(), cell.redis.client
    asked = {"input_file_id": me.upload(rows(300)).id, "endpoint": CHAT}
    assert cell.command("tenant", "pause", "default")[0] == 0
    for _ in range(200):
        me.http.post("/v1/batches", json=asked).raise_for_status()
    cell.simulator.set(slots=8, first_token_seconds=0.02)
    cell.launch()
    assert cell.command("tenant", "resume", "default")[0] == 0

    eventually(lambda: all(batch["ended"] for batch in all_batches(client)), timeout=60, every=0.2)

    assert sum(batch["jobs"] for batch in all_batches(client)) < 200 * 40
    assert max(psutil.Process(gateway.feeding_process().pid).num_threads(), len(client.client_list())) < 100
    assert cell.report("cancel", "--tenant", "default")["batches"] == 200
    eventually(lambda: not next(all_batches(client, only_open=True), None), timeout=60, every=0.2)
