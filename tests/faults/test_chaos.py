"""The short form of `make chaos`, and that its checker can fail."""

import re
import sys

import pytest

from benchmarks.chaos.checker import judge, judge_batches
from benchmarks.chaos.faults import plan
from tests.support.processes import run

CALLERS = [
    "accepted job-0",
    "accepted job-1",
    "final job-0 SUCCESS a",
    "heard job-1 SUCCESS b",
    "final job-1 SUCCESS b",
]
SERVER = ["a job-0", "b job-1", "c job-1", "d ping", "e callback job-0 a link-1", "f callback job-0 a link-1"]


def test_the_checker_allows_repeated_inference():
    verdict = judge(CALLERS, SERVER)

    assert (verdict.accepted, verdict.repeated, verdict.breaches) == (2, 1, 0)


@pytest.mark.parametrize(
    ("breach", "callers", "server"),
    [
        ("lost", CALLERS[:-1], SERVER),
        ("two_outcomes", [*CALLERS, "got job-1 SUCCESS c"], SERVER),
        ("failed", [*CALLERS, "accepted job-2", "final job-2 FAILURE -"], SERVER),
        ("wrong_answers", [*CALLERS, "accepted job-2", "final job-2 SUCCESS a"], SERVER),
        ("callbacks_lost", CALLERS, SERVER[:4]),
        ("callbacks_doubled", CALLERS, [*SERVER, "g callback job-0 a link-2"]),
        ("callbacks_doubled", CALLERS, [*SERVER[:4], "g callback job-0 z link-1"]),
        ("waits_broken", [*CALLERS, "raised job-1 ConnectionError"], SERVER),
    ],
)
def test_the_checker_finds_each_kind_of_breach(breach, callers, server):
    verdict = judge(callers, server)

    assert getattr(verdict, breach) == verdict.breaches == 1


OPERATOR = ["batch b 2", "paused b 1 1", "row b row-0 a", "row b row-1 b", "ended b 2 2"]


@pytest.mark.parametrize(
    ("breach", "seen"),
    [
        ("batches_unended", OPERATOR[:-1]),
        ("rows_lost", [*OPERATOR[:3], "row b row-1 -", "ended b 2 1"]),
        ("rows_doubled", [*OPERATOR, "row b row-1 -"]),
        ("rows_wrong", [*OPERATOR[:3], "row b row-1 a", OPERATOR[4]]),
        ("counts_wrong", [*OPERATOR[:4], "ended b 2 1"]),
        ("pauses_broken", [*OPERATOR, "paused b 1 2"]),
    ],
)
def test_the_checker_finds_each_kind_of_breach_in_a_batch(breach, seen):
    server = ["a row-0", "b row-1"]

    assert judge_batches(OPERATOR, server).breaches == 0
    assert getattr(judge_batches(seen, server), breach) == judge_batches(seen, server).breaches == 1


def test_a_seed_gives_one_plan():
    assert plan(1, 1000, 100) == plan(1, 1000, 100) != plan(2, 1000, 100)


def chaos(*flags):
    return run([sys.executable, "-m", "benchmarks.chaos", "--only", "forebay", *flags], timeout=280)


@pytest.mark.heavy
@pytest.mark.timeout(300)
def test_a_short_chaos_run_keeps_the_promise(tmp_path):
    status, output = chaos("--jobs", 6000, "--faults", 16, "--patience", 30, "--keep", tmp_path / "logs")

    logs = "".join(path.read_text() for path in tmp_path.glob("logs/*/worker*.log"))
    assert status == 0, "\n".join([output, *re.findall(r"Job \S+ failed.*", logs)[:10]])
    assert re.search("accepted +6,000", output)
