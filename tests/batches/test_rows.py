"""From a record to a request: the two forms of a line, templates, and the flags."""

import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay.batch.rows.options import RowOptions
from forebay.batch.rows.requests import read_rows
from forebay.batch.rows.summary import summarize_input
from forebay.batch.templates.template import Template
from forebay.errors import InputError
from tests.batches.test_reading import as_csv, as_parquet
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


def rows_of(content, name="in.jsonl", **options):
    options = RowOptions(**options)
    with table_of(content, name, required=options.required, optional=options.optional) as table:
        return list(read_rows(table.records(), options, summarize_input(table, options).types))


def row_of(line, text):
    with table_of("\n" * (line - 1) + text, "in.jsonl", format="jsonl") as table:
        (row,) = read_rows(table.records(), RowOptions())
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
        Template.of_prompt(template)


def test_a_template_can_be_a_file_from_windows(tmp_path):
    (tmp_path / "t.j2").write_bytes("Café\r\n{{ a }}\r\n".encode("utf-16"))

    assert Template.of_prompt(str(tmp_path / "t.j2")).render({"a": 1}) == "Café\n1"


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


def test_every_field_of_a_request_in_a_short_row_is_sent():
    tools = [{"type": "function", "function": {"name": "f"}}]
    fields = {"tools": tools, "max_completion_tokens": 9, "chat_template_kwargs": {"enable_thinking": False}, "n": 3}
    more = {"guided_json": {"type": "object"}, "images": ["https://h/a.png"], "extra_body": {"own": 1}, "user": "Ann"}
    row = {"prompt": "hi", "logprobs": True} | fields | more
    cells = {name: value if isinstance(value, str) else json.dumps(value) for name, value in row.items()}
    table = as_csv([(cells | {"logprobs": "TRUE"}).values()], cells)

    for (made,) in (rows_of(json.dumps(row)), rows_of(table, "in.csv")):
        image = {"type": "image_url", "image_url": {"url": "https://h/a.png"}}
        assert made.body == fields | {
            "messages": [{"role": "user", "content": [image, {"type": "text", "text": "hi"}]}],
            "structured_outputs": {"json": {"type": "object"}},
            "logprobs": True,
            "own": 1,
        }


def test_the_system_message_is_a_template_too():
    (row,) = rows_of("prompt,persona,model\nhi,a pirate,T5", "in.csv", system="You are {{ persona }} in a {{ model }}")
    (plain,) = rows_of("prompt\nhi", "in.csv", system='Answer as {"a": {"b": 1}} {#')

    assert row.body == {
        "messages": [{"role": "system", "content": "You are a pirate in a T5"}, {"role": "user", "content": "hi"}]
    }
    assert plain.body["messages"][0]["content"] == 'Answer as {"a": {"b": 1}} {#'
    with pytest.raises(InputError, match="no column 'persona'"):
        rows_of("prompt,a\nhi,b", "in.csv", system="You are {{ persona }}")


@pytest.mark.parametrize(
    "picture",
    ["scans/a 1.PNG", "C:\\a.jpg", "https://h/a.webp?w=1", "data:image/png;base64,AA", "iVBORw0KGgo" + "A" * 40],
)
def test_a_picture_does_not_go_out_as_text_by_accident(picture):
    def row(fields, template=None):
        return rows_of(json.dumps(fields), template=template and Template(template))[0]

    assert "as text" in row({"prompt": picture}).problem[1]
    assert "'photo' holds" in row({"photo": picture}, "Describe {{ photo }}").problem[1]
    assert "as text" in row({"photo": [picture]}, "Describe {{ photo }}").problem[1]
    assert "'images'" in row({"prompt": "Describe", "image": picture}).problem[1]
    assert prompt_of(row({"photo": picture}, "{{ photo | string }}")) == picture
    for template in ("{{ photo | trim }}", "{{ 'See ' ~ photo }}", "{{ photo.strip() }}", "{{ row }}"):
        assert "as text" in row({"photo": picture, "id": 1}, template).problem[1]
    assert prompt_of(row({"photo": picture}, "{{ 'yes' if photo else 'no' }}")) == "yes"
    assert not row({"prompt": "A/B test: which is better, shoe.png or red-shoe.png"}).problem


def test_the_bytes_in_a_dataset_do_not_go_out_as_text():
    table = as_parquet({"raw": [b"\x89PNG\xff"], "image": [{"bytes": b"\x89PNG\xff", "path": None}]})

    for template in ("{{ raw }}", "{{ image }}", "{{ image.bytes }}", "{{ row }}"):
        assert "as text" in rows_of(table, "in.parquet", template=Template(template))[0].problem[1]


