"""Excel workbooks as people keep them."""

import datetime
import io
import random
import zipfile

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forebay.batch.templates.template import Template
from forebay.errors import InputError
from tests.batches.test_outputs import written
from tests.batches.test_reading import ROWS, read
from tests.batches.test_rows import prompt_of, rows_of
from tests.support.files import limit_lines, table_of

HEADER = ("id", "prompt")


def workbook(change=lambda _: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    change(book)
    book.save(file := io.BytesIO())
    return file.getvalue()


def with_part(content, name, change):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for each in old.namelist():
            new.writestr(each, change(old.read(each)) if each.endswith(name) else old.read(each))
    return file.getvalue()


@pytest.mark.parametrize(
    "sheets",
    [
        {"A": [HEADER, *ROWS]},
        {"A": [["Reviews"], [], HEADER, ROWS[0], [], [" "], HEADER, *ROWS[1:]]},
        {"A": [(None, *row) for row in [HEADER, *ROWS]]},
        {"Notes": [["The column to use is"], ["prompt"]], "Empty": [], "B": [HEADER, *ROWS]},
    ],
)
def test_a_sheet_reads_like_a_clean_csv_whatever_its_name(sheets):
    assert read(workbook(**sheets), "in.xlsx") == read(workbook(**sheets), "in.csv") == ROWS


def test_several_sheets_with_the_columns_need_the_flag_unless_one_is_hidden():
    sheets = {"May": [HEADER, ROWS[0]], "June": [HEADER, ROWS[1]]}
    with pytest.raises(InputError, match=r"'May', 'June'.*--sheet"):
        read(workbook(**sheets))
    with pytest.raises(InputError, match="no sheet 'July'"):
        read(workbook(**sheets), sheet="July")

    assert read(workbook(**sheets), sheet="june") == read(workbook(**sheets), sheet="2") == ROWS[1:2]
    assert read(workbook(lambda book: setattr(book["June"], "sheet_state", "hidden"), **sheets)) == ROWS[:1]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (1234.5, "#,##0.00", "1234.50"),
        (19.9, '"$"0.00_);[Red]("$"0.00)', "19.90"),
        (0.1 + 0.2, "General", "0.3"),
        (1 / 3, "0.00", "0.333333333333333"),
        (7, "00000", "00007"),
        (12345678, "000\\-00\\-0000", "012-34-5678"),
        (0.15, "0%", "15%"),
        (7, '"INV-"0000', "INV-0007"),
        (12, '0\\ "kg"', "12 kg"),
        (datetime.timedelta(hours=30, minutes=5), "[h]:mm", "30:05:00"),
        (4915112345678, "General", "4915112345678"),
        (datetime.date(2024, 3, 4), "mm-dd-yy", "2024-03-04"),
        (datetime.datetime.fromisoformat("2024-03-04T09:30"), "d.m.yy h:mm", "2024-03-04 09:30:00"),
        (False, "General", "FALSE"),
        ("a_x000D_b", "General", "a\rb"),
    ],
)
def test_a_cell_prints_with_the_digits_that_it_shows_and_is_never_rounded(value, number_format, text):
    content = workbook(lambda book: setattr(book["A"]["B2"], "number_format", number_format), A=[HEADER, ("a", value)])

    assert read(content) == [("a", text)]


def test_cells_have_their_types_in_a_template_and_a_merged_one_stands_in_each_of_its_rows():
    rows = [("shop", "price", "returned"), ("North", 19.9, False), (None, "2.5", True), (None, 1, False)]
    content = workbook(lambda book: book["A"].merge_cells("A2:A3"), A=rows)

    made = rows_of(content, "in.xlsx", template=Template("{{ shop }} {{ price * 2 }} {{ 1 if returned else 0 }}"))

    assert list(map(prompt_of, made)) == ["North 39.8 0", "North 5.0 1", " 2 0"]


def test_a_header_may_be_merged_over_two_rows():
    rows = [(*HEADER, "price"), (None, None, "net"), ROWS[0]]

    assert read(workbook(lambda book: book["A"].merge_cells("B1:B2"), A=rows)) == ROWS[:1]


def test_a_cell_with_no_value_fails_its_row():
    formula, error, fine = read(workbook(A=[HEADER, ("a", "=A2&1"), ("b", "#REF!"), ("c", "hi", "#N/A")]))

    assert ("a formula with no value" in formula, "#REF!" in error, fine) == (True, True, ("c", "hi"))


def test_text_is_stored_as_text_and_a_long_one_goes_on_in_further_columns():
    long = "😀\r" * 20_000
    content = written(".xlsx", ["id", "prompt", "n"], [["a", "=1+1", 5], ["b", long, 10**16]])

    _, first, second = openpyxl.load_workbook(io.BytesIO(content)).active.rows

    assert [(cell.value, cell.data_type) for cell in (first[1], first[-1], second[-1])] == [
        ("=1+1", "s"),
        (5, "n"),
        (str(10**16), "s"),
    ]
    assert max(len(cell.value.encode("utf-16-le")) for cell in second) <= 2 * 32_767
    with table_of(content, "a.xlsx") as table:
        assert [record.fields["prompt"] for record in table.records()] == ["=1+1", long]


def test_a_row_past_the_limit_is_refused(monkeypatch):
    limit_lines(monkeypatch, 100_000)
    content = with_part(
        workbook(A=[HEADER, ("a", 12345)]), "sheet1.xml", lambda xml: xml.replace(b"12345", b"1" * 10**6)
    )

    with pytest.raises(InputError, match="larger than 100,000 bytes"):
        read(content)


@settings(max_examples=60)
@given(st.sampled_from(["sheet1.xml", "styles.xml", "workbook.xml", ".rels"]), st.integers())
def test_a_damaged_workbook_gives_rows_or_a_clear_refusal(part, seed):
    def damaged(xml):
        at = random.Random(seed).randrange(len(xml))
        return xml[:at] + b"9" + xml[at + 1 :]

    try:
        rows = read(with_part(workbook(A=[HEADER, *ROWS]), part, damaged), "in.xlsx")
    except InputError as refusal:
        assert "in.xlsx" in str(refusal)  # noqa: PT017
    else:
        assert 0 < len(rows) <= len(ROWS)
