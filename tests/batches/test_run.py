"""`forebay run` as a user runs it."""

import json
import os
import pty
import re
import resource
import signal
import subprocess
from collections import Counter

import psutil
import pytest

from forebay.batch.feeder import WINDOW_ROWS
from forebay.queue.admin import demand
from tests.support.ports import free_port
from tests.support.processes import FOREBAY, Process, eventually, run, variables


class Batch:
    def __init__(self, folder, simulator):
        self.folder, self.simulator = folder, simulator
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def write(self, count):
        self.input.write_text("".join(json.dumps({"id": n, "prompt": f"row {n}"}) + "\n" for n in range(count)))

    def command(self, *flags):
        return [*FOREBAY, "run", "in.jsonl", "-o", "out.jsonl", *(flags or ["--server", self.simulator.url])]

    def run(self, *flags, **options):
        return run(self.command(*flags), cwd=self.folder, **options)

    def start(self, *flags, **options):
        return Process(self.command(*flags), cwd=self.folder, **options)

    def results(self):
        whole_lines = self.output.read_bytes().split(b"\n")[:-1] if self.output.exists() else []
        return [json.loads(line) for line in whole_lines]

    def assert_each_row_once(self, count):
        answers = sorted((int(result["custom_id"]), result["answer"].split()[2]) for result in self.results())
        assert answers == [(n, str(n)) for n in range(count)]


@pytest.fixture
def batch(tmp_path, forebay_simulator):
    return Batch(tmp_path, forebay_simulator)


def are_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(is_gone, processes))


def test_every_kind_of_row_gets_a_line_in_the_shape_of_a_batch_result(batch):
    batch.input.write_text(
        '{"id": "short", "prompt": "hi", "max_tokens": 2}\n'
        "{broken\n"
        '{"custom_id": "vector", "body": {"input": "hi"}}\n'
        '{"custom_id": "hot", "method": "POST", "url": "/v1/completions", "body": {"prompt": "x", "temperature": -1}}\n'
        '{"id": "\\u001b[2J", "prompt": "x", "model": "nope"}\n'
    )
    # What happens to lie in the folder is none of the run's business.
    for name in ("tasks", "celeryconfig", "celery", "forebay", "json"):
        (batch.folder / f"{name}.py").write_text("open('imported', 'w')\nraise SystemExit(9)")
    (batch.folder / "dump.rdb").write_text("not a dump")

    status, output = batch.run("--server", batch.simulator.url, "--show")

    short, broken, vector, hot, unknown = sorted(batch.results(), key=lambda result: result["line"])
    assert status == 1
    assert (short["custom_id"], short["answer"], short["error"]) == ("short", "[simulated] hi", None)
    assert (short["response"]["status_code"], short["response"]["body"]["object"]) == (200, "chat.completion")
    assert (broken["response"], broken["error"]["code"]) == (None, "invalid_json_line")
    assert broken["error"]["message"].startswith("line 2: ")
    assert len(vector["answer"]) == 16
    assert (hot["response"]["status_code"], hot["response"]["body"]["error"]["param"]) == (400, "temperature")
    assert (unknown["answer"], unknown["error"]["code"]) == (None, "invalid_model")
    assert "short: [simulated] hi\n" in output
    assert "2 answered, 3 failed" in output
    assert "\x1b" not in output
    assert not (batch.folder / "imported").exists()

    before = batch.output.read_bytes()
    batch.simulator.set(fault="closed")
    assert batch.run()[0] == 1
    assert batch.output.read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 130)])
def test_a_stopped_run_leaves_no_process_and_the_same_command_resumes(batch, number, status):
    batch.write(600)
    batch.simulator.set(slots=20, first_token_seconds=0.1)
    with batch.start(fork=False) as process:
        eventually(lambda: len(batch.results()) >= 50)
        children = psutil.Process(process.pid).children(recursive=True)
        process.signal(number)
        assert process.wait() == status
    assert len(children) == 4
    eventually(lambda: are_gone(children), timeout=5)
    assert "Traceback" not in process.output
    recorded = {f"row {result['custom_id']}" for result in batch.results()}
    assert len(recorded) < 600
    with batch.output.open("a") as output:
        output.write('{"id": "fb1-torn')
    batch.simulator.wait_until(lambda: batch.simulator.in_flight == 0)
    before = len(batch.simulator.requests)
    batch.simulator.set(first_token_seconds=0)

    status, said = batch.run()

    assert status == 0
    assert f"Resuming: {len(recorded)} of 600" in said
    batch.assert_each_row_once(600)
    assert not recorded & {request.prompt for request in batch.simulator.requests[before:]}


@pytest.mark.slow
def test_sigterm_stops_a_run_that_a_script_started_in_the_background(batch):
    batch.write(1)
    batch.simulator.set(fault="hang")
    with Process(["sh", "-c", 'trap "" INT; exec "$@"', "sh", *batch.command()], cwd=batch.folder) as process:
        batch.simulator.wait_until(lambda: batch.simulator.in_flight)
        process.signal(signal.SIGTERM)

        assert process.wait(timeout=10) == 130


