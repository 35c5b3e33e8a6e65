"""Each action of the console, with its result read from the API."""

import csv
import json

import openpyxl
import pytest

from forebay.simulator.threaded import Simulator
from forebay.tasks import chat
from tests.support.gateway import OPERATOR, ask, line, refusal, rows
from tests.support.processes import eventually

pytestmark = pytest.mark.slow


def shown_batch(page, caller):
    batch_id = page.shows("#progress", r"batch_\w+")[0]
    return lambda: caller.http.get(f"/batches/{batch_id}").json()


def test_a_spreadsheet_is_run_and_its_failed_rows_are_explained_and_answered(cell, gateway, page, tmp_path):
    cell.start_worker()
    cell.simulator.set(max_model_len=100)
    book, me = openpyxl.Workbook(), gateway.tenant()
    for row in [["Order no", "review"], ["007", "=fine"], ["008", "long " * 300], ["009", "très bien"]]:
        book.active.append(row)
    book.active["B2"].data_type = "s"
    book.save(tmp_path / "reviews.xlsx")
    page.open("batches", me.key).shows("#batches", "There is no batch yet")

    page.choose_file(tmp_path / "reviews.xlsx")
    page.fill("Prompt", "{{ reveiw }}")
    page.shows("#preview", "has no column 'reveiw'")
    page.fill("Prompt", "{{ review }} of ")
    page.press("Order no")
    page.fill("Most tokens in an answer", "20")
    page.shows("#preview", r"Rows\s3\s.*at most 60.*Cost\sat most 0\.\d+.*=fine of 007")
    page.browser.refresh()
    page.shows("#preview", "très bien of 009")
    assert cell.simulator.requests == []
    page.press("Start the batch")

    page.shows("h1", "reviews.xlsx.*Ended, 1 failed")
    first = shown_batch(page, me)()
    assert (first["completed"], first["failed"]) == (2, 1)
    page.shows(
        "#progress", rf"{first['input_tokens']} in, {first['output_tokens']} out\sCost\s0\.\d+\sSaved by the cache"
    )
    page.shows("#causes", "context_length_exceeded.*maximum context length.*too long for the model")
    page.press("Open the row row-3")
    page.shows("dialog", r"Prompt\s+très bien of 009\s+Answer\s+\[simulated\] très bien")
    page.press("Close")
    header, *cells = openpyxl.load_workbook(page.download(tmp_path / "saved", "Excel")).active.values
    saved = [dict(zip(header, row, strict=True)) for row in cells]
    assert [(row["Order no"], bool(row["answer"]), bool(row["error"])) for row in saved] == [
        ("007", True, False),
        ("008", False, True),
        ("009", True, False),
    ]

    page.press("Change the prompt for them")
    page.shows("#preview", r"Rows\s1\s.*of 008")
    page.fill("Prompt", page.shows("#preview", r"room for 80.*(\{\{ review \| truncate.*?\}\})")[1])
    page.shows("#preview", r"long\.\.\.")
    page.press("Start the batch")
    page.shows("h1", "failed rows.*Completed")
    assert shown_batch(page, me)()["completed"] == 1
    assert (len(cell.sent("=fine of 007")), len(cell.sent("très bien of 009"))) == (1, 1)
    page.press("an earlier batch")
    page.shows("main", "Its failed rows went into another batch")
    page.shows("#banner", "All is well")
    with page.download(tmp_path / "saved", "CSV").open(encoding="utf-8-sig") as table:
        whole = [(row["Order no"], row["answer"][:16], row["error"]) for row in csv.DictReader(table)]
    assert whole == [("007", "[simulated] =fin", ""), ("008", "[simulated] long", ""), ("009", "[simulated] très", "")]
    assert cell.command("batch", "download", first["id"], "--failed", "-o", tmp_path / "left.csv")[1].startswith(
        "Wrote 0"
    )


