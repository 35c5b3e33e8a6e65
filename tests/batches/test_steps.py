"""Pipelines of commands: choosing rows, samples, any field, and one run's output as the next one's input."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay import errors
from forebay.batch.templates.condition import Condition
from forebay.batch.templates.template import Template, TemplateFailed
from forebay.files.source import Source
from forebay.tables.reading import Table
from forebay.tables.records import Layout
from forebay.tables.results import FACTS, KeptColumns, apart_from, as_table_row
from tests.support.processes import FOREBAY, run


@pytest.fixture
def command(cell, forebay_mock, tmp_path):
    cell.start_worker(servers=forebay_mock.url)

    def command(*arguments, status=0):
        ended, output = run([*FOREBAY, "run", *arguments, "--redis-url", cell.url], cwd=tmp_path)
        assert ended == status, output
        return output

    return command


def rows_in(path):
    return [record.fields for record in Table(Source(path), Layout(("custom_id",))).records()]


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl", pytest.param("xlsx", marks=pytest.mark.slow)])
def test_three_steps_read_each_others_fields_and_keep_few_columns(suffix, command, forebay_mock, tmp_path):
    (tmp_path / "0.csv").write_text("id,topic,error\na,rivers,404\nb,long,\nc,=stars,\n")
    forebay_mock.reply({"question": "Why?", "title": "T", "tags": ["x", "y"], "level": 2}, when="ask")
    forebay_mock.fail(errors.PromptTooLong, when="ask long")
    forebay_mock.reply({"correct": True}, when="judge")
    forebay_mock.reply({"correct": False}, when="judge =stars")
    judge = "judge {{ topic }} {{ answer.question }} {{ answer.title }} "
    judge += "{{ answer.tags | join('+') }} {{ answer.level * 2 }}"
    steps = [
        ["--template", "ask {{ topic }}", "--schema", "question,title,tags:list,level:integer"],
        ["--template", judge, "--schema", "correct:boolean", "--as", "verdict"],
        ["--template", "polish {{ topic }} {{ verdict.correct | lower }}", "--where", "verdict.correct"],
    ]

    for number, flags in enumerate(steps):
        source = f"{number}.{suffix}" if number else "0.csv"
        command(source, "-o", f"{number + 1}.{suffix}", "--keep-columns", *flags, status=int(number < 2))

    prompts = {request.prompt for request in forebay_mock.requests if not request.prompt.startswith("ask")}
    assert prompts == {"judge rivers Why? T x+y 4", "judge =stars Why? T x+y 4", "polish rivers true"}
    second = {row["custom_id"]: as_table_row(row) for row in rows_in(tmp_path / f"2.{suffix}")}
    assert "failed in an earlier step" in second["b"]["error"]
    assert "does not fit the context" in second["b"]["earlier_error"]
    (third,) = map(as_table_row, rows_in(tmp_path / f"3.{suffix}"))
    fields = (
        set()
        if suffix == "jsonl"
        else {"verdict.correct", *(f"answer.{x}" for x in ("question", "title", "tags", "level"))}
    )
    assert third.keys() == fields | {
        *("id", "topic", "input.error", "input.answer", "verdict", "earlier_error", "custom_id", "answer", "error"),
        *("finish_reason", "prompt_tokens", "completion_tokens"),
    }
    assert (third["custom_id"], third["input.error"]) == ("a", "404")


def test_samples_any_field_and_a_changed_choice_of_rows(command, forebay_mock, tmp_path):
    (tmp_path / "in.csv").write_text("prompt,score\nlow,2\nhigh,10\nnone,\nodd,many\ntop,30\nmid,4\n")
    flags = ["in.csv", "-o", "out.jsonl", "--ordered", "--n", "2", "--as", "ideas", "--set", "top_k=5"]
    flags += ["--set", "chat_template_kwargs.enable_thinking=false"]

    command(*flags, "--where", "score > 9", status=1)
    first = rows_in(tmp_path / "out.jsonl")
    command(*flags, "--where", "score != 'many' and not score > 10")

    assert [(row["custom_id"], row["error"] and row["error"]["code"]) for row in first] == [
        ("row-2", None),
        ("row-4", "where_failed"),
        ("row-5", None),
    ]
    assert len(first[0]["ideas"]) == len(first[0]["answer"]) == 2
    assert [row["custom_id"] for row in rows_in(tmp_path / "out.jsonl")] == ["row-1", "row-2", "row-3", "row-6"]
    assert sorted(request.prompt for request in forebay_mock.requests) == ["high", "low", "mid", "none", "top"]
    body = forebay_mock.requests[0].body
    assert (body["n"], body["top_k"], body["chat_template_kwargs"]) == (2, 5, {"enable_thinking": False})
    assert "other flags" in command(*flags, "--set", "min_p=0.1", status=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "top_k"], "FIELD=JSON"),
        (["--set", "echo=False"], "is not JSON"),
        (["--set", "top_k=NaN"], "is not JSON"),
        (["--set", 'top_k="many"'], "--set: Bad request field 'top_k'"),
        (["--set", "stream=true"], "cannot give 'stream'"),
        (["--set", "seed=1", "--seed", "2"], "and so does --seed"),
        (["--where", "score = 3"], "--where: unexpected '='"),
        (["--where", "1 %}x{% if 2"], "--where: unexpected"),
        (["--where", "scor > 3"], "has no column 'scor'"),
        (["--where", "score > 99"], "chooses no row"),
        (["--as", "custom_id"], "names no other column"),
        (["--image", "photo"], "has no column 'photo'"),
    ],
)
def test_a_bad_flag_stops_the_run_before_it_starts(flags, message, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "score": 3}\n')

    status, output = run([*FOREBAY, "run", "in.jsonl", "--dry-run", *flags], cwd=tmp_path)

    assert (status, message in output) == (2, True), output


@pytest.mark.parametrize(
    ("expression", "holds"),
    [
        *[
            (each, False)
            for each in ("none_ > 3", "3 > none_", "n > none_", "none_ * 2 <= n", "absent", "none_ | int > 0")
        ],
        *[(each, False) for each in ("o.none > 1", "o.absent.deeper == 1", "none_.x", "n is none", "'a' in none_")],
        *[
            (each, True)
            for each in ("none_ > 3 or n", "not none_ < 3", "none_ is none", "none_ == none", "none_ == ''")
        ],
        *[(each, True) for each in ("{{ o.n == 1 }}", "none_ | default(5) > n", "row['a b'] == 'c'", "n in [3, 4]")],
    ],
)
def test_an_empty_cell_is_no_mistake_in_a_condition(expression, holds):
    assert Condition(expression).holds({"n": 3, "none_": None, "o": {"n": 1, "none": None}, "a b": "c"}, {}) is holds


@pytest.mark.parametrize(
    "expression",
    [
        "day == '2024-01-01' and day <= '2024-01-01' and not day > '2024-01-01' and day != 'never'",
        "noon > '2024-01-01T09:00' and noon > day and '2024-01-02' > noon and noon >= '2024' and noon < '2024-02'",
        "zoned == '2024-01-01 12:00' and zoned == '2024-01-01T11:00Z' and o.at < '2024-01-01T13:00'",
        "long > '2 days' and long > short and short == '90 min' and short < '10:00:00' and before < '0s'",
        "noon.year == 2024 and noon.startswith('2024') and not noon < none_ and not none_ < noon",
    ],
)
def test_a_condition_compares_times_by_their_value(expression):
    noon = "2024-01-01 12:00:00"
    times = {"day": "2024-01-01 00:00:00", "noon": noon, "zoned": f"{noon}+01:00", "o": {"at": noon}, "none_": None}
    times |= {"long": "10 days 00:00:00", "short": "1:30:00", "before": "-1 day, 23:00:00"}

    assert Condition(expression).holds(times, {})
    with pytest.raises(TemplateFailed, match="Compare it with a text such as '2025"):
        Condition("noon > '01/02/2024'").holds(times, {})


def test_an_earlier_steps_reasoning_does_not_pass_for_the_new_ones():
    kept = KeptColumns(["tool_calls", "answer", "error", *FACTS, "reasoning"], ["verdict"], replaces_id=False)

    assert kept.names == ["tool_calls", "answer", "input.reasoning", "earlier_error"]


@pytest.mark.parametrize(
    ("text", "fields", "prompt"),
    [
        ("{{ row }}", {"a": "x", "a.b": "y"}, '{"a": "x", "a.b": "y"}'),
        ("{{ a }} {{ a.b }} {{ a['b'] }} {{ row['a.b'] }}", {"a": "x", "a.b": "y"}, "x y y y"),
        ("{{ a.b }}", {"a": {"b": "field"}, "a.b": "column"}, "field"),
        ("{{ a.title() }} {{ a.title }}", {"a": "x", "a.title": "column"}, "X column"),
        ("{{ data.total.net }}", {"data.total": {"net": 5}}, "5"),
        ("{% for a in xs %}{{ a.b }}{% endfor %}", {"xs": [{"b": 1}], "a.b": "column"}, "1"),
        ("{{ a.c }}", {"a": "x", "a.b": "y"}, None),
    ],
)
def test_a_dot_reads_a_column_of_that_name_and_other_templates_keep_their_meaning(text, fields, prompt):
    if prompt is None:
        with pytest.raises(TemplateFailed, match=r"Nor is there a column 'a\.c'"):
            Template(text).render(fields)
    else:
        assert Template(text).render(fields) == prompt


def test_a_json_line_of_results_reads_as_it_did_and_has_its_inputs_columns_too():
    line = {"custom_id": "a", "answer": "A", "response": None, "row_digest": "0", "input": {"answer": "B", "x": 1}}

    assert Template("{{ answer }} {{ input.answer }} {{ x }} {{ input.x }}").render(line) == "A B 1 1"
    assert json.loads(Template("{{ row }}").render(line)) == line | {"response": ""}


@given(st.lists(st.sampled_from(["answer", "Answer", "input.answer", "input_2.answer", "error", "x"]), unique=True))
def test_kept_columns_never_share_a_name_with_each_other_or_with_ours(kept):
    names = apart_from(("answer", "error"), tuple(kept))

    assert len({name.lower() for name in (*names, "answer", "error")}) == len(kept) + 2
    assert not any(name.count("input") > 1 for name in names)
