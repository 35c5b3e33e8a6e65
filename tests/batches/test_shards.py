"""Several files as one input, and inputs and outputs at URLs."""

import gzip
import json
import shutil
import signal
from collections import Counter
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import fsspec
import pyarrow
import pyarrow.parquet
import pytest

import forebay
from benchmarks.gateway.rig import bucket_of, object_store
from forebay import errors
from forebay.batch import remote_output
from forebay.files.remote import shown
from forebay.files.shards import find_shards
from forebay.files.source import Copies
from forebay.local.kept_stacks import close_all
from forebay.tables.joined import JoinedTable
from forebay.tables.records import Layout
from tests.documents.pages import BLUE, RED, page, saved
from tests.support.ports import free_port
from tests.support.processes import FOREBAY, Process, eventually, run
from tests.support.programs import program


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


def records_of(*given, output=None):
    with closing(Copies()) as copies:
        return list(JoinedTable(find_shards(list(map(str, given)), output), Layout(("prompt",)), copies).records())


@pytest.fixture
def memory():
    filesystem = fsspec.filesystem("memory")
    yield filesystem
    filesystem.store.clear()
    filesystem.pseudo_dirs[:] = [""]


def test_a_folder_a_pattern_and_a_url_give_the_same_rows_in_the_order_of_their_numbers(tmp_path, memory, caplog):
    folder = tmp_path / "set"
    for name in ("part-10", "part-2", "year=2024/part-1", "out", ".hidden", "_temporary/part-0"):
        write(folder / f"{name}.parquet", prompt=[name, None, "last"])
    for name in ("_SUCCESS", "empty.parquet"):
        (folder / name).touch()
    (folder / "dataset_info.json").write_text("{}")
    memory.put(str(folder), "/set", recursive=True)

    found = records_of(folder, output=str(folder / "out.parquet"))

    assert [(each.line, each.default_id, each.place) for each in found[1:4]] == [
        (3, "part-2.parquet:row-3", "row 3 of part-2.parquet"),
        (4, "part-10.parquet:row-1", "row 1 of part-10.parquet"),
        (6, "part-10.parquet:row-3", "row 3 of part-10.parquet"),
    ]
    assert [each.fields.get("year") for each in found] == [None] * 4 + ["2024"] * 2
    assert "Left out: .json (1)" in caplog.text
    for given in (folder / "**/part-[1-9]*.parquet", "memory://set", "memory://set/", "memory://set/**/part-[1-9]*"):
        others = records_of(given, output="memory://set/out.parquet")
        assert [(each.content, each.fields) for each in others] == [(each.content, each.fields) for each in found]


def test_named_files_may_be_of_several_kinds_and_a_folder_may_not(tmp_path):
    (tmp_path / "b[1].csv").write_text("x,prompt\n1,from csv\n")
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"prompt": "from json"}\n'))

    found = records_of(tmp_path / "b[1].csv", tmp_path / "a.jsonl.gz", f"file://{tmp_path}/a.jsonl.gz")

    assert [each.fields["prompt"] for each in found] == ["from csv", "from json"]
    with pytest.raises(errors.InputError, match="tables of several kinds: csv, jsonl"):
        records_of(tmp_path)


