import csv
import io
import json

import httpx
import pytest

from forebay.queue import consumer
from forebay.queue.admin import controls
from forebay.tasks import chat
from tests.support.gateway import CHAT, OPERATOR, ask, refusal, rows
from tests.support.processes import eventually

OPEN_TO_ALL = {"/health", "/healthz", "/readyz"}
NAMING_ANOTHERS = {
    "post /v1/batches",
    "post /batches",
    "post /batches/preview",
    "get /status/why",
    "get /job",
    "get /tenant",
}


def test_every_route_refuses_no_key_and_a_wrong_key_and_hides_what_is_anothers(site, me):
    site.cell.simulator.set(fault="hang")
    batch, job_id = me.start_batch(rows(1)), me.submit().json()["id"]
    ids = {"file_id": batch.input_file_id, "batch_id": batch.id, "batch": batch.id, "job_id": job_id, "model": "small"}
    ids["response_id"] = me.sdk.responses.create(model="simulator", input="a", background=True).id
    messages = me.anthropic.messages.batches.create(requests=[{"custom_id": "a", "params": ask("a", max_tokens=1)}])
    ids["row"] = 0
    body = {"input_file_id": batch.input_file_id, "endpoint": CHAT}
    bodies = {key: {"file_id": batch.input_file_id} for key in ("/batches", "/batches/preview")}
    other = site.tenant(models=["simulator"])
    paths = other.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths.keys() - OPEN_TO_ALL for method in paths[path]]

    assert len(routes) == 80
    for method, path in routes:

        def send(authorization, method=method, path=path):
            request = other.http.build_request(
                method,
                path.format(**ids | ({"batch_id": messages.id} if "messages" in path else {})),
                json={"deadline": "1h"} if method == "patch" else bodies.get(path, body),
                params={"job": job_id, "id": job_id, "name": me.name},
            )
            del request.headers["authorization"]
            request.headers.update({"authorization": authorization} if authorization else {})
            return other.http.send(request)

        for wrong in (None, "Bearer", "Bearer wrong", f"Bearer {me.key[:-1]}", f"Basic {me.key}"):
            assert refusal(send(wrong)) == (401, "invalid_api_key"), path
        reply = send(f"Bearer {other.key}")
        if "{" in path or f"{method} {path}" in NAMING_ANOTHERS:
            assert refusal(reply)[0] == 404, path
        elif path.startswith(("/metrics", "/servers", "/queue/", "/tenant/")) or path == "/tenant":
            assert refusal(reply) == (403, "operator_only"), path
        else:
            assert not [
                mine for mine in (me.name, batch.id, batch.input_file_id, job_id, messages.id) if mine in reply.text
            ], path

    assert all(httpx.get(site.url + path, trust_env=False).status_code == 200 for path in OPEN_TO_ALL)
    assert "forebay_gateway_requests_total" in site.caller(OPERATOR).http.get("/metrics").text
    site.cell.simulator.set(fault="none")
    assert me.ended(batch).status == me.job(job_id, wait=30)["status"] == me.ended(messages).status == "completed"
    assert me.response_at_its_end(ids["response_id"]).status == "completed"
    assert me.sdk.files.retrieve(batch.input_file_id)


def test_a_tenant_named_like_everyone_sees_only_its_own(site, me):
    batch = me.run_batch(rows(1))

    for name in ("*", f"{me.name}:x", "né %2A"):
        odd = site.tenant(name)
        assert odd.http.get("/status/overview").json()["tenant"] == name
        assert (odd.sdk.batches.list().data, odd.http.get(f"/v1/batches/{batch.id}").status_code) == ([], 404)


def test_a_caller_chooses_neither_another_tenant_nor_a_higher_lane(site, me):
    client = site.cell.redis.client
    controls.pause("forebay", is_paused=True).run(client)

    def place_of(reply):
        why = me.http.get("/status/why", params={"job": reply.json()["id"]}).json()
        return why["tenant"], why["lane"]

    try:
        assert place_of(me.submit(body=ask("x", tenant="acme", lane="critical"))) == (me.name, "default")
        assert refusal(me.submit(tenant="acme"))[0] == 400
        assert refusal(me.submit(lane="critical")) == (403, "lane_not_allowed")
        me.set(max_lane="critical")
        assert place_of(me.submit(lane="critical")) == (me.name, "critical")
        me.set(max_lane="batch")
        assert place_of(me.submit()) == (me.name, "batch")
        assert refusal(me.chat(headers={"x-forebay-lane": "default"})) == (403, "lane_not_allowed")
        assert me.chat().status_code == 200
    finally:
        controls.pause("forebay", is_paused=False).run(client)


