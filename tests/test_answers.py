"""A reply that holds no usable answer fails alike in the client, in a job and in `forebay run`."""

import csv
import json
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from forebay import ChatRequest, Client, errors
from forebay.humanize import snake_case
from forebay.protocol.reasoning import StreamSplitter
from forebay.protocol.routes import CHAT, COMPLETE, EMBED
from forebay.schemas.checking import Schema, SchemaMismatch
from forebay.tasks import chat, embed
from tests.support import replies
from tests.support.gateway import Gateway, ask, line
from tests.support.processes import FOREBAY, run
from tests.support.replies import BAD_VECTORS, CALLS, UNUSABLE, USABLE, choice, odd_server, strict_loads

THOUGHTFUL = ("tags", "closing tag", "parts")


class Verdict(BaseModel):
    ok: bool


@pytest.fixture
def server():
    with odd_server() as server:
        yield server


@pytest.fixture
def forebay_run(server, tmp_path):
    def forebay_run(rows, *flags, output="out.jsonl"):
        lines = (json.dumps({"id": row, "prompt": row} if isinstance(row, str) else row) for row in rows)
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        status, said = run([*FOREBAY, "run", "in.jsonl", "-o", output, "--server", server.url, *flags], cwd=tmp_path)
        journal = tmp_path / (output if output.endswith(".jsonl") else f"{output}.journal")
        return status, said, {each["custom_id"]: each for each in map(strict_loads, journal.read_text().splitlines())}

    return forebay_run


async def test_the_client_raises_for_what_is_no_answer_and_keeps_thoughts_apart(server):
    async with Client(server.url) as client:
        for prompt, (_, code, words) in UNUSABLE.items():
            with pytest.raises(errors.InvalidOutput, match=words) as raised:
                await client.chat(prompt, max_tokens=50)
            assert snake_case(raised.typename) == code
            with pytest.raises(errors.ResponseError):
                await client.stream(prompt, max_tokens=50).reply()
        for prompt in BAD_VECTORS:
            with pytest.raises(errors.InvalidOutput):
                await client.embed(prompt)
        for prompt in THOUGHTFUL:
            for reply in (await client.chat(prompt), await client.stream(prompt).reply()):
                assert (reply.text, reply.reasoning) == ('{"ok": true}', "hm")
            assert await client.parse(Verdict, prompt) == Verdict(ok=True)
        assert (await client.chat("cut", max_tokens=50)).text == "Tides are caused by"


def test_a_job_fails_for_what_is_no_answer_and_is_held_to_its_schema(cell, server):
    server.replies |= {"half": replies.chat(choice('{"ok": tr', "length")), "misfit": replies.chat(choice('{"ok": 5}'))}
    cell.start_worker(servers=server.url)
    failing = [(chat.delay(prompt, max_tokens=50), code) for prompt, (_, code, _) in UNUSABLE.items()]
    failing += [
        (chat.delay("half", response_format=Verdict, max_tokens=50), "truncated_output"),
        (chat.delay("misfit", response_format=Verdict), "invalid_output"),
        (chat.delay("tools", response_format=Verdict), "invalid_output"),
        (embed.delay("nan"), "invalid_vector"),
    ]

    for job, code in failing:
        with pytest.raises(errors.InvalidOutput) as raised:
            job.get(timeout=20)
        assert snake_case(raised.typename) == code
    message = chat.delay("tags", response_format=Verdict).get(timeout=20)["choices"][0]["message"]
    assert (message["content"], message["reasoning"]) == ('{"ok": true}', "hm")


def test_the_gateway_fails_only_what_no_client_could_use(cell, server, tmp_path):
    cell.start_worker(servers=server.url)
    me = Gateway(cell, tmp_path / "files", servers=server.url).caller()
    chats = me.start_batch(b"".join(line(name, ask(name, max_tokens=50)) for name in [*UNUSABLE, *USABLE]))
    vectors = me.start_batch(
        b"".join(line(name, {"input": name}, "/v1/embeddings") for name in BAD_VECTORS), "/v1/embeddings"
    )
    chats, vectors = me.ended(chats), me.ended(vectors)

    answered = list(map(strict_loads, me.sdk.files.content(chats.output_file_id).text.splitlines()))
    assert {each["custom_id"] for each in me.lines(chats.error_file_id)} == {"blank", "no choices"}
    for each in answered:
        if each["custom_id"] != "logprob":
            assert each["response"]["body"] == server.replies[each["custom_id"]]
    assert (vectors.output_file_id, len(me.lines(vectors.error_file_id))) == (None, len(BAD_VECTORS))
    assert [me.chat(prompt).status_code for prompt in ("no choices", "refusal")] == [502, 200]
    assert "-9999" in str(strict_loads(me.chat("logprob").text))