@pytest.mark.slow
def test_showing_answers_survives_an_ascii_terminal_and_a_reader_that_leaves(batch):
    batch.input.write_text("".join(json.dumps({"id": f"é{n}", "prompt": "é"}) + "\n" for n in range(20)))
    batch.simulator.set(slots=2, first_token_seconds=0.05)
    command = ["sh", "-c", '"$@" | head -1', "sh", *batch.command("--server", batch.simulator.url, "--show")]

    _, output = run(command, cwd=batch.folder, env={"PYTHONIOENCODING": "ascii"})

    assert "[simulated] \\xe9" in output
    assert "20 answered" in output


def test_on_a_shared_redis_a_resume_finds_its_jobs_and_asks_nothing_twice(batch, cell):
    batch.write(300)
    batch.simulator.set(slots=10, first_token_seconds=0.05)
    with batch.start("--redis-url", cell.redis.url) as process:
        process.wait_for("No worker is running")
        cell.start_worker()
        eventually(lambda: len(batch.results()) >= 20)
    recorded_before = {result["response"]["request_id"] for result in batch.results()}

    assert batch.run("--redis-url", cell.redis.url)[0] == 0

    batch.assert_each_row_once(300)
    assert max(Counter(request.prompt for request in batch.simulator.requests).values()) == 1
    # Only a write just before the kill can have missed its clean-up.
    left = {key.decode().removeprefix("celery-task-meta-") for key in cell.redis.client.keys("celery-task-meta-*")}
    assert left <= recorded_before


@pytest.mark.slow
def test_redis_holds_only_a_window_of_a_long_file_in_the_batch_lane(batch, cell):
    batch.write(WINDOW_ROWS + 500)

    with batch.start("--redis-url", cell.redis.url) as process:
        eventually(lambda: cell.redis.client.pubsub_channels("celery-task-meta-*-4096"))
        assert demand.count_jobs("forebay").run(cell.redis.client).backlog == WINDOW_ROWS
        (listed,) = cell.report("batch", "list")["batches"]
        assert (listed["lane"], listed["waiting"]) == ("batch", WINDOW_ROWS + 500)
        cell.start_worker(concurrency=256)
        assert process.wait() == 0

    batch.assert_each_row_once(WINDOW_ROWS + 500)


@pytest.mark.slow
def test_a_run_waits_out_an_outage_and_a_second_run_is_refused_meanwhile(batch):
    batch.write(30)
    batch.simulator.set(fault="error")
    with batch.start(env=variables(breaker__reset_seconds=0.2)) as process:
        process.wait_for("Circuit breaker OPENED")

        assert batch.run() == (2, "Another forebay run is writing out.jsonl. Wait for it, or stop it first.\n")

        batch.simulator.set(fault="none")
        assert process.wait() == 0
    batch.assert_each_row_once(30)


def test_the_output_of_another_input_or_model_is_refused(batch):
    batch.write(2)
    batch.run()
    before = batch.output.read_bytes()

    other_model = batch.run("--server", batch.simulator.url, "--model", "other")
    batch.input.write_text('{"prompt": "another"}\n')

    for status, output in (other_model, batch.run()):
        assert status == 2
        assert "a different input or model" in output
    assert batch.output.read_bytes() == before


def test_a_mistyped_model_stops_the_run_before_it_starts(batch):
    batch.write(2)

    status, output = batch.run("--server", batch.simulator.url, "--model", "simulatr")

    assert (status, output) == (2, "No server offers the model 'simulatr'. They offer: simulator\n")
    assert not batch.output.exists()


@pytest.mark.slow
def test_a_private_worker_that_dies_stops_the_run(batch):
    batch.write(5)
    batch.simulator.set(fault="hang")
    with batch.start(fork=False) as process:
        batch.simulator.wait_until(lambda: batch.simulator.in_flight)
        family = psutil.Process(process.pid).children(recursive=True)
        next(child for child in family if "forebay.local.worker_main" in child.cmdline()).kill()

        assert process.wait() == 3
    assert "The private worker stopped" in process.output
    assert are_gone(family)


def test_an_unreachable_server_or_redis_exits_3_and_leaves_no_file(batch):
    batch.write(1)
    batch.simulator.set(fault="closed")

    status, output = batch.run()
    assert status == 3
    assert output.startswith(f"Inference server unreachable at {batch.simulator.url}")

    status, output = batch.run("--redis-url", f"redis://127.0.0.1:{free_port()}")
    assert status == 3
    assert output.startswith("Redis unreachable at")
    assert not batch.output.exists()


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("missing.jsonl", "out.jsonl", "Cannot read missing.jsonl: No such file"),
        ("void", "out.jsonl", "a folder with no table and no recording"),
        ("*.csv", "out.jsonl", "No file matches *.csv"),
        ("nosuch://data", "out.jsonl", "Cannot open nosuch://data: Protocol not known"),
        ("in.jsonl", "s3://bucket", "it has to be a file in a store"),
        ("/dev/null", "out.jsonl", "not a regular file"),
        ("empty.jsonl", "out.jsonl", "has no rows"),
        ("in.jsonl", "in.jsonl", "The output is the input"),
        ("in.jsonl", "nowhere/out.jsonl", "Cannot write nowhere/out.jsonl: No such file"),
        ("in.jsonl", ".", "it has to be a file"),
    ],
)
def test_files_that_cannot_be_used_exit_2(batch, source, target, message):
    batch.write(1)
    (batch.folder / "empty.jsonl").write_text("\n")
    (batch.folder / "void").mkdir()

    status, output = run([*FOREBAY, "run", source, "-o", target, "--server", batch.simulator.url], cwd=batch.folder)

    assert status == 2
    assert message in output


