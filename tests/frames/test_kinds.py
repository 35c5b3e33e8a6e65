"""Each kind of table comes back as that kind, with its own columns as they were and its answers typed."""

import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Literal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from forebay import errors
from tests.documents.pages import BLUE, RED, page, saved
from tests.support.processes import run as run_program

TYPED = pa.table(
    {
        "text": ["a", "b", "refused"],
        "tags": pa.array([["x", "y"], [], None], pa.list_(pa.string())),
        "about": [{"n": 1, "note": None}, None, {"n": None, "note": "z"}],
        "at": pa.array([1_700_000_000_123_456_789, None, 0], pa.timestamp("ns", "Europe/Oslo")),
        "day": [date(2024, 2, 29), None, date(1900, 1, 1)],
        "took": [timedelta(seconds=1.5), None, timedelta(days=3)],
        "price": pa.array([Decimal("19.90"), None, Decimal("-0.01")], pa.decimal128(10, 2)),
        "small": pa.array([1, None, -128], pa.int8()),
        "share": pa.array([19.99, None, 0.5], pa.float32()),
        "blob": [b"\xff\x00", None, b""],
        "id": [7, 7, None],
    }
)
EVERY_COLUMN = "{{ text }}|{{ tags }}|{{ about.n if about }}|{{ day }}|{{ price }}|{{ small }}|{{ share }}"


class Part(BaseModel):
    name: str
    weight: float


class Verdict(BaseModel):
    correct: bool
    score: int | None
    grade: Literal["a", "b"]
    parts: list[Part]
    due: date
    seen: datetime | None
    never: int | None


GOOD = {"correct": True, "score": 3, "grade": "a", "parts": [{"name": "p", "weight": 1}], "due": "2025-01-02"}
GOOD |= {"seen": "2025-01-02T03:04:05+01:00", "never": None}
ANSWER_TYPES = {
    "answer.correct": pa.bool_(),
    "answer.score": pa.int64(),
    "answer.due": pa.date32(),
    "answer.seen": pa.timestamp("us", "UTC"),
    "answer.never": pa.int64(),
    "prompt_tokens": pa.int64(),
}


def as_dataset(table):
    import datasets

    return datasets.Dataset(table)


KINDS = {
    "arrow": (lambda table: table, lambda table: table),
    "polars": (pl.from_arrow, lambda frame: frame.to_arrow()),
    "pandas": (lambda table: table.to_pandas(types_mapper=pd.ArrowDtype), pa.Table.from_pandas),
    "dataset": (as_dataset, lambda dataset: dataset.with_format("arrow")[:]),
}


@pytest.fixture
def judging(mock):
    mock.reply(GOOD)
    mock.fail(errors.PromptTooLong, when="refused")


@pytest.mark.parametrize("kind", ["arrow", "polars", "pandas", pytest.param("dataset", marks=pytest.mark.slow)])
def test_types_survive_and_answers_have_those_of_the_schema(kind, run, mock, judging):
    make, as_arrow = KINDS[kind]
    table = make(TYPED)

    result = run(table, EVERY_COLUMN, schema=Verdict)

    back = as_arrow(result)
    assert type(result) is type(table)
    assert back.select(TYPED.column_names).equals(as_arrow(table))
    assert as_arrow(table).column_names == TYPED.column_names
    assert {name: back[name].type for name in ANSWER_TYPES} == ANSWER_TYPES
    assert back["answer.parts"].to_pylist() == [[{"name": "p", "weight": 1.0}]] * 2 + [None]
    assert back["answer.seen"][0].as_py() == datetime(2025, 1, 2, 2, 4, 5, tzinfo=UTC)
    assert [bool(error) for error in back["error"].to_pylist()] == [False, False, True]
    assert back["answer"][0].as_py()["grade"] == "a"
    assert sorted(request.prompt for request in mock.sent()) == [
        'a|["x", "y"]|1|2024-02-29|19.90|1|19.99',
        "b|[]|||||",
        "refused|||1900-01-01|-0.01|-128|0.5",
    ]


