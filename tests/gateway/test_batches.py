import gzip
import json

import openai
import pytest

from forebay.queue.admin import demand
from tests.support.cell import text_of
from tests.support.gateway import CHAT, ask, line, refusal, rows
from tests.support.processes import eventually


def answers(caller, batch):
    return {row["custom_id"]: text_of(row["response"]["body"]) for row in caller.lines(batch.output_file_id)}


def codes(caller, batch):
    return {row["custom_id"]: row["error"]["code"] for row in caller.lines(batch.error_file_id)}


def test_a_batch_runs_to_its_files_with_every_timestamp_and_its_usage(site, me):
    site.cell.simulator.set(poison="poison")
    odd = "line\u2028break é \ud83d"
    content = rows(300, model="small") + line(odd, ask("a\u2028b", model="small"))
    content += line("refused", ask("x", model="small", temperature=-1)) + line("empty", ask("", model="small"))
    content += line("poison", ask("poison", model="small")) + line("typed", ask("x", model="small", max_tokens="many"))
    content += line("named", ask("x", model="small") | {"\ud83d": 1})

    created = me.start_batch(
        content, metadata={"night": "1"}, output_expires_after={"anchor": "created_at", "seconds": 3600}
    )
    batch = me.ended(created)

    assert (created.status, batch.status, batch.metadata, batch.model) == (
        "validating",
        "completed",
        {"night": "1"},
        "small",
    )
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at < batch.expires_at
    assert batch.request_counts.model_dump() == {"total": 306, "completed": 301, "failed": 5}
    assert me.sdk.files.content(batch.output_file_id).content.isascii()
    output, errors = me.lines(batch.output_file_id), {row["custom_id"]: row for row in me.lines(batch.error_file_id)}
    assert sorted(row["custom_id"] for row in output) == sorted([odd, *(f"r{n}" for n in range(300))])
    assert all(name == text for name, text in answers(me, batch).items() if name != odd)
    assert list(output[0]) == ["id", "custom_id", "response", "error"]
    for name in ("refused", "empty", "typed", "named"):
        assert (errors[name]["response"]["status_code"], errors[name]["error"]) == (400, None)
        assert errors[name]["response"]["body"]["error"]["type"] == "invalid_request_error"
    assert (errors["poison"]["response"], errors["poison"]["error"]["code"]) == (None, "internal_error")
    usages = [row["response"]["body"]["usage"] for row in output]
    assert batch.usage.input_tokens == sum(usage["prompt_tokens"] for usage in usages)
    assert batch.usage.total_tokens == sum(usage["total_tokens"] for usage in usages)
    file = me.sdk.files.retrieve(batch.output_file_id)
    assert (file.purpose, file.expires_at - file.created_at) == ("batch_output", 3600)
    eventually(lambda: not (site.folder / "v1/journals" / batch.id).exists())
    assert not site.cell.redis.client.keys(f"*meta-{batch.id}*")


def test_the_other_endpoints_and_a_batch_with_no_answer(me):
    embedded = me.run_batch(line("a", {"input": "x"}, "/v1/embeddings"), endpoint="/v1/embeddings")
    completed = me.run_batch(line("a", {"prompt": "x"}, "/v1/completions"), endpoint="/v1/completions")
    unknown = me.run_batch(rows(2, model="nothing"))

    assert me.lines(embedded.output_file_id)[0]["response"]["body"]["data"][0]["embedding"]
    assert (answers(me, completed), completed.error_file_id) == ({"a": "x"}, None)
    assert (unknown.status, unknown.output_file_id) == ("completed", None)
    assert [row["response"]["status_code"] for row in me.lines(unknown.error_file_id)] == [404, 404]
    assert [batch.id for batch in me.sdk.batches.list(limit=1)] == [unknown.id, completed.id, embedded.id]


