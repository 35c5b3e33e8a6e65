"""The routes beyond chat in the client: their calls, their streams, and which replies count as answers."""

import io
import json
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from forebay import BlockingClient, Client, errors
from forebay.admission.sizes import Sizer
from forebay.client.calls import typed_call
from forebay.protocol.audio import as_file, seconds_of, silence
from forebay.protocol.recording import read_recording
from forebay.protocol.routes import CHAT, MESSAGE, RESPOND, ROUTE_OF_PATH, ROUTES, route_of_reply
from forebay.simulator.recorded import recorded
from tests.support.gateway import ask
from tests.support.raw_server import STREAM_HEAD, raw_server
from tests.support.samples import RECORDING, REQUESTS

KINDS = pytest.mark.parametrize("kind", ["respond", "message"])
SIZER = Sizer("tokens", 1000)


class City(BaseModel):
    name: str


@pytest.fixture
def client(forebay_mock):
    with BlockingClient(forebay_mock.url, model="m", retry={"waits": []}) as client:
        yield client


def test_the_pooling_routes_give_their_answers_in_the_order_of_the_inputs(client):
    documents = ["a hill", "the long river", "a river"]

    assert [each.index for each in client.rerank("long river", documents=documents, top_n=2).results] == [1, 2]
    assert client.score("a river", documents=documents).scores == [1 / 3, 1 / 4, 1]
    assert client.classify(documents).labels == [client.classify(each).labels[0] for each in documents]
    assert [item["data"] for item in client.pool(documents).data] == client.embed(documents).vectors
    with pytest.raises(errors.InvalidParameters, match="'documents'"):
        client.score("a river")
    with pytest.raises(errors.InvalidParameters, match="just one"):
        ROUTES["cohere_embed"].request.body_from({"texts": ["a"], "inputs": [{}]})


@pytest.mark.parametrize("path", REQUESTS)
async def test_every_route_is_tried_again_after_a_fault_of_the_server(forebay_mock, path):
    route = ROUTE_OF_PATH[path]
    forebay_mock.fail(503, times=2)
    async with Client(forebay_mock.url, model="m", retry={"waits": [0, 0]}) as client:
        reply = await typed_call(client, route, REQUESTS[path])

    assert route_of_reply(reply.model_dump()).answer_field == route.answer_field
    assert [(each.path, each.status) for each in forebay_mock.requests] == [(path, 503), (path, 503), (path, 200)]


def test_a_recording_is_bytes_a_path_or_a_data_url_and_never_the_name_of_a_file(client, tmp_path):
    (path := tmp_path / "a.WAV").write_bytes(content := as_file(RECORDING)[1])

    texts = {client.transcribe(each, language="en").text for each in (content, path, RECORDING, io.BytesIO(content))}
    stream = client.stream(path, kind="translate")

    assert texts == {"".join(chunk.text for chunk in stream)} == {stream.reply().text}
    for wrong, words in (
        (str(path), "pathlib.Path"),
        (tmp_path / "none.wav", "No such file"),
        (bytes(2**25 + 1), "32 MiB"),
    ):
        with pytest.raises(errors.InvalidParameters, match=words):
            client.transcribe(wrong)


@KINDS
def test_text_thoughts_and_tool_calls_are_read_alike_whole_and_streamed(forebay_mock, client, kind):
    forebay_mock.reply("It is warm.", reasoning="Let me see.", tool_calls={"weather": {"city": "Oslo og Bergen"}})
    stream = client.stream("Hello", kind=kind, max_tokens=99)
    chunks = list(stream)

    assert ("".join(each.text for each in chunks), "".join(each.reasoning for each in chunks)) == (
        "It is warm.",
        "Let me see.",
    )
    for answer in (stream.reply(), getattr(client, kind)("Hello", max_tokens=99)):
        ((name, arguments),) = [(call.function.name, json.loads(call.function.arguments)) for call in answer.tool_calls]
        assert (answer.text, answer.reasoning) == ("It is warm.", "Let me see.")
        assert (name, arguments) == ("weather", {"city": "Oslo og Bergen"})
    assert stream.usage.input_tokens == 2


