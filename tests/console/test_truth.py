"""What the console says in the moments for which an operator opens it."""

import re
import signal

import pytest

from forebay.queue.admin.tenants import revoke_key
from forebay.tasks import chat
from tests.support.gateway import OPERATOR, ask, line, rows
from tests.support.processes import eventually

pytestmark = pytest.mark.slow

FEW_AT_ONCE = {"admission__max_requests": 2, "admission__headroom": 0, "admission__find_limit": False}


def figures(page):
    return {
        name: int(text.replace(",", "")) for name, text in re.findall(r"([A-Z][a-z ]+)\n([\d,]+)\n", page("#figures"))
    }


def test_each_kind_of_standstill_is_named_with_its_start_and_a_remedy_and_has_no_time_left(
    cell, gateway, page, operator
):
    worker = cell.start_worker(lease_seconds=4, breaker__reset_seconds=1, **FEW_AT_ONCE)
    cell.simulator.set(first_token_seconds=0.05)
    batch = gateway.tenant().start_batch(rows(5000))
    page.open(f"batch?id={batch.id}", OPERATOR)

    def moves():
        page.shows("#banner", r"^All is well: [\d,]+ jobs are in the queue\.$")
        page.shows("#outlook", r"About \d+ (s|min) left")

    def stands(kind, what, advice):
        page.shows(
            "#banner", rf"^{what}, since \d\d:\d\d \(\d+ s\); the [\d,]+ jobs in the queue are safe; {advice}", 60
        )
        page.shows("h1", "Stalled")
        assert " left" not in page("main")
        assert operator.get("/status/health").json()["problems"][0]["kind"] == kind
        assert operator.get(f"/batches/{batch.id}").json()["seconds_left"] is None

    moves()
    cell.command("pause")
    stands("paused", "The queue is paused", "resume it")
    page.press("Resume the queue")
    moves()
    for fault, words, advice in (("hang", "hangs", "restart it"), ("closed", "is down", "start or mend it")):
        cell.simulator.set(fault=fault)
        stands("server", f"The server {cell.simulator.url} {words}", advice)
        assert f"{cell.simulator.url} {words}" in cell.command("status")[1]
        cell.simulator.set(fault="none")
        page.shows("h1", "Running", 60)
    cell.simulator.set(fault="overloaded")
    page.shows("#banner", "say that they are overloaded")
    worker.kill()
    stands("no_worker", "No worker is running", "start one with forebay worker")


def test_the_figures_add_up_and_are_those_of_the_api_and_the_command(cell, gateway, page, operator):
    cell.start_worker(retry__waits=600, **FEW_AT_ONCE)
    me = gateway.tenant()
    cell.simulator.set(poison="poison")
    chat.delay("poison")
    chat.apply_async(["later"], countdown=600)
    eventually(lambda: len(operator.get("/jobs?stage=delayed").json()["jobs"]) == 2)
    page.open("", OPERATOR).shows("#figures", r"Waiting\n0\n.*Delayed\n2\n")
    page.shows("#banner", "2 jobs are in the queue")

    cell.simulator.set(fault="hang")
    me.start_batch(rows(17_200), metadata={"name": "large"})
    page.shows("#figures", r"Waiting\n17,198\n.*Delayed\n2\n.*Running\n2\n")

    (queue,), overview = cell.report("status")["queues"], operator.get("/status/overview").json()
    for name in ("waiting", "delayed", "running"):
        assert figures(page)[name.title()] == overview[name] == queue[name]
    assert "batch\n17,198" in page("#lanes")
    page.press("large")
    page.shows("#progress", r"0 answered\s0 failed\s2 running\s17,198 waiting")
    page.sign_out()
    page.open("", me.key).shows("#figures", r"Waiting\n17,198\n.*Delayed\n0\n.*Running\n2\n")
    # Or the worker's canary would keep its permit until its timeout.
    cell.simulator.set(fault="none")