def test_a_file_that_is_ambiguous_is_settled_with_one_press_and_doubts_are_shown(gateway, page, tmp_path):
    (tmp_path / "win.csv").write_bytes("id;text\r\n1;café\r\n2;\r\n".encode("cp1252"))
    book = openpyxl.Workbook()
    for sheet in (book.active, book.create_sheet("Anna's data")):
        for row in (["id", "text"], [1, sheet.title]):
            sheet.append(row)
    book.save(tmp_path / "sheets.xlsx")
    page.open("", gateway.tenant().key).choose_file(tmp_path / "sheets.xlsx")
    page.press("Anna's data")
    page.shows(".sheet", "Anna's data")

    page.choose_file(tmp_path / "win.csv")
    page.press("Read it as .*")
    page.shows(".sheet", "café")
    page.fill("Prompt", "Sum up: {{ text }}")
    page.fill("Model", "another")

    page.shows(
        "#preview", "No server has the model another.*In 1 row a cell that the prompt reads is empty.*Sum up: café"
    )


def test_a_batch_of_requests_is_steered_downloaded_in_mid_run_cancelled_and_run_again(cell, gateway, page, tmp_path):
    cell.start_worker(admission__max_requests=8, admission__find_limit=False)
    cell.simulator.set(first_token_seconds=0.2)
    me = gateway.tenant()
    (tmp_path / "requests.jsonl").write_bytes(rows(1500))
    page.open("", me.key).choose_file(tmp_path / "requests.jsonl")
    page.shows("#preview", r"Rows\s1,500")
    page.fill("Name", "nightly\n")
    assert "Starting" not in page("#terms")
    page.press("Start the batch")
    page.shows("#rows", r"r\d+\s+\[simulated\]")
    batch = shown_batch(page, me)

    page.press("Pause")
    page.shows("#outlook", "Paused, until it is resumed")
    done = eventually(lambda: (now := batch())["state"] == "paused" and not now["running"] and now["completed"])
    lines = page.download(tmp_path / "saved", "JSON").read_text().splitlines()
    with page.download(tmp_path / "saved", "CSV").open(encoding="utf-8-sig") as table:
        ids = {row["custom_id"] for row in csv.DictReader(table)}
    assert done <= len(lines) <= len(ids) < 1500
    assert {json.loads(each)["custom_id"] for each in lines} <= ids

    deadline = batch()["deadline"]
    page.press("Lane or deadline")
    page.fill("Lane", "sheddable")
    page.fill("New deadline", "soon")
    page.press("Change")
    page.shows("dialog .error", "soon")
    page.fill("New deadline", "2h")
    page.confirm("Change")
    assert (batch()["lane"], batch()["deadline"] < deadline) == ("sheddable", True)

    page.shows("#progress", f"{batch()['completed']} answered")
    page.press("Cancel")
    page.shows(
        "dialog", f"stops {batch()['waiting']:,} rows with no answer yet, and keeps {batch()['completed']} answers"
    )
    page.confirm("Go back")
    page.press("Resume")
    eventually(lambda: batch()["state"] == "running")
    page.press("Cancel")
    page.confirm("Cancel the batch")
    page.shows("h1", "Cancelled")

    cell.simulator.set(first_token_seconds=0)
    page.press("Run failed rows again")
    page.shows("dialog", f"sends {batch()['failed']:,} rows again")
    page.confirm("Run them again")
    page.shows("h1", "Completed", 60)
    assert (batch()["completed"], batch()["failed"]) == (1500, 0)


def test_a_reload_while_a_batch_starts_leads_to_that_batch_and_makes_no_other(gateway, page, tmp_path):
    me = gateway.tenant()
    (tmp_path / "t.csv").write_text("prompt\n" + "hello\n" * 20_000)
    page.open("", me.key).choose_file(tmp_path / "t.csv")
    page.press("Start the batch")
    page.shows("#terms", "Starting")

    page.browser.refresh()

    page.shows("#progress", "of 20,000 rows")
    assert len(me.http.get("/batches").json()["batches"]) == 1


