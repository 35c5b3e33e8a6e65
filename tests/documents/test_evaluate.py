import base64
import datetime
import io
import json
import os
import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from forebay.errors import InputError
from forebay.evaluation.comparing import Conventions
from forebay.evaluation.inputs import ExtractedRun, Known, Truth, read_truth
from forebay.evaluation.scores import score
from tests.batches.test_workbooks import workbook
from tests.documents.pages import BLUE, RED, corners, page, saved
from tests.support.processes import FOREBAY, run

UNSAID = Conventions()


def scored(known, got, conventions=UNSAID, delimiter=None):
    """The figures for one document for each pair of values."""
    records = {str(number): {"data": data} for number, data in enumerate(got)}
    truth = Truth({str(number): Known(data) for number, data in enumerate(known)}, delimiter)
    return score(ExtractedRun("run", records), truth, conventions).figures()


def is_right(known, got, conventions=UNSAID):
    return scored([{"x": known}], [{"x": got}], conventions)["right"] == 1


@pytest.mark.parametrize(
    "spellings",
    [
        ["2024-03-14", "14/03/2024", "3/14/24", "14.3.2024", "March 14th, 2024", "Thu, 14-Mar-2024", "14. März 2024"],
        ["2024-03-04", "2024/3/4", "4 de marzo de 2024", "2024-03-04T00:00:00", "2024年3月4日", "20240304"],
        ["2024-02-14", "2/14/2024 0:00", "2/14/2024 12:00:00 AM", "Mittwoch, 14. Februar 2024", "14 fevrier 2024"],
        [59.97000000000001, "$59.97 CAD", "CA$59.97"],
        [125, "125,00 kr.", "SEK 125"],
        [1234.5, "1234.50", "$1,234.50", "1.234,50", "USD 1\u202f234,5", "1'234.50", "+1234.5"],
        [-5, -5.0, "(5.00)", "5,00-", "\u22125", "-€5", "€-5"],
        [123456, "1,23,456.00", "123.456,-"],
        [0.5, ".50", "0,5"],
        ["Café Ltd", " CAFE\u0301  ltd\n"],
        [True, "true", "Yes", "WAHR", 1],
        ["2024-03-04", "45355", 45355, "04.03.2024"],
        ["4 March 2024", "2024-03-04"],
        ["$1,234.50", 1234.5, "1.234,5"],
    ],
)
def test_spellings_of_one_value_are_the_same(spellings):
    extracted, *known = spellings

    assert [each for each in known if not is_right(each, extracted)] == []


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("2024-03-04", "2024-04-03"),
        ("2024-03-04 10:00", "2024-03-04 11:00"),
        ("1,234", "1.234"),
        ("12,50", 1250),
        ("$5", "5 €"),
        ("007", "7"),
        ("2024.10", "2024.1"),
        ("1-2-24", "01/02/24"),
        ("20240304", "45355"),
        ("yes", "true"),
        ("INV 123", 123),
        ("5", -5),
        ("9" * 20, int("9" * 19 + "8")),
        (True, 1),
        ("$", 0),
    ],
)
def test_values_that_only_look_alike_differ(one, other):
    assert not is_right(one, other)


@pytest.mark.parametrize(
    ("known", "got", "name"), [("03/04/2024", "2024-04-03", "day_first"), ("1.234", 1234, "decimal_comma")]
)
def test_a_value_that_nothing_settles_is_refused_with_the_flag_that_would(known, got, name):
    with pytest.raises(InputError, match=f"--{name.replace('_', '-')}"):
        is_right(known, got)

    assert [is_right(known, got, Conventions(**{name: way})) for way in (True, False)] == [True, False]


def test_a_column_is_settled_by_its_own_rows_and_then_by_the_other_columns():
    known = [{"a": "03/04/2024", "b": "03/04/2024"}, {"a": "25/11/2024", "b": "11/25/2024"}]
    got = [{"a": "2024-04-03", "b": "2024-03-04"}, {"a": "2024-11-25", "b": "2024-11-25"}]

    assert scored(known, got)["right"] == 4
    assert scored([{"a": "1.234", "b": "7,25"}], [{"a": 1234, "b": 7.25}])["right"] == 2
    with pytest.raises(InputError, match="two ways"):
        scored([{"a": "03/04/2024"}, {"a": "25/11/2024"}, {"a": "11/25/2024"}], got[:1] * 3)


