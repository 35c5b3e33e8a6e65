"""From a record to a request: the two forms of a line, templates, and the flags."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay.errors import InputError
from forebay.prompts.recipe import Recipe
from forebay.prompts.rows import read_rows
from forebay.prompts.survey import survey
from forebay.prompts.templates import Template
from tests.support.files import table_of

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
FIELDS = st.sampled_from(
    ["id", "custom_id", "prompt", "messages", "input", "url", "method", "model", "system", "stream"]
)
bodies = st.dictionaries(FIELDS, json_values)


def rows_of(content, name="in.jsonl", **recipe):
    recipe = Recipe(**recipe)
    with table_of(content, name, required=recipe.required, optional=recipe.optional) as table:
        survey(table, recipe)
        return list(read_rows(table.records(), recipe))


def row_of(line, text):
    with table_of("\n" * (line - 1) + text, "in.jsonl", format="jsonl") as table:
        (row,) = read_rows(table.records(), Recipe())
    return row


def prompt_of(row):
    assert row.problem is None
    return row.body["messages"][-1]["content"]


@given(bodies | st.builds(lambda record, body: record | {"body": body}, bodies, bodies | json_values))
def test_any_record_is_a_request_that_can_be_sent_or_a_failure_that_names_its_line(record):
    row = row_of(12, json.dumps(record))

    if not row.problem:
        assert json.loads(json.dumps(row.body, allow_nan=False)) == row.body
    else:
        assert row.problem[1].startswith("line 12: ")


@pytest.mark.parametrize(
    ("line", "route"),
    [
        ('{"custom_id": "a", "body": {"messages": [{"role": "user", "content": null}]}}', "chat"),
        ('{"custom_id": "a", "body": {"prompt": "x"}}', "complete"),
        ('{"custom_id": "a", "body": {"input": ["x"]}}', "embed"),
        ('{"custom_id": "a", "method": "post", "url": "/v1/embeddings", "body": {"input": "x"}}', "embed"),
        ('{" ID": "a", "Prompt": "x", "label": "not sent", "body": "nor this"}', "chat"),
    ],
)
def test_method_and_url_may_be_left_out(line, route):
    row = row_of(1, line)

    assert (row.custom_id, row.route.name) == ("a", route)
    assert "label" not in row.body


@pytest.mark.parametrize(
    ("written", "kept"), [('"007"', "007"), ("0", "0"), ("1.10", "1.10"), ("9" * 30, "9" * 30), ("null", "line-4")]
)
def test_ids_stay_as_they_were_written(written, kept):
    assert row_of(4, f'{{"id": {written}, "prompt": "x"}}').custom_id == kept


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"id": "a", "prompt": ', "not valid JSON"),
        ('["a"]', "not a JSON object"),
        ('{"id": "a"}', "neither 'prompt' nor 'body'"),
        ('{"prompt": " "}', "is empty"),
        ('{"prompt": 3}', "has to be text"),
        ('{"prompt": "x", "temperature": Infinity}', "infinite"),
        ('{"prompt": "x", "seed": ' + "1" * 5000 + "}", "too many digits"),
        ('{"prompt": "é\udcff"}', "not UTF-8"),
        ('{"body": {"prompt": "x", "a": {"__type__": "x", "__value__": 1}}}', "Celery reserves"),
        ('{"body": {"messages": []}}', "'messages'"),
        ('{"body": {"prompt": "x", "stream": true}}', "cannot be streamed"),
        ('{"url": "/v1/images", "body": {}}', "'url' has to be one of"),
        ('{"method": "GET", "body": {}}', "has to be POST"),
        ('{"prompt": "x", "seed": "soon"}', "'seed' has to be a number"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_line_says_what_is_wrong(line, reason):
    row = row_of(9, line)

    assert row.problem[1].startswith("line 9: ")
    assert reason in row.problem[1]


def test_a_repeated_id_names_both_lines():
    first, second = rows_of('{"id": 1, "prompt": "x"}\n\n{"id": "1", "prompt": "y"}')

    assert first.problem is None
    assert second.problem == ("duplicate_custom_id", "line 3: the id '1' is already used on line 1")
    assert "line 4: the id 'a' is already used on line 2" in rows_of('id,prompt\na,"x\ny"\na,z', "in.csv")[1].problem[1]


def test_ids_in_a_table_stay_text():
    rows = rows_of(f"SKU,prompt\n007,x\n7,x\n1.10,x\n{'9' * 30},x\n1e5,x\n,x", "in.csv", id_column="sku")

    assert [row.custom_id for row in rows] == ["007", "7", "1.10", "9" * 30, "1e5", "row-6"]


def test_content_that_is_null_or_parts_is_sent_as_it_is():
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]},
        {"role": "user", "content": [{"type": "text", "text": "a\u2028b"}]},
    ]

    (row,) = rows_of(json.dumps({"custom_id": "a", "body": {"messages": messages}}, ensure_ascii=False), system="s")

    assert row.body == {"messages": [{"role": "system", "content": "s"}, *messages]}


def test_a_rows_own_settings_win_over_the_flags_and_an_empty_cell_does_not():
    flags = {"system": "Be brief.", "model": "m", "sampling": {"max_tokens": 9, "temperature": 1}}

    own, blank = rows_of("prompt;System;max_tokens;temperature\na;Rhyme.;5.0;0,5\nb;;;", "in.csv", **flags)

    assert json.dumps([own.body["max_tokens"], own.body["temperature"]]) == "[5, 0.5]"
    assert [message["content"] for message in own.body["messages"]] == ["Rhyme.", "a"]
    assert (blank.body["max_tokens"], blank.body["model"], blank.body["messages"][0]["content"]) == (
        9,
        "m",
        "Be brief.",
    )


def test_with_a_template_the_columns_are_only_data():
    (row,) = rows_of("model,temperature,body\nGolf,hot,estate", "in.csv", template=Template("{{ model }} {{ body }}"))

    assert row.body == {"messages": [{"role": "user", "content": "Golf estate"}]}


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        ("{{ customer_name }}", "Åsa & <b>"),
        ('{{ row["Customer Name"] }} {{ row.RANGE }} {{ Range }}', "Åsa & <b> 1.10 1.10"),
        ("[{{ none_given }}]{{ absent | default('-') }}{% if gone is defined %}{{ gone }}{% endif %}", "[]-"),
        ("{{ order.items }} {{ order | tojson }}", '["é"] {"items": ["é"]}'),
        ("{% for name, value in row.items() %}{{ name[0] }}{% endfor %}", "Crnoc"),
        ("{{ cell }}", "{{ 7 * 7 }} {% raise %}"),
    ],
)
def test_a_template_takes_any_column_and_never_runs_a_cell(template, prompt):
    line = (
        '{"Customer Name": "Åsa & <b>", "range": 1.10, "none_given": null, "order": {"items": ["é"]}, '
        '"cell": "{{ 7 * 7 }} {% raise %}"}'
    )

    assert prompt_of(*rows_of(line, template=Template(template))) == prompt


@pytest.mark.parametrize(
    "template", ["{{ a.__class__.__mro__ }}", "{{ a.append(1) }}", "{{ a[0] / 0 }}", "{% include a[0] ~ '' %}"]
)
def test_a_template_that_fails_or_leaves_its_sandbox_fails_its_row(template):
    (row,) = rows_of('{"a": [1]}', template=Template(template))

    assert row.problem[0] == "template_failed"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("Sum up {review}", "is no file, and names no column"),
        ("a\n{{ review }", "line 2"),
        ("{{ Customer Name }}", r"row\["),
        ("{{ review | shout }}", "No filter named 'shout'"),
    ],
)
def test_a_bad_template_says_where(template, message):
    with pytest.raises(InputError, match=message):
        Template(template)


def test_a_template_can_be_a_file_from_windows(tmp_path):
    (tmp_path / "t.j2").write_bytes("Café\r\n{{ a }}\r\n".encode("utf-16"))

    assert Template(str(tmp_path / "t.j2")).render({"a": 1}) == "Café\n1"


@pytest.mark.parametrize(("name", "content"), [("in.csv", "id,text\n1,x"), ("in.jsonl", '{"id": 1, "text": "x"}')])
def test_a_missing_column_refuses_the_file_and_lists_those_that_it_has(name, content):
    with pytest.raises(InputError, match=r"no column 'prompt'. It has 'id', 'text'. .*--template"):
        rows_of(content, name)
    with pytest.raises(InputError, match="no column 'review'"):
        rows_of(content, name, template=Template("{{ text }} {{ review }}"))
    with pytest.raises(InputError, match="no column 'sku'"):
        rows_of(content, name, template=Template("{{ text }}"), id_column="sku")


def test_a_row_that_lacks_a_column_which_others_have_fails_alone():
    first, second = rows_of('{"a": 1, "b": 2}\n{"a": 1}', template=Template("{{ a }}{{ b }}"))

    assert (prompt_of(first), second.problem[1]) == ("12", "line 2: has no 'b'")


@pytest.mark.parametrize(
    ("content", "template", "prompts"),
    [
        ("name,land\nA,IT\nB,ID", "{{ row }}", ['{"name": "A", "land": "IT"}', '{"name": "B", "land": "ID"}']),
        ("word\napple\nword", "{{ word }}", ["apple", "word"]),
        ("type,text\ntext,hello", "{{ text }}", ["hello"]),
        ("row,Seat No\nA,5", '{{ row["Seat No"] }}{{ row.row }}', ["5A"]),
    ],
)
def test_values_and_columns_may_share_names(content, template, prompts):
    assert list(map(prompt_of, rows_of(content, "in.csv", template=Template(template)))) == prompts
