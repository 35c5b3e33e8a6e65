import json
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forebay import BlockingClient, errors
from forebay.protocol.recording import read_recording
from forebay.protocol.redaction import BLANK_IMAGE, redact, redact_text
from forebay.tasks import chat
from tests.support.processes import eventually

PERSONAL = {
    "o'neil+x@mail.example.org": "[EMAIL]",
    "+44 (20) 7946-0958": "[NUMBER]",
    "4111 1111 1111 1111": "[NUMBER]",
    "078-05-1120": "[NUMBER]",
    "DE89 3704 0044 0532 0130 00": "[IBAN]",
    "192.0.2.17": "[IP]",
    "2001:db8::8a2e:370": "[IP]",
    "sk-abcdefghijklmnop1234": "[KEY]",
    "https://me:pass@host/": "https://[LOGIN]@host/",
    "2026-01-31 12:30:59": "2026-01-31 12:30:59",
    "1,250.50 in 2024": "1,250.50 in 2024",
}
FORMAT_1 = (
    '{"forebay_recording": 1, "at": 1798200000.5, "kind": "chat", "model": "m", "stream": true, "inputs": 1, '
    '"prompt_tokens": 9, "output_tokens": 4, "seconds": 0.5, "first_token_seconds": 0.1}\n'
)


@given(st.lists(st.sampled_from(list(PERSONAL))), st.sampled_from([", and ", "\n", " é ", '", "']))
def test_personal_data_is_removed_wherever_it_stands(items, between):
    assert redact_text(between.join(items)) == between.join(PERSONAL[item] for item in items)


def test_what_would_give_the_text_away_is_dropped_and_a_schema_stays_whole():
    schema = {"json": {"properties": {"user": {}, "name": {}}}}
    content = [{"type": "image_url", "image_url": {"url": "data:..."}}, {"type": "input_audio", "input_audio": {}}]
    body = {
        "user": "u7",
        "messages": [{"role": "user", "name": "u7", "content": content}],
        "structured_outputs": schema,
    }
    parts = [{"type": "image_url", "image_url": {"url": BLANK_IMAGE}}, {"type": "text", "text": "[MEDIA]"}]

    assert redact(body) == {"messages": [{"role": "user", "content": parts}], "structured_outputs": schema}
    assert redact({"choices": [{"text": "a", "logprobs": {"tokens": []}, "token_ids": [1]}]}) == {
        "choices": [{"text": "a"}]
    }
    assert redact({"prompt": [1, 2]}) is None


@pytest.mark.parametrize("has_bodies", [False, True])
def test_a_recording_has_times_and_sizes_and_bodies_only_on_request(forebay_simulator, tmp_path, has_bodies):
    path = tmp_path / "calls.jsonl"
    with BlockingClient(forebay_simulator.url, record={"path": path, "bodies": has_bodies}) as client:
        messages = [{"role": "user", "content": "Mail a@example.org"}]
        client.stream(messages, max_tokens=3).reply()
        messages.append({"role": "user", "content": "later"})
        client.embed(["a", "b"])
        client.tokenize("not traffic")
        with pytest.raises(errors.InvalidParameters):
            client.complete("x" * 40, temperature=-1)
    streamed, embedded, failed = read_recording(path)

    assert (streamed.stream, streamed.prompt_tokens, streamed.output_tokens) == (True, 5, 3)
    assert 0 < streamed.first_token_seconds <= streamed.seconds
    assert streamed.at <= embedded.at <= failed.at
    assert (embedded.kind, embedded.inputs, failed.error, failed.prompt_tokens) == ("embed", 2, "InvalidParameters", 11)
    assert path.read_text().count("Mail [EMAIL]") == 2 * has_bodies
    assert not any(word in path.read_text() for word in ("example.org", "later"))
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_recording_goes_on_after_half_a_line_and_no_other_file_is_written_to(forebay_simulator, tmp_path, caplog):
    path = tmp_path / "calls.jsonl"
    path.write_text(FORMAT_1 + FORMAT_1[:40])
    with BlockingClient(forebay_simulator.url, record={"path": path}) as client:
        client.chat("x")
    assert [call.output_tokens for call in read_recording(path)] == [4, 16]
    assert "line 2 was cut off" in caplog.text

    path.write_text(json.dumps({"prompt": "mine"}))
    for bad in (path, tmp_path / "no" / "folder"):
        with pytest.raises(errors.ConfigurationError, match=r"record\.path"):
            BlockingClient(forebay_simulator.url, record={"path": bad})


def test_a_later_format_is_refused_by_name(tmp_path):
    (tmp_path / "new").write_text(FORMAT_1.replace(": 1,", ": 2,", 1))
    with pytest.raises(errors.InputError, match="line 1: recorded in format 2"):
        list(read_recording(tmp_path / "new"))


def test_a_worker_records_each_job_once(cell, tmp_path):
    path = tmp_path / "jobs.jsonl"
    cell.simulator.set(poison="bad")
    cell.start_worker(record__path=path, retry__waits="0,0")
    chat.delay("bad").get(timeout=20, propagate=False)
    chat.delay("good").get(timeout=20)
    eventually(lambda: "output_tokens" in path.read_text())

    assert [call.error for call in read_recording(path)] == ["InternalError", None]


def test_personal_data_is_found_behind_json_escapes_and_all_through_a_long_text():
    assert json.loads(redact_text(json.dumps({"to": "jörg@müller.example", "at": "x\n192.0.2.1"}))) == {
        "to": "[EMAIL]",
        "at": "x\n[IP]",
    }
    sentence = "call +44 20 7946 0958 with Bearer abcdefghijklmnopq or "
    assert redact_text(sentence * 999) == "call [NUMBER] with Bearer [KEY] or " * 999