def test_a_file_that_fails_validation_names_its_lines_and_nothing_runs(site, me):
    content = line("a", ask("unsent")) + b"\n{oops\n" + line("a", ask("x")) + line("b", ask("x"), "/v1/embeddings")
    content += b'[1]\n{"body": {}}\n{"custom_id": "c", "method": "GET", "body": {}}\n{"custom_id": "d", "body": 1}\n'

    batch = me.run_batch(content)

    assert (batch.status, bool(batch.failed_at), batch.output_file_id) == ("failed", True, None)
    assert [(error.line, error.code) for error in batch.errors.data] == [
        (3, "invalid_json_line"),
        (4, "duplicate_custom_id"),
        (5, "url_mismatch"),
        (6, "invalid_json_line"),
        (7, "missing_required_parameter"),
        (8, "invalid_method"),
        (9, "invalid_value"),
    ]
    assert "line 1" in batch.errors.data[1].message
    assert not site.cell.sent("unsent")


def test_a_file_past_a_limit_or_of_another_kind_fails_whole(me):
    expected = {
        b"": ("empty_file", None, 1),
        b"\n \n": ("empty_file", None, 1),
        gzip.compress(rows(1)): ("invalid_file", None, 1),
        b"PK\x03\x04 a workbook": ("invalid_file", None, 1),
        rows(1) + b"[" * 200: ("invalid_file", 2, 1),
        rows(1) + b"x" * 34_000_000: ("invalid_file", 2, 1),
        rows(1) + line("a", ask("x", extra=[0.5] * 1_000_000)): ("invalid_file", 2, 1),
        b"".join(line(n, ask("x", extra_body={"model": f"m{n}"})) for n in range(300)): ("too_many_models", 257, 1),
        rows(6005): ("too_many_rows", 6001, 1),
        b"bad\n" * 500: ("invalid_json_line", 1, 100),
    }

    for batch, wanted in [(me.start_batch(content), wanted) for content, wanted in expected.items()]:
        errors = me.ended(batch).errors.data
        assert (errors[0].code, errors[0].line, len(errors)) == wanted


def test_a_file_as_people_save_it_gives_the_same_answers(me):
    text = "".join(
        json.dumps({"custom_id": name, "body": ask(f"{name} café")}, ensure_ascii=False) + "\n" for name in "ab"
    )
    saved = [text.encode(encoding) for encoding in ("utf-8-sig", "utf-16")]
    saved += [text.replace("\n", ending).encode() for ending in ("\r\n", "\r", "\n\n\ufeff", "")]

    for batch in [me.start_batch(content) for content in saved]:
        assert answers(me, me.ended(batch)) == {"a": "a café", "b": "b café"}


