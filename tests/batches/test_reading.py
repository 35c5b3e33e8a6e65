import gzip
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay import text_file
from forebay.batches.rows import BadRow, Row, parse_row, read_rows
from forebay.errors import InputError
from forebay.text_file import TextFile

CLEAN = '{"id": "a", "prompt": "café “x”"}\n\n{"id": 7, "prompt": "two"}\n'

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
FIELDS = st.sampled_from(
    ["id", "custom_id", "prompt", "messages", "input", "url", "method", "model", "system", "stream"]
)
bodies = st.dictionaries(FIELDS, json_values)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("inputs") / "in.jsonl"

    def save(content):
        path.write_bytes(content)
        return TextFile(path)

    return save


@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")),
        *(CLEAN.replace("\n", ending).encode() for ending in ("\r\n", "\r", " \t\n")),
        CLEAN.replace('{"id": 7', '\ufeff{"id": 7').encode(),
        CLEAN.rstrip().encode(),
        CLEAN.encode() + b"\n\n\x1a",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved, content):
    file = saved(CLEAN.encode())
    expected = file.survey(), list(read_rows(file.lines()))

    file = saved(content)

    assert (file.survey(), list(read_rows(file.lines()))) == expected
    assert [(row.line, row.custom_id) for row in expected[1]] == [(1, "a"), (3, "7")]


@given(st.lists(st.text(min_size=1).filter(str.strip), min_size=1, max_size=5), st.booleans())
def test_any_prompt_arrives_as_it_was_written(saved, prompts, ensure_ascii):
    content = "".join(json.dumps({"prompt": prompt}, ensure_ascii=ensure_ascii) + "\n" for prompt in prompts)

    rows = read_rows(saved(content.encode()).lines())

    assert [row.body["messages"][0]["content"] for row in rows] == prompts


@given(st.binary(max_size=200))
def test_any_bytes_give_one_row_for_each_line_or_a_clear_refusal(saved, content):
    try:
        file = saved(content)
        total, _ = file.survey()
    except InputError:
        return
    assert len(list(read_rows(file.lines()))) == total


@given(bodies | st.builds(lambda record, body: record | {"body": body}, bodies, bodies | json_values))
def test_any_record_is_a_request_that_can_be_sent_or_a_failure_that_names_its_line(record):
    row = parse_row(12, json.dumps(record))

    if isinstance(row, Row):
        assert json.loads(json.dumps(row.body, allow_nan=False)) == row.body
    else:
        assert row.message.startswith("line 12: ")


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
    row = parse_row(1, line)

    assert (row.custom_id, row.route.name) == ("a", route)
    assert "label" not in row.body


@pytest.mark.parametrize(
    ("written", "kept"), [('"007"', "007"), ("0", "0"), ("1.10", "1.10"), ("9" * 30, "9" * 30), ("null", "line-4")]
)
def test_ids_stay_as_they_were_written(written, kept):
    assert parse_row(4, f'{{"id": {written}, "prompt": "x"}}').custom_id == kept


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ('{"id": "a", "prompt": ', "not valid JSON"),
        ('["a"]', "not a JSON object"),
        ('{"id": "a"}', "neither 'prompt' nor 'body'"),
        ('{"prompt": " "}', "is empty"),
        ('{"prompt": 3}', "has to be text"),
        ('{"prompt": "x", "temperature": NaN}', "NaN"),
        ('{"prompt": "x", "seed": ' + "1" * 5000 + "}", "too many digits"),
        ('{"prompt": "é\udcff"}', "not UTF-8"),
        ('{"body": {"prompt": "x", "a": {"__type__": "x", "__value__": 1}}}', "Celery reserves"),
        ('{"body": {"messages": []}}', "'messages'"),
        ('{"body": {"prompt": "x", "stream": true}}', "cannot be streamed"),
        ('{"url": "/v1/images", "body": {}}', "'url' has to be one of"),
        ('{"method": "GET", "body": {}}', "has to be POST"),
        ('{"body": {"prompt": ' + "[" * 200 + "]" * 200 + "}}", "nested"),
        ("[" * 100_000, "nested"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_line_says_what_is_wrong(line, reason):
    row = parse_row(9, line)

    assert isinstance(row, BadRow)
    assert row.message.startswith("line 9: ")
    assert reason in row.message


def test_a_repeated_id_names_both_lines():
    first, second = read_rows([(1, '{"id": 1, "prompt": "x"}'), (5, '{"id": "1", "prompt": "y"}')])

    assert isinstance(first, Row)
    assert second.message == "line 5: the id '1' is already used on line 1"


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (gzip.compress(b"{}", mtime=0), "gzip"),
        (b'[\n {"prompt": "x"}\n]', "JSON array"),
        (b"{}\n" + b"x" * 101, "line 2: longer than 100 characters"),
    ],
)
def test_a_file_that_is_not_json_lines_is_refused_whole(saved, monkeypatch, content, reason):
    monkeypatch.setattr(text_file, "LONGEST_LINE", 100)

    with pytest.raises(InputError, match=reason):
        saved(content).survey()


def test_a_file_that_changes_during_the_run_stops_it(saved):
    file = saved(CLEAN.encode())
    reading = file.lines()
    next(reading)
    os.truncate(file.path, 3)

    with pytest.raises(InputError, match="changed while"):
        next(reading)
