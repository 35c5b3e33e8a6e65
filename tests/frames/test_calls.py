"""`forebay.run` as a call: its keywords, its functions, what it resumes and what it asks again."""

import asyncio
import inspect
import json
import os
import signal
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import numpy as np
import pandas as pd
import psutil
import pytest
import typer.main
from pydantic import BaseModel, field_validator

import forebay
from forebay import ChatRequest, cli, errors
from forebay.local import kept_stacks
from forebay.simulator.threaded import Simulator
from tests.support.processes import Process, eventually
from tests.support.processes import run as run_program

ROWS = [{"text": f"row {number}"} for number in range(4)]


def prompts(mock):
    return sorted(request.prompt for request in mock.sent())


def redis_processes():
    return [
        each.pid for each in psutil.Process().children(recursive=True) if each.name().startswith(("redis", "valkey"))
    ]


def test_every_flag_is_a_keyword_with_the_same_default():
    command = typer.main.get_command(cli.app).commands["run"]
    flags = {
        each.opts[0][2:].replace("-", "_"): each.default for each in command.params if each.opts[0].startswith("--")
    }
    keywords = {name.rstrip("_"): each.default for name, each in inspect.signature(forebay.run).parameters.items()}

    assert {name: keywords.get(name, "absent") for name in flags} == flags | {"ordered": True, "keep_columns": True}


def test_a_finished_call_asks_again_with_the_same_redis_and_worker_unless_it_has_an_output(run, mock, tmp_path, capsys):
    run(ROWS, "{{ text }}")
    processes = psutil.Process().children(recursive=True)
    run(ROWS, "{{ text }}")
    assert (len(mock.sent()), psutil.Process().children(recursive=True)) == (8, processes)

    first, again = (run(ROWS, "{{ text }}", output=tmp_path / "out.jsonl") for _ in range(2))

    assert (first, len(mock.sent())) == (again, 12)
    assert "These are the earlier answers" in capsys.readouterr().err
    assert json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])["input"] == ROWS[0]


def test_an_interrupted_call_resumes_whatever_its_other_columns_hold_and_sends_nothing_twice(run, mock):
    mock.reply("slow", when="row 3", seconds=1.5)
    handler = signal.getsignal(signal.SIGINT)

    def interrupt():
        mock.wait_until(lambda: len(mock.sent()) == 4)
        os.kill(os.getpid(), signal.SIGINT)

    with ThreadPoolExecutor(1) as thread, pytest.raises(KeyboardInterrupt):
        thread.submit(interrupt), run([row | {"read_at": 1} for row in ROWS], "{{ text }}")
    result = run([row | {"read_at": 2} for row in ROWS], "{{ text }}")

    assert (prompts(mock), result[3]["answer"]) == ([row["text"] for row in ROWS], "slow")
    assert signal.getsignal(signal.SIGINT) is handler


def test_retry_failed_runs_only_the_failed_rows_of_the_last_such_call(run, mock):
    mock.fail(errors.PromptTooLong, when="row 1", times=1)

    assert [bool(row["error"]) for row in run(ROWS, "{{ text }}")] == [False, True, False, False]
    assert not any(row["error"] for row in run(ROWS, "{{ text }}", retry_failed=True))
    assert prompts(mock) == ["row 0", "row 1", "row 1", "row 2", "row 3"]


SCRIPT = """
import sys, forebay
rows = [{"text": "one"}, {"text": "two"}]
first = forebay.run(rows, "first {{ text }}", server=sys.argv[1], model="m")
forebay.run(first, "second {{ text }}", server=sys.argv[1], model="m", as_="b")
"""


@pytest.mark.slow
def test_a_script_that_ends_leaves_nothing_and_one_that_is_killed_keeps_its_finished_steps(mock, tmp_path):
    command = [sys.executable, "-W", "error", "-c", SCRIPT, mock.url]
    mock.reply("never", when="second two", times=1, seconds=600)
    with Process(command):
        eventually(
            lambda: "second two" in prompts(mock) and any(x.stat().st_size for x in tmp_path.rglob("journal.jsonl"))
        )
    assert {path.stat().st_mode & 0o077 for path in (tmp_path / "data").rglob("*") if path.is_dir()} == {0}

    assert run_program(command)[0] == 0
    assert prompts(mock) == ["first one", "first two", "second one", "second two", "second two"]
    assert run_program(command)[0] == 0
    assert len(mock.sent()) == 9
    assert list((tmp_path / "data" / "forebay" / "calls").iterdir()) == []


SAMPLING = """
import os, sys, forebay
def run(rows, template, **more):
    return forebay.run(rows, template, server=sys.argv[1], model="m", **more)
samples = [row for _ in range(2) for row in run([{"text": "one"}], "sample {{ text }}")]
print([row["answer"] for row in samples], flush=True)
if sys.argv[2] == "crash":
    os._exit(9)
run(samples, "judge {{ answer }}", as_="verdict", output=sys.argv[3])
"""