def test_a_list_of_dicts_keeps_its_very_objects(run, judging):
    rows = [row | {"lock": object()} for row in TYPED.drop_columns("at").to_pylist()] + [{"text": "ragged", 5: "five"}]
    before = [dict(row) for row in rows]

    result = run(rows, "{{ text }}", schema=Verdict)

    assert rows == before
    assert [{key: new[key] for key in old} for old, new in zip(rows, result, strict=True)] == rows
    assert [row["answer.due"] for row in result] == [date(2025, 1, 2)] * 2 + [None, date(2025, 1, 2)]


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(["z", "z", "a"], name="id"),
        pd.date_range("2024-01-01", periods=3, tz="UTC", name="id"),
        pd.MultiIndex.from_tuples([(2, "a"), (1, "b"), (1, "b")], names=["id", None]),
        pd.RangeIndex(30, 0, -10, name="id"),
    ],
)
def test_a_pandas_index_and_numpys_types_survive_and_a_template_can_read_the_index(index, run, mock):
    frame = TYPED.drop_columns("id").to_pandas().assign(kind=pd.Categorical(["u", "v", "u"])).set_axis(index)
    frame[0], frame.attrs["source"] = np.array([1, 2, 3], "uint16"), "mine"

    result = run(frame, "{{ text }} {{ id }} {{ row['0'] * 2 }} {{ tags }}")
    some = run(frame, "{{ text }}", where="kind == 'u'")

    pd.testing.assert_frame_equal(result[frame.columns], frame, check_column_type=False)
    pd.testing.assert_frame_equal(some[frame.columns], frame.iloc[[0, 2]], check_column_type=False, check_freq=False)
    assert result.attrs == frame.attrs
    assert result["answer"].iloc[0].startswith(f'[simulated] a {index.get_level_values(0)[0]} 2 ["x", "y"]')
    assert result["error"].isna().all()


def test_a_parquet_file_comes_back_as_a_new_file_with_its_types_and_its_index(run, judging, tmp_path):
    pq.write_table(TYPED.drop_columns("id"), tmp_path / "typed.parquet")
    frame = pd.DataFrame({"text": ["a", "b"]}, index=pd.Index(["x", "y"], name="key"))
    frame.to_parquet(tmp_path / "indexed.parquet")

    first, second = (run(tmp_path / "typed.parquet", "{{ text }}", schema=Verdict) for _ in range(2))
    indexed = run(str(tmp_path / "indexed.parquet"), "{{ text }}")

    assert [first.name, second.name] == ["typed.answers.parquet", "typed.answers-2.parquet"]
    stored = pq.read_table(tmp_path / "typed.parquet")
    assert pq.read_table(first).select(stored.column_names).equals(stored)
    pd.testing.assert_frame_equal(pd.read_parquet(indexed)[["text"]], frame)
    assert not list(tmp_path.glob("*.journal"))


def test_a_frames_output_file_has_its_types_too(run, tmp_path):
    run(TYPED, "{{ text }}", output=tmp_path / "out.parquet")

    written = pq.read_table(tmp_path / "out.parquet")
    assert written.select(TYPED.column_names).to_pylist() == TYPED.to_pylist()
    assert (written["at"].type, written["small"].type) == (TYPED["at"].type, pa.int8())


@pytest.mark.parametrize("kind", ["arrow", "polars", "pandas"])
def test_samples_are_lists_vectors_are_float32_and_no_rows_give_the_same_columns(kind, run, mock):
    make, as_arrow = KINDS[kind]
    table = make(pa.table({"text": ["a", "b"]}))
    mock.reply({"score": 2}, when=lambda body: "response_format" in body)

    sampled = as_arrow(run(table, "{{ text }}", schema="score:integer", n=3))
    embedded = as_arrow(run(table, "{{ text }}", embed=True, as_="vector"))
    none = as_arrow(run(table, "{{ text }}", schema="score:integer", where="text == 'c'"))

    assert sampled["answer.score"].to_pylist() == [[2, 2, 2]] * 2
    assert (embedded["vector"].type.value_type, len(embedded["vector"][0])) == (pa.float32(), 16)
    assert (len(none), none.column_names, none["answer.score"].type) == (0, sampled.column_names, pa.int64())