def test_a_tenant_is_held_to_its_models_on_every_route(site):
    acme, sent = site.caller("the-key-of-acme"), len(site.cell.simulator.requests)
    hidden = {"model": "small", "extra_body": {"model": "simulator"}}
    deeper = {"model": "small", "extra_body": {"extra_body": {"model": "simulator"}}}

    for fields, status in (({"model": "simulator"}, 404), (hidden, 404), (deeper, 400)):
        assert acme.chat(**fields).status_code == acme.submit(body=ask("x", **fields)).status_code == status
        assert acme.run_batch(rows(1, **fields)).request_counts.completed == 0

    assert len(site.cell.simulator.requests) == sent
    assert acme.run_batch(rows(1, model="simulator")).errors.data[0].code == "model_not_found"
    assert ([model.id for model in acme.sdk.models.list()], acme.chat().status_code) == (["small"], 200)
    assert refusal(site.tenant(models=["a", "b"]).chat())[0] == 400


def test_requests_a_minute(site):
    me = site.tenant(requests_per_minute=3)

    replies = [me.chat(), me.submit(), me.chat(), me.submit()]

    assert [reply.headers["x-ratelimit-remaining-requests"] for reply in replies] == ["2", "1", "0", "0"]
    assert (replies[2].status_code, refusal(replies[3])) == (200, (429, "rate_limit_exceeded"))
    assert 10 < int(replies[3].headers["retry-after"]) <= 20
    assert site.tenant(requests_per_minute=3).chat().status_code == 200


def test_tokens_a_minute_count_the_answers_and_drain(site):
    me = site.tenant(tokens_per_minute=6000)

    assert me.job(me.submit(body=ask("x", min_tokens=6150)).json()["id"], wait=30)["status"] == "completed"
    reply = me.chat()

    assert (refusal(reply), "tokens a minute" in reply.text) == ((429, "rate_limit_exceeded"), True)
    assert me.submit(lane="batch").status_code == 200
    eventually(lambda: me.chat().status_code == 200, every=0.2)


def test_a_refusal_gives_its_tokens_back_and_a_replay_is_not_counted(site):
    me, keyed = site.tenant(tokens_per_minute=600), {"idempotency-key": "k"}

    assert [me.chat("word " * 9000, temperature=-1).status_code for _ in "12"] == [400, 400]
    job = me.job(me.submit(body=ask("x", min_tokens=2000), headers=keyed).json()["id"], wait=30)

    assert refusal(me.submit()) == (429, "rate_limit_exceeded")
    assert me.submit(body=ask("x", min_tokens=2000), headers=keyed).json() == job


@pytest.mark.slow
def test_a_tenant_cannot_fill_redis_with_records_or_with_names_of_models(cell, gateways):
    gateway = gateways(gateway__max_items=2, models__declared__lane="batch")
    me = gateway.caller()
    batches = [me.start_batch(b"") for _ in "12"]
    consumer.share_models(["once served"]).run(cell.redis.client)

    asked = {"input_file_id": batches[0].input_file_id, "endpoint": CHAT}
    for reply in (me.http.post("/v1/files", files={"file": b""}), me.http.post("/v1/batches", json=asked)):
        assert refusal(reply) == (429, "too_many_items")
    replies = [me.submit(body=ask("x", model=name)) for name in [*map(str, range(257)), "declared", "once served"]]
    assert refusal(replies.pop(256)) == (429, "too_many_models")
    assert {me.http.post(f"/v1/jobs/{each.json()['id']}/cancel").json()["status"] for each in replies} == {"cancelled"}


def test_a_budget_warns_and_then_blocks(site):
    me = site.tenant(token_budget=1000)
    asked = {"input_file_id": me.upload(rows(1)).id, "endpoint": CHAT}

    def spend(tokens):
        reply = me.chat(min_tokens=tokens)
        site.cell.until_idle()
        return reply

    assert "x-forebay-warning" not in spend(850).headers
    assert "of this month's 1,000 tokens" in spend(200).headers["x-forebay-warning"]
    for reply in (me.chat(), me.submit(), me.http.post("/v1/batches", json=asked)):
        assert (refusal(reply), reply.headers["x-should-retry"]) == ((429, "insufficient_quota"), "false")
    me.set(token_budget=None)
    assert me.chat().status_code == 200


