"""Batches as an operator meets them, with real commands, workers and gateways."""

import json
import signal
from datetime import UTC, datetime, timedelta

import pytest

from forebay.queue.admin import demand
from forebay.tasks import chat
from tests.support.gateway import Gateway, rows
from tests.support.processes import eventually
from tests.support.runs import Runs

PRICES = {"models__simulator__input_price": 1000, "models__simulator__output_price": 2000}


@pytest.fixture
def runs(cell, tmp_path):
    return Runs(cell, tmp_path)


@pytest.fixture
def slowly(cell):
    cell.simulator.set(slots=4, first_token_seconds=0.05)
    cell.launch(admission__max_requests=4, admission__headroom=0, admission__find_limit=False)


def quickly(cell):
    cell.simulator.set(first_token_seconds=0)


def asked(cell):
    return [request.prompt for request in cell.simulator.requests if request.prompt != "ping"]


@pytest.mark.slow
def test_three_runs_are_listed_with_progress_time_left_and_cost_and_one_is_cancelled_alone(cell, runs, slowly):
    for name in "abc":
        runs.write(name, 400)
    a, b, c = (
        runs.start("a"),
        runs.start("b", "--tenant", "ann"),
        runs.start("c", "--lane", "batch", "--deadline", "8h"),
    )
    for name in "abc":
        runs.until(name, lambda batch: batch["completed"] and batch["seconds_left"])

    listed = json.loads(cell.command("batch", "list", "--json", **PRICES)[1])["batches"]
    assert sorted((each["name"], each["tenant"], each["state"], bool(each["deadline"])) for each in listed) == [
        ("a", "default", "running", False),
        ("b", "ann", "running", False),
        ("c", "default", "running", True),
    ]
    for each in listed:
        assert each["completed"] + each["failed"] + each["waiting"] == each["total"] == 400
        assert each["cost"] == pytest.approx((each["input_tokens"] + 2 * each["output_tokens"]) / 1000)
    assert all(text in cell.command("status")[1] for text in (listed[0]["id"], " left", "By model: the default model"))

    assert cell.command("batch", "cancel", "a")[0] == 0
    quickly(cell)

    assert (a.wait(), b.wait(), c.wait()) == (1, 0, 0)
    assert "was cancelled" in a.output
    ended = runs.listed()
    assert (ended["a"]["state"], ended["a"]["completed"], ended["a"]["waiting"]) == (
        "cancelled",
        len(runs.results("a")),
        0,
    )
    used = {row["batch_name"]: row["output_tokens"] for row in cell.report("usage", "--by", "batch")["usage"]}
    assert (used["b"], used["c"], sum(used.values())) == (6400, 6400, cell.report("usage")["total"]["output_tokens"])


def test_a_trial_ends_beside_the_same_users_backlog(cell, runs, slowly):
    runs.write("night", 3000)
    runs.write("trial", 20)
    runs.start("night")
    runs.until("night", lambda batch: batch["completed"])

    assert runs.start("trial").wait() == 0

    places = [place for place, prompt in enumerate(asked(cell)) if prompt.startswith("trial")]
    assert places[-1] - places[0] < 25
    assert cell.command("batch", "cancel", "night")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_stops_holds_its_rows_and_the_same_command_resumes_them(cell, runs, slowly, how):
    runs.write("a", 700)
    first = runs.start("a", "--lane", "sheddable")
    batch_id = runs.until("a", lambda batch: batch["completed"])["id"]
    assert cell.command("batch", "set", "a", "--lane", "default")[0] == 0

    first.signal(how)

    held = runs.until("a", lambda batch: batch["state"] == "held" and not batch["running"])
    assert "the same command resumes" in held["forecast"]
    assert demand.read_demand(["forebay"]).run(cell.redis.client).total == 0
    assert len(asked(cell)) < 700
    quickly(cell)
    assert runs.start("a", "--lane", "sheddable").wait() == 0
    assert sorted(asked(cell)) == sorted(result["custom_id"] for result in runs.results("a"))
    assert [runs.listed()["a"][name] for name in ("id", "lane", "completed")] == [batch_id, "default", 700]


@pytest.mark.slow
def test_a_pause_outlasts_its_command_and_a_restart_of_redis(cell, runs):
    runs.write("a", 50)
    first = runs.start("a")
    runs.until("a", lambda batch: batch["is_stalled"])
    assert cell.command("batch", "pause", "a")[0] == 0
    first.kill()
    cell.redis.client.save()
    cell.redis.kill()
    cell.redis.start()
    cell.start_worker()

    second = runs.start("a")

    second.wait_for("paused, until `forebay batch resume`")
    assert not asked(cell)
    assert cell.command("batch", "resume", "a")[0] == 0
    assert (second.wait(), len(asked(cell))) == (0, 50)


@pytest.mark.slow
def test_every_report_counts_the_rows_that_are_not_in_redis_and_cancelling_a_tenant_leaves_none(cell, runs, tmp_path):
    me = Gateway(cell, tmp_path / "files").tenant("ann")
    runs.write("a", 5000)
    batch, run = me.start_batch(rows(12_200, model="simulator")), runs.start("a", "--tenant", "ann")

    eventually(lambda: cell.report("status")["queues"][0]["models"] == {"simulator": 12_200, "": 5000})
    queue = cell.report("status")["queues"][0]
    assert (queue["waiting"], queue["tenants"], queue["lanes"]["batch"]) == (17_200, {"ann": 17_200}, 17_200)
    assert demand.read_demand(["forebay"]).run(cell.redis.client).total == 17_200
    assert cell.report("tenant", "list")["tenants"][0]["backlog"] == 17_200
    eventually(lambda: me.http.get("/status/overview").json()["lanes"]["batch"] == 17_200, every=0.1)
    assert "12,200 of 12,200 rows to go: stalled: no worker" in cell.command("why", f"{batch.id}-12000")[1]

    assert cell.report("cancel", "--tenant", "ann") == {"cancelled": 17_200, "batches": 2, "inbox": 0}

    assert (run.wait(), me.ended(batch).status) == (1, "cancelled")
    assert cell.report("status")["queues"][0]["waiting"] == 0


