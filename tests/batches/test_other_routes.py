"""The routes beyond chat as jobs, as rows of `forebay run`, and a folder of recordings as its input."""

import csv
import hashlib
import json

from forebay import tasks
from forebay.protocol.audio import as_file, silence
from forebay.protocol.routes import ROUTE_OF_PATH
from tests.support.gateway import ask, line
from tests.support.processes import FOREBAY, run, variables
from tests.support.samples import RECORDING, REQUESTS


def forebay(cell, folder, *arguments):
    return run([*FOREBAY, *arguments], cwd=folder, env=variables(redis_url=cell.url))


def results_in(path):
    return {result["custom_id"]: result for result in map(json.loads, path.read_text().splitlines())}


def test_each_built_in_task_is_a_job_and_those_that_write_can_be_streamed(cell, tmp_path):
    (path := tmp_path / "a.wav").write_bytes(as_file(RECORDING)[1])
    cell.start_worker()
    named = {route.name: REQUESTS[url] for url, route in ROUTE_OF_PATH.items() if url in REQUESTS}
    jobs = {name: getattr(tasks, name).delay(named[name]) for name in tasks.__all__}
    streamed = {
        "respond": tasks.respond.delay(named["respond"], stream=True),
        "message": tasks.message.delay(named["message"], stream=True),
        "transcribe": tasks.transcribe.delay(path, stream=True),
    }

    assert all(job.get(timeout=30)["usage"] for job in jobs.values())
    assert jobs["rerank"].get()["results"][0]["index"] == 1
    for name, job in streamed.items():
        # The job that was not sent as a stream gives its whole answer as one.
        (text,) = {"".join(chunk.text for chunk in each.stream(timeout=30)) for each in (job, jobs[name])}
        assert text.startswith("[simulated] ")
        assert text in json.dumps(job.get(timeout=30))


def test_one_file_has_rows_of_every_route_and_each_gets_its_answer_and_its_tokens(cell, tmp_path):
    lines = [line(path, body, path.removeprefix("/v1")) for path, body in REQUESTS.items()]
    lines.append(line("of vllm", {"file_url": RECORDING}, "/v1/audio/transcriptions"))
    (tmp_path / "in.jsonl").write_bytes(b"".join(lines))
    cell.start_worker()

    for output in ("out.jsonl", "out.csv"):
        status, printed = forebay(cell, tmp_path, "run", "in.jsonl", "-o", output, "--system", "Be brief.")
        assert status == 0, printed

    answers = {name: result["answer"] for name, result in results_in(tmp_path / "out.jsonl").items()}
    assert answers["/v1/responses"] == answers["/v1/messages"] == answers["/v1/chat/completions"]
    assert answers["/v1/rerank"] == [{"index": 1, "relevance_score": 0.5}, {"index": 0, "relevance_score": 0}]
    assert (answers["/score"], len(answers["/classify"])) == ([0, 0.5], 2)
    assert answers["/pooling"] == answers["/v2/embed"]["float"] == answers["/v1/embeddings"]
    assert answers["of vllm"] == answers["/v1/audio/transcriptions"]
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert all(int(row["prompt_tokens"]) for row in csv.DictReader(file))
    sent = {request.path: request.body for request in cell.simulator.requests}
    assert sent["/v1/responses"]["instructions"] == sent["/v1/messages"]["system"] == "Be brief."
    requests = len(cell.simulator.requests)
    assert (
        forebay(cell, tmp_path, "run", "in.jsonl", "-o", "out.jsonl", "--system", "Be brief.", "--retry-failed")[0] == 0
    )
    assert len(cell.simulator.requests) == requests


def test_a_schema_and_a_limit_hold_for_rows_of_responses_and_messages(cell, tmp_path):
    lines = line("a", {"input": "a"}, "/v1/responses") + line("b", ask("b"), "/v1/messages")
    (tmp_path / "in.jsonl").write_bytes(lines)
    cell.start_worker()

    status, printed = forebay(
        cell, tmp_path, "run", "in.jsonl", "-o", "out.jsonl", "--schema", "n:integer", "--max-tokens", 99
    )

    assert status == 0, printed
    assert [list(result["answer"]) for result in results_in(tmp_path / "out.jsonl").values()] == [["n"]] * 2
    assert {each.body.get("max_output_tokens") or each.body["max_tokens"] for each in cell.simulator.requests} == {99}


def test_a_folder_of_recordings_is_transcribed_and_a_rerun_sends_only_what_is_new(cell, tmp_path):
    (folder := tmp_path / "calls").mkdir()
    (folder / "march").mkdir()
    sounds = {
        name: as_file(silence(n / 10))[1]
        for n, name in enumerate(["b.wav", "march/ć 1.WAV", "c\udce9.mp3", "a.wav"], 1)
    }
    for name in list(sounds)[:3]:
        (folder / name).write_bytes(sounds[name])
    for name, content in {"notes.txt": b"a", "._b.wav": b"a", "empty.wav": b"", "broken.ogg": b"no audio"}.items():
        (folder / name).write_bytes(content)
    (folder / "gone.wav").symlink_to("nowhere")
    cell.start_worker()
    command = ["run", "calls", "-o", "out.jsonl"]

    assert forebay(cell, tmp_path, *command, "--limit", 1)[0] == 0
    status, printed = forebay(cell, tmp_path, *command)
    (folder / "a.wav").write_bytes(sounds["a.wav"])
    (folder / "b.wav").touch()
    forebay(cell, tmp_path, *command)

    results = results_in(tmp_path / "out.jsonl")
    assert (status, "are left out: .txt (1)" in printed) == (1, True), printed
    for name, content in sounds.items():
        digest = hashlib.sha256(content).hexdigest()[:16]
        assert (digest in results.pop(name.replace("\udce9", r"\xe9"))["answer"], len(cell.sent(digest))) == (True, 1)
    causes = {"empty.wav": "empty file", "broken.ogg": "corrupted audio", "gone.wav": "cannot be opened"}
    assert {name: causes[name] in result["error"]["message"] for name, result in results.items()} == dict.fromkeys(
        causes, True
    )
    assert forebay(cell, tmp_path, *command, "--template", "{{ file }}")[0] == 2