@KINDS
def test_a_schema_and_a_chats_words_are_put_in_the_routes_own(forebay_mock, client, kind):
    forebay_mock.reply('<think>Hm.</think>```json\n{"name": "Oslo"}\n```')

    answer = getattr(client, kind)("A city?", response_format=City, system="Be brief.", max_tokens=99)

    sent = forebay_mock.requests[0].body
    assert (answer.parsed, answer.reasoning) == (City(name="Oslo"), "Hm.")
    assert sent["text" if kind == "respond" else "output_config"]["format"]["schema"] == City.model_json_schema()
    assert sent.keys() >= ({"instructions", "max_output_tokens"} if kind == "respond" else {"system", "max_tokens"})
    assert "response_format" not in sent


@KINDS
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("scripted", "error"),
    [
        ({"text": " "}, errors.EmptyOutput),
        ({"reasoning": "Hm."}, errors.EmptyOutput),
        ({"text": "a", "finish_reason": "content_filter"}, errors.RefusedOutput),
        ({"text": '{"name": "Os', "finish_reason": "length"}, errors.TruncatedOutput),
        ({"text": '{"name": 1}'}, errors.InvalidOutput),
        ({"text": '{"name": "Oslo"}', "finish_reason": "abort"}, (errors.InternalError, errors.StreamInterrupted)),
    ],
    ids=range(6),
)
def test_an_answer_is_judged_as_a_chats_is(forebay_mock, client, kind, is_streamed, scripted, error):
    forebay_mock.reply(**scripted)
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": City.model_json_schema()}}
    call = partial(client.stream, kind=kind) if is_streamed else getattr(client, kind)

    with pytest.raises(error) as raised:
        list(call("A city?", max_tokens=99, response_format=schema))

    assert "choices" not in raised.value.body


def test_messages_refuses_a_constraint_that_the_server_would_ignore(client):
    with pytest.raises(errors.InvalidParameters, match="JSON Schema only"):
        client.message("Yes?", max_tokens=9, structured_outputs={"choice": ["yes", "no"]})


def ranked(*pairs):
    return {"results": [{"index": index, "relevance_score": score} for index, score in pairs]}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/rerank", ranked((0, 0.5))),
        ("/v1/rerank", ranked((0, 0.5), (0, 0.4))),
        ("/v1/rerank", ranked((0, 0.5), (2, 0.4))),
        ("/v1/rerank", ranked((0, 0.5), (1, float("nan")))),
        ("/score", {"data": [{"score": 1}, {"score": "1"}]}),
        ("/score", {"data": []}),
        ("/classify", {"data": [{"probs": [1]}, {"probs": []}]}),
        ("/pooling", {"data": [{"data": [[1]]}, {"data": [[float("inf")]]}]}),
        ("/v2/embed", {"embeddings": {"float": [[1.0]]}}),
        ("/v1/responses", {"output": []}),
        ("/v1/responses", {"output": [{"type": "message", "content": [{"type": "output_text", "text": 1}]}]}),
        ("/v1/messages", {"content": ["a"], "stop_reason": "end_turn"}),
        ("/v1/audio/transcriptions", {"text": " "}),
    ],
    ids=range(13),
)
def test_a_reply_that_nobody_could_use_is_an_error(path, body):
    route = ROUTE_OF_PATH[path]

    with pytest.raises(errors.ResponseError):
        route.usable(REQUESTS[path], route.decode(json.dumps(body).encode()))


def test_a_ranking_is_best_first_whatever_the_servers_order():
    route = ROUTES["rerank"]

    assert route.usable(REQUESTS[route.path], ranked((0, 0.1), (1, 0.9))) == ranked((1, 0.9), (0, 0.1))


def test_a_query_counts_once_for_each_document():
    assert SIZER.measure(ROUTES["rerank"], {"query": "word" * 100, "documents": ["word"] * 50}).tokens == 50 * 101


def test_what_needs_the_gateways_memory_or_does_not_fit_a_form_is_refused(client):
    for field in ("previous_response_id", "conversation", "background"):
        with pytest.raises(errors.InvalidParameters, match=field):
            client.respond("a", **{field: "yes"})
    for fields in ({"prompt": "\ud800"}, {"timestamp_granularities": [{}]}):
        with pytest.raises(errors.SerializationFailed):
            client.transcribe(RECORDING, **fields)


def test_a_reply_is_known_by_its_shape_and_has_tokens(client):
    for path, body in REQUESTS.items():
        (answer,) = client.many([body], kind=(route := ROUTE_OF_PATH[path]).name)
        sent = answer.model_dump(exclude_unset=True)

        assert type(route_of_reply(sent)) is type(route), path
        assert route.usage(sent).input_tokens, path