def test_a_list_may_be_typed_into_a_cell():
    known = [{"tags": cell} for cell in ("a, b", "b; a", "a\nb", "Acme, Inc")]

    assert scored(known, [{"tags": ["a", "b"]}] * 3 + [{"tags": ["Acme, Inc"]}])["fields"]["tags[]"]["right"] == 7


def test_an_id_that_starts_like_a_currency_makes_no_amounts_of_its_column():
    assert scored([{"id": "2024.1"}, {"id": "100"}], [{"id": "2024.10"}, {"id": "RS100"}])["right"] == 0


def test_known_values_that_cannot_be_matched_are_named():
    with pytest.raises(InputError, match="lost its digits"):
        is_right("1.23457E+15", "1234567890123456")

    first, second = scored([{"total": "about 5", "code": "7.5"}], [{"total": 5, "code": "7.50"}])["remarks"]
    assert "'about 5', is no number" in first
    assert "text in its schema" in second


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.text("0123456789.,-/$( )²"),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=10,
)


def figures(expected, got):
    return scored([expected], [got], Conventions(True, True))


@given(values, values)
def test_any_record_is_right_against_itself_and_within_bounds_against_any_other(expected, got):
    same, other = figures({"x": expected}, {"x": expected}), figures({"x": expected}, {"x": got})

    assert same["right"] == same["expected"] == same["extracted"]
    assert other["right"] <= min(other["expected"], other["extracted"])
    assert other["expected"] == same["expected"]


def test_items_are_paired_by_what_they_hold():
    def lines(*pairs):
        return {"lines": [{"name": name, "price": price} for name, price in pairs]}

    found = figures(lines(("a", 1), ("b", 2), ("c", 3)), lines(("c", 3.0), ("b", 9), ("x", 8), ("y", 7)))

    assert [(field["right"], field["expected"], field["extracted"]) for field in found["fields"].values()] == [
        (2, 3, 4),
        (1, 3, 4),
    ]


@pytest.fixture
def evaluate(tmp_path):
    def record(file, data, **more):
        common = {"folder": str(tmp_path), "started_at": 100, "ended_at": 130, "error": None}
        return json.dumps({"file": file, "data": data} | common | more) + "\n"

    (tmp_path / "a.pdf").write_bytes(saved(page(RED), "PDF", page(BLUE)))
    (tmp_path / "truth.csv").write_text(
        "File;Total;date\r\n.\\a.pdf;1.234,50;14.03.2024\r\nb.png;2;\r\nc.png;3;\r\nTotal;9;\r\n", "utf-16"
    )
    (tmp_path / "one.jsonl").write_text(
        record("a.pdf", {"total": "<script>", "date": "2024-03-14"}, found_on={"total": [2]})
        + record("b.png", {"total": 2, "date": "2020-01-01"}, started_at=500, ended_at=530)
        + record("c.png", None, error={"message": "it is encrypted"})
    )
    (tmp_path / "two.jsonl").write_text(record("a.pdf", {"total": 1234.5, "date": "2024-03-14"}) + record("z.png", {}))
    return lambda *flags: run([*FOREBAY, "evaluate", "--truth", "truth.csv", *flags], cwd=tmp_path)


def test_a_run_is_scored_by_field(evaluate):
    status, said = evaluate("one.jsonl", "--json")

    (found,) = json.loads(said)["runs"]
    shares = {
        name: [field[share] for share in ("precision", "recall", "f1")] for name, field in found["fields"].items()
    }
    assert (status, shares) == (0, {"Total": [1 / 2, 1 / 3, 2 / 5], "date": [1 / 2, 1, 2 / 3]})
    assert (found["accuracy"], found["failed"], found["all_right"], found["documents_a_minute"]) == (2 / 5, 1, 0, 2)


def test_two_runs_are_compared_and_the_report_shows_the_page_of_each_wrong_field(evaluate, tmp_path):
    _, said = evaluate("one.jsonl", "two.jsonl", "--report", "report.html")

    assert re.search(r"1: one.jsonl +3 +0 +1 +40.0% .* 2.0\n2: two.jsonl +3 +1 +2 +50.0% .* 4.0\n", said)
    assert "two.jsonl has no record of 2 documents" in said
    assert "two.jsonl has 1 document with no known values" in said
    report = (tmp_path / "report.html").read_text()
    first, _, last = report.split("<h3>")[1:]
    shown = Image.open(io.BytesIO(base64.b64decode(re.search('base64,([^"]*)', first)[1])))
    assert (first[:13], corners(shown)[0]) == ("a.pdf, page 2", BLUE)
    assert ("&lt;script&gt;" in first, "<script" in report) == (True, False)
    assert "it is encrypted" in last
    assert "pass --folder" in last