@pytest.mark.slow
def test_a_disk_that_fills_stops_the_run_and_it_resumes_whole(batch):
    batch.write(100)
    batch.simulator.set(fault="hang")
    with batch.start() as process:
        batch.simulator.wait_until(lambda: batch.simulator.in_flight)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (10_000, 10_000))
        batch.simulator.set(fault="none")

        assert process.wait() == 2
    assert process.output.endswith("Cannot write out.jsonl: File too large\n")
    assert batch.run()[0] == 0
    batch.assert_each_row_once(100)


@pytest.mark.slow
def test_a_terminal_gets_a_bar_with_rate_tokens_and_time_left(batch):
    batch.write(40)
    batch.simulator.set(slots=4, first_token_seconds=0.1)
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100", "PYTHONIOENCODING": "utf-8"}
    with subprocess.Popen(batch.command(), cwd=batch.folder, stderr=terminal, env=environment) as process:
        os.close(terminal)
        shown = b""
        while b"Results are in" not in shown:
            shown += os.read(screen, 4096)
    os.close(screen)

    assert process.returncode == 0
    assert re.search(r"━.* [1-3]?\d/40 rows  [1-9][\d.]+ rows/s  [1-9][\d,]+ tokens/s  0:00:0\d left", shown.decode())


@pytest.mark.slow
@pytest.mark.parametrize("is_shared", [False, True], ids=["private", "shared"])
def test_a_run_whose_first_rows_all_fail_alike_stops_and_is_ready_to_resume(batch, cell, is_shared):
    batch.write(600)
    where = ["--redis-url", cell.redis.url] if is_shared else ["--server", batch.simulator.url]
    if is_shared:
        cell.start_worker()
    mistake = ["--model", "simulater"] if is_shared else ["--max-tokens", "9999999"]

    status, said = batch.run(*where, *mistake)

    assert (status, batch.output.exists()) == (2, False)
    assert mistake[1] in said.partition("all failed alike")[2]
    assert batch.run(*where)[0] == 0
    batch.assert_each_row_once(600)


@pytest.mark.slow
def test_rows_that_fail_quickly_among_slow_answers_do_not_stop_a_run(batch):
    rows = [{"prompt": "slow"}, *[{"prompt": "x", "temperature": -1}] * 60]
    batch.input.write_text("\n".join(map(json.dumps, rows)))
    batch.simulator.set(fault="none", first_token_seconds=1)

    assert "1 answered, 60 failed" in batch.run()[1]

    batch.output.unlink()
    batch.input.write_text("\n".join(map(json.dumps, rows[::-1])))
    assert "1 answered, 60 failed" in batch.run("--server", batch.simulator.url, "--keep-going")[1]


@pytest.mark.slow
def test_the_first_error_and_the_cause_of_a_standstill_are_shown_while_it_runs(batch):
    batch.input.write_text("{broken\n" + '{"prompt": "x"}\n' * 30)
    batch.simulator.set(fault="error")

    with batch.start() as process:
        eventually(
            lambda: "The simulated engine has failed" in process.output.partition("Nothing has ended")[2], timeout=60
        )

        assert "line 1: not valid JSON" in process.output


def test_an_error_is_shown_before_its_retries_are_spent(batch):
    batch.write(1)
    batch.simulator.set(fault="lie")

    with batch.start(env=variables(retry__waits="600")) as process:
        eventually(lambda: "is tried again (internal_error): The simulated" in process.output)


def test_a_job_that_an_earlier_start_queued_with_a_lower_limit_is_asked_again(batch, cell):
    batch.write(1)
    where = ("--redis-url", cell.redis.url, "--max-tokens")
    with batch.start(*where, "2") as first:
        eventually(lambda: any(queue["waiting"] for queue in cell.report("status")["queues"]))
        first.signal(signal.SIGINT)
        first.wait_for("The same command resumes")
    cell.start_worker()

    assert batch.run(*where, "500")[0] == 0

    assert [seen.body["max_tokens"] for seen in cell.sent("row 0")] == [2, 500]


def test_the_name_of_a_file_does_not_go_out_as_the_system_message(batch):
    batch.write(1)
    (batch.folder / "system.txt").write_text("Be brief.\n")

    assert '"content": "Be brief."' in batch.run("--system", "system.txt", "--dry-run")[1]
    assert batch.run("--system", "sytem.txt", "--dry-run") == (2, "--system: there is no file sytem.txt\n")