def test_a_spent_budget_holds_a_batch_until_it_is_raised(site):
    site.cell.simulator.set(slots=2, first_token_seconds=0.05)
    me, before = site.tenant(token_budget=200), len(site.cell.simulator.requests)
    batch = me.start_batch(rows(300))

    held = eventually(lambda: (now := me.show(batch))["state"] == "held" and now)
    assert "budget is spent" in held["forecast"]
    assert me.sdk.batches.retrieve(batch.id).status == "in_progress"
    site.cell.simulator.set(slots=256, first_token_seconds=0)
    me.set(token_budget=None)

    assert me.ended(batch).request_counts.model_dump() == {"total": 300, "completed": 300, "failed": 0}
    assert len(site.cell.simulator.requests) - before == 300


def test_a_batch_that_a_spent_budget_holds_expires_with_its_window(site):
    me = site.tenant(max_in_flight=1, token_budget=1)
    site.cell.simulator.set(first_token_seconds=0.05)

    batch = me.run_batch(rows(500), window="2s")

    assert (batch.status, 0 < batch.request_counts.completed < 20) == ("expired", True)
    assert {row["error"]["code"] for row in me.lines(batch.error_file_id)} == {"batch_expired"}


@pytest.mark.slow
def test_usage_agrees_with_the_replies_in_a_table_json_and_csv(cell, gateways):
    gateway = gateways()
    cell.start_worker()
    me = gateway.tenant("=SUM(1)")
    replies = [me.chat("a b c").json(), chat.apply_async(["from Python"], tenant=me.name).get(timeout=30)]
    replies += [row["response"]["body"] for row in me.lines(me.run_batch(rows(20)).output_file_id)]
    gateway.tenant("other").chat()
    cell.until_idle()
    tokens = [sum(reply["usage"][kind] for reply in replies) for kind in ("prompt_tokens", "completion_tokens")]
    prices = {"models__simulator__input_price": 2, "models__simulator__output_price": 10}

    report = json.loads(cell.command("usage", "--json", **prices)[1])

    cost = pytest.approx((2 * tokens[0] + 10 * tokens[1]) / 10**6)
    assert list(report["usage"][0].values()) == [report["until"], me.name, "simulator", 22, *tokens, cost, 0]
    assert report["total"]["requests"] == 23
    text = cell.command("usage", "--csv", "--by", "tenant", "--tenant", me.name)[1].removeprefix("\ufeff")
    assert list(csv.reader(io.StringIO(text)))[1:] == [["'=SUM(1)", "22", *map(str, tokens), "", "0"]]
    *_, total, remark = cell.command("usage")[1].splitlines()
    assert (total.split()[:2], total.split()[-2], "No price is set for simulator" in remark) == (
        ["total", "23"],
        "-",
        True,
    )
    assert cell.report("usage")["total"]["cost"] is None
    assert "No price is set" in cell.command("usage", models__simulator__input_price=2)[1]
    assert cell.command("usage", **dict.fromkeys(prices, 0))[1].split()[-2] == "0.0000"
    assert cell.command("usage", "--since", "yesterday")[0] == 2


def test_with_no_key_it_serves_loopback_alone_until_a_key_is_made(cell, gateways):
    outside, gateway = gateways(flags=["--host", "0.0.0.0"]), gateways()
    anyone = gateway.caller()

    assert outside.process.wait() == 2
    assert "Without a key the gateway serves loopback only" in outside.process.output
    assert anyone.chat(headers={"origin": gateway.url}).status_code == 200
    for header in ({"host": "site.example"}, {"origin": "http://site.example"}, {"x-forwarded-for": "192.0.2.1"}):
        assert refusal(anyone.chat(headers=header)) == (403, "not_loopback")

    made = cell.report("tenant", "key", "ann")
    ann = gateway.caller(made["key"])
    assert (ann.chat().status_code, anyone.chat().status_code) == (200, 401)
    assert made["key"][11:] not in str(cell.redis.client.hgetall("forebay:v1:api_keys"))
    assert "--models a,b" in cell.command("tenant", "set", "ann", "--models", "a, b", "--token-budget", "9")[1]
    assert ann.sdk.models.list().data == []
    assert cell.command("tenant", "revoke", made["id"])[0] == 0
    # Revoking the last key must not open the gateway again.
    assert (ann.chat().status_code, anyone.chat().status_code) == (401, 401)
    assert cell.report("tenant", "keys")["keys"][0]["revoked"]
