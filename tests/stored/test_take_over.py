"""The jobs and batches of format 1 are taken over, also while that release's own processes are still running."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from forebay.queue import consumer
from forebay.queue.admin import demand
from forebay.tasks import chat
from tests.stored import snapshots
from tests.support.cell import text_of
from tests.support.gateway import Gateway, rows
from tests.support.processes import ROOT, Process, eventually, variables
from tests.support.runs import Runs
from tests.support.stored import job_message, job_record

RELEASE = "27a2b15"
OLD = [sys.executable, "-P", "-m", "forebay"]
PRODUCER = """
import sys, time
from forebay import create_app
from forebay.tasks import chat

app = create_app()
jobs = []
for number in range(int(sys.argv[1])):
    jobs.append(chat.delay(f"old{number}", lane=["default", "sheddable"][number % 2], countdown=2 * (number % 50 == 7)))
    print("accepted", number, flush=True)
    time.sleep(0.01)
texts = [job.get(timeout=90)["choices"][0]["message"]["content"] for job in jobs]
print("answered", sum(f"old{number} " in text for number, text in enumerate(texts)))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The environment in which Python runs the last release."""
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=ROOT, capture_output=True, check=False)
    if archive.returncode:
        pytest.skip("this copy lacks the history with the last release")
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder / "src")}


def test_old_jobs_count_as_demand_are_not_doubled_and_move_whole(cell, tmp_path):
    sample, client = shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "sample"), cell.redis.client
    ids = json.loads((sample / "ids.json").read_text())
    snapshots.load(client, sample / "redis.json")
    old = {key.removeprefix(b"forebay:v1:job:"): client.hgetall(key) for key in client.keys("forebay:v1:job:*")}
    assert demand.read_demand(["forebay"]).run(client).total == len(old) + 1
    chat.apply_async(["again"], task_id=ids["waiting"])
    assert not client.keys("forebay:v2:job:*")
    cell.app.AsyncResult(ids["waiting"]).revoke()

    eventually(lambda: consumer.take_over().run(client) is None)

    del old[ids["waiting"].encode()]
    assert {key.removeprefix(b"forebay:v2:job:") for key in client.keys("forebay:v2:job:*")} == set(old)
    for job_id, fields in old.items():
        assert job_message(client, job_id.decode()) == fields.pop(b"message")
        new = job_record(client, job_id.decode())
        for name, value in fields.items():
            moved = new[name.decode()]
            assert moved == (value.decode() if isinstance(moved, str) else json.loads(value))
    assert client.llen("forebay\x06\x1610") == cell.report("status")["queues"][0]["waiting"]
    client.flushall()


@pytest.mark.slow
def test_an_old_worker_and_producer_lose_nothing_while_new_workers_come_and_are_killed(cell, release):
    cell.simulator.set(slots=4, first_token_seconds=0.1)
    old_worker = cell.start_worker([*OLD, "worker"], concurrency=4, env=release, lease_seconds=1)
    with Process([sys.executable, "-P", "-c", PRODUCER, 600], env=variables(redis_url=cell.url) | release) as producer:
        for accepted in (100, 200, 300):
            producer.wait_for(f"accepted {accepted}\n")
            cell.start_worker(concurrency=2, lease_seconds=1).kill()
        cell.start_worker(lease_seconds=1)
        old_worker.kill()
        cell.simulator.set(slots=256)

        assert (producer.wait(100), producer.output.splitlines()[-1]) == (0, "answered 600")
    assert len([request for request in cell.simulator.requests if request.prompt != "ping"]) <= 600 + 4 + 3 * 2


@pytest.mark.slow
def test_a_run_and_a_gateways_batches_that_the_release_had_begun_become_batches_and_repeat_nothing(
    cell, release, tmp_path, monkeypatch
):
    runs = Runs(cell, tmp_path)
    runs.write("a", 300)
    cell.simulator.set(slots=4, first_token_seconds=0.05)
    old_worker = cell.start_worker([*OLD, "worker"], concurrency=4, env=release)
    with monkeypatch.context() as patch:
        patch.setattr("tests.support.gateway.FOREBAY", OLD)
        old_gateway = Gateway(cell, tmp_path / "files", env=release, gateway__max_batches=1)
    me = old_gateway.caller()
    ended, begun, unstarted = me.run_batch(rows(1, model="nothing")), me.start_batch(rows(300)), me.start_batch(rows(1))
    me.until(begun, lambda now: now.request_counts.completed)
    command = [*OLD, "run", "a.in", "--format", "jsonl", "-o", "a.jsonl"]
    with Process(command, cwd=tmp_path, env=variables(redis_url=cell.url) | release):
        eventually(lambda: int(cell.redis.client.hget("forebay:v1:totals", "accepted")) >= 601)
    old_gateway.stop()
    old_worker.popen.terminate()
    old_worker.wait()

    me, run = Gateway(cell, tmp_path / "files").caller(), runs.start("a")
    runs.until("a", bool)
    assert cell.command("batch", "pause", begun.id)[0] == 0
    cell.simulator.set(slots=256, first_token_seconds=0)
    cell.launch()

    assert (run.wait(), len(runs.results("a")), me.ended(unstarted).status) == (0, 300, "completed")
    assert me.show(begun)["waiting"] > 0
    assert cell.command("batch", "resume", begun.id)[0] == 0
    answers = [text_of(row["response"]["body"]) for row in me.lines(me.ended(begun).output_file_id)]
    assert sorted(answers) == sorted(f"r{n}" for n in range(300))
    assert len([request for request in cell.simulator.requests if request.prompt != "ping"]) == 601
    assert (me.show(ended)["state"], cell.report("batch", "retry", ended.id)["retried"]) == ("completed", 1)
    assert me.ended(ended).request_counts.failed == 1


@pytest.mark.slow
def test_a_cancel_takes_all_the_rows_that_an_overlapping_old_gateway_had_sent(cell, release, tmp_path, monkeypatch):
    me = Gateway(cell, tmp_path / "files").caller()
    with monkeypatch.context() as patch:
        patch.setattr("tests.support.gateway.FOREBAY", OLD)
        old_gateway = Gateway(cell, tmp_path / "files", env=release)
    batches = [old_gateway.caller().start_batch(rows(2500)) for _ in range(2)]
    eventually(lambda: cell.redis.client.hget("forebay:v1:backlog", "forebay") == b"5000")
    eventually(lambda: [each["total"] for each in cell.report("batch", "list")["batches"]] == [2500] * 2)
    assert cell.report("cancel", "--tenant", "default")["batches"] == 2
    old_gateway.stop()

    assert [me.ended(batch).status for batch in batches] == ["cancelled"] * 2
    cell.start_worker()
    cell.until_idle()
    assert not cell.simulator.requests
