"""`forebay extract` as a user runs it."""

import csv
import json
import os
import random
import shutil
from collections import Counter

import openpyxl
import pillow_heif
import psutil
import pytest
from PIL import Image

from forebay import errors
from forebay.batch.documents.item import LARGEST_COPY
from forebay.batch.documents.journal import DocumentJournal
from forebay.documents.job import LARGEST_FILE, TASK
from tests.batches.test_run import are_gone
from tests.documents.pages import BLUE, RED, letter, page, saved, shows, url_in
from tests.support.processes import FOREBAY, Process, eventually, run, variables

GREEN = (0, 255, 0)


class Scans:
    def __init__(self, home, server):
        self.home, self.folder, self.server = home, home / "scans", server

    def add(self, name, content=None):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(saved(page(), "PNG") if content is None else content)
        return path

    def command(self, *flags, folder="scans", schema="total:number", output="out.jsonl"):
        where = [] if "--redis-url" in flags else ["--server", self.server.url, "--model", "m"]
        return [*FOREBAY, "extract", folder, "--schema", schema, "-o", output, *where, *flags]

    def run(self, *flags, env=None, **names):
        return run(self.command(*flags, **names), cwd=self.home, env=env)

    def records(self):
        path = self.home / "out.jsonl"
        records = [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []
        assert len({record["file"] for record in records}) == len(records)
        return {record["file"]: record for record in records}

    def outcomes(self):
        return {
            name: record["error"]["code"] if record["error"] else record["data"]
            for name, record in self.records().items()
        }


@pytest.fixture
def scans(tmp_path, forebay_mock, monkeypatch):
    monkeypatch.delenv("FOREBAY_MODEL")
    return Scans(tmp_path, forebay_mock)


def test_each_document_gets_one_record_and_a_bad_one_fails_alone(scans):
    odd_name = os.fsdecode(b"a/b/\xff #?%41.JPG")
    good = ["a.png", odd_name, "c.webp", "d.tif", "e.pdf", "no-ending"]
    for name, kind in zip(good, ["PNG", "JPEG", "WEBP", "TIFF", "PDF", "PDF"], strict=True):
        scans.add(name, saved(page(), kind))
    for name in ("notes.txt", "._a.png", ".git/x.png", "__MACOSX/a.png"):
        scans.add(name, b"no document")
    scans.add("cut.pdf", b"%PDF-1.7 and no more")
    os.truncate(scans.add("huge.tif"), LARGEST_FILE + 1)
    (scans.folder / "gone.png").symlink_to("nowhere")
    (scans.folder / "a" / "loop").symlink_to("..")
    scans.server.reply({"total": 5}, when=shows(RED))

    status, said = scans.run()

    bad = {"cut.pdf": "corrupt", "huge.tif": "too_large", "gone.png": "unreadable"}
    assert (status, scans.outcomes()) == (1, {name: {"total": 5} for name in good} | bad)
    assert list(scans.records()) == sorted([*good, *bad])
    assert "6 answered, 3 failed" in said
    assert "Left out, as no documents: .txt (1)" in said
    for seen in scans.server.requests:
        assert (seen.body["response_format"]["json_schema"]["schema"]["required"], seen.body["temperature"]) == (
            ["total"],
            0,
        )


@pytest.mark.slow
def test_the_same_command_picks_up_new_and_changed_files_and_no_others(scans):
    for name in ("same.png", "changed.png", "touched.png", "removed.png"):
        scans.add(name)
    scans.add("mended.png", b"")
    (scans.folder / "link.png").symlink_to("nowhere")
    scans.server.reply({"total": 2})
    scans.server.reply({"total": 1}, when=shows(RED))
    assert scans.run()[0] == 1
    for name in ("changed.png", "new/one.png", "mended.png"):
        scans.add(name, saved(page(BLUE), "PNG"))
    scans.add("touched.png")
    for name in ("removed.png", "link.png"):
        (scans.folder / name).unlink()

    assert scans.run()[0] == 0

    totals = {name: data["total"] for name, data in scans.outcomes().items()}
    assert totals == {
        "changed.png": 2,
        "mended.png": 2,
        "new/one.png": 2,
        "removed.png": 1,
        "same.png": 1,
        "touched.png": 1,
    }
    shutil.copytree(scans.folder, scans.home / "copy", copy_function=shutil.copy)
    assert "Nothing is left to run" in scans.run(folder="copy")[1]
    assert len(scans.server.requests) == 4 + 3


def test_the_records_of_another_folder_or_schema_are_left_alone(scans):
    for name in ("scan.png", "cover.png", "../other/cover.png"):
        scans.add(name)
    scans.run()
    before = scans.records()
    scans.add("../other/scan.png", saved(page(BLUE), "PNG"))

    assert "holds the records of another folder" in scans.run(folder="other")[1]
    assert "another schema, prompt or model" in scans.run(schema="invoice")[1]
    assert scans.records() == before


@pytest.mark.slow
def test_an_answer_that_does_not_fit_is_asked_again_and_then_kept_as_it_came(scans):
    for name, color in (("late.png", RED), ("never.png", BLUE), ("refused.png", GREEN)):
        scans.add(name, saved(page(color), "PNG"))
    scans.server.reply({"total": 7})
    scans.server.reply({"total": "much"}, when=shows(RED), times=1)
    scans.server.reply('{"total": 1', when=shows(BLUE), times=3, finish_reason="length")
    scans.server.fail(errors.PromptTooLong, when=shows(GREEN), times=1)

    assert scans.run()[0] == 1

    assert scans.outcomes() == {
        "late.png": {"total": 7},
        "never.png": "truncated_output",
        "refused.png": "prompt_too_long",
    }
    assert (scans.records()["never.png"]["raw"], scans.records()["never.png"]["usage"]["requests"]) == (
        '{"total": 1',
        3,
    )
    _, second = (seen for seen in scans.server.requests if shows(RED)(seen.body))
    assert "total: 'much' is not of type" in second.prompt
    assert second.body["temperature"] > 0

    assert scans.run("--retry-failed", "--max-tokens", "999")[0] == 0
    assert [seen.body["max_tokens"] for seen in scans.server.requests[6:]] == [999, 999]


def test_a_pydantic_models_own_validators_have_their_say(scans):
    (scans.home / "models.py").write_text(
        "from pydantic import BaseModel, field_validator\n"
        "class Bill(BaseModel):\n"
        "    total: int\n"
        "    @field_validator('total')\n"
        "    def doubled(cls, total):\n"
        "        assert total % 2 == 0, 'it is odd'\n"
        "        return 2 * total\n"
    )
    scans.add("late.png")
    scans.add("never.png", saved(page(BLUE), "PNG"))
    scans.server.reply({"total": 3})
    scans.server.reply({"total": 4}, when=lambda body: shows(RED)(body) and "it is odd" in str(body))

    assert scans.run("--attempts", "2", schema="models.py:Bill")[0] == 1

    assert scans.outcomes() == {"late.png": {"total": 8}, "never.png": "invalid_output"}
    assert (scans.records()["never.png"]["raw"], len(scans.server.requests)) == ('{"total": 3}', 4)


@pytest.mark.slow
def test_pages_are_merged_or_kept_apart(scans):
    scans.add("two.pdf", saved(page(RED), "PDF", page(BLUE)))
    scans.server.reply({"name": None, "lines": ["b"]})
    scans.server.reply({"name": "=A", "lines": ["a"]}, when=shows(RED), seconds=0.2)

    scans.run(schema="name,lines:list")
    scans.run("--keep-pages", schema="name,lines:list", output="out.csv")

    assert scans.outcomes() == {"two.pdf": {"name": "=A", "lines": ["a", "b"]}}
    with (scans.home / "out.csv").open(encoding="utf-8-sig") as table:
        assert list(csv.reader(table)) == [
            ["file", "page", "type", "data.name", "data.lines", "error"],
            ["two.pdf", "1", "document", "'=A", '["a"]', ""],
            ["two.pdf", "2", "document", "", '["b"]', ""],
        ]


def test_each_type_is_detected_and_read_with_its_own_schema_and_prompt(scans):
    for name, color in (("invoice", RED), ("receipt", BLUE), ("other", GREEN)):
        scans.add(f"{name}.png", saved(page(color), "PNG"))
        scans.server.reply(
            {"type": name}, when=lambda body, color=color: "Which type" in str(body) and shows(color)(body)
        )

    assert scans.run("--schema", "receipt", schema="invoice")[0] == 1

    records = scans.records()
    assert [record["type"] for record in records.values()] == ["invoice", None, "receipt"]
    assert (records["other.png"]["error"]["code"], next(iter(records["receipt.png"]["data"]))) == (
        "unknown_type",
        "merchant",
    )
    assert [seen.prompt for seen in scans.server.requests if shows(RED)(seen.body)][1].count("of this invoice") == 1


def test_the_instructions_and_a_page_that_is_asked_about_twice_come_from_the_cache(scans):
    scans.server.set(cache_tokens=10**5, slots=1)
    for name, color in (("a", RED), ("b", BLUE)):
        scans.add(f"{name}.png", saved(page(color), "PNG"))

    status, said = scans.run("--schema", "receipt", schema="invoice")

    instructions = {seen.body["messages"][0]["content"][0]["text"] for seen in scans.server.requests}
    before = instructions.pop()
    tokens = len(before) // 4
    assert ("- receipt: " in before, "- total" in before) == (True, False)
    assert (status, instructions, "prompt tokens came from the servers' cache" in said) == (0, set(), True)
    cached = sum(record["usage"]["cached_tokens"] for record in scans.records().values())
    assert cached == pytest.approx(3 * tokens + 2 * 256, abs=48)


def test_only_an_image_that_needs_no_change_goes_by_path(scans):
    scans.add("a b/#1.png")
    scans.add("large.png", saved(page(size=(400, 400)), "PNG"))

    assert scans.run("--server-folder", "/media", "--max-pixels", "50000")[0] == 0

    inline, by_path = sorted(url_in(seen.body) for seen in scans.server.requests)
    assert (inline[:16], by_path) == ("data:image/jpeg;", "file:///media/a%20b/%231.png")


@pytest.mark.slow
def test_a_killed_run_leaves_no_decoder_and_resumes(scans):
    for number in range(40):
        scans.add(f"{number}.png", saved(page(size=(20 + number, 20)), "PNG"))
    scans.server.set(slots=4, first_token_seconds=0.1)
    with Process(scans.command(), cwd=scans.home, fork=False) as process:
        eventually(lambda: len(scans.records()) >= 5)
        family = psutil.Process(process.pid).children(recursive=True)
        assert any("forebay.documents.decoder_main" in member.cmdline() for member in family)
    eventually(lambda: are_gone(family))
    done = len(scans.records())
    scans.server.wait_until(lambda: scans.server.in_flight == 0)
    before = len(scans.server.requests)
    scans.server.set(first_token_seconds=0)

    assert scans.run()[0] == 0

    assert (len(scans.records()), len(scans.server.requests) - before) == (40, 40 - done)


@pytest.mark.slow
def test_shared_workers_get_files_through_redis_or_from_their_own_mount(scans, cell):
    scans.add("small.pdf", saved(page(), "PDF"))
    os.truncate(scans.add("at-the-limit.png"), LARGEST_COPY)
    os.truncate(scans.add("large.png"), LARGEST_COPY + 1)
    (scans.home / "mount").symlink_to(scans.folder)
    cell.start_worker(documents__volume=scans.home / "mount")
    flags = ("--redis-url", cell.redis.url, "--max-pixels", "10000")

    status, said = scans.run(*flags)
    assert (status, Counter(map(str, scans.outcomes().values()))) == (1, {"{'total': 0}": 2, "invalid_job": 1})
    assert "set documents.volume" in said

    assert scans.run(*flags, "--retry-failed", env=variables(documents__volume=scans.folder))[0] == 0
    assert cell.redis.client.keys("celery-task-meta-*") == []


def test_a_job_cannot_make_a_worker_read_outside_its_volume(scans, cell):
    secret = scans.add("../secret.png")
    scans.add("inside.png")
    (scans.folder / "link.png").symlink_to(secret)
    cell.start_worker(documents__volume=scans.folder)

    def outcome(path, size=None):
        order = {
            "size": size,
            "path": path,
            "types": [{"name": "a", "json_schema": {"type": "object"}}],
            "max_pixels": 99,
            "attempts": 1,
        }
        return cell.task(TASK, order).delay().get(timeout=30)

    assert outcome("inside.png")["data"] == {}
    assert "finds another file" in outcome("inside.png", size=1)["error"]["message"]
    for path in ("../secret.png", "%2e%2e/secret.png", str(secret), "link.png"):
        assert outcome(path)["error"]["code"] == "unreadable"


@pytest.mark.parametrize(
    ("folder", "flags", "message"),
    [
        ("missing", [], "Cannot read missing: No such file"),
        ("scans/photos", [], "or TIFF file. It has: .mov (1)"),
        ("scans", ["--schema", "date"], "The type 'document' is taken"),
        ("scans", ["--server-folder", "media"], "from the root of the server"),
    ],
)
def test_bad_usage_exits_2_and_writes_nothing(scans, folder, flags, message):
    scans.add("a.png")
    scans.add("photos/a.MOV", b"....ftypqt  ")

    status, said = scans.run(*flags, folder=folder)

    assert (status, (scans.home / "out.jsonl").exists()) == (2, False)
    assert message in said


def test_format_1_opens(tmp_path):
    (path := tmp_path / "out.jsonl").write_text(
        '{"id": "fx1-0123456789abcdef0123-7f071235805fbf58a252", "file": "a.png", '
        '"type": "receipt", "data": {"total": 1}, '
        '"error": null, "raw": null, "pages": 1, "folder": "/scans", "sha256": "ab", "stamp": [3, 4]}\n'
    )

    with DocumentJournal(path, "0123456789abcdef0123") as journal:
        assert journal.recorded == {"a.png": ([3, 4], "ab", "/scans", None, (), "receipt")}


@pytest.mark.slow
def test_a_pattern_that_never_ends_fails_its_document_and_holds_no_shared_worker_up(scans, cell):
    schema = {"type": "object", "properties": {"name": {"type": "string", "pattern": r"^(\w+\s?)*$"}}}
    (scans.home / "schema.json").write_text(json.dumps(schema))
    scans.add("a.png")
    scans.server.reply({"name": "Northwestern Consolidated Manufacturing and Shipping Company, Inc."})
    worker = cell.start_worker(servers=scans.server.url, model="m")

    status, _ = scans.run("--redis-url", cell.url, schema="schema.json")

    assert (status, scans.outcomes()) == (1, {"a.png": "schema_too_slow"})
    assert "blocked" not in worker.output
    assert cell.task("add", 1, 2).delay().get(timeout=10) == 3


@pytest.mark.slow
def test_documents_that_wait_for_memory_leave_slots_to_those_that_hold_it(scans, cell):
    noise = random.Random(1)
    for number in range(12):
        scans.add(f"{number}.png", saved(Image.frombytes("RGB", (700, 700), noise.randbytes(3 * 700 * 700)), "PNG"))
    scans.server.fail(429, times=12)
    settings = {"memory_bytes": 2**27, "documents__volume": scans.home, "documents__decoders": 1}
    cell.start_worker(concurrency=4, servers=scans.server.url, model="m", **settings)

    status, _ = scans.run("--redis-url", cell.url, env=variables(documents__volume=scans.home))

    assert (status, len(scans.records())) == (0, 12)


def test_pages_that_disagree_never_merge_into_one_record(scans):
    blank = dict.fromkeys(["customer", "invoice_date", "due_date", "tax", "currency"]) | {"items": []}
    for color, number, supplier, total in (
        (RED, "A-1", "Acme", 100),
        (BLUE, "B-2", "Bolt", 999),
        (GREEN, None, "ACME.", 120),
    ):
        scans.server.reply(blank | {"invoice_number": number, "supplier": supplier, "total": total}, when=shows(color))
    scans.add("two.pdf", saved(page(RED), "PDF", page(BLUE)))
    scans.add("one.pdf", saved(page(RED), "PDF", page(GREEN)))
    scans.server.reply(blank | {"invoice_number": None, "supplier": "Acme", "total": 5}, when=shows((0, 0, 0)))
    scans.add("unnumbered.pdf", saved(page((0, 0, 0)), "PDF", page(GREEN)))

    assert scans.run(schema="invoice")[0] == 1

    assert scans.outcomes()["unnumbered.pdf"] == "conflicting_pages"
    one, two, _ = scans.records().values()
    assert (one["data"]["invoice_number"], one["data"]["total"], one["error"]) == ("A-1", 120, None)
    assert (two["data"], two["error"]["code"]) == (None, "conflicting_pages")
    assert "invoice_number is 'A-1' on page 1 and 'B-2' on page 2" in two["error"]["message"]
    assert [answer["total"] for answer in json.loads(two["raw"])] == [100, 999]


@pytest.mark.slow
def test_a_rule_for_a_conflict_can_be_added_to_a_run(scans):
    scans.server.reply({"total": 1}, when=shows(RED))
    scans.server.reply({"total": 2}, when=shows(BLUE))
    scans.add("a.tif", saved(page(RED), "TIFF", page(BLUE)))
    scans.add("b.png")
    assert scans.run()[0] == 1

    assert scans.run("--retry-failed", schema="total:number:last")[0] == 0

    assert (scans.outcomes(), len(scans.server.requests)) == ({"a.tif": {"total": 2}, "b.png": {"total": 1}}, 5)
    assert "Nothing is left to run" in scans.run("--retry-failed", schema="total:number:last")[1]
    assert "1 answered, 1 failed" in scans.run("--retry-failed")[1]


def test_a_renamed_file_keeps_its_one_record(scans):
    scans.server.reply({"total": 1}, when=shows(RED))
    scans.server.reply({"total": 2}, when=shows(BLUE))
    first, second = (scans.add(name, saved(page(color), "PNG")) for name, color in (("1.png", RED), ("2.png", BLUE)))
    scans.run()
    (scans.folder / "done").mkdir()
    second.rename(scans.folder / "done" / "3.png")
    first.rename(second)

    assert "Nothing is left to run" in scans.run()[1]

    assert (scans.outcomes(), len(scans.server.requests)) == ({"2.png": {"total": 1}, "done/3.png": {"total": 2}}, 2)


def test_every_document_gets_a_record_whatever_its_kind(scans):
    pillow_heif.register_heif_opener()
    for name, kind in {"a.HEIC": "HEIF", "heic.jpg": "HEIF", "scan.gif": "GIF"}.items():
        scans.add(name, saved(page(), kind))
    scans.add("letter.docx", b"PK\x03\x04")
    scans.add("~$letter.docx", b"a lock")
    scans.server.reply({"total": 5}, when=shows(RED))

    for _ in range(2):
        assert "3 answered, 1 failed" in scans.run(output="scans/out.xlsx")[1]

    rows = list(openpyxl.load_workbook(scans.folder / "out.xlsx").active.values)[1:]
    assert [(row[0], row[2]) for row in rows] == [
        ("a.HEIC", 5),
        ("heic.jpg", 5),
        ("letter.docx", None),
        ("scan.gif", 5),
    ]
    assert "DOCX files cannot be read" in rows[2][3]


@pytest.mark.slow
def test_a_page_in_which_nothing_is_found_is_asked_about_again_only_if_it_may_be_upside_down(scans):
    scans.add("turned.png", saved(letter().rotate(180), "PNG"))
    scans.add("blank.png", saved(Image.new("L", (600, 800), "white"), "PNG"))
    scans.server.reply({"total": None})
    scans.server.reply({"total": 5}, when=shows(RED))

    _, said = scans.run()

    assert (scans.outcomes()["turned.png"], len(scans.server.requests)) == ({"total": 5}, 3)
    assert "In 1 document the model found no value" in said
    assert "In 2 documents" in scans.run("--no-turn", output="other.jsonl")[1]


def test_thoughts_before_a_record_are_left_out_and_thoughts_alone_are_no_record(scans):
    scans.add("a.png")
    scans.add("b.png", saved(page(BLUE), "PNG"))
    scans.server.reply('<think>hm</think>{"total": 5}', when=shows(RED))
    scans.server.reply(reasoning='{"total": 5}', when=shows(BLUE))

    scans.run()

    assert scans.outcomes() == {"a.png": {"total": 5}, "b.png": "empty_output"}
