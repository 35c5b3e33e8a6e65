import json

import openai
import pytest

from forebay.queue.admin import controls
from tests.gateway.conftest import SECRET
from tests.support.cell import text_of
from tests.support.gateway import CHAT, ask, refusal, rows
from tests.support.hooks import HookReceiver
from tests.support.processes import eventually


@pytest.fixture
def paused(site):
    controls.pause("forebay", is_paused=True).run(site.cell.redis.client)
    yield
    controls.pause("forebay", is_paused=False).run(site.cell.redis.client)


def test_a_job_is_submitted_and_waited_for(site, me):
    site.cell.simulator.set(first_token_seconds=0.2)
    queued = me.submit("one").json()
    refused = me.submit(body=ask("x", temperature=-1)).json()
    embedded = me.submit(url="/v1/embeddings", body={"input": "x"}).json()

    job = me.job(queued["id"], wait=30)

    assert (queued["status"], job["status"], text_of(job["response"]["body"])) == ("queued", "completed", "one")
    refused = me.job(refused["id"], wait=30)
    assert (refused["status"], refused["response"]["status_code"]) == ("failed", 400)
    assert me.job(embedded["id"], wait=30)["response"]["body"]["data"]
    assert me.http.post(f"/v1/jobs/{job['id']}/cancel").json() == job


def test_cancelling_a_running_job_frees_the_server(site, me):
    simulator = site.cell.simulator
    simulator.set(fault="hang")
    job_id = me.submit().json()["id"]
    simulator.wait_until(lambda: simulator.in_flight)

    assert me.job(job_id, wait=0.05)["status"] == "in_progress"
    job = me.http.post(f"/v1/jobs/{job_id}/cancel").json()

    assert (job["status"], job["error"]["code"]) == ("cancelled", "job_cancelled")
    simulator.wait_until(lambda: not simulator.in_flight)
    assert refusal(me.http.post(f"/v1/jobs/{job_id[:-8]}00000000/cancel")) == (404, "job_not_found")


def test_a_job_expires_and_a_full_backlog_refuses(me, paused):
    me.set(max_backlog=1)
    job_id = me.submit(expires_in_seconds=0.5).json()["id"]
    reply = me.submit()

    assert (refusal(reply), reply.headers["retry-after"]) == ((429, "queue_full"), "5")
    assert me.job(job_id, wait=30)["status"] == "expired"


def test_one_idempotency_key_makes_one_job_for_each_tenant(site, me):
    key = {"idempotency-key": "ticket-17"}
    first = me.job(me.submit("only once", key).json()["id"], wait=30)

    assert me.submit("only once", key).json() == first
    assert len(site.cell.sent("only once")) == 1
    assert refusal(me.submit("other", key)) == (409, "idempotency_conflict")
    assert site.tenant().submit("other", key).json()["id"] != first["id"]


def test_a_job_that_could_not_travel_is_refused(me):
    for fields in ({"stream": True}, {"a": {"__type__": "x", "__value__": 1}}, {"model": "m" * 300}):
        assert refusal(me.submit(body=ask("x", **fields))) == (400, "invalid_value")


def test_a_webhook_is_signed_as_the_sdk_checks_it_and_sent_until_it_is_taken(site, me):
    hooks = site.hooks
    with HookReceiver() as elsewhere:
        hooks.replies.append((307, {"location": f"http://{elsewhere.host}/"}))
        batch = me.start_batch(rows(1), extra_body={"webhook_url": f"http://{hooks.host}/done?a=1"})

        (_, _, first), (path, content, headers) = hooks.heard.get(timeout=30), hooks.heard.get(timeout=30)

        assert elsewhere.heard.empty()
    event = me.sdk.webhooks.unwrap(content, headers, secret=SECRET)
    assert (path, event.type, event.data.id, event.id) == (
        "/done?a=1",
        "batch.completed",
        batch.id,
        first["webhook-id"],
    )
    with pytest.raises(openai.InvalidWebhookSignatureError):
        me.sdk.webhooks.unwrap(content.replace(b"completed", b"failed"), headers, secret=SECRET)


def test_a_jobs_webhook_tells_of_any_end_under_its_tenants_secret(site, paused):
    acme, url = site.caller("the-key-of-acme"), f"http://{site.hooks.host}/"
    cancelled, done = (acme.submit(webhook_url=url).json()["id"] for _ in "12")
    acme.http.post(f"/v1/jobs/{cancelled}/cancel")
    controls.pause("forebay", is_paused=False).run(site.cell.redis.client)

    heard = {}
    for _ in "12":
        _, content, headers = site.hooks.heard.get(timeout=30)
        acme.sdk.webhooks.verify_signature(content, headers, secret="acme's own secret")
        heard[json.loads(content)["data"]["id"]] = json.loads(content)["type"]

    assert heard == {cancelled: "job.cancelled", done: "job.completed"}
    eventually(lambda: not site.cell.leftovers())


def test_a_webhook_goes_only_to_an_allowed_host(site, me):
    allowed, file_id = site.hooks.host, me.upload(rows(1)).id
    with HookReceiver() as other:
        for url in (
            f"http://{other.host}/",
            f"http://{allowed}@{other.host}/",
            f"http://{other.host}\\@{allowed}/",
            f"http://{other.host}/#{allowed}",
            f"ftp://{allowed}/",
            f"http://{allowed}/\r\nhost: x",
            "http://[",
            "",
        ):
            batch = me.http.post("/v1/batches", json={"input_file_id": file_id, "endpoint": CHAT, "webhook_url": url})
            for reply in (batch, me.submit(webhook_url=url)):
                assert (reply.status_code, reply.json()["error"]["param"]) == (400, "webhook_url")