@pytest.mark.slow
def test_equal_steps_keep_their_own_samples_through_two_deaths_before_a_step_with_an_output(mock, tmp_path):
    def command(mode):
        return [sys.executable, "-c", SAMPLING, mock.url, mode, str(tmp_path / "out.jsonl")]

    mock.reply("A", when="sample", times=1)
    mock.reply("B", when="sample", times=1)
    mock.reply("never", when="judge B", times=1, seconds=600)
    with Process(command("on")):
        eventually(lambda: "judge B" in prompts(mock) and (tmp_path / "out.jsonl").stat().st_size)

    assert run_program(command("crash"))[0] == 9
    status, printed = run_program(command("on"))
    assert (status, "['A', 'B']" in printed) == (0, True)
    assert prompts(mock) == ["judge A", "judge B", "judge B", "sample one", "sample one"]
    assert list((tmp_path / "data" / "forebay" / "calls").iterdir()) == []


def test_a_function_does_not_go_on_from_an_answer_that_an_earlier_step_did_not_give(run, mock):
    mock.fail(errors.PromptTooLong, when="row 1", times=1)
    first = run(ROWS[:2], "{{ text }}", as_="made")

    def failed(template, **more):
        return ["earlier step" in (row["error"] or "") for row in run(first, template, **more)]

    assert failed(lambda row: f"Judge {row['made']}") == failed(lambda row: row["made"].upper()) == [False, True]
    assert failed(lambda row: row["text"]) == failed(lambda row: row["error"] or row["made"]) == [False, False]
    assert failed("{{ text }}", where=lambda row: row["made"].strip()) == [False]


def test_a_pattern_with_no_output_does_not_read_its_own_results(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("text\none\n")

    assert [len(pd.read_csv(run("*.csv", "{{ text }}"))) for _ in range(2)] == [1, 1]
    assert len(pd.read_csv(run("*.answers.csv", "{{ answer }}", as_="b"))) == 1


def test_after_two_steps_with_a_schema_the_answer_is_the_last_ones_and_a_mistyped_field_is_refused(run, mock):
    mock.reply('{"x": 1}', when="first")
    mock.reply('{"x": 2}', when="second")
    first = run(ROWS[:1], "first {{ text }}", schema="x:integer")
    (row,) = run(first, "second {{ text }}", schema="x:integer")

    assert (row["answer"], row["answer.x"], row["input.answer"]) == ({"x": 2}, 2, {"x": 1})
    with pytest.raises(errors.InputError, match=r"reads answer\.y, which no row of the table has"):
        run(first, "{{ text }}", where="not answer.y")


def test_a_function_is_asked_once_for_each_chosen_row_on_the_callers_thread(run, mock):
    frame = pd.DataFrame({"n": np.arange(7)}, index=list("abcdefg"))
    made = [
        "text",
        [{"role": "user", "content": "messages"}],
        {"prompt": "short", "max_tokens": np.int64(2), "top_k": 5},
        ChatRequest(messages=[{"role": "user", "content": "model"}], temperature=0.25),
        {"url": "/v1/completions", "body": {"prompt": "line"}},
        None,
    ]
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE asked (n)")

        def request_for(row):
            database.execute("INSERT INTO asked VALUES (?)", [row["n"]])
            return made[row["n"]]

        result = run(frame, request_for, where=lambda row: row["n"] < 6, temperature=0.5)
        assert database.execute("SELECT n FROM asked").fetchall() == [(n,) for n in range(6)]

    bodies = {request.prompt: request.body for request in mock.sent()}
    assert [bodies[name]["temperature"] for name in ("text", "messages", "model", "line")] == [0.5, 0.5, 0.25, 0.5]
    assert (bodies["short"]["max_tokens"], bodies["short"]["top_k"]) == (2, 5)
    assert result["error"].dropna().to_dict() == {
        "f": "row 6: what the function gave is no request: the prompt is empty"
    }


def test_what_a_function_raises_reaches_the_caller_before_anything_is_sent(run, mock):
    with pytest.raises(FileNotFoundError) as raised:
        run(ROWS, lambda row: "fine" if row["text"] < "row 2" else open("nowhere").read())  # noqa: PTH123, SIM115

    assert (raised.value.__notes__, mock.sent()) == (["The function raised this at row 3. Nothing has been sent."], [])


def test_it_works_under_a_running_loop_with_validators_and_time_limits_on_the_callers_thread(run, mock):
    threads = set()

    class Checked(BaseModel):
        score: int

        @field_validator("score")
        @classmethod
        def _note(cls, score):
            threads.add(threading.current_thread())
            return score

    async def main():
        rows = [{"xs": [1]}, {"xs": list(range(3000))}]
        return run(
            rows,
            "{% for a in xs %}{% for b in xs %}{% for c in xs %}{% endfor %}{% endfor %}{% endfor %}x",
            schema=Checked,
        )

    fine, endless = asyncio.run(main())

    assert (fine["error"], threads) == (None, {threading.current_thread()})
    assert "needs more than 1 s" in endless["error"]


def test_three_steps_have_few_columns_and_a_failure_is_carried_with_its_cause(run, mock, capsys):
    mock.reply({"question": "Why?", "title": "T"}, when="ask")
    mock.reply({"correct": True}, when="judge")
    mock.fail(errors.PromptTooLong, when="ask b")
    frame = pd.DataFrame({"topic": ["a", "b"], "answer": ["mine", "too"]})

    first = run(frame, "ask {{ topic }}", schema="question,title")
    second = run(first, "tag {{ topic }}", as_="tag")
    third = run(
        second, "judge {{ answer.question }} {{ answer.title }} {{ answer }}", schema="correct:boolean", as_="verdict"
    )
    plain = run(frame, "{{ answer }}")

    assert list(third.columns) == [
        *("topic", "answer", "answer.question", "answer.title", "tag", "earlier_error", "verdict", "verdict.correct"),
        *("error", "finish_reason", "prompt_tokens", "completion_tokens"),
    ]
    assert [prompt for prompt in prompts(mock) if "judge" in prompt] == ["judge Why? T mine"]
    assert second["error"].isna().all()
    assert "failed in an earlier step" in third["error"][1]
    assert third["earlier_error"][1] == first["error"][1]
    assert list(third[third["verdict.correct"]]["topic"]) == ["a"]
    assert list(plain["input.answer"]) == ["mine", "too"]
    assert "'answer' is 'input.answer' in the result. Pass as_=NAME" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"temprature": 1}, "Did you mean temperature"),
        ({"top_k": 1}, r"pass set=\{'top_k'"),
        ({"n": 0}, "Bad value for `n`"),
        ({"embed": True, "schema": "a"}, "`embed=True` takes no `system`, `schema`"),
        ({"schema": int}, "Pydantic model"),
        ({"where": [True, False]}, "`where` is a text or a function of a row"),
        ({"as_": "error"}, "names no other column"),
        ({"detach": True}, "needs the Redis"),
    ],
)
def test_a_bad_keyword_is_refused_in_pythons_words(keywords, message, run, mock):
    with pytest.raises((errors.ConfigurationError, errors.InputError), match=message):
        run(ROWS, "{{ text }}", **keywords)
    assert mock.sent() == []


