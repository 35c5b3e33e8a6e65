"""`--detach` hands a batch to the gateway, and the same command later writes its output."""

import json
import signal
from datetime import UTC, datetime, timedelta

import pytest

from tests.documents.pages import BLUE, RED, page, saved
from tests.support.gateway import Gateway
from tests.support.processes import FOREBAY, run, variables
from tests.support.runs import Runs
from tests.support.stored import change_record


@pytest.fixture
def runs(cell, tmp_path):
    return Runs(cell, tmp_path)


@pytest.fixture
def gateway(cell, tmp_path):
    started = Gateway(cell, tmp_path / "files", lease_seconds=3)
    assert started.url
    return started


def asked(cell):
    return sorted(request.prompt for request in cell.simulator.requests if request.prompt != "ping")


@pytest.mark.slow
def test_a_detached_run_goes_on_without_its_command_and_is_collected(cell, runs, gateway, tmp_path):
    prompts = [f"{number} {'x' * 9000}" for number in range(300)]
    runs.write("a", prompts)
    with (tmp_path / "a.in").open("a") as file:
        file.write("no JSON\n")

    detaching = runs.start("a", "--detach", "--tenant", "ann")
    assert detaching.wait() == 0
    batch_id = detaching.output.split()[-1]
    following = runs.start("a", "--detach", "--tenant", "ann")
    following.wait_for("stalled: no worker")
    following.signal(signal.SIGINT)
    assert following.wait() == 130
    cell.launch()
    assert cell.command("batch", "watch", batch_id)[0] == 1
    assert len(cell.command("batch", "download", "a")[1].splitlines()) == 300
    assert not gateway.tenant("ann").sdk.batches.list().data

    assert runs.start("a", "--detach", "--tenant", "ann").wait() == 1

    assert (
        sorted(result["custom_id"] for result in runs.results("a") if result["answer"])
        == asked(cell)
        == sorted(prompts)
    )
    (batch,) = cell.report("batch", "list")["batches"]
    assert [batch[name] for name in ("id", "tenant", "state", "completed", "failed")] == [
        batch_id,
        "ann",
        "completed",
        300,
        1,
    ]


@pytest.mark.slow
def test_a_cancelled_one_gives_what_it_has_and_the_rest_can_be_detached_again_over_a_dead_gateway(
    cell, runs, gateway, tmp_path
):
    cell.simulator.set(slots=2, first_token_seconds=0.05)
    cell.launch(admission__max_requests=2, admission__headroom=0)
    runs.write("a", 300)
    assert runs.start("a", "--detach").wait() == 0
    runs.until("a", lambda batch: batch["completed"])
    assert cell.command("cancel", "--tenant", "default")[0] == 0

    assert runs.start("a").wait() == 1
    assert 0 < len(runs.results("a")) == len(asked(cell)) < 300

    assert runs.start("a", "--detach").wait() == 0
    gateway.signal_all(signal.SIGKILL)
    cell.simulator.set(first_token_seconds=0)
    assert Gateway(cell, tmp_path / "files").url
    assert runs.start("a", "--detach").wait() == 0
    assert (
        sorted(result["custom_id"] for result in runs.results("a"))
        == asked(cell)
        == sorted(f"a{n}" for n in range(300))
    )


@pytest.mark.slow
def test_failed_rows_run_again_at_the_gateway_and_an_unfit_answer_is_asked_again_when_it_is_collected(
    cell, runs, gateway
):
    cell.simulator.set(poison="poison")
    cell.launch(retry__waits=0)
    runs.write("a", ["good", "poison"])
    flags = ["--detach", "--schema", "total:number", "--max-tokens", 1, "--attempts", 2]
    assert runs.start("a", *flags).wait() == 0
    assert cell.command("batch", "watch", "a")[0] == 1
    cell.simulator.set(poison=None)

    assert cell.report("batch", "retry", "a")["retried"] == 1
    assert cell.command("batch", "watch", "a")[0] == 0

    assert runs.start("a", *flags[:3]).wait() == 0
    assert [set(result["answer"]) for result in runs.results("a")] == [{"total"}] * 2
    assert (asked(cell).count("good"), asked(cell).count("poison")) == (2, 4)


@pytest.mark.slow
def test_a_folder_of_documents_can_be_detached(cell, gateway, tmp_path):
    (tmp_path / "scans").mkdir()
    for name, content in (("a.png", saved(page(RED), "PNG")), ("b.png", saved(page(BLUE), "PNG")), ("c.png", b"torn")):
        (tmp_path / "scans" / name).write_bytes(content)
    command = [*FOREBAY, "extract", "scans", "--schema", "total:number", "-o", "out.jsonl", "--detach"]
    cell.launch()

    assert run(command, cwd=tmp_path, env=variables(redis_url=cell.url))[0] == 0
    assert cell.command("batch", "watch", "out.jsonl")[0] == 1
    shown = cell.report("batch", "show", "out.jsonl")
    assert (shown["source"], shown["completed"], shown["failures"][0]["cause"]) == ("extract", 2, "corrupt")
    assert shown["output_tokens"] > 0
    sent = len(asked(cell))

    assert run(command, cwd=tmp_path, env=variables(redis_url=cell.url))[0] == 1
    records = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert ([bool(record["error"]) for record in records], len(asked(cell))) == ([False, False, True], sent)


@pytest.mark.slow
def test_after_a_trial_the_rest_is_handed_over_and_an_interrupted_collection_resumes_in_time(cell, runs, gateway):
    runs.write("a", 30)
    worker = cell.launch(lease_seconds=2)
    flags = ["--detach", "--schema", "total:number", "--deadline", "1h"]
    assert runs.start("a", *flags, "--limit", 5).wait() == 0
    rest = runs.start("a", *flags, "--max-tokens", 1)
    assert (rest.wait(), "Handed 25 rows" in rest.output, len(runs.results("a"))) == (0, True, 5)
    assert cell.command("batch", "watch", "a")[0] == 0
    worker.kill()

    collecting = runs.start("a", *flags)
    runs.until("a", lambda batch: batch["is_stalled"])
    collecting.kill()
    change_record(cell.redis.client, f"batch:{runs.listed()['a']['id']}", deadline=1)
    cell.launch()

    assert runs.start("a", *flags).wait() == 0
    assert (len(asked(cell)), len(runs.results("a")), runs.listed()["a"]["is_late"]) == (5 + 2 * 25, 30, False)


@pytest.mark.slow
def test_it_is_collected_after_its_deadline_but_not_with_a_changed_input(cell, runs, gateway):
    runs.write("a", 3)
    flags = ["--detach", "--deadline", (datetime.now(UTC) + timedelta(seconds=4)).isoformat()]
    assert runs.start("a", *flags).wait() == 0
    runs.until("a", lambda batch: batch["is_late"])
    cell.launch()
    runs.write("a", 4)

    changed = runs.start("a", "--detach")

    assert (changed.wait(), "have changed since" in changed.output) == (2, True)
    runs.write("a", 3)
    assert (runs.start("a", *flags).wait(), len(runs.results("a")), len(asked(cell))) == (0, 3, 3)
