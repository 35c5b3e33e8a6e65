"""The routes that the console reads and acts through, and the commands that share them."""

import csv
import io
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow.parquet as pq
import pytest

from forebay.tasks import chat
from tests.support.gateway import OPERATOR, ask, refusal, rows
from tests.support.processes import FOREBAY, Process, eventually, variables

TABLE = "id;text;n\r\na;café;1\r\nb;;2\r\na;again;3\r\nc;=1+1;4\r\n".encode("cp1252")
RECIPE = {"template": "{{ text }}", "encoding": "cp1252"}


def ended(caller, batch_id):
    return eventually(lambda: (now := caller.http.get(f"/batches/{batch_id}").json())["ended_at"] and now, every=0.05)


def table_in(reply):
    return list(csv.DictReader(io.StringIO(reply.content.decode("utf-8-sig"))))


def test_a_table_is_previewed_run_once_read_and_downloaded_by_its_own_tenant_alone(site, me, tmp_path):
    asked = {"file_id": me.upload(("t.csv", TABLE)).id} | RECIPE

    assert "UTF-8" in me.http.post("/batches/preview", json=asked | {"encoding": None}).text
    preview = me.http.post("/batches/preview", json=asked).json()
    with ThreadPoolExecutor() as threads:
        starting = partial(me.http.post, "/batches", headers={"idempotency-key": "k"})
        first, again = threads.map(lambda more: starting(json=asked | more).json(), [{}, {"deadline": "9h"}])

    assert (preview["columns"], preview["rows"], preview["failing_rows"]) == (["id", "text", "n"], 4, 2)
    assert [each["prompt"] for each in preview["requests"]] == ["café", "=1+1"]
    batch, path = ended(me, first["id"]), f"/batches/{again['id']}"
    assert (batch["id"], batch["name"], batch["completed"]) == (again["id"], "t.csv", 2)
    assert {each["cause"] for each in batch["failures"]} == {"invalid_request", "duplicate_custom_id"}
    assert sum(each.filename.endswith(".requests.jsonl") for each in me.sdk.files.list()) == 1
    assert [len(me.http.get(f"{path}/rows?failed=true&before={n}").json()["rows"]) for n in (1, 10**6)] == [0, 2]
    latest = me.http.get(f"{path}/rows?limit=1").json()
    (earlier,) = me.http.get(f"{path}/rows?limit=1&before={latest['goes_on_at']}").json()["rows"]
    assert {latest["rows"][0]["id"], earlier["id"]} == {"a", "c"}
    assert me.http.get(f"{path}/rows/0").json() == {"prompt": "café", "input": {"id": "a", "text": "café", "n": "1"}}
    saved = table_in(me.http.get(f"{path}/results?format=csv"))
    assert [(row["text"], bool(row["error"])) for row in saved] == [
        ("café", False),
        ("", True),
        ("again", True),
        ("'=1+1", False),
    ]
    assert pq.read_table(io.BytesIO(me.http.get(f"{path}/results?format=parquet&failed=true").content)).num_rows == 2
    assert site.cell.command("batch", "download", batch["id"], "-o", tmp_path / "o.csv")[0] == 0
    assert (tmp_path / "o.csv").read_text("utf-8-sig").count("[simulated]") == 2

    operator = site.caller(OPERATOR).http
    for private in ("results", "results?format=csv", "rows/0", "recipe"):
        assert refusal(operator.get(f"{path}/{private}")) == (403, "private")
    assert "caf" not in "".join(operator.get(path + each).text for each in ("", "/rows", "/rows?failed=true"))


@pytest.mark.parametrize(
    ("content", "template"),
    [
        (b"text,n\n- small,5\n@bob,7\n", "{{ text }} {{ n + 1 }}"),
        (
            b'{"who": {"name": "A"}, "tags": ["a", "b"], "n": "0"}\n',
            "{{ who.name }} {{ tags | join }} {{ n and 'text' }}",
        ),
    ],
)
def test_the_failed_rows_cells_give_the_same_prompts_again(content, template, site, me):
    def prompts(asked):
        return [each["prompt"] for each in me.http.post("/batches/preview", json=asked).json()["requests"]]

    site.cell.simulator.set(max_model_len=1)
    asked = {"file_id": me.upload(("table", content)).id, "template": template}
    path = f"/batches/{ended(me, me.http.post('/batches', json=asked).json()['id'])['id']}"

    cells = me.http.get(f"{path}/results?failed=true&only_input=true").content

    again = me.http.get(f"{path}/recipe").json() | {"file_id": me.upload(("again.jsonl", cells)).id}
    assert prompts(again) == prompts(asked) != []


@pytest.mark.slow
def test_a_template_that_runs_away_is_given_up_on_and_keeps_no_other_tenant_waiting(site, me):
    loops = "{% for a in text %}{% for b in text %}{% for c in text %}{% endfor %}{% endfor %}{% endfor %}x"
    asked = {"file_id": me.upload(("t.csv", b"text\n" + (b"x" * 2000 + b"\n") * 60)).id, "template": loops}
    other = site.tenant()
    harmless = {"file_id": other.upload(("t.csv", TABLE)).id} | RECIPE

    with ThreadPoolExecutor() as threads:
        slow = [threads.submit(me.http.post, "/batches", json=asked) for _ in range(2)]
        ended(other, other.http.post("/batches", json=harmless).json()["id"])
        assert not all(each.done() for each in slow)

    assert all("Make it simpler" in each.result().text for each in slow)
    assert not me.http.post("/batches/preview", json=asked).json()["is_whole"]