@pytest.mark.parametrize(("prompt", "charset"), [("Łódź", "cp1250"), ("Café", "macintosh"), ("Привет", "windows-1251")])
def test_a_file_in_a_code_page_is_refused_unless_its_upload_names_that(me, prompt, charset):
    content = json.dumps({"custom_id": "a", "body": ask(prompt)}, ensure_ascii=False).encode(charset)

    (error,) = me.run_batch(b"\n" + content).errors.data

    assert (error.line, "charset" in error.message) == (2, True)
    by_header = me.sdk.files.create(file=("a", content, f"application/jsonl; charset={charset}"), purpose="batch")
    for file in (by_header, me.upload(content, extra_body={"charset": charset})):
        batch = me.sdk.batches.create(input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h")
        assert answers(me, me.ended(batch)) == {"a": prompt}
    for name in ("klingon", "zlib", "unicode_escape", "punycode"):
        with pytest.raises(openai.BadRequestError, match="is no charset"):
            me.upload(content, extra_body={"charset": name})


def test_a_model_in_extra_body_is_held_to_the_tenants_like_any_other(site):
    me = site.tenant(models=["simulator", "small"])

    assert answers(me, me.run_batch(line("a", ask("x", extra_body={"model": "small"})))) == {"a": "x"}
    (error,) = me.run_batch(line("a", ask("x", model="small", extra_body={"model": "other"}))).errors.data
    assert error.code == "model_not_found"


def test_cancelling_keeps_the_answers_frees_the_server_and_lists_the_rest(site, me):
    simulator = site.cell.simulator
    simulator.set(slots=4, first_token_seconds=0.05)
    batch = me.start_batch(rows(5000))
    running = me.until(batch, lambda now: now.request_counts.completed)
    simulator.set(fault="hang")

    assert (running.status, running.request_counts.total) == ("in_progress", 5000)
    assert demand.read_demand([]).run(site.cell.redis.client).total > 4500
    assert me.sdk.batches.cancel(batch.id).status == "cancelling"
    batch = me.ended(batch)
    assert (batch.status, batch.cancelling_at <= batch.cancelled_at) == ("cancelled", True)
    answered, left = me.lines(batch.output_file_id), me.lines(batch.error_file_id)
    assert sorted(row["custom_id"] for row in answered + left) == sorted(f"r{n}" for n in range(5000))
    assert len(answered) == batch.request_counts.completed >= running.request_counts.completed
    assert {row["error"]["code"] for row in left} == {"batch_cancelled"}
    assert me.sdk.batches.cancel(batch.id) == batch
    simulator.wait_until(lambda: not simulator.in_flight)


def test_a_batch_expires(site, me):
    site.cell.simulator.set(fault="hang")

    batch = me.run_batch(rows(100), window="2s")

    assert (batch.status, batch.expired_at >= batch.expires_at) == ("expired", True)
    assert codes(me, batch) == {f"r{n}": "batch_expired" for n in range(100)}
    with pytest.raises(openai.ConflictError):
        me.sdk.batches.cancel(batch.id)


def test_four_tenants_with_eight_batches_each_hold_up_no_fifth(site, me):
    site.cell.simulator.set(token_seconds=0.01)
    others = [site.tenant(max_in_flight=1) for _ in range(4)]
    many = [(other, other.start_batch(rows(1, min_tokens=9000))) for other in others for _ in range(8)]

    assert me.run_batch(rows(1)).status == "completed"
    for other, batch in many:
        other.until(batch, lambda now: now.status == "in_progress")
        other.sdk.batches.cancel(batch.id)
    assert {other.ended(batch).status for other, batch in many} == {"cancelled"}


def test_a_lost_reply_does_not_double_a_batch(me):
    asked = {"input_file_id": me.upload(rows(1)).id, "endpoint": CHAT, "completion_window": "24h"}

    def create(changes=None, **headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return me.http.post("/v1/batches", json=asked | (changes or {}), headers=named)

    first, again = (create(x_stainless_retry_count=count).json()["id"] for count in "01")
    on_purpose = create(x_stainless_retry_count="0").json()["id"]
    keyed, keyed_again = (create(idempotency_key="k").json()["id"] for _ in "12")

    assert (first, keyed) == (again, keyed_again)
    assert [batch.id for batch in me.sdk.batches.list()] == [keyed, on_purpose, first]
    assert refusal(create({"completion_window": "72h"}, idempotency_key="k")) == (409, "idempotency_conflict")
    me.sdk.files.delete(asked["input_file_id"])
    assert create(idempotency_key="k").json()["id"] == keyed
    assert {me.ended(batch).status for batch in me.sdk.batches.list()} == {"completed"}


def test_a_bad_request_for_a_batch_names_its_field(site, me):
    asked = {"input_file_id": me.upload(rows(1)).id, "endpoint": CHAT, "completion_window": "24h"}
    wrong = [("endpoint", "/tokenize"), ("completion_window", "31d"), ("completion_window", 24), ("metadata", [])]

    for name, value in wrong:
        reply = me.http.post("/v1/batches", json=asked | {name: value})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)
    assert "such as 90s" in me.http.post("/v1/batches", json=asked | {"completion_window": "a day"}).text
    (site.folder / "v1/files" / asked["input_file_id"]).unlink()
    assert refusal(me.http.post("/v1/batches", json=asked)) == (404, "file_not_found")