def test_a_row_with_no_answer_fails_with_its_cause(forebay_run):
    vectors = [{"custom_id": name, "body": {"input": name}} for name in BAD_VECTORS]

    status, said, results = forebay_run([*UNUSABLE, *USABLE, *vectors], "--max-tokens", "50")

    assert (status, f"{len(USABLE)} answered" in said) == (1, True)
    for name, (_, code, words) in UNUSABLE.items():
        error = results[name]["error"]
        assert (results[name]["answer"], error["code"], words in error["message"]) == (None, code, True)
    assert {results[name]["error"]["code"] for name in BAD_VECTORS} == {"invalid_vector", "empty_output"}
    assert {(results[name]["answer"], results[name]["reasoning"]) for name in THOUGHTFUL} == {('{"ok": true}', "hm")}


@pytest.mark.slow
def test_a_higher_limit_asks_again_for_what_was_cut_off_and_no_more(forebay_run, server):
    rows = ["cut", "thinking", "tags", {"id": "own", "prompt": "cut", "max_tokens": 50}]
    assert "2 answers were cut off" in forebay_run(rows, "--max-tokens", "50")[1]
    assert "Nothing is left to run" in forebay_run(rows, "--max-tokens", "50")[1]
    server.replies |= dict.fromkeys(["cut", "thinking"], replies.chat(choice("All of it")))

    _, said, results = forebay_run(rows, "--max-tokens", "500")

    assert (results["cut"]["answer"], "1 answer was cut off" in said, len(server.bodies)) == ("All of it", True, 5)
    status, _, results = forebay_run(rows, "--max-tokens", "500", "--retry-failed")
    assert (status, results["thinking"]["answer"], len(server.bodies)) == (0, "All of it", 6)


def test_a_start_that_fails_costs_no_cut_off_answer(forebay_run, server):
    forebay_run(["cut"], "--max-tokens", "50")
    server.url = "http://127.0.0.1:1"

    status, _, results = forebay_run(["cut"], "--max-tokens", "500")

    assert (status, results["cut"]["answer"]) == (3, "Tides are caused by")


def test_a_cut_off_answer_stays_if_the_higher_limit_gets_none(forebay_run, server):
    forebay_run(["cut"], "--max-tokens", "50")

    _, said, results = forebay_run(["cut"], "--max-tokens", "500")

    assert (results["cut"]["answer"], len(server.bodies)) == ("Tides are caused by", 2)
    assert "kept the answer that was cut off" in said


def test_retrying_also_asks_for_what_an_earlier_release_took_for_an_answer(forebay_run, server, tmp_path):
    rows = ["blank", "refusal", "tools", {"custom_id": "nan", "body": {"input": "nan"}}]
    lines = (json.dumps(each | {"answer": "", "error": None}) + "\n" for each in forebay_run(rows)[2].values())
    (tmp_path / "out.jsonl").write_text("".join(lines))

    assert "1 answered, 3 failed" in forebay_run(rows, "--retry-failed")[1]
    assert len(server.bodies) == 4 + 3


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("R1 ends with </think> and answers.", None),
        ("Use `</think>`.", None),
        ("So. </think>\nYes", "Yes"),
        ("hm</think>Yes", "Yes"),
    ],
)
def test_a_closing_tag_that_is_only_mentioned_ends_no_thoughts(text, answer):
    assert CHAT.usable({}, replies.chat(choice(text)))["choices"][0]["message"]["content"] == (answer or text)