def test_jobs_are_found_and_cancelled_and_dead_letters_are_paged_retried_and_purged(cell, gateway, page, operator):
    waiting = [chat.apply_async(["hello"], tenant=tenant) for tenant in ("a", "a", "b", "c")]
    page.open("jobs", OPERATOR).fill("Tenant", "a\n")
    eventually(lambda: page("#jobs").count("forebay.chat") == 2)
    page.press("Select all on this page")
    page.press("Cancel 2 jobs")
    page.confirm("Cancel 2 jobs")
    page.find("input", "A job's id").send_keys(f"{waiting[2].id}\n")
    page.shows("h1", waiting[2].id)
    page.press("Cancel")
    page.confirm("Cancel 1 job")
    page.shows("h1", "Cancelled")
    assert [job["id"] for job in operator.get("/jobs").json()["jobs"]] == [waiting[3].id]

    cell.simulator.set(max_model_len=50, poison="poison")
    cell.start_worker(retry__waits="0,600")
    retrying = chat.delay("poison")
    page.open(f"job?id={retrying.id}").shows("main", "failed 2 times.*Failed attempts\n2, the last with InternalError")
    for _ in range(30):
        chat.delay("word " * 200)
    page.open("failures").shows("#letters", "1 to 25 of 30")
    page.press("Next page")
    page.shows("#letters", "26 to 30 of 30")
    oldest = [each["id"] for each in operator.get("/dead-letters?start=25").json()["letters"]]

    cell.simulator.set(max_model_len=5000)
    for verb, chosen in (("Retry", oldest[:2]), ("Purge", oldest[2:3])):
        for job_id in chosen:
            page.press(f"Select {job_id}")
        page.press(f"{verb} {len(chosen)} selected")
        page.confirm(f"{verb} {len(chosen)} .*")
        assert cell.letters().keys().isdisjoint(chosen)
    new_ids = [operator.get("/job", params={"id": each}).json()["retried_as"] for each in oldest[:2]]
    assert all(cell.app.AsyncResult(each).get(timeout=30)["choices"] for each in new_ids)
    page.press("Purge all 27")
    page.confirm("Purge 27 dead letters")
    assert operator.get("/dead-letters").json()["total"] == 0


def test_servers_are_added_drained_and_removed_and_the_queue_is_paused(cell, gateway, page, operator):
    def states():
        return {each["url"]: each["state"] for each in operator.get("/servers").json()["servers"]}

    cell.start_worker(lease_seconds=4)
    first = cell.simulator.url
    page.open("servers", OPERATOR).shows(".server", rf"{first}\sWell.*simulator.*Requests, against the limit\s0 of \d")
    page.shows("#workers", "Alive")
    page.press("Drain")
    page.shows("dialog", "finishes the 0 requests.*all work will wait")
    page.confirm("Drain")
    page.shows("#banner", "Every server is drained")

    with Simulator() as second:
        page.press("Add a server")
        page.fill("Address", "no address")
        page.press("Add")
        page.shows("dialog .error", "Bad server")
        page.fill("Address", second.url)
        page.confirm("Add")
        assert chat.delay("hello").get(timeout=30)
        assert (states(), len(second.requests)) == ({first: "draining", second.url: "active"}, 1)
        page.press("Put back")
        eventually(lambda: states()[first] == "active")
        eventually(lambda: page("main").count("Drain\n") == 2)
        page.press("Remove")
        page.confirm("Remove")
        assert states()[min(first, second.url)] == "removed"

        page.press("Pause")
        page.confirm("Pause the queue")
        assert cell.report("status")["queues"][0]["is_paused"]
        page.press("Resume", "#queues")
        eventually(lambda: not operator.get("/servers").json()["queues"][0]["is_paused"])


def test_a_tenant_is_added_limited_held_and_shut_out(cell, gateway, page, operator):
    def tenant():
        return operator.get("/tenant", params={"name": "a/b & c"}).json()

    cell.start_worker()
    page.open("tenants", OPERATOR).press("Add a tenant")
    page.fill("Name", "a/b & c")
    page.confirm("Add")
    page.press("Make a key")
    page.confirm("Make a key")
    theirs = gateway.caller(page.find("label", "Copy it now.*").get_attribute("value"))
    page.press("Close")
    used = theirs.run_batch(line("a", ask("hello"))).usage.total_tokens

    page.press("Change")
    page.fill("Tokens a month", "1000")
    page.fill("Models", "simulator, other")
    page.confirm("Change")
    assert (tenant()["terms"]["token_budget"], tenant()["terms"]["models"]) == (1000, ["simulator", "other"])
    page.shows("#usage", rf"Tokens a day\s{used} in 31 days.*Cost a day\s0\.\d+ in 31 days.*{used} of 1,000")

    page.press("Hold its work")
    page.confirm("Hold its work")
    assert theirs.http.get("/status/health").json()["problems"][0]["kind"] == "tenant_paused"
    page.press("Resume its work")
    eventually(lambda: not tenant()["is_paused"])
    page.press("Revoke")
    page.confirm("Revoke")
    assert refusal(theirs.chat()) == (401, "invalid_api_key")