def test_a_corrected_output_table_serves_as_the_truth(evaluate, tmp_path):
    (tmp_path / "truth.csv").write_text('file,type,data.total,data.tags,error\nb.png,,\'+2,"[""x""]",\n')

    found = json.loads(evaluate("one.jsonl", "--json")[1].splitlines()[0])["runs"][0]

    assert {name: field["recall"] for name, field in found["fields"].items()} == {"total": 1, "tags[]": 0}


@pytest.mark.parametrize(
    ("truth", "flags", "message"),
    [
        ("file,total\nx.png,1", ["one.jsonl"], "no file in common"),
        ("file,total\na.pdf,1\na.pdf,2", ["one.jsonl"], "line 3: 'a.pdf' is already on line 2"),
        ("name,total\na.pdf,1", ["one.jsonl"], "no column 'file'"),
        ("file,total\na.pdf,1,2", ["one.jsonl"], "line 2: has 3 cells"),
        ("file,total\na.pdf,1", ["truth.csv"], "scored from its journal"),
        ("file,total\na.pdf,1", ["one.jsonl", "--report", "two.jsonl"], "is no earlier report"),
    ],
)
def test_input_that_would_give_a_misleading_score_is_refused(evaluate, tmp_path, truth, flags, message):
    (tmp_path / "truth.csv").write_text(truth)

    status, said = evaluate(*flags)

    assert status == 2
    assert message in said


@pytest.mark.parametrize(
    ("truth", "right"),
    [("file,type,total,tax\na.pdf,bill,1,2", 3), ("file,page,data.total,data.tax\na.pdf,1,1,\na.pdf,2,,2", 2)],
)
def test_pages_that_were_kept_apart_are_scored_against_either_form_of_truth(evaluate, tmp_path, truth, right):
    pages = [{"total": 1, "tax": None}, {"total": None, "tax": 2}]
    (tmp_path / "one.jsonl").write_text(
        json.dumps({"file": "a.pdf", "type": "bill", "data": pages, "keeps_pages": True})
    )
    (tmp_path / "truth.csv").write_text(truth)

    (found,) = json.loads(evaluate("one.jsonl", "--json")[1])["runs"]

    assert (found["accuracy"], found["right"]) == (1, right)


@pytest.mark.parametrize(
    ("truth", "right"),
    [
        ("file,invoice_number\na.pdf,2024.10", {"invoice_number": 0}),
        (
            'file,total,invoice_date\na.pdf,"1,234",03/04/2024\nb.pdf,5,11/25/2024\nc.pdf,"1,234.50",01/02/2024',
            {"total": 2, "invoice_date": 2},
        ),
        ("file,invoice_date\na.pdf,45385\nb.pdf,45621\nc.pdf,45293", {"invoice_date": 3}),
        (
            workbook(A=[("file", "total", "invoice_date"), ("a.pdf", 1.234, datetime.date(2024, 4, 3))]),
            {"total": 1, "invoice_date": 1},
        ),
    ],
    ids=["an identifier", "American", "day numbers", "a workbook"],
)
def test_values_are_scored_by_their_types_and_their_columns_conventions(tmp_path, truth, right):
    found = {
        "a.pdf": ("2024.1", 1.234, "2024-04-03"),
        "b.pdf": ("1234", 5, "2024-11-25"),
        "c.pdf": ("1-2-24", 1234.5, "2024-01-02"),
    }
    names = ("invoice_number", "total", "invoice_date")
    records = {name: {"data": dict(zip(names, values, strict=True))} for name, values in found.items()}
    (path := tmp_path / "truth").write_bytes(truth.encode() if isinstance(truth, str) else truth)

    fields = score(ExtractedRun("run", records), read_truth(path), UNSAID).figures()["fields"]

    assert {name: field["right"] for name, field in fields.items()} == right


def test_a_closed_pipe_does_not_cost_the_report(evaluate, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)

    with os.fdopen(writer) as closed:
        command = [*FOREBAY, "evaluate", "two.jsonl", "--truth", "truth.csv", "--report", "r.html"]
        subprocess.run(command, cwd=tmp_path, stdout=closed, check=False)

    assert "</html>" in (tmp_path / "r.html").read_text()
    assert evaluate("two.jsonl", "--report", "r.html")[0] == 0