def test_every_failure_is_found_with_its_cause_however_many_others_are_newer(cell, gateway, page):
    cell.start_worker(concurrency=64)
    cell.simulator.set(max_model_len=50)
    me, long = gateway.tenant(), ask("word " * 200)
    job_id = me.job(me.submit(body=long).json()["id"], wait=30)["id"]
    partly = me.run_batch(rows(2) + line("long", long), metadata={"name": "partly"})
    me.run_batch(b"no JSON\n", metadata={"name": "unread"})
    chat.delay_many([long] * 1050, tenant="another")
    eventually(lambda: len(cell.letters()) == 1051, every=0.3)

    page.open("", me.key).shows("#banner", "2 recent batches have failures, and 1 job failed in the last 5 minutes")
    page.shows("#figures", r"Failed rows\n1(\n|$)")
    page.shows("#figures", r"Dead letters\n1(\n|$)")
    page.press("See the failures")
    page.shows("#letters", rf"{job_id[-14:]}.*PromptTooLong.*maximum context length")
    page.shows("#batches", "unread.*Failed.*partly.*Ended, 1 failed")
    assert (partly.status, page("main .badge.good")) == ("completed", "")
    page.press("unread")
    page.shows("#causes", "Why it failed.*JSON")
    page.browser.back()
    page.press("partly")
    page.press("context_length_exceeded")
    page.shows("#rows", "long.*maximum context length")

    page.sign_out()
    page.open("failures?start=1050", OPERATOR).shows("#letters", rf"{job_id[-14:]}.*1,051 to 1,051 of 1,051")
    assert "maximum context length" not in page()


def test_old_figures_look_old_and_the_reason_why_a_job_waits_follows_the_queue(cell, gateway, page):
    job_id = chat.delay("hello").id
    page.open(f"job?id={job_id}", OPERATOR).shows("#why", "No worker serves the queue")
    cell.command("pause")
    cell.start_worker(**FEW_AT_ONCE)
    page.shows("#why", r"^Why it waits\s+The queue forebay is paused\.\s+No job is ahead")
    cell.simulator.set(first_token_seconds=0.1)
    cell.command("resume")
    page.shows("h1", "Succeeded")

    gateway.tenant().start_batch(rows(3000))
    page.open().shows("#batches", r"About \d+ (s|min) left")
    for process, words in ((gateway, "does not answer"), (cell.redis, "(cannot reach Redis|does not answer)")):
        send = getattr(process, "signal_all", None) or process.signal
        send(signal.SIGSTOP)
        try:
            page.shows("#banner", rf"The gateway {words}, so these figures are old, from \d\d:\d\d \(\d+ s ago\)")
            assert "Open batches" in page(".view.stale")
            assert " left" not in page("main")
        finally:
            send(signal.SIGCONT)
        page.shows("#banner", "All is well")
        eventually(lambda: not page(".view.stale"))


def test_nothing_outlives_a_sign_in(cell, gateway, page, tmp_path):
    first, second = gateway.tenant("the-first"), gateway.tenant("the-second")
    job_id = first.submit().json()["id"]
    (table := tmp_path / "t.csv").write_text("text\nprivate\n")
    page.browser.get(gateway.url)
    page.sign_in("wrong")
    page.shows(".error", "wrong or revoked")
    page.open(f"job?id={job_id}", first.key).shows("h1", job_id)
    page.choose_file(table)
    page.fill("Prompt", "secret {{ text }}")
    page.shows("#preview", "secret private")

    revoke_key(cell.redis.client, first.key[:11])

    page.shows(".error", "You are signed out")
    page.sign_in(second.key)
    page.shows("#figures", r"Waiting\n0\n")
    for _ in range(3):
        kept = page.script("return [document.documentElement.outerHTML, location.href, JSON.stringify(sessionStorage)]")
        assert not [
            text for text in (job_id, "the-first", "private", "secret", first.key, "file-") if text in str(kept)
        ]
        page.browser.back()
        page.shows("aside", "the-second")
