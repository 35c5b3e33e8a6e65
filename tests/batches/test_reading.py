"""Files as people save them."""

import csv
import datetime
import decimal
import gzip
import io
import json
import os
import random

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forebay.batch.rows.options import RowOptions
from forebay.batch.rows.requests import read_rows
from forebay.batch.rows.summary import summarize_input
from forebay.errors import InputError
from forebay.files.text import TextFile
from forebay.tables import json_records
from forebay.tables.records import value_of
from tests.support.files import limit_lines, table_of

ROWS = [("007", "café, “x”; y"), ("a", 'two\n\nlines "q"'), ("9" * 25, " =1+1\tz ")]
OBJECTS = [{"id": name, "prompt": prompt} for name, prompt in ROWS]


def as_csv(rows=ROWS, header=("id", "prompt"), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return text.getvalue()


def as_parquet(columns):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), file)
    return file.getvalue()


def as_lines(objects=OBJECTS):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in objects)


def read(content, name="in.csv", **layout):
    """Each row's id and prompt, or why it fails."""
    with table_of(content, name, **layout) as table:
        count = summarize_input(table, RowOptions()).count
        rows = list(read_rows(table.records(), RowOptions()))
    assert len(rows) == count
    return [row.problem[1] if row.problem else (row.custom_id, row.body["messages"][0]["content"]) for row in rows]