def test_a_web_address_is_one_file_and_its_secrets_stay_out_of_messages(tmp_path):
    (tmp_path / "in.csv").write_text("prompt\nhello\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:secret@127.0.0.1:{server.server_port}"
        found, missing = (
            run([*FOREBAY, "run", f"{url}/{name}?sign=secret", "--dry-run"]) for name in ("in.csv", "no.csv")
        )
        server.shutdown()

    assert (found[0], '"hello"' in found[1]) == (0, True), found
    assert (missing[0], "no.csv: there is no such file" in missing[1], "secret" in missing[1]) == (2, True, False)


def test_shards_whose_types_differ_keep_their_values_and_one_that_is_added_is_all_that_runs(cell, tmp_path):
    cell.start_worker()
    write(
        tmp_path / "set/1.parquet",
        prompt=["a", None],
        size=[1, None],
        big=[2**60 + 1, None],
        mixed=[1, None],
        late=[None, None],
    )
    write(tmp_path / "set/3.parquet", prompt=["c"], size=[0.5], big=[0.5], mixed=["x"], late=[[1]], only=[True])
    command = [*FOREBAY, "run", "set", "-o", "set/out.parquet", "--keep-columns", "--redis-url", cell.url]

    assert run(command, cwd=tmp_path)[0] == 0
    write(tmp_path / "set/2.parquet", prompt=["b"])
    assert run(command, cwd=tmp_path)[0] == 0

    table = pyarrow.parquet.read_table(tmp_path / "set/out.parquet")
    assert table.select(["prompt", "size", "big", "mixed", "late", "only"]).to_pydict() == {
        "prompt": ["a", "b", "c"],
        "size": [1.0, None, 0.5],
        "big": [str(2**60 + 1), None, "0.5"],
        "mixed": ["1", None, "x"],
        "late": [None, None, [1]],
        "only": [None, None, True],
    }
    assert [answer.split()[1] for answer in table["answer"].to_pylist()] == ["a", "b", "c"]
    assert [len(cell.sent(prompt)) for prompt in "abc"] == [1, 1, 1]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_the_store_has_the_truth_of_an_output_at_a_url(suffix, cell, memory, monkeypatch, tmp_path):
    cell.start_worker()
    url, rows = f"memory://bucket/out.{suffix}", [{"prompt": "p"}, {"prompt": "q"}]

    def on_a_new_machine(number, rows):
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / str(number)))
        forebay.run(rows, output=url, redis_url=cell.url)
        return len(cell.sent("p")), memory.cat(url).count(b"[simulated] p")

    assert on_a_new_machine(1, rows)[0] == 1
    assert on_a_new_machine(2, rows[1:]) == (1, 0)
    assert on_a_new_machine(3, rows)[0] == 1
    memory.rm("/bucket", recursive=True)
    assert on_a_new_machine(3, rows)[0] == 2
    memory.pipe(url, b"someone's own\n")
    with pytest.raises(errors.InputError, match=f"^{url}"):
        on_a_new_machine(3, rows)
    assert memory.cat(url) == b"someone's own\n"


def test_a_journal_is_copied_as_it_grows_and_a_run_that_was_taken_over_stores_no_more(memory, monkeypatch, tmp_path):
    monkeypatch.setattr(remote_output, "COPY_SECONDS", 0.01)

    def output_on(machine):
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / machine))
        return remote_output.output_at("memory://bucket/out.jsonl")

    def stored():
        return sum(map(len, (memory.cat(path) for path in memory.find("/bucket"))))

    def first_run():
        with first.opened():
            first.journal_path.write_bytes(b"one\n")
            with first.backed_up():
                for line, size in ((b"two\n", 8), (b"three\n", 14)):
                    with first.journal_path.open("ab") as journal:
                        journal.write(line)
                    eventually(lambda size=size: stored() == size)
                with pytest.raises(errors.InputError, match="Another run is writing"), output_on("a").opened():
                    pass
                with second.opened(), second.backed_up():
                    assert second.journal_path.read_bytes() == b"one\ntwo\nthree\n"
                    second.journal_path.write_bytes(b"the second's\n" * 2)

    first, second = output_on("a"), output_on("b")
    with pytest.raises(errors.InputError, match="has taken it over"):
        first_run()
    assert memory.cat("/bucket/out.jsonl") == b"the second's\n" * 2


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with object_store(program("weed"), tmp_path_factory.mktemp("s3"), free_port) as variables:
        yield {name: value for name, value in variables.items() if not name.startswith("FOREBAY_")}


@pytest.mark.slow
def test_twenty_shards_go_from_s3_and_back_through_two_kills_and_the_loss_of_a_machine(s3, forebay_simulator, tmp_path):
    bucket, simulator, slots = bucket_of(s3), forebay_simulator, 16
    simulator.set(first_token_seconds=0.01)
    for shard in range(20):
        numbers = range(100 * shard, 100 * shard + 100)
        write(tmp_path / "shards" / f"part-{shard}.parquet", n=list(numbers), tags=[[str(n)] for n in numbers])
    bucket.put(str(tmp_path / "shards"), "forebay/data", recursive=True)
    command = [*FOREBAY, "run", "s3://forebay/data", "-o", "s3://forebay/data/out.parquet", "--template", "row {{ n }}"]
    command += ["--keep-columns", "--server", simulator.url, "--concurrency", slots]
    env = s3 | {"XDG_DATA_HOME": str(tmp_path / "data")}

    def recorded():
        return [
            json.loads(line) for path in tmp_path.rglob("*.journal") for line in path.read_bytes().split(b"\n")[:-1]
        ]

    safe = []
    for rows, number in ((400, signal.SIGKILL), (900, signal.SIGKILL), (1400, signal.SIGTERM)):
        with Process(command, env=env) as process:
            eventually(lambda rows=rows: len(recorded()) >= rows, 90, every=0.05)
            process.signal(number)
            process.wait()
        safe.append(({f"row {result['line'] - 1}" for result in recorded()}, len(simulator.requests)))
    shutil.rmtree(tmp_path / "data")
    status, output = run(command, env=env)

    assert (status, "Results are in s3://forebay/data/out.parquet" in output) == (0, True), output
    with bucket.open("forebay/data/out.parquet") as file:
        table = pyarrow.parquet.read_table(file).to_pydict()
    assert (table["n"], table["tags"][1999]) == (list(range(2000)), ["1999"])
    assert [answer.split()[2] for answer in table["answer"]] == [str(n) for n in range(2000)]
    for prompts, asked in safe:
        assert prompts.isdisjoint(request.prompt for request in simulator.requests[asked:])
    assert max(Counter(request.prompt for request in simulator.requests if request.prompt[:3] == "row").values()) <= 4