@pytest.mark.slow
def test_work_that_is_held_is_a_problem_for_the_operator_and_an_unused_default_queue_is_none(cell, gateways):
    gateway = gateways(gateway__operator_key=OPERATOR)
    operator, me = gateway.caller(OPERATOR), gateway.tenant("theirs")

    def says(words):
        eventually(lambda: words in str(operator.http.get("/status/health").json()["problems"]), every=0.1)

    cell.start_worker(flags=["-Q", "gpu"])
    says("[]")
    me.set(token_budget=1)
    cell.simulator.set(first_token_seconds=0.2)
    me.start_batch(rows(2000))
    says("No worker serves the queue forebay")
    cell.start_worker(concurrency=4)
    says("A spent budget holds the batches of 'theirs'")
    operator.http.post("/tenant/pause?name=theirs")
    says("The work of 'theirs' is on hold")
    operator.cancel_everything()


@pytest.mark.slow
def test_a_batch_whose_command_has_stopped_is_a_problem(cell, gateways, tmp_path):
    operator = gateways().caller()
    cell.start_worker(concurrency=4)
    cell.simulator.set(first_token_seconds=0.2)
    (tmp_path / "in.jsonl").write_bytes(rows(2000))
    command = [*FOREBAY, "run", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--name", "nightly"]

    with Process(command, env=variables(redis_url=cell.url)) as run:
        cell.simulator.wait_until(lambda: cell.sent("r0"))
        run.signal(signal.SIGINT)
        run.wait()

    def health():
        now = operator.http.get("/status/health").json()
        return now["state"], [problem["what"] for problem in now["problems"]]

    # The gateway keeps a reading for some seconds, so its first answers may be from before the worker had started.
    eventually(lambda: health() == ("stopped", ["The command that fed the batch 'nightly' has stopped"]), every=0.1)
    operator.cancel_everything()


@pytest.mark.parametrize("field", ["template", "system", "schema"])
def test_a_text_that_names_a_file_of_the_gateways_is_only_text(field, me, tmp_path):
    (secret := tmp_path / "secret.json").write_text("s3cret {{ text }}")
    asked = {"file_id": me.upload(("t.csv", TABLE)).id} | RECIPE | {field: str(secret)}

    reply = me.http.post("/batches/preview", json=asked)

    assert (reply.json()["problem"] or "").startswith("The prompt names no column") == (field == "template")
    assert bool(reply.json()["requests"]) == (field != "template")
    assert "s3cret" not in reply.text


def test_a_tenant_can_neither_cancel_nor_retry_nor_purge_anothers_job(site, me):
    site.cell.simulator.set(max_model_len=20)
    dead = me.job(me.submit(body=ask("word " * 100)).json()["id"], wait=30)["id"]
    me.set(is_paused=True)
    waiting, other = me.submit().json()["id"], site.tenant().http

    assert other.post("/jobs/cancel", json={"ids": [waiting]}).json() == {"cancelled": 0, "jobs": {waiting: "unknown"}}
    for chosen in ({"ids": [dead]}, {"until": "2100-01-01T00:00:00Z", "tenant": me.name}):
        assert other.post("/dead-letters/retry", json=chosen).json() == {"retried": {}, "skipped": {}}
        assert other.post("/dead-letters/purge", json=chosen).json() == {"purged": 0}
    assert other.get("/jobs", params={"tenant": me.name}).json()["jobs"] == []

    assert me.http.post("/dead-letters/purge", json={"until": "2001-01-01T00:00:00Z"}).json() == {"purged": 0}
    assert me.http.post("/dead-letters/purge", json={"ids": [dead]}).json() == {"purged": 1}
    assert me.http.post("/jobs/cancel", json={"ids": [waiting]}).json()["cancelled"] == 1


def test_pages_of_jobs_have_each_once_and_the_command_lists_the_same(cell, gateways):
    gateway = (me := gateways().caller()).http
    lanes = ("batch", "critical", "default")
    ids = {chat.apply_async([str(n)], tenant=f"t{n % 4}", lane=lanes[n % 3]).id for n in range(23)}
    later = chat.apply_async(["later"], countdown=600)

    pages = [gateway.get("/jobs?limit=5").json()]
    while (start := pages[-1]["goes_on_at"]) is not None:
        pages.append(gateway.get(f"/jobs?limit=5&start={start}").json())

    listed = [job for page in pages for job in page["jobs"]]
    assert sorted(job["id"] for job in listed) == sorted(ids)
    assert [job["lane"] for job in listed] == ["critical"] * 8 + ["default"] * 7 + ["batch"] * 8
    assert [job["id"] for job in cell.report("jobs")["jobs"]] == [job["id"] for job in listed]
    assert len(gateway.get("/jobs?tenant=t0&lane=batch").json()["jobs"]) == 2
    assert later.id in cell.command("jobs", "--stage", "delayed")[1]
    me.cancel_everything()


@pytest.mark.slow
def test_a_servers_tokens_and_cache_hits_are_kept_over_time(cell, gateways):
    gateway = gateways().caller()
    cell.start_worker()
    cell.simulator.set(cache_tokens=10_000)

    def measured():
        chat.delay("the same words " * 40).get(timeout=30)
        past = gateway.http.get("/servers/history").json()["servers"].get(cell.simulator.url)
        return past and any(past["cached_share"]) and past

    past = eventually(measured, 60, every=0.2)

    assert 0.5 < max(filter(None, past["cached_share"])) < 1
    assert max(filter(None, past["tokens_a_second"])) > 20
    assert set(past["health"]) == {None, "well"}
    assert past["requests"][0] is None