def test_what_messages_reads_from_the_cache_or_writes_to_it_is_part_of_the_prompt():
    usage = {"input_tokens": 3, "output_tokens": 2, "cache_read_input_tokens": 128, "cache_creation_input_tokens": 256}

    assert MESSAGE.usage({"usage": usage}) == (387, 2, 128, 0)


def test_a_conversation_has_one_size_and_one_prefix_in_all_three_forms():
    system, turns = (
        "Be brief. " * 200,
        [{"role": role, "content": "word " * 300} for role in ("user", "assistant", "user")],
    )
    chat = SIZER.measure(CHAT, {"messages": [{"role": "system", "content": system}, *turns]})
    bodies = {RESPOND: {"instructions": system, "input": turns}, MESSAGE: {"system": system, "messages": turns}}

    for route, body in bodies.items():
        size = SIZER.measure(route, body)
        assert (size.prefixes, size.bytes) == (chat.prefixes, chat.bytes)
    result = {"type": "tool_result", "content": [{"type": "text", "text": "word " * 8000}]}
    assert 10_000 <= SIZER.measure(MESSAGE, ask([result])).tokens < 10_010


def test_the_length_of_a_recording_is_read_from_wav_and_else_estimated():
    assert round(seconds_of(silence(3))) == round(seconds_of("data:audio/mpeg;base64," + "A" * 64_000)) == 3


_FIELDS = "input messages content output role type text system query documents queries texts images file source format"
_ANY_JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "a", "assistant", "tool_result", "message", "data:,;base64,é"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(_FIELDS.split()), inner, max_size=4),
    max_leaves=12,
)


@given(st.dictionaries(st.sampled_from([*_FIELDS.split(), "data", "results", "embeddings", "usage"]), _ANY_JSON))
def test_any_body_can_be_measured_and_any_reply_is_an_answer_or_a_named_error(body):
    for route in ROUTES.values():
        assert SIZER.measure(route, body).sequences >= 1
        try:
            if decoded := route.decode(json.dumps(body).encode()):
                assert route.answers(route.usable(route.canary, route.with_usage(route.canary, decoded)))
        except errors.ResponseError:
            pass


@given(st.sampled_from([(RESPOND, "response"), (MESSAGE, "message")]), st.data())
def test_a_stream_cut_anywhere_gives_its_reply_if_it_is_whole_and_else_an_error(sample, data):
    (route, name), stream = sample, sample[0].stream
    whole = recorded(name)
    content = b"".join(map(stream.frame, stream.as_events(whole)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(content) - 1), min_size=1, max_size=5)))
    reader, gatherer = stream.reader(1), stream.gatherer()

    for start, end in zip([0, *cuts], [*cuts, None], strict=True):
        with pytest.raises(errors.StreamInterrupted):
            reader.end()
        for event in reader.feed(content[start:end]):
            gatherer.add(event)

    reader.end()
    assert {name: value for name, value in gatherer.reply().items() if name in whole} == whole
    assert route.usage(reader.summary) == route.usage(whole)


async def test_a_stream_moves_on_from_a_server_that_dies_after_its_opening_events():
    events = RESPOND.stream.as_events(recorded("response"))
    opening, whole = (STREAM_HEAD + b"".join(map(RESPOND.stream.frame, some)) for some in (events[:2], events))
    async with raw_server(opening, whole) as server, Client(server.url, retry={"waits": [0, 0]}) as client:
        chunks = [chunk async for chunk in client.stream("a", kind="respond", max_tokens=2)]

    assert [chunk.sequence_number for chunk in chunks] == list(range(len(events)))


def test_a_recording_of_calls_has_every_route_and_no_audio_or_vector(forebay_mock, tmp_path):
    record = {"path": tmp_path / "calls.jsonl", "bodies": True}
    with BlockingClient(forebay_mock.url, model="m", record=record) as client:
        for path, body in REQUESTS.items():
            client.many([body], kind=ROUTE_OF_PATH[path].name)
        said = client.stream("Hello", kind="message", max_tokens=99).reply().text

    calls = list(read_recording(record["path"]))
    assert {call.kind for call in calls} == set(ROUTES)
    assert calls[-1].reply["content"][0]["text"] == said
    assert "base64" not in record["path"].read_text()
    assert [call.reply["data"][0].keys() for call in calls if call.kind == "pool"] == [{"index", "object"}]