LAYOUTS = {
    "in.csv": as_csv(),
    "semicolons.csv": as_csv(delimiter=";"),
    "tabs.csv": as_csv(delimiter="\t"),
    "in.tsv": as_csv(delimiter="\t"),
    "unicode-text.txt": as_csv(delimiter="\t"),
    "no-ending": as_csv(delimiter="|"),
    "quoted.CSV": as_csv(quoting=csv.QUOTE_ALL),
    "sep.csv": "sep=;\n" + as_csv(delimiter=";"),
    "odd-sep.csv": '"sep=~"\n' + as_csv(delimiter="~"),
    "title.csv": "Reviews, by month; 2025\n,\n" + as_csv(),
    "title-like-a-header.csv": "Prompt,\n" + as_csv(),
    "titles.csv": "Prompt,\nExported today,\n,\n" + as_csv(),
    "joined-with-others.csv": as_csv([("en", *ROWS[0])], ("lang", "id", "prompt"))
    + as_csv([(*row, 1) for row in ROWS[1:]], ("id", "prompt", "n")),
    "title-with-a-quote.csv": '"Reviews\n' + as_csv(),
    "fenced.csv": f"```csv\n{as_csv()}```\n",
    "case.csv": as_csv(header=(" ID ", " Prompt  ")),
    "broken-name.csv": as_csv([(*row, "") for row in ROWS], ("id", "prompt", "Other\nname")),
    "padded.csv": as_csv([(*row, "", "") for row in ROWS], ("id", "prompt", "", "")),
    "empty-rows.csv": "\n" + as_csv([(), ROWS[0], ("", " "), *ROWS[1:], ("", "")]) + "\n\n",
    "joined.csv": as_csv(ROWS[:1]) + "\ufeff" + as_csv(ROWS[1:]),
    "joined-plainly.csv": "Title\n" + as_csv(ROWS[:1]) + "Title\n" + as_csv(ROWS[1:]),
    "joined-in-another-order.csv": as_csv(ROWS[:1])
    + as_csv([row[::-1] for row in ROWS[1:]], ("Prompt", "id"), delimiter=";"),
    "in.jsonl": as_lines(),
    "lines.txt": as_lines(),
    "joined.jsonl": as_lines(OBJECTS[:1]) + " \n\ufeff" + as_lines(OBJECTS[1:]),
    "joined-in-a-line.jsonl": as_lines(OBJECTS[:1]).strip() + "\ufeff" + as_lines(OBJECTS[1:]),
    "capitals.jsonl": as_lines().replace('"id"', '"ID "').replace('"prompt"', '"Prompt"'),
    "in.json": json.dumps(OBJECTS, ensure_ascii=False),
    "pretty-array": json.dumps(OBJECTS, indent=2),
    "joined.json": json.dumps(OBJECTS[:1]) + "\n\ufeff" + json.dumps(OBJECTS[1:]),
    "pretty-objects.jsonl": "\n".join(json.dumps(each, indent=1) for each in OBJECTS),
}
SAVINGS = {
    **{name: lambda text, name=name: text.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")},
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no last break": lambda text: text.rstrip("\n").encode(),
    "ctrl-z": lambda text: text.encode() + b"\n\x1a",
    "gzip": lambda text: gzip.compress(text[:20].encode()) + gzip.compress(text[20:].encode()),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_file_as_people_save_it_reads_like_a_clean_one(name):
    for saving, save in SAVINGS.items():
        assert read(save(LAYOUTS[name]), name + ".gz" * (saving == "gzip")) == ROWS, saving


@pytest.mark.parametrize("name", ["in.csv", "in.jsonl", "in.json"])
def test_saving_a_file_another_way_does_not_stop_a_resume(name):
    digests = set()
    for save in SAVINGS.values():
        with table_of(save(LAYOUTS[name]), name) as table:
            digests.add(summarize_input(table, RowOptions()).digest)

    assert len(digests) == 1


@pytest.mark.parametrize(
    "prompt", [f"{'x, ' * 33}\n" * 10_500, "a\u2028b\u2029c\x85d\x0ce"], ids=["a megabyte", "U+2028"]
)
def test_a_cell_arrives_whole(prompt):
    objects = [{"id": "a", "prompt": prompt}]

    assert read(as_csv([("a", prompt)])) == read(as_lines(objects), "in.jsonl") == [("a", prompt)]
    assert read(json.dumps(objects, ensure_ascii=False), "in.json") == [("a", prompt)]


@pytest.mark.parametrize(
    ("prompt", "encoding"),
    [
        ("Proszę o zwrot, Łódź", "cp1250"),
        ("Café für Müller", "mac_roman"),
        ("Translate: Привет", "cp1251"),
        ("„Viel Spaß“", "cp1252"),
    ],
)
@pytest.mark.parametrize("name", ["in.csv", "in.jsonl", "in.json"])
def test_a_code_page_is_never_guessed(prompt, encoding, name):
    objects = [{"id": "a", "prompt": "plain"}, {"id": "b", "prompt": prompt}]
    texts = {
        "in.csv": as_csv([("a", "plain"), ("b", prompt)], lineterminator="\r"),
        "in.jsonl": "\n" + as_lines(objects),
        "in.json": "[\n" + as_lines(objects).replace("\n", ",\n", 1) + "]",
    }

    with pytest.raises(InputError, match=r"line 3: not valid UTF-8.*--encoding cp1252"):
        read(texts[name].encode(encoding), name)

    assert read(texts[name].encode(encoding), name, encoding=encoding) == [("a", "plain"), ("b", prompt)]


def test_one_stray_byte_refuses_the_file_and_names_its_line():
    with pytest.raises(InputError, match="line 4: not valid UTF-8"):
        read("prompt\nWhat is π\n猫\n".encode() + b"caf\xe9\n")
    with pytest.raises(InputError, match="line 50002: not valid UTF-8"):
        read(b"prompt\n" + b"a line\n" * 50_000 + b"\xe9")


def test_a_byte_order_mark_wins_over_the_flag_and_utf_16_without_one_needs_it():
    assert read(as_csv().encode("utf-8-sig"), encoding="cp1252") == ROWS
    for encoding in ("utf-16-le", "utf-16-be"):
        with pytest.raises(InputError, match=f"--encoding {encoding}"):
            read(as_csv().encode(encoding))
        assert read(as_csv().encode(encoding), encoding=encoding) == ROWS


def test_the_header_of_a_joined_file_is_remarked_on_once(caplog):
    assert read("id,prompt,n\n4,d,1\ufeffprompt,id\ne,5") == [("4", "d"), ("5", "e")]
    assert [message.partition(", ")[2][:22] for message in caplog.messages] == ["line 2: left out as th"]


@pytest.mark.parametrize(
    ("content", "sent"),
    [
        ("id,prompt\n1,Good kettle\nbut slow\n2,Fine", ["Fine"]),
        ("id,prompt\n1,Good kettle\n\nbut slow, really\nand loud\n2,Fine", ["Fine"]),
        ("id,prompt\n1,Fine\n2,It lasted\n2days\n3,10\nout of ten", ["Fine"]),
        ("id,prompt,stars\n1,Good kettle\nslow,5\n2,Fine,4", ["Fine"]),
        ("prompt,stars\nNice,3\nGood kettle\nbut slow,5\nFine,4", ["Nice", "Fine"]),
        ("prompt,id,note\nGood,1,a\nnote\nFine,2,", []),
    ],
)
def test_half_of_a_row_is_not_sent_as_a_whole_one(content, sent):
    rows = read(content)

    assert [row[1] for row in rows if isinstance(row, tuple)] == sent
    assert all("line break" in row for row in rows if isinstance(row, str))


def test_rows_may_leave_out_their_last_cells():
    assert read("id,prompt,note\n1,a\n2,b\n3,c,x\n4,d") == [("1", "a"), ("2", "b"), ("3", "c"), ("4", "d")]
    assert read("id,prompt,system\nintro,Say hi\noutro,Say bye") == [("intro", "Say hi"), ("outro", "Say bye")]
    assert "--short-rows" in read("prompt,note\na\nb,x")[0]
    assert read("prompt,note\na\nb,x", takes_short_rows=True) == [("row-1", "a"), ("row-2", "b")]


def test_quoted_prose_with_commas_and_a_table_in_a_cell_are_one_row():
    for prompt in (
        "Good kettle\nbut slow, really",
        "Read:\nsep=;\nid,prompt,n\nthe end",
        "| a | b |\n|---|---|\n| 1 | 2 |",
    ):
        assert read(as_csv([("1", prompt)])) == [("1", prompt)]


@pytest.mark.parametrize("line", ["Prompt", "Define: swift, prompt, rapid"])
def test_a_line_of_plain_text_is_no_header(line):
    assert [prompt for _, prompt in read(f"Hello\n{line}\nBye", "in.txt")] == ["Hello", line, "Bye"]


def test_plain_text_is_a_prompt_on_each_line():
    assert read("[Draft] Hi, you\r\n\r\nName a\u2028river, please\r\n", "in.txt") == [
        ("line-1", "[Draft] Hi, you"),
        ("line-3", "Name a\u2028river, please"),
    ]
    assert read('["a", "b"]', "stdin") == [("row-1", "a"), ("row-2", "b")]


def test_with_one_column_commas_and_quotes_are_text():
    prompts = ["Be brief, prompt", '"Hi" he said; ok', "a\nb"]

    assert [prompt for _, prompt in read(f'prompt\n{prompts[0]}\n{prompts[1]}\n"a\nb"\n')] == prompts


def test_a_space_after_each_comma_belongs_to_the_comma():
    assert read('id, prompt\n1, "a, b"\n2, c\n') == [("1", "a, b"), ("2", "c")]


def test_parquet_is_known_by_its_content_and_its_values_become_json():
    day = datetime.date(2025, 3, 4)
    others = {
        "day": [day] * 3,
        "at": pyarrow.array([1] * 3, pyarrow.timestamp("ns")),
        "price": [decimal.Decimal("1.10")] * 3,
        "single": pyarrow.array([19.99] * 3, pyarrow.float32()),
        "span": [datetime.timedelta(days=1)] * 3,
        "gap": [float("nan")] * 3,
        "nested": [{"on": day, "raw": b"\xff"}] * 3,
    }
    content = as_parquet({"ID": [name for name, _ in ROWS], "Prompt": [prompt for _, prompt in ROWS]} | others)

    assert read(content, "data") == ROWS
    with table_of(content, "in.parquet") as table:
        assert list(next(table.records()).fields.values())[2:] == [
            *("2025-03-04", "1970-01-01 00:00:00.000000001", "1.10", 19.99, "1 day, 0:00:00", None),
            {"on": "2025-03-04", "raw": "/w=="},
        ]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("in.csv", "id,prompt\n1,a\n2,b, c\n3,z", "line 3: has 3 cells where the header has 2"),
        ("in.csv", "id,prompt\n1,a\n2\n3,z", "line 3: has neither 'prompt'"),
        ("in.csv", 'id,prompt\n1,a\n2,"never closed\n3,z', "line 3: has a stray quote"),
        ("in.csv", 'id,prompt\n1,a\n2,"never closed\n3,"z"', "line 3: has a stray quote"),
        ("in.csv", 'id,prompt\n1,a\n2,"say "hi" now"\n3,z', "line 3: has a stray quote"),
        ("in.csv", "id,prompt\n1,a\n2,b\0\n3,z", "line 3: holds a zero byte"),
        ("in.jsonl", '{"id": 1, "prompt": "a"}\n{"prompt": "b\n{"id": 3, "prompt": "z"}', "line 2: not valid JSON"),
        (
            "in.json",
            '[{"id": 1, "prompt": "a"},\n{"prompt": b},\n{"id": 3, "prompt": "z"}]',
            "item 2 (line 2): not valid",
        ),
        ("in.json", '[{"id": 1, "prompt": "a"}, 5, {"id": 3, "prompt": "z"}]', "item 2 (line 1): not a JSON object"),
    ],
)
def test_a_malformed_row_fails_alone(name, content, reason):
    first, failure, last = read(content, name)

    assert (first, last) == (("1", "a"), ("3", "z"))
    assert failure.startswith(reason)


