"""What is written keeps its types, its digits and its columns, and reads back as it was."""

import datetime
import io
import json
import os
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forebay.files.atomic import atomic_write
from forebay.strict_json import ExactNumber
from forebay.tables.writing import write_table
from tests.batches.test_tables import forebay_run  # noqa: F401
from tests.support.files import table_of
from tests.support.processes import FOREBAY, run

texts = st.text(
    st.sampled_from("'=+-@\t\r\n \",5a_x0D") | st.characters(codec="utf-8", exclude_characters="\0\ufeff\x1a")
)


def written(suffix, columns, rows):
    file = io.BytesIO()
    write_table(file, suffix, columns, lambda: iter(rows))
    return file.getvalue()


@pytest.mark.slow
@settings(max_examples=150)
@given(st.sampled_from([".csv", ".tsv", ".xlsx"]), st.lists(st.tuples(texts, texts), min_size=1, max_size=4))
def test_a_table_that_was_written_reads_back_cell_for_cell(suffix, pairs):
    rows = [
        [*pair, "e"] for pair in [*pairs, ("+4915112345", "_x000D_"), ("'-Nx3kQ", "@anna\r\n"), ("error", "answer")]
    ]
    rows.insert(0, ["a", "As CSV:\nsep=;\nquestion,answer\nWhy?,Because", "e"])

    with table_of(written(suffix, ["custom_id", "answer", "error"], rows), f"a{suffix}", ("answer",)) as table:
        assert [[cell or "" for cell in record.fields.values()] for record in table.records()] == rows


def test_the_apostrophe_in_someone_elses_csv_stays():
    with table_of("id,prompt\n1,'=quoted'", "a.csv") as table:
        assert next(table.records()).fields["prompt"] == "'=quoted'"


@pytest.mark.parametrize(
    ("values", "kind", "read"),
    [
        ([["a"], [], None], "list<element: string>", None),
        (
            [[{"a": 1, "b": [0.5]}], [{"a": None, "b": []}]],
            "list<element: struct<a: int64, b: list<element: double>>>",
            None,
        ),
        ([1, ExactNumber("2.5")], "double", None),
        ([ExactNumber("19.90"), ExactNumber("7.25")], "decimal128(38, 2)", [Decimal("19.90"), Decimal("7.25")]),
        ([ExactNumber("12345678901234567.89"), 1], "decimal128(38, 2)", [Decimal("12345678901234567.89"), 1]),
        ([2**64], "decimal128(38, 0)", None),
        ([2**53 + 1, 0.5], "string", [str(2**53 + 1), "0.5"]),
        ([1, "a", [True]], "string", ["1", "a", "[true]"]),
        ([{}], "string", ["{}"]),
    ],
)
def test_a_parquet_column_has_the_type_that_loses_nothing(values, kind, read):
    (column,) = pyarrow.parquet.read_table(io.BytesIO(written(".parquet", ["a"], [[each] for each in values]))).columns

    assert (str(column.type), column.to_pylist()) == (kind, read or values)


@pytest.mark.slow
def test_kept_parquet_columns_keep_their_types_and_a_schemas_list_is_one(forebay_run, forebay_mock, tmp_path):  # noqa: F811
    forebay_mock.reply({"tags": ["a", "b"]})
    columns = {
        "review": pyarrow.array(["a", None, "b"]).dictionary_encode(),
        "at": pyarrow.array([1, None, 2], pyarrow.timestamp("ns", "Europe/Oslo")),
        "day": [datetime.date(2024, 3, 4), None, None],
        "labels": [["x"], None, []],
        "small": pyarrow.array([0.1, None, 1], pyarrow.float32()),
        "raw": [b"\xff", None, b"a"],
        "map": pyarrow.array([[("k", 1)], None, []], pyarrow.map_(pyarrow.string(), pyarrow.int8())),
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "in.parquet")
    flags = ("-o", "out.parquet", "--schema", "tags:list")

    forebay_run(*flags, "--keep-columns", "--limit", "1", source="in.parquet")
    forebay_run(*flags, source="in.parquet")

    before, after = (pyarrow.parquet.read_table(tmp_path / name) for name in ("in.parquet", "out.parquet"))
    assert after.select(list(columns)).equals(before.take([0, 2]))
    assert after["answer.tags"].to_pylist() == [["a", "b"]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("output", ["out.jsonl", "out.json", "out.csv", "out.xlsx"])
def test_kept_columns_keep_their_digits_and_outlast_a_rerun_without_the_flag(forebay_run, tmp_path, output):  # noqa: F811
    row = '{"review": "hi", "version": 1.10, "big": 12345678901234567.89, "phone": "+49 151"}\n'
    (tmp_path / "in.jsonl").write_text(row * 2)

    forebay_run("-o", output, "--keep-columns", "--limit", "1", source="in.jsonl")
    assert forebay_run("-o", output, source="in.jsonl")[0] == 0

    with table_of((tmp_path / output).read_bytes(), output, ("custom_id",)) as table:
        kept = [record.fields.get("input", record.fields) for record in table.records()]
    assert [[str(each[name]) for name in ("version", "big", "phone")] for each in kept] == [
        ["1.10", "12345678901234567.89", "+49 151"]
    ] * 2


@pytest.mark.slow
def test_a_json_output_is_an_array_also_where_it_was_begun_as_lines(forebay_run, forebay_mock, tmp_path):  # noqa: F811
    forebay_run("-o", "out.jsonl", "--limit", "2")
    (tmp_path / "out.jsonl").rename(tmp_path / "out.json")

    assert forebay_run("-o", "out.json")[0] == 0

    assert [each["custom_id"] for each in json.loads((tmp_path / "out.json").read_text())] == ["007", "8", "9"]
    assert len(forebay_mock.requests) == 3


@pytest.mark.parametrize(
    "command",
    [
        ["run", "in.csv", "-o", "mine.json"],
        ["run", "in.csv", "-o", "mine.xlsx"],
        ["replay", "--rate", "100", "--requests", "1", "-o", "mine.json"],
        pytest.param(["replay", "--rate", "100", "--requests", "1", "--plot", "mine.svg"], marks=pytest.mark.slow),
        ["evaluate", "in.csv", "--truth", "in.csv", "--report", "mine.html"],
    ],
    ids=" ".join,
)
def test_no_command_overwrites_a_file_that_is_not_its_own(forebay_mock, tmp_path, command):
    (tmp_path / "in.csv").write_text("prompt\nhi")
    (mine := tmp_path / command[-1]).write_text("mine")

    status, said = run([*FOREBAY, *command], cwd=tmp_path)

    assert (status, mine.read_text(), f"{mine.name} exists" in said, forebay_mock.requests) == (2, "mine", True, [])


def test_a_rename_is_followed_by_a_sync_of_its_folder(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, (tmp_path / "a").exists())))

    with atomic_write(tmp_path / "a") as file:
        file.write(b"a")

    assert synced == [((tmp_path / "a").stat().st_ino, False), (tmp_path.stat().st_ino, True)]