def test_a_dry_run_gives_the_requests_and_a_run_that_fails_throughout_stops(run, mock):
    rows = [{"text": f"row {number}"} for number in range(40)]
    lines = run(rows, "{{ text }}", dry_run=True, limit=2, set={"chat_template_kwargs.enable_thinking": False})
    assert [line["body"]["chat_template_kwargs"] for line in lines] == [{"enable_thinking": False}] * 2
    assert mock.sent() == []

    mock.fail(errors.InvalidParameters)
    with pytest.raises(errors.InputError, match=r"run the call again, or pass `keep_going=True`"):
        run(rows, "{{ text }}")
    mock.reply("mended")
    assert {row["answer"] for row in run(rows, "{{ text }}")} == {"mended"}


@pytest.mark.slow
def test_the_kept_worker_follows_the_servers_and_ends_when_idle_while_redis_stays(mock, monkeypatch):
    kept_stacks.close_all()
    others = set(psutil.Process().children(recursive=True))
    with Simulator(model="writer") as server:
        forebay.run(ROWS, "{{ text }}", server=server.url)
        redis = redis_processes()
        server.set(model="judge")
        assert not any(row["error"] for row in forebay.run(ROWS, "{{ text }}", server=server.url))
        assert server.requests[-1].body["model"] == "judge"
    with pytest.raises(errors.QueueError, match=server.url):
        forebay.run(ROWS, "{{ text }}", server=server.url)

    monkeypatch.setattr(kept_stacks, "IDLE_SECONDS", 0)
    forebay.run(ROWS, "{{ text }}", server=mock.url, model="m")
    eventually(lambda: [stack.settings for stack in kept_stacks._idle] == [None])
    # Redis and its guard.
    eventually(lambda: len(set(psutil.Process().children(recursive=True)) - others) == 2)
    assert redis_processes() == redis != []


@pytest.mark.slow
def test_equal_calls_from_two_threads_each_get_their_own_answers_from_their_own_server(mock, simulators):
    servers = simulators(2, first_token_seconds=0.5)
    urls = [servers[0].url, servers[0].url, servers[1].url]
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(lambda url: forebay.run(ROWS, "{{ text }}", server=url), urls))

    assert [row["error"] for result in results for row in result] == [None] * 12
    assert [sum(request.prompt.startswith("row") for request in each.requests) for each in servers] == [8, 4]


def test_on_a_shared_redis_a_call_is_a_batch_like_any_other(cell):
    cell.start_worker()
    terms = {"name": "mine", "tenant": "lab", "lane": "default", "deadline": timedelta(hours=1)}

    result = forebay.run(ROWS, "{{ text }}", redis_url=cell.url, **terms)

    (batch,) = cell.report("batch", "list")["batches"]
    assert [batch[name] for name in ("name", "tenant", "lane", "state", "completed")] == [
        "mine",
        "lab",
        "default",
        "completed",
        4,
    ]
    assert batch["deadline"]
    assert [row["answer"].split()[2] for row in result] == list("0123")