@pytest.mark.parametrize("first", ["{", '["a"]', "[broken", '{"prompt": "a",', '{"prompt": ', "nonsense"])
def test_a_malformed_first_line_does_not_change_the_format(first):
    failure, *others = read(f"{first}\n{as_lines()}", "in.jsonl")

    assert failure.startswith("line 1: not")
    assert others == ROWS


def test_quotes_in_tab_separated_text_are_kept():
    assert read('id\tprompt\n1\t"Hi" he said\n2\t"Open\n3\tz', "in.tsv") == [
        ("1", '"Hi" he said'),
        ("2", '"Open'),
        ("3", "z"),
    ]


RUSSIAN = "Привет, как дела сегодня"


@pytest.mark.parametrize(
    ("name", "content", "flag", "layout", "rows"),
    [
        ("in.tsv", 'id\tprompt\n1\t"a\n2\tb"', "--no-quotes", {"quotes": False}, [("1", '"a'), ("2", 'b"')]),
        ("in.tsv", 'id\tprompt\n1\t"a\n2\tb"', "--quotes", {"quotes": True}, [("1", "a\n2\tb")]),
        ("in.csv", 'id,prompt\n1,"a\n2,b"', "--no-quotes", {"quotes": False}, [("1", '"a'), ("2", 'b"')]),
        ("in.csv", 'prompt\n"a\nb', "--no-quotes", {"quotes": False}, [("row-1", '"a'), ("row-2", "b")]),
        ("in.csv", "prompt,a;prompt\nx,y;z", "--delimiter", {"delimiter": ";"}, [("row-1", "z")]),
        ("in.csv", "Prompt,v2\nid,prompt\n1,x", "--header-line", {"header_line": 2}, [("1", "x")]),
        (
            "in.csv",
            "id,prompt\n1,什么\n2,你好世界\n3,早上好".encode("gbk"),
            "--encoding",
            {"encoding": "gbk"},
            [("1", "什么"), ("2", "你好世界"), ("3", "早上好")],
        ),
        ("in.csv", "id:prompt\n1:x", "--delimiter", {"delimiter": ":"}, [("1", "x")]),
        ("in.csv", "a,b\n" * 4 + "id,prompt\n1,x", "--header-line 5", {"header_line": 5}, [("1", "x")]),
        ("in.csv", "note\n" * 70 + "id,prompt\n1,x", "--header-line", {"header_line": 71}, [("1", "x")]),
        ("in.txt", "a,b\nc,d", "--format text", {"format": "text"}, [("line-1", "a,b"), ("line-2", "c,d")]),
        ("in.csv", "Name a river", "--format text", {"format": "text"}, [("line-1", "Name a river")]),
        ("in.txt", RUSSIAN.encode("cp1251"), "--encoding", {"encoding": "cp1251"}, [("line-1", RUSSIAN)]),
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(name, content, flag, layout, rows):
    with pytest.raises(InputError, match=flag):
        read(content, name)

    assert read(content, name, **layout) == rows


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("in.jsonl", "{}\n" + "x" * 1001, "line 2: longer than 1,000 characters"),
        ("in.txt.gz", gzip.compress(b"a\n" + b"x" * 10**6, mtime=0), "line 2: longer than 1,000"),
        ("in.json", '[\n"a",\n"' + "x" * 1001 + '"]', "line 3: longer than 1,000"),
        ("in.csv", 'id,prompt\n1,"' + "x\n" * 600 + '"', "line 2: longer than 1,000"),
        ("in.parquet", as_parquet({"prompt": ["a", "x" * 1001]}), "row 2: longer than 1,000"),
        ("in.jsonl", '{}\n{"a": ' + "[" * 100 + "]" * 100 + "}", "line 2: nested more than 100 levels"),
        ("in.json", "[\n" + "[" * 200, "line 2: nested more than 100 levels"),
        ("in.json", '[{"prompt": "a"},\n{"prompt": "b"', "line 2: .* cut short"),
        ("in.json", '[{"prompt": "a"},\n', "line 2: the array never ends"),
        ("in.json", '[{"prompt": "5" nail"},\n{"prompt": "b"}]', "line 1: the brackets"),
        ("in.csv", 'id,prompt\n1,"a\nsay "hi"\nb"\n2,c', "line 2: a quote opens here"),
        ("in.csv", "Prompt,PROMPT\na,b", "2 columns are called 'prompt'"),
        ("in.json", '{"prompt": {"0": "a", "1": "b"}}', "orient='records'"),
        ("in.json", '{"data": [{"prompt": "a"}]}', "the rows inside it"),
        ("in.csv", "id,prompt\n", "has no rows"),
        ("in.csv", "", "has no rows"),
        ("in.csv.gz", gzip.compress(as_csv().encode(), mtime=0)[:-9], "gzip file that is damaged or cut short"),
        ("in.parquet", as_parquet({"prompt": ["a"]})[:-9], "not a Parquet file that can be read"),
        ("in.csv", b"PK\x03\x04", "ZIP archive"),
        ("in.xlsx", b"PK\x03\x04", "not an Excel workbook that can be read"),
        ("prompts.rtf", "{\\rtf1\\ansi\n\\f0 Name a river.\\par}", "RTF"),
        ("in.txt", "| id | prompt |\n|---|---|\n| 1 | hello |", "Markdown table"),
        ("in.csv", " id | prompt\n----+-------\n  1 | hello\n(1 row)", "as a database prints it"),
        ("in.xls", "<html><body><table><tr><td>prompt", "HTML"),
        ("in.csv", as_csv().encode("utf-16")[:-1], "not valid UTF-16"),
        ("blob", bytes(range(256)), "is not text"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_a_file_past_a_limit_or_beyond_reading_is_refused_with_the_place(monkeypatch, name, content, reason):
    limit_lines(monkeypatch, 1000)

    with pytest.raises(InputError, match=reason):
        read(content, name)


def test_brackets_in_a_string_are_no_nesting():
    assert read(as_lines([{"id": "a", "prompt": '\\"[' * 500}]), "in.jsonl") == [("a", '\\"[' * 500)]


def test_a_file_that_changes_during_the_run_stops_it(tmp_path):
    (path := tmp_path / "in.jsonl").write_text(as_lines())
    reading = TextFile(path).lines()
    next(reading)
    os.truncate(path, 3)

    with pytest.raises(InputError, match="changed while"):
        list(reading)


# A bare CR in a cell is read as a line break, and a mark or Ctrl-Z at the edge of a line as none of its text.
cells = st.text(
    st.sampled_from(',;\t|" \n\\[]{}aé\u2028') | st.characters(codec="utf-8", exclude_characters="\0\r\ufeff\x1a")
)
tables = st.lists(st.tuples(cells, cells.filter(str.strip), cells), min_size=1, max_size=6)


@given(
    tables,
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_any_table_is_read_back_cell_for_cell(rows, delimiter, quoting, encoding):
    content = as_csv(rows, ("a", "prompt", "b"), delimiter=delimiter, quoting=quoting, lineterminator="\r\n")

    with table_of(content.encode(encoding), "in.csv", quotes=True) as table:
        assert [(record.problem, *record.fields.values()) for record in table.records()] == [
            (None, *row) for row in rows
        ]


@given(
    st.lists(st.text() | cells, min_size=1, max_size=6),
    st.booleans(),
    st.sampled_from([None, 0, 2]),
    st.integers(1, 40),
)
def test_any_json_is_read_back_wherever_its_pieces_are_cut(prompts, ensure_ascii, indent, piece):
    objects = [{"prompt": prompt, "more": [{"a": prompt}, 1.5]} for prompt in prompts]
    array = json.dumps(objects, ensure_ascii=ensure_ascii, indent=indent)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_records, "_PIECE", piece)
        for content in (array, as_lines(objects)):
            with table_of(content, "in.json") as table:
                assert [record.fields for record in table.records()] == objects


@settings(max_examples=400)
@given(st.sampled_from([*LAYOUTS, "in.parquet"]), st.sampled_from(list(SAVINGS)), st.integers())
def test_a_damaged_file_gives_rows_or_a_clear_refusal(name, saving, seed):
    chance = random.Random(seed)
    content = bytearray(as_parquet({"prompt": ["a", "b"]}) if name == "in.parquet" else SAVINGS[saving](LAYOUTS[name]))
    for _ in range(chance.randint(1, 4)):
        at = chance.randrange(len(content) + 1)
        content[at : at + chance.randint(0, 3)] = bytes(
            chance.choices(b'",;\n\r\t[]{}\\\0\xff a', k=chance.randint(0, 2))
        )

    try:
        with table_of(bytes(content), name) as table:
            records = list(table.records())
    except InputError as refusal:
        assert name in str(refusal)  # noqa: PT017
        return
    lines = [record.line for record in records]
    assert lines == sorted(set(lines))
    for record, row in zip(records, read_rows(records, RowOptions()), strict=True):
        assert row.problem or row.body["messages"][0]["content"] == value_of(record.fields, "prompt")