@pytest.mark.slow
def test_extract_pictures_and_recordings_are_read_from_a_bucket_and_its_faults_are_named(s3, forebay_mock, tmp_path):
    bucket = bucket_of(s3)
    forebay_mock.reply({"total": 1}, when=lambda body: "response_format" in body)
    files = {
        "a.png": saved(page(RED), "PNG"),
        "in/b c.png": saved(page(BLUE), "PNG"),
        "broken.pdf": b"%PDF-",
        "x.wav": b"RIFF",
    }
    bucket.pipe(
        {
            f"forebay/scans/{name}": content
            for name, content in (files | {"t.csv": b"photo\nin/b c.png\nno.png"}).items()
        }
    )
    extract = [
        *FOREBAY,
        "extract",
        "s3://forebay/scans",
        "--schema",
        "total:number",
        "-o",
        "s3://forebay/records.jsonl",
    ]

    assert run(extract, env=s3)[0] == 1
    bucket.pipe("forebay/scans/a.png", saved(page(RED, (300, 100)), "PNG"))
    status, output = run(extract, env=s3)

    records = [json.loads(line) for line in bucket.cat("forebay/records.jsonl").splitlines()]
    assert [(each["file"], each["data"]) for each in records] == [
        ("a.png", {"total": 1}),
        ("broken.pdf", None),
        ("in/b c.png", {"total": 1}),
    ]
    assert (status, "1 file changed" in output, len(forebay_mock.requests)) == (1, True, 3)
    dry = [*FOREBAY, "run", "--dry-run"]
    output = run([*dry, "s3://forebay/scans/t.csv", "--image", "photo", "--template", "What?"], env=s3)[1]
    assert ("data:image/png" in output, "'no.png' in 'photo': there is no such file" in output) == (True, True), output
    assert "data:audio/" in run([*dry, "s3://forebay/scans"], env=s3)[1]
    assert run([*dry, "s3://data"], env=s3) == (2, "Cannot read s3://data: there is no such file or bucket\n")
    status, output = run([*dry, "s3://forebay/scans/t.csv"], env=s3 | {"AWS_SECRET_ACCESS_KEY": "wrong"})
    assert (status, output.startswith("Cannot read s3://forebay/scans/t.csv: ")) == (2, True)


@pytest.mark.parametrize(
    "url", ["zip://a.csv::https://h/a.zip?sig=SECRET", "simplecache::https://u:SECRET@h/a", "https://SECRET@h/a.csv"]
)
def test_no_part_of_a_chained_url_shows_its_secret(url):
    assert "SECRET" not in shown(url)
    assert "https://h/a" in shown(url)


def test_a_renamed_partition_is_another_input_and_shards_may_leave_their_ids_aside(forebay_mock, tmp_path):
    (part := tmp_path / "p" / "lang=a").mkdir(parents=True)
    for name in "01":
        (part / f"{name}.csv").write_text(f"id,text\n0,{name}\n")
    run = partial(forebay.run, tmp_path / "p", "{{ lang }}{{ text }}", output=tmp_path / "out.jsonl", id_column="")

    run()
    part.rename(part.with_name("lang=b"))
    with pytest.raises(forebay.errors.InputError, match="results of a different input"):
        run()
    close_all()

    assert sorted(request.prompt for request in forebay_mock.requests) == ["a0", "a1"]