NUMBERS = (
    'id,qty,price,rating,returned,zip,code\n1,2,19.90,10,FALSE,01234,7\n2,0,"1,200.5",9,true,99999,A\n3,,NA,1,,0,0'
)


@pytest.mark.parametrize(
    ("template", "prompts"),
    [
        (
            "{% if returned %}RETURNED{% else %}kept{% endif %} {{ price * 2 }} {{ price }}",
            ["kept 39.8 19.90", "RETURNED 2401.0 1,200.5", "'price' holds 'NA', which is no number"],
        ),
        ("{{ rating > 9 }} {{ [rating, id] | max }} {{ rating + id }}", ["true 10 11", "false 9 11", "false 3 4"]),
        ("{{ 'some' if qty else 'none' }} {{ returned is false }}", ["some true", "none false", "none false"]),
        (
            "{{ rating == 10 }} {{ rating == '9' }} {{ id in [1, 3] }}",
            ["true false true", "false true false", "false false true"],
        ),
        (
            "{{ {1: 'a', '2': 'b'}.get(id, 'c') }} {{ '*' * id }} {{ '%.1f' | format(rating) }}",
            ["a * 10.0", "b ** 9.0", "c *** 1.0"],
        ),
        (
            "{{ zip[:2] ~ '-' ~ id }} {{ zip + '!' }} {{ rating | length }}",
            ["01-1 01234! 2", "99-2 99999! 1", "0-3 0! 1"],
        ),
        ("{{ qty | int }}", ["2", "0", "'qty' is empty, which is no number"]),
        ("{{ qty | int(7) }} {{ price | float(0) | round }}", ["2 20.0", "0 1200.0", "7 0"]),
        ("{{ code * 2 }}", ["14", "'code' holds 'A'", "0"]),
        ("{{ zip * 2 }}", ["not all numbers"] * 3),
        ("{{ 1 if zip else 0 }}", ["1", "1", "not all booleans"]),
    ],
)
def test_a_csv_cell_prints_as_written_and_counts_as_its_column_does(template, prompts):
    for row, wanted in zip(rows_of(NUMBERS, "in.csv", template=Template(template)), prompts, strict=True):
        assert wanted in row.problem[1] if row.problem else prompt_of(row) == wanted


def test_a_number_gives_the_same_prompt_from_every_format():
    template = Template("{{ 'RETURNED' if returned else 'kept' }} {{ price * 2 }} {{ price | string | length }}")
    files = {
        "in.jsonl": '{"price": 19.90, "returned": false}',
        "in.csv": "price;returned\n19,90;FALSCH",
        "in.parquet": as_parquet({"price": [Decimal("19.90")], "returned": [False]}),
    }

    assert {prompt_of(rows_of(file, name, template=template)[0]) for name, file in files.items()} == {"kept 39.8 5"}


@pytest.mark.parametrize(
    ("cells", "template", "prompt"),
    [
        ("19.90 EUR\n5 EUR", "{{ a * 2 }}", None),
        ("19.90", "{{ a * 3 }}", "59.7"),
        ("1 234,50 €", "{{ a * 2 }}", "2469.0"),
        ("$5.00", "{{ a == 5 }}", "true"),
        ("10%\n0%", "{{ a > '6%' }} {{ a * 50 }}", "true 5.0"),
        ("12 kg", "{{ a | int(0) }}", None),
        ("F\nT", "{{ 1 if a else 0 }}", "0"),
        ("F\nF\nM", "{{ 1 if a else 0 }}", "1"),
        ("maybe\nyes\nno", "{{ 1 if a else 0 }}", None),
    ],
)
def test_a_cell_that_only_looks_like_a_number_or_a_boolean_gives_no_wrong_prompt(cells, template, prompt):
    row = rows_of(f"a\n{cells}", "in.csv", template=Template(template))[0]

    assert (None if row.problem else prompt_of(row)) == prompt


def test_a_column_that_can_be_read_two_ways_goes_by_the_others_or_fails():
    template = Template("{{ menge * 2 }}")

    assert prompt_of(rows_of("preis;menge\n1.234,50;1.000", "in.csv", template=template)[0]) == "2000"
    assert "one decimal mark" in rows_of("id;menge\n1;1.000", "in.csv", template=template)[0].problem[1]


def test_a_row_that_failed_in_an_earlier_step_is_not_answered_in_the_next():
    output = "review,custom_id,answer,error\nx,a,Fine,\ny,b,,The reply has no text"

    good, bad = rows_of(output, "in.csv", template=Template("Translate: {{ answer }}"))

    assert (prompt_of(good), "The cause: The reply has no text" in bad.problem[1]) == ("Translate: Fine", True)
    assert not rows_of(output, "in.csv", template=Template("{{ review }}"))[1].problem