def test_an_answer_that_misses_its_schema_is_asked_for_again_with_the_reason(forebay_run, server, tmp_path):
    def learns(body):
        return replies.chat(choice('{"ok": false}' if "is not of type" in str(body) else '{"ok": "no"}'))

    server.replies |= {
        "learns": learns,
        "never": replies.chat(choice("Sure!")),
        "three": replies.chat(*(choice(json.dumps({"ok": ok})) for ok in (True, False, True))),
    }
    offered = {"id": "tools", "prompt": "tools", "tools": [{"type": "function", "function": {"name": "weather"}}]}
    rows = ["learns", "never", "refusal", offered, *THOUGHTFUL, {"id": "three", "prompt": "three", "n": 3}]

    _, _, results = forebay_run(rows, "--schema", "ok:boolean", "--temperature", "0", output="out.csv")

    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        table = {row["custom_id"]: row for row in csv.DictReader(file)}
    assert [row["answer.ok"] for row in table.values()] == ["false", "", "", "", *["true"] * 3, "[true, false, true]"]
    assert (json.loads(table["tools"]["tool_calls"]), table["tags"]["reasoning"]) == (CALLS, "hm")
    assert "not JSON" in results["never"]["error"]["message"]
    asked = [(body["messages"][0]["content"].split()[0], body["temperature"]) for body in server.bodies]
    assert [[heat for prompt, heat in asked if prompt == name] for name in rows[:3]] == [[0, 0.4], [0, 0.4, 0.4], [0]]


def test_a_price_is_a_multiple_of_a_cent():
    schema = Schema("", {"type": "number", "multipleOf": 0.01})

    assert [schema.read(text) for text in ("19.99", "0.07", "1e3")] == [19.99, 0.07, 1000]
    with pytest.raises(SchemaMismatch):
        schema.read("19.995")


@pytest.mark.parametrize("text", ['{"total": NaN}', '{"total": 1e999}', "Sure!", "[" * 10**5])
def test_what_is_not_strict_json_is_no_answer_to_a_request_for_json(text):
    request = {"response_format": {"type": "json_object"}}

    with pytest.raises(errors.InvalidOutput, match="not JSON"):
        CHAT.usable(request, replies.chat(choice(text)))
    assert CHAT.usable(request, replies.chat(choice("```json\n{}\n```")))["choices"][0]["message"]["content"] == "{}"


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "a", "length", "<think>"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                ["message", "content", "text", "type", "reasoning", "tool_calls", "finish_reason", "embedding", "index"]
            ),
            inner,
        )
    ),
)


@given(st.sampled_from([CHAT, COMPLETE, EMBED]), st.lists(anything, max_size=2), anything)
def test_any_reply_is_usable_or_a_response_error(route, items, usage):
    reply = {route.answer_field: items, "usage": usage}

    with suppress(errors.ResponseError):
        route.check_not_empty({}, reply)
        assert len(route.usable({}, reply)[route.answer_field]) == len(items) > 0


@given(st.lists(st.integers(0, 30)))
def test_thoughts_are_kept_apart_wherever_a_stream_is_cut(cuts):
    text, splitter = "<think>a < b</think>\n\nyes <b>", StreamSplitter()
    edges = sorted([0, *cuts, len(text)])
    deltas = [{"content": text[start:end]} for start, end in pairwise(edges)]

    for delta in deltas:
        splitter.apply({"choices": [{"delta": delta}]})

    assert ["".join(delta.get(name, "") for delta in deltas) for name in ("reasoning", "content")] == [
        "a < b",
        "yes <b>",
    ]


async def test_a_table_or_a_picture_is_not_sent_as_text(forebay_mock):
    table, picture = pyarrow.table({"prompt": ["a"]}), Path("a.png")
    with pytest.raises(errors.InvalidJob, match="gives its columns"):
        chat.delay_many(table)
    async with Client() as client:
        with pytest.raises(errors.InvalidParameters, match="gives its columns"):
            await client.many(table)
        for call in (
            lambda: client.chat("Describe", image="a.png"),
            lambda: client.complete("Describe", images=["https://h/a.png"]),
            lambda: client.chat(ChatRequest(messages=[{"role": "user", "content": picture}])),
            lambda: client.chat(ChatRequest(messages=[{"role": "user", "content": b"GIF89a"}])),
        ):
            with pytest.raises(errors.RequestError):
                await call()
        await client.chat({"messages": [{"role": "user", "content": "x"}], "images": "https://h/a.png", "system": "s"})

    (request,) = forebay_mock.requests
    assert [message["content"][0] for message in request.body["messages"]] == [
        "s",
        {"type": "image_url", "image_url": {"url": "https://h/a.png"}},
    ]