def test_answers_that_no_one_type_holds_are_text_and_nothing_is_lost(run, mock):
    schema = {"type": "object", "properties": {"any": {}, "big": {"type": "integer"}, "free": {"type": "object"}}}
    mock.reply({"any": 1, "big": 10**30, "free": {"k": 1}}, when="a")
    mock.reply({"any": "one", "big": 1, "free": {}}, when="b")

    result = run(pl.DataFrame({"text": ["a", "b"]}), "{{ text }}", schema=schema)

    assert result.select("answer.any", "answer.big", "answer.free").rows() == [
        ("1", str(10**30), '{"k": 1}'),
        ("one", "1", "{}"),
    ]


@pytest.mark.slow
def test_a_datasets_images_are_sent_and_stay_images(run, mock):
    import datasets

    from tests.batches.test_pictures import colors_in

    rows = {"photo": [{"bytes": saved(page(color), "PNG"), "path": None} for color in (RED, BLUE, RED)], "n": [0, 1, 2]}
    dataset = datasets.Dataset.from_dict(rows).cast_column("photo", datasets.Image()).select([2, 1, 0])

    result = run(dataset, "Picture {{ n }}", image="photo", where=lambda row: row["photo"].width and row["n"])

    assert (list(result["n"]), result.features["photo"]) == ([2, 1], datasets.Image())
    assert sorted(colors_in(request.body) for request in mock.sent()) == [[BLUE], [RED]]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (pl.LazyFrame({"a": [1]}), "collect"),
        (pd.Series(["a"]), "to_frame"),
        ({"a": [1]}, "put it in a list"),
        (["Name a river."], "For prompts"),
        ([{"a": 1}, "b"], "Row 2 of the list is a str"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "several columns named 'a'"),
        (pd.DataFrame({"b": [1]}), "has no column 'a'. It has 'b'"),
    ],
)
def test_what_is_no_table_is_refused_with_what_to_do(table, message, run):
    with pytest.raises(errors.InputError, match=message):
        run(table, "{{ a }}")


@pytest.mark.slow
def test_it_needs_no_library_but_the_callers_own(mock):
    program = f"""
import sys
sys.modules.update(pandas=None, pyarrow=None, datasets=None, numpy=None)
import polars, forebay
print(forebay.run(polars.DataFrame({{"a": ["hi"]}}), "{{{{ a }}}}", server={mock.url!r}, model="m")["answer"][0])
"""
    status, output = run_program([sys.executable, "-W", "error", "-c", program])

    assert (status, "[simulated] hi" in output) == (0, True), output


def test_views_levels_and_labels_survive(run, tmp_path):
    views = pa.table({"q": pa.array(list("abcd"), pa.string_view())})
    assert run(views, "{{ q }}", where="q != 'b'").select(["q"]) == pa.concat_tables([views[:1], views[2:]])

    levels = pd.DataFrame([["a"]], columns=pd.MultiIndex.from_tuples([("x", "y")]), index=pd.Index([7], name="key"))
    result = run(levels, "{{ x.y }}", output=tmp_path / "out.parquet")
    assert (result["x"]["y"][7], result["answer"].notna().all()) == ("a", True)
    assert pd.read_parquet(tmp_path / "out.parquet")["key"].tolist() == [7]
    assert run(pd.DataFrame([["a"]]), lambda row: row[0])["error"].isna().all()


@pytest.mark.slow
def test_a_dataset_keeps_its_format_and_its_columns_and_a_transform_is_refused(run):
    from datasets import Dataset

    dataset = Dataset.from_dict({"q": ["a"]})
    assert run(dataset.with_format("numpy"), "{{ q }}").format["type"] == "numpy"
    assert run(dataset, "{{ q }}", where="q == 'z'").column_names == run(dataset, "{{ q }}").column_names
    with pytest.raises(errors.InputError, match="has a transform"):
        run(dataset.with_transform(dict), "{{ q }}")