@pytest.mark.slow
def test_a_paused_tenant_starts_nothing_until_it_is_resumed(cell, runs, tmp_path):
    gateway = Gateway(cell, tmp_path / "files")
    me, other = gateway.tenant("ann"), gateway.tenant()
    assert "Did you mean 'ann'" in cell.command("tenant", "pause", "anne")[1]
    assert cell.command("tenant", "pause", "ann")[0] == 0
    cell.launch()
    batch, job_id = me.start_batch(rows(3)), me.submit("mine").json()["id"]

    assert other.job(other.submit("theirs").json()["id"], wait=30)["status"] == "completed"
    assert (me.chat().json()["error"]["code"], me.show(batch)["state"], asked(cell)) == (
        "tenant_paused",
        "paused",
        ["theirs"],
    )
    assert "tenant is paused" in cell.command("why", job_id)[1]

    assert cell.command("tenant", "resume", "ann")[0] == 0
    assert me.ended(batch).status == me.job(job_id, wait=30)["status"] == "completed"


@pytest.mark.slow
def test_a_runs_failures_are_shown_by_cause_downloaded_and_run_again(cell, runs, tmp_path):
    cell.simulator.set(poison="poison")
    cell.launch(retry__waits=0)
    runs.write("a", ["good", "poison1", "poison2", "also good"])
    assert runs.start("a").wait() == 1

    assert "internal_error: 2 rows\n  poison" in cell.command("batch", "show", "a")[1]
    assert cell.command("batch", "watch", "a")[0] == 1
    failed = cell.command("batch", "download", "a", "--failed")[1].splitlines()
    assert sorted(json.loads(line)["custom_id"] for line in failed) == ["poison1", "poison2"]
    for target, words in (
        ("a.jsonl", "no earlier download"),
        ("a.csv", "Wrote 4"),
        ("a.csv", "exists"),
        ("b", "Wrote 4"),
        ("b", "Wrote 4"),
    ):
        assert words in cell.command("batch", "download", "a", "-o", tmp_path / target)[1]

    runs.write("a", ["good", "mended1", "mended2", "also good"])
    assert cell.command("batch", "retry", "a")[0] == 0

    (batch,) = cell.report("batch", "list")["batches"]
    assert (batch["completed"], batch["failed"], asked(cell).count("good")) == (4, 0, 1)
    assert [result["error"] for result in runs.results("a")] == [None] * 4


@pytest.mark.slow
def test_a_run_that_will_be_late_is_flagged_early_and_a_hung_server_is_a_stall(cell, runs, slowly):
    runs.write("a", 5000)
    run = runs.start("a", "--deadline", "20s")

    late = runs.until("a", lambda batch: batch["is_late"])
    assert late["completed"] < 1000
    run.wait_for("misses its deadline")
    cell.simulator.set(fault="hang")

    stalled = runs.until("a", lambda batch: batch["is_stalled"])
    assert (stalled["seconds_left"], stalled["forecast"][:8], stalled["is_late"]) == (None, "stalled:", True)
    cell.simulator.set(fault="none")
    assert cell.command("batch", "cancel", "a")[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--detach"]])
def test_held_rows_give_up_their_room_in_a_full_queue_and_come_back(cell, runs, tmp_path, flags):
    assert Gateway(cell, tmp_path / "files").url
    cell.start_worker(capacity__jobs=50)
    assert cell.command("pause")[0] == 0
    runs.write("a", 200)
    runs.write("trial", 20)
    run = runs.start("a", *flags)
    eventually(lambda: demand.count_jobs("forebay").run(cell.redis.client).backlog == 50)
    assert (cell.command("batch", "pause", "a")[0], cell.command("resume")[0]) == (0, 0)

    assert chat.delay("urgent", lane="critical", tenant="bob").get(timeout=30)
    assert runs.start("trial").wait() == 0

    assert cell.command("batch", "resume", "a")[0] == 0
    assert (cell.command("batch", "watch", "a")[0], run.wait()) == (0, 0)
    assert len(asked(cell)) == len(set(asked(cell))) == 221


def test_a_download_does_not_replace_the_output_that_a_run_is_writing(cell, runs, tmp_path):
    other = chat.delay_many(["x"]).batch
    runs.write("a", 1)
    run = runs.start("a")
    runs.until("a", bool)

    status, said = cell.command("batch", "download", other.id, "-o", tmp_path / "a.jsonl")

    assert (status, "Another command is writing" in said) == (2, True)
    cell.launch()
    assert (run.wait(), len(runs.results("a"))) == (0, 1)


@pytest.mark.slow
def test_bad_terms_and_unknown_batches_get_a_plain_message(cell, runs):
    runs.write("a", 1)
    for flags, words in (
        (["--deadline", "8"], "Bad deadline"),
        (["--deadline", f"{datetime.now(UTC) - timedelta(1):%FT%RZ}"], "in the future"),
        (["--lane", "fast"], "Unknown lane"),
        (["--tenant", ""], "--tenant"),
        (["--detach"], "no gateway is running"),
    ):
        run = runs.start("a", *flags)
        assert (run.wait() in (2, 3), words in run.output) == (True, True), run.output
    assert cell.command("batch", "pause", "nothing") == (
        1,
        "No batch has the id or the name 'nothing'. `forebay batch list` lists them.\n",
    )
